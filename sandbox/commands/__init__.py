"""Runs shell commands in confinement. docs/sandbox.md says what each backend guarantees."""

from refold.sandbox.commands.policy import SandboxUnavailable
from refold.sandbox.commands.recovery import commands_ended_at, recover
from refold.sandbox.commands.sandbox import Exit, Prepared, Sandbox

__all__ = ["Exit", "Prepared", "Sandbox", "SandboxUnavailable", "commands_ended_at", "recover"]
