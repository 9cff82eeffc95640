"""Combines the recorded writes with a scan of the workspace, to give each change its author.

The scan says what the covered paths hold now. The record says who wrote, in which order, and what
happened to the paths that the scan does not cover. Whatever the record does not explain has the
default author, which is the user unless something ran that could not be recorded.
"""

import os
import stat
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.files import Backup, FileChange, FileState, decode_path
from refold.events.store.backups import BackupState
from refold.events.store.blobs import BlobStore
from refold.events.values import GitHead
from refold.sandbox.checkpoints.tracker import DetectedChanges, Tracker
from refold.sandbox.checkpoints.tree import logged
from refold.sandbox.files.cache_folders import CacheFolders, count_roots, folders_above
from refold.sandbox.files.safe_read import READ_BYTES_MAX
from refold.sandbox.recording.command import USER, Author
from refold.sandbox.recording.git_writes import combined
from refold.sandbox.recording.recorder import Recorder
from refold.sandbox.recording.writes import Version, Write, matches

State = TypeVar("State")
_UNKNOWN = FileState(blob="")  # Content that was replaced before it could be saved.


class Step(NamedTuple):
    author: Author
    change: FileChange
    is_private: bool = False  # It belongs in a backup, and not in the log.
    mtimes: tuple[int, int] | None = None


