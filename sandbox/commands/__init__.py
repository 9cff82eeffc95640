"""Runs shell commands in confinement. docs/security.md says what each backend guarantees."""

from refold.sandbox.commands.diagnosis import Diagnosis, diagnose
from refold.sandbox.commands.job import Exit, Job
from refold.sandbox.commands.policy import SandboxUnavailable
from refold.sandbox.commands.recovery import commands_ended_at, commands_lost_by, recover
from refold.sandbox.commands.sandbox import Prepared, Sandbox

__all__ = [
    "Diagnosis",
    "Exit",
    "Job",
    "Prepared",
    "Sandbox",
    "SandboxUnavailable",
    "commands_ended_at",
    "commands_lost_by",
    "diagnose",
    "recover",
]
