"""Runs shell commands in confinement. docs/security.md says what each backend guarantees."""

from refold.sandbox.exec.diagnosis import Diagnosis, diagnose
from refold.sandbox.exec.job import Exit, Process
from refold.sandbox.exec.policy import SandboxUnavailable
from refold.sandbox.exec.recovery import (
    commands_ended_at,
    commands_lost_by,
    recover,
    take_last_events,
)
from refold.sandbox.exec.sandbox import Prepared, Sandbox

__all__ = [
    "Diagnosis",
    "Exit",
    "Prepared",
    "Process",
    "Sandbox",
    "SandboxUnavailable",
    "commands_ended_at",
    "commands_lost_by",
    "diagnose",
    "recover",
    "take_last_events",
]
