"""Guesses, from the times of files, what a killed command did when its writes were not recorded."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from refold.events.files import FileChange, decode_path
from refold.events.types import Checkpoint
from refold.events.values import GitHead
from refold.sandbox.git.repository import Repository

_FILE_CLOCK_LAG_NS = 20_000_000


def split_by_time(
    workspace: Path, began_ms: int, ended_ns: int, git_before: GitHead, found: Checkpoint
) -> list[Checkpoint]:
    """Split an observed checkpoint. What was not written while the command ran is uncertain."""
    if found.cause != "observed":
        return [found]
    began_ns = began_ms * 10**6 - _FILE_CLOCK_LAG_NS
    doubtful = _not_written_between(workspace, found.changes, began_ns, ended_ns)
    moved_head = began_ns <= Repository.containing(workspace).head_changed_ns() <= ended_ns
    git = found.git if moved_head else git_before
    own = tuple(change for change in found.changes if change.path not in doubtful)
    rest = tuple(change for change in found.changes if change.path in doubtful)
    parts = [
        replace(found, changes=own, git=git),
        Checkpoint(cause="uncertain", call_id=found.call_id, changes=rest, git=git),
    ]
    return [part for part in parts if part.records or (part is parts[0] and git != git_before)]


def _not_written_between(
    workspace: Path, changes: Sequence[FileChange], began_ns: int, ended_ns: int
) -> set[str]:
    """Return the changed paths whose ctime is outside the command's run.

    An older file still counts as the command's if it was moved from elsewhere in the workspace.
    """
    departed = {change.before for change in changes if change.before}
    doubtful, made_in = set[str](), set[str]()
    for change in sorted(changes, key=lambda change: change.path, reverse=True):
        if (after := change.after) is None or change.path in made_in:
            continue
        was_moved = after in departed and not after.is_folder
        if (0 if was_moved else began_ns) <= _ctime(workspace, change.path) <= ended_ns:
            made_in.update(map(str, Path(change.path).parents))
        else:
            doubtful.add(change.path)
    return doubtful


def _ctime(workspace: Path, path: str) -> int:
    with suppress(OSError):
        return os.lstat(workspace / decode_path(path)).st_ctime_ns
    return time.time_ns()
