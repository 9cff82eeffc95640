"""Merge what a session did in a copy of a project into the project's current files."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from refold.events.files import FileChange, FileState, Uncovered, decode_path, encode_path
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.values import PatchedFile
from refold.runtime.history.ignored_files import ignored_among
from refold.sandbox.checkpoints.merge import matching_lines
from refold.sandbox.checkpoints.restore import RestorePlan, plan_restore
from refold.sandbox.checkpoints.unified_diff import is_binary, lines_of
from refold.sandbox.copies.path_mapper import PathMapper, map_file
from refold.sandbox.files.safe_read import READ_BYTES_MAX
from refold.sandbox.files.transaction import FileError, read_state

_NOT_STORED = ("too large", "over the cap", "unreadable", "special file")


class Work(Struct, frozen=True):
    """The net changes that a session made to its copy."""

    changes: tuple[FileChange, ...] = ()
    # The changed paths that git ignores and that only commands wrote, such as a coverage file.
    by_products: frozenset[str] = frozenset()
    left_out: tuple[Uncovered, ...] = ()  # Paths that the session created and no checkpoint stored.

    @property
    def proper(self) -> tuple[FileChange, ...]:
        """The changes, without the by-products."""
        return tuple(change for change in self.changes if change.path not in self.by_products)


def work_of(state: State, workspace: Path, blobs: BlobStore, since: int = 0) -> Work:
    """Return the net changes after event `since`, including those of background jobs.

    Nobody else writes to a copy, so changes with an uncertain cause count as the session's.
    """
    first: dict[str, FileState | None] = {}
    last: dict[str, FileState | None] = {}
    patched: set[str] = set()
    uncovered: dict[str, Uncovered] = {}
    for applied in state.files.applied:
        if (checkpoint := applied.checkpoint).seq > since:
            uncovered |= {
                entry.path: entry
                for entry in checkpoint.uncovered
                if is_lost_work(entry, is_made=checkpoint.cause != "exact")
            }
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
    return Work(changes, frozenset(ignored), tuple(uncovered.values()))


def is_lost_work(entry: Uncovered, *, is_made: bool) -> bool:
    """Return whether an unstored path is worth a warning. Ignored caches and links are not."""
    is_cache = any(name.startswith((".", "__pycache__")) for name in entry.path.split("/"))
    return entry.reason in _NOT_STORED or (entry.reason == "ignored" and is_made and not is_cache)


def map_to_project(
    work: Work, paths: PathMapper, linked: Collection[str], hidden: Iterable[Path], blobs: BlobStore
) -> Work:
    """Turn changes to a copy into the same changes to the project.

    Call this while the copy still exists. `linked` are the copy's linked paths, and `hidden` the
    absolute paths that are hidden in the project.
    """
    link_targets = {encode_path(paths.project / decode_path(path)): path for path in linked}

    def follow_link(state: FileState | None) -> FileState | None:
        """Treat the link to a large file as the file, so that moving it moves the file."""
        path = state and link_targets.get(state.link or "")
        return (store_file(paths.project, path, blobs) if path else None) or state

    changes = {}
    for change in work.changes:
        before, after = change.before, change.after
        # A by-product keeps its link. Otherwise a test's database could replace the user's.
        if change.path not in work.by_products:
            before, after = follow_link(before), follow_link(after)
        after = after and map_file(after, paths.to_project, blobs, blobs.put)
        changes[change.path] = FileChange(change.path, before, after)
    left_out = []
    for entry in work.left_out:
        if entry.reason == "too large" and (state := store_file(paths.copy, entry.path, blobs)):
            before = changes[entry.path].before if entry.path in changes else None
            changes[entry.path] = FileChange(entry.path, before, state)
        elif os.path.lexists(paths.copy / decode_path(entry.path)):
            left_out.append(entry)
    # A rebuilt copy lacks the paths that were hidden in the meantime. Those are not deletions.
    prefixes = tuple(f"{path}/".casefold() for path in hidden)
    kept = tuple(
        change
        for path, change in sorted(changes.items())
        if change.before != change.after
        and not f"{paths.project}/{decode_path(path)}/".casefold().startswith(prefixes)
    )
    return Work(kept, work.by_products, tuple(left_out))


def store_file(folder: Path, path: str, blobs: BlobStore) -> FileState | None:
    """Store a regular file that was too large for checkpoints, if a patch can hold it."""
    with suppress(OSError, FileError):
        if os.lstat(folder / decode_path(path)).st_size <= READ_BYTES_MAX:
            state = read_state(folder, path, blobs.put)
            return state if state and state.blob else None
    return None


def merge_into(
    workspace: Path, work: Work, blobs: BlobStore, *, force: bool = False
) -> RestorePlan:
    """Plan a merge of `work` into `workspace`. A by-product that conflicts is `kept`.

    `force` takes the side of `work` in every other conflict.
    """
    plan = plan_restore(workspace, work.changes, blobs)
    conflicting = work.by_products & {conflict.path for conflict in plan.conflicts}
    if conflicting or (force and plan.conflicts):
        return plan_restore(workspace, work.changes, blobs, keep=conflicting, force=force)
    return plan


def patched_files(changes: Sequence[FileChange], blobs: BlobStore) -> tuple[PatchedFile, ...]:
    """Count the added and removed lines of each changed file. A binary file counts as empty."""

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
