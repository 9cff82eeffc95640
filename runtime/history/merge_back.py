"""Bringing what a session did in its own copy of a project into a workspace, as that is now."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from refold.events.files import FileChange, FileState, Uncovered
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.types import Checkpoint
from refold.events.values import PatchedFile
from refold.runtime.history.ignored_files import ignored_among
from refold.runtime.history.unified_diff import is_binary, lines_of
from refold.sandbox.checkpoints.merge import matching_lines
from refold.sandbox.checkpoints.restore import RestorePlan, plan_restore

_LOST = ("too large", "over the cap", "unreadable", "special file")


class Work(Struct, frozen=True):
    changes: tuple[FileChange, ...] = ()
    # Those of their paths that git ignores and only commands wrote, such as a coverage file.
    by_products: frozenset[str] = frozenset()
    left_out: tuple[Uncovered, ...] = ()  # Made, but never stored.

    @property
    def proper(self) -> tuple[FileChange, ...]:
        return tuple(change for change in self.changes if change.path not in self.by_products)


def work_of(state: State, workspace: Path, blobs: BlobStore, since: int = 0) -> Work:
    """All that changed after event `since`. Nobody else writes to a copy, so jobs count too."""
    first: dict[str, FileState | None] = {}
    last: dict[str, FileState | None] = {}
    patched: set[str] = set()
    gaps: dict[str, Uncovered] = {}
    for applied in state.files.applied:
        if (checkpoint := applied.checkpoint).seq > since:
            gaps |= {gap.path: gap for gap in checkpoint.uncovered if _is_missed(gap, checkpoint)}
            for change in checkpoint.changes:
                first.setdefault(change.path, change.before)
                last[change.path] = change.after
                if checkpoint.cause == "exact":
                    patched.add(change.path)
    changes = tuple(
        FileChange(path, first[path], last[path])
        for path in sorted(first)
        if first[path] != last[path] and "__pycache__" not in path.split("/")
    )
    unpatched = {change.path for change in changes} - patched
    ignored = ignored_among(unpatched, workspace, state, state.past.last.seq, blobs)
    return Work(changes, frozenset(ignored), tuple(gaps.values()))


def _is_missed(gap: Uncovered, checkpoint: Checkpoint) -> bool:
    """Of what is ignored, that is the output of a build, and neither a cache nor what was lent."""
    is_made = checkpoint.cause in ("observed", "uncertain")
    is_cache = any(name.startswith((".", "__pycache__")) for name in gap.path.split("/"))
    return gap.reason in _LOST or (gap.reason == "ignored" and is_made and not is_cache)


def merge_into(workspace: Path, work: Work, blobs: BlobStore) -> RestorePlan:
    """What to write, unless there are conflicts. A by-product that clashes is only left out."""
    plan = plan_restore(workspace, work.changes, blobs)
    if clashing := work.by_products & {conflict.path for conflict in plan.conflicts}:
        return plan_restore(workspace, work.changes, blobs, keep=clashing)
    return plan


def patched_files(changes: Sequence[FileChange], blobs: BlobStore) -> tuple[PatchedFile, ...]:
    """Each changed file with its counts of lines. A binary file has none."""

    def lines(state: FileState | None) -> list[bytes]:
        content = blobs[state.blob] if state and state.blob else b""
        return [] if is_binary(content) else lines_of(content)

    files = []
    for change in changes:
        was, is_now = (bool(s and not s.is_folder) for s in (change.before, change.after))
        if was or is_now:
            old, new = lines(change.before), lines(change.after)
            kept = len(matching_lines(old, new))
            files.append(
                PatchedFile(
                    change.path,
                    "modified" if was and is_now else "deleted" if was else "added",
                    added=len(new) - kept,
                    removed=len(old) - kept,
                )
            )
    return tuple(files)