class Attribution:
    """Makes the checkpoints for one scan. The recorder's lock must be held."""

    def __init__(
        self,
        recorder: Recorder,
        tracker: Tracker,
        blobs: BlobStore,
        author_of: Callable[[int], Author],
        default: Author,
    ) -> None:
        self._recorder, self._tracker, self._blobs = recorder, tracker, blobs
        self._author_of, self._default = author_of, default
        self._blob_of: dict[str, str] = {}  # By key, for the content that the scan has stored.
        self._roots: dict[str, str] = {}
        self.needed_keys: set[str] = set()
        self.carried: list[Write] = []  # The writes that are not over.

    def checkpoints(self, found: DetectedChanges, git_before: GitHead) -> list[ev.Checkpoint]:
        chains = self._chains(found)
        heads = list(self._head_moves(git_before, GitHead(found.head, found.branch)))
        made: list[ev.Checkpoint] = []
        git = git_before
        # Each round takes every path's next step, if that is by the round's author.
        while chains or heads:
            authors = {chain[-1].author for chain in chains}
            authors |= {author for author, _ in heads[:1]}
            for author in sorted(authors, key=lambda each: (each != USER, repr(each))):
                steps = [chain.pop() for chain in chains if chain and chain[-1].author == author]
                while heads and heads[0][0] == author:
                    git = heads.pop(0)[1]
                made.append(self._checkpoint(author, steps, git))
            chains = [chain for chain in chains if chain]
        self._add_git_changes(made, git)
        if found.uncovered or found.covered:
            last = _last_author(made)
            if last is None or self._default not in (USER, last):
                made.append(self._checkpoint(self._default, [], git))
            made[-1] = replace(made[-1], uncovered=found.uncovered, covered=found.covered)
        return made

    def _add_git_changes(self, made: list[ev.Checkpoint], git: GitHead) -> None:
        """Add what each author did to the repository to a checkpoint of that author's."""
        workspace, writes = Path(self._recorder.paths.prefix), self._recorder.pending.git_writes
        for author, own in groupby(writes, lambda write: self._author_of(write.owner)):
            if author.call_id is not None and (changes := combined(workspace, list(own))):
                last = _last_author(made)
                if last != author or made[-1].git_changes:
                    made.append(self._checkpoint(author, [], git))
                made[-1] = replace(made[-1], git_changes=changes)

    def _chains(self, found: DetectedChanges) -> list[list[Step]]:
        """Return each changed path's steps, the last one first."""
        pending, effects = self._recorder.pending, self._recorder.effects
        scanned = {decode_path(change.path): change for change in found.changes}
        newly_covered = {decode_path(each.path) for each in found.covered}
        covered: list[tuple[str, FileChange, bool]] = []
        private: dict[str, list[Write]] = {}
        for path, writes in pending.by_path.items():
            in_flight = writes.pop() if writes and writes[-1].status == "predicted" else None
            if in_flight:
                self.carried.append(in_flight)
            if not writes:
                continue
            entry, last = self._tracker.entry(path), writes[-1]
            state = entry.state if entry and not entry.reason else None
            if path in scanned or (state and path not in newly_covered):
                change = scanned.pop(path, None) or FileChange(logged(path), state, state)
                now = in_flight.before if in_flight else effects.version_at(path)
                is_current = last.status == "open" or matches(last.after, now)
                covered.append((path, change, is_current))
                if is_current and last.after and change.after and change.after.blob:
                    self._blob_of[last.after.key] = change.after.blob
            else:
                if last.status == "open":
                    self.carried.append(writes.pop())
                private[path] = writes
        chains = [[Step(self._default, change)] for change in scanned.values()]
        chains += (self._covered_steps(*each)[::-1] for each in covered)
        chains += (steps[::-1] for steps in self._private_steps(private))
        return [chain for chain in chains if chain]

    def _covered_steps(self, path: str, change: FileChange, is_current: bool) -> list[Step]:
        writes = self._recorder.pending.by_path[path]
        first, last = writes[0], writes[-1]
        file = self._recorder.effects.open_files.by_path.get(path)
        points: list[tuple[Author, FileState | None]] = []
        for index, write in enumerate(writes):
            if not index or write.before != writes[index - 1].after:
                state = self._logged_state(write.before)
                if index or state is not _UNKNOWN:
                    points.append((self._default, state))
            author = self._author(write)
            if write.status == "open" and file and file.is_shared:
                author = author._replace(cause="shared")
            is_final = write is last and is_current
            points.append((author, change.after if is_final else self._logged_state(write.after)))
        points.append((self._default, change.after))
        if last.status == "open":
            self._carry_open(path, last, change.after)
        mtimes = None
        if self._tracker.is_output(path):
            mtimes = _mtime(first.before), _mtime(self._recorder.effects.version_at(path))
        return [
            Step(author, FileChange(change.path, before, after), mtimes=mtimes)
            for author, before, after in _merged(change.before, points)
        ]

    def _carry_open(self, path: str, write: Write, state: FileState | None) -> None:
        """Go on with a write from what the scan found, since the file is still open."""
        before, saver = self._recorder.effects.version_at(path), self._recorder.saver
        if before and state:
            # It may have changed since the scan, and must be described as the log has it.
            mode = stat.S_IFMT(before.mode) | (state.mode or 0)
            before = replace(before, mode=mode, key=saver.new_key(), blob=state.blob or "")
        after = Version(stat.S_IFREG, saver.new_key())
        self.carried.append(
            Write(write.owner, write.path, before if state else None, after, "open")
        )

    def _private_steps(self, private: dict[str, list[Write]]) -> Iterator[list[Step]]:
        # Caches are not restored. Only the creation of one is noted, so that undo removes it.
        caches = CacheFolders(self._recorder.paths.prefix)
        earlier_caches = self._recorder.effects.caches.found  # Some may have been deleted since.
        changed = {}
        for path, writes in private.items():
            writes = [write for write in writes if write.before != write.after]
            if writes and not caches.holding(path):
                above = folders_above(path if writes[0].before is None else f"{path}/")
                if not earlier_caches or earlier_caches.isdisjoint(above):
                    changed[path] = writes
        changed = self._databases_of_changed_logs() | changed
        roots: dict[str, str] = {}  # By folder.
        for path, writes in changed.items():
            if (folder := path.rpartition("/")[0]) not in roots:
                above = (each for each in folders_above(path) if self._is_private(each, changed))
                roots[folder] = min(above, key=len, default="")
            self._roots[logged(path)] = logged(roots[folder] or path)
            yield [
                Step(self._author(write), self._private_change(path, write), is_private=True)
                for write in writes
            ]

    def _databases_of_changed_logs(self) -> dict[str, list[Write]]:
        """Return the SQLite databases that were opened, and changed only in their write-ahead log.

        A log only fits its database as it was, so the database is backed up with it.
        """
        by_path, found = self._recorder.pending.by_path, {}
        for log in (path for path in by_path if path.endswith("-wal")):
            writes = by_path.get(database := log.removesuffix("-wal"))
            is_unchanged = writes and all(matches(each.before, each.after) for each in writes)
            if writes and is_unchanged and any(each.before != each.after for each in by_path[log]):
                found[database] = [replace(writes[0], after=writes[0].before)]
        return found

    def _is_private(self, folder: str, changed: dict[str, list[Write]]) -> bool:
        return folder in changed or bool((entry := self._tracker.entry(folder)) and entry.reason)

    def _private_change(self, path: str, write: Write) -> FileChange:
        ends: list[FileState | None] = []
        for end in (write.before, write.after):
            if end and end.has_content:
                blob = end.blob or self._blob_of.get(end.key)
                mode = stat.S_IMODE(end.mode)
                ends.append(BackupState(blob, mode, None, end.key, end.size, end.mtime_ns))
                self.needed_keys.add(end.key)
            else:
                ends.append(self._logged_state(end))
        return FileChange(logged(path), ends[0], ends[1])

    def _logged_state(self, version: Version | None) -> FileState | None:
        if version is None:
            return None
        mode = stat.S_IMODE(version.mode)
        if stat.S_ISDIR(version.mode):
            return FileState(mode=mode)
        if stat.S_ISLNK(version.mode):
            return FileState(link=logged(version.key))
        if not stat.S_ISREG(version.mode):
            return None
        blob = version.blob or self._blob_of.get(version.key)
        copy = self._recorder.store.path(version.key)
        if not blob and version.size <= READ_BYTES_MAX and os.path.isfile(copy):
            blob = self._blob_of[version.key] = self._blobs.put_file(copy)
        return FileState(blob, mode) if blob else _UNKNOWN

    def _author(self, write: Write) -> Author:
        author = self._author_of(write.owner)
        return author._replace(cause="shared") if write.status == "shared" else author

    def _head_moves(self, before: GitHead, now: GitHead) -> Iterator[tuple[Author, GitHead]]:
        moves = self._recorder.pending.head_moves
        # Only a command that is being waited for can be blamed for a move that was not recorded.
        default = self._default if self._default.cause == "observed" else USER
        points = []
        for move, following in zip(moves, [*(m.before for m in moves[1:]), now], strict=False):
            if following != move.before:  # Otherwise the rename failed.
                points += [(default, move.before), (self._author_of(move.owner), move.after)]
        for author, _, after in _merged(before, [*points, (default, now)]):
            yield author, after

    def _checkpoint(self, author: Author, steps: list[Step], git: GitHead) -> ev.Checkpoint:
        steps.sort(key=lambda step: step.change.path)
        backup = None
        if private := [step.change for step in steps if step.is_private]:
            index = self._recorder.store.write_index(self._recorder.paths.prefix, private)
            roots = (self._roots[change.path] for change in private)
            backup = Backup(index, count_roots(self._recorder.paths.prefix, roots))
        return ev.Checkpoint(
            cause=author.cause,
            call_id=author.call_id,
            job=author.job,
            changes=tuple(step.change for step in steps if not step.is_private),
            backup=backup,
            mtimes={s.change.path: s.mtimes for s in steps if s.mtimes and author.call_id},
            git=git,
        )


def _merged(start: State, points: list[tuple[Author, State]]) -> list[tuple[Author, State, State]]:
    """Turn a series of states, each with the author who left it, into changes.

    A change to an unknown state is joined with the next. If one of the two is the user's, the two
    authors' parts cannot be told apart.
    """
    changes: list[tuple[Author, State, State]] = []
    earlier: Author | None = None
    for author, state in points:
        if earlier and (earlier.call_id is None) != (author.call_id is None):
            author = (author if author.call_id else earlier)._replace(cause="shared")
        elif earlier and earlier.cause == "shared":
            author = earlier
        earlier = author if state is _UNKNOWN else None
        if earlier or state == start:
            continue
        before = changes.pop()[1] if changes and changes[-1][0] == author else start
        if before != state:
            changes.append((author, before, state))
        start = state
    return changes


def _last_author(made: list[ev.Checkpoint]) -> Author | None:
    return Author(made[-1].cause, made[-1].call_id, made[-1].job) if made else None


def _mtime(version: Version | None) -> int:
    return version.mtime_ns if version else 0
