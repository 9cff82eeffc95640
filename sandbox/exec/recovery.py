"""What is left to do when refold died during a command."""

import time
from contextlib import suppress
from pathlib import Path

from refold.sandbox.exec.state_dir import SandboxStateDir

PATIENCE_S = 3
UNSEEN_NS = 2 * 10**9  # Two of the supervisor's pulses.


def commands_ended_at(home: Path, session_id: str) -> int | None:
    """When the session's last command process was gone, in nanoseconds. None if unknown."""
    scratch = SandboxStateDir(home, session_id)
    deadline = time.monotonic() + PATIENCE_S
    # After a quick restart, the old supervisor may still be ending the command.
    while scratch.ended_at() is None and scratch.in_use() and time.monotonic() < deadline:
        time.sleep(0.01)
    return scratch.ended_at()


def commands_lost_by(home: Path, session_id: str) -> int | None:
    """When its supervisor must have been gone, if that was killed along with refold."""
    scratch = SandboxStateDir(home, session_id)
    with suppress(OSError):
        return None if scratch.in_use() else scratch.end_time_file.stat().st_mtime_ns + UNSEEN_NS
    return None


def recover(workspace: Path, home: Path, session_id: str) -> tuple[str, ...]:
    """Repair what the command did to git, and remove temporary files. Return notes on it."""
    scratch = SandboxStateDir(home, session_id)
    ended_at = commands_ended_at(home, session_id)
    notes: list[str] = []
    if scratch.repair_file.exists():
        from refold.sandbox.exec.git_backup import repair_after_crash

        notes = repair_after_crash(workspace.resolve(), scratch, ended_at)
    scratch.tidy(keep_end_time=True)
    return tuple(notes)
