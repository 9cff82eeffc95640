"""Cleans up after refold died during a command."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from refold.sandbox.exec.state_dir import SandboxStateDir

PATIENCE_S = 3
UNSEEN_NS = 2 * 10**9  # This is two of the supervisor's heartbeats.


def commands_ended_at(home: Path, session_id: str) -> int | None:
    """Return when the session's last command process ended, in nanoseconds, or None if unknown."""
    state_dir = SandboxStateDir(home, session_id)
    deadline = time.monotonic() + PATIENCE_S
    # After a quick restart, the old supervisor may still be ending the command.
    while state_dir.ended_at() is None and state_dir.in_use() and time.monotonic() < deadline:
        time.sleep(0.01)
    return state_dir.ended_at()


def commands_lost_by(home: Path, session_id: str) -> int | None:
    """Return the latest time at which the supervisor can have died, if it died with refold."""
    state_dir = SandboxStateDir(home, session_id)
    with suppress(OSError):
        return (
            None if state_dir.in_use() else state_dir.end_time_file.stat().st_mtime_ns + UNSEEN_NS
        )
    return None


def take_last_events(home: Path, session_id: str) -> bytes:
    """Return the file events that a killed recorder left, once its commands have ended."""
    return SandboxStateDir(home, session_id).take_last_events()


def recover(workspace: Path, home: Path, session_id: str) -> tuple[str, ...]:
    """Repair what the command did to git, and remove temporary files.

    Return notes on the repair.
    """
    state_dir = SandboxStateDir(home, session_id)
    ended_at = commands_ended_at(home, session_id)
    if state_dir.repair_file.exists():
        from refold.sandbox.exec.git_backup import repair_after_crash

        repair_after_crash(workspace.resolve(), state_dir, ended_at)
    notes: list[str] = []
    with suppress(FileNotFoundError):
        notes = os.fsdecode(state_dir.repair_notes.read_bytes()).split("\0")
        state_dir.repair_notes.unlink()
    state_dir.tidy(keep_end_time=True)
    return tuple(filter(None, notes))


def repair_for_dead_owner() -> None:
    """Repair git as soon as a killed refold's commands have ended. git_backup.py starts this."""
    from refold.sandbox.exec.git_backup import repair_after_crash

    workspace, home, session_id, owner = sys.argv[1:]
    ended_at = commands_ended_at(Path(home), session_id)
    # Otherwise the repair waits for the session, which may find the project in a new place.
    if ended_at and os.path.isdir(workspace):
        state_dir = SandboxStateDir(Path(home), session_id)
        repair_after_crash(Path(workspace), state_dir, ended_at, owner=int(owner))
