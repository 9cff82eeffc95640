"""Splits the agent's changes into hunks, which the user can reject one by one.

The hunks lead to each file as it is now, from that file without the agent's changes. So they hold
none of the user's edits, and rejecting one needs no merge.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import UsageError
from refold.events.files import FileChange, FileState, some_paths
from refold.events.state import Applied, State
from refold.events.store.blobs import BlobStore
from refold.runtime.history.ignored_files import ignored_among
from refold.sandbox.checkpoints import unified_diff
from refold.sandbox.checkpoints.state_merge import StateMerger
from refold.sandbox.files.states import FileError, is_folder, read_state


class Hunk(Struct, frozen=True):
    """Neighbouring changed lines, or a file's mode, or all of a new, deleted or binary file."""

    id: str  # It stays the same when other parts of the file change.
    path: str
    patch: str  # In git's format. Lines have no file header. Secrets are not masked.


class _Part(NamedTuple):
    """What rejecting a hunk does. Without lines, it restores the mode, or else the whole file."""

    change: FileChange
    now: range | None = None
    old_lines: Sequence[bytes] = ()
    is_mode: bool = False


class Review:
    """The hunks of some checkpoints, in the `wanted` paths that git does not ignore."""

    def __init__(
        self,
        state: State,
        workspace: Path,
        blobs: BlobStore,
        applied: Sequence[Applied],
        wanted: Callable[[str], bool],
    ) -> None:
        self._blobs = blobs
        self._merger = StateMerger(lambda path, digest: blobs[digest], "current")
        self._parts: dict[str, _Part] = {}
        self.hunks: list[Hunk] = []
        reversals: dict[str, list[FileChange]] = {}
        for each in reversed(applied):
            for change in each.checkpoint.changes if each.checkpoint.cause != "uncertain" else ():
                if change.is_of_a_file and wanted(change.path):
                    reversals.setdefault(change.path, []).append(change.reversed())
        began = applied[0].checkpoint.seq - 1 if applied else 1
        ignored = ignored_among(reversals, workspace, state, began, blobs)
        for path in sorted(reversals.keys() - ignored):
            with suppress(FileError):
                now = read_state(workspace, path, self._merger.hold)
                without = self._merger.apply(path, reversals[path], now)
                if without != now and not (is_folder(now) or is_folder(without)):
                    self._split(FileChange(path, without, now))

    def __getitem__(self, digest: str) -> bytes:
        return self._merger.content("", digest)

    def rejecting(self, ids: Collection[str]) -> tuple[FileChange, ...]:
        """Return the changes that take these hunks out, and store their results."""
        if unknown := set(ids) - self._parts.keys():
            raise UsageError(
                f"there is no hunk {some_paths(unknown, 5)}",
                "Its lines may have changed since it was listed",
            )
        by_file: dict[FileChange, list[_Part]] = {}
        for hunk_id, part in self._parts.items():
            if hunk_id in ids:
                by_file.setdefault(part.change, []).append(part)
        return tuple(
            FileChange(change.path, change.after, self._without(change, parts))
            for change, parts in by_file.items()
        )

    def _without(self, change: FileChange, parts: list[_Part]) -> FileState | None:
        before, state = change.before, change.after
        if not (before and before.blob and state and state.blob):
            if before and before.blob:
                self._blobs.put(self[before.blob])
            return before
        lines = unified_diff.lines_of(self[state.blob])
        for part in reversed(parts):
            if part.is_mode:
                state = replace(state, mode=before.mode)
            elif part.now is None:
                lines = [self[before.blob]]
            else:
                lines[part.now.start : part.now.stop] = part.old_lines
        return replace(state, blob=self._blobs.put(b"".join(lines)))

    def _split(self, change: FileChange) -> None:
        before, after = change.before, change.after
        if not (before and before.blob and after and after.blob):
            self._add(_Part(change), unified_diff.file_diff(change, self, binary=False))
            return
        if before.mode != after.mode:
            modes = f"old mode {before.mode:o}\nnew mode {after.mode:o}\n"
            self._add(_Part(change, is_mode=True), modes.encode())
        old, new = self[before.blob], self[after.blob]
        if old != new and (unified_diff.is_binary(old) or unified_diff.is_binary(new)):
            edit = replace(change, before=replace(before, mode=after.mode))
            self._add(_Part(change), unified_diff.file_diff(edit, self, binary=False))
            return
        old_lines, new_lines = unified_diff.lines_of(old), unified_diff.lines_of(new)
        for edits in unified_diff.neighbouring_edits(old_lines, new_lines):
            first, last = edits[0], edits[-1]
            now = range(first.new.start, last.new.stop)
            part = _Part(change, now, old_lines[first.old.start : last.old.stop])
            self._add(part, b"".join(unified_diff.hunk(old_lines, new_lines, edits)))

    def _add(self, part: _Part, patch: bytes) -> None:
        path = part.change.path
        lines = patch.partition(b"\n")[2] if part.now is not None else patch
        for key in (lines, patch):  # Equal hunks are told apart by their line numbers.
            hunk_id = hashlib.sha256(b"%b\0%b" % (path.encode(), key)).hexdigest()[:8]
            if hunk_id not in self._parts:
                break
        self._parts[hunk_id] = part
        self.hunks.append(Hunk(hunk_id, path, patch.decode(errors="replace")))
