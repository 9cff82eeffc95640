"""What happened to a path after the changes that are being reverted: moves, edits and reverts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice, product
from pathlib import Path
from posixpath import basename, commonprefix
from typing import NamedTuple

from msgspec.structs import replace

from refold.events.errors import RefoldError
from refold.events.files import FileChange, shown_path
from refold.events.state import Applied, State
from refold.events.store.blobs import BlobStore
from refold.runtime.history.file_plan import Step
from refold.runtime.history.moves import Deletions
from refold.runtime.history.net_diff import blob_of
from refold.runtime.history.origin import Origin, origins
from refold.runtime.history.rollback import Dependent
from refold.sandbox.checkpoints.restore import Conflict
from refold.sandbox.checkpoints.state_merge import Clash, StateMerger
from refold.sandbox.files.states import read_state

_EXPLAINED_MAX = 100  # Each explanation takes a few merges.
_MOVE_CANDIDATES_MAX, _EQUAL_MAX = 10, 200

_NewFiles = dict[tuple[str, str], list[FileChange]]


class _Edit(NamedTuple):
    by: Applied | None  # None is the user.
    change: FileChange


def reverted_paths(state: State) -> dict[int, dict[str, int]]:
    """Return the reverted paths of each checkpoint, each with the event number of its revert."""
    found: dict[int, dict[str, int]] = defaultdict(dict)
    for applied in reversed(state.files.applied):
        if applied.reverted:
            seq = applied.checkpoint.seq
            # A revert that has itself been reverted no longer counts.
            paths = {c.path: seq for c in applied.checkpoint.changes if c.path not in found[seq]}
            for checkpoint in applied.reverted.checkpoints:
                found[checkpoint] |= paths
    return {seq: paths for seq, paths in found.items() if paths}


def _index_new_files(changes: Sequence[FileChange]) -> _NewFiles:
    """Return the created files by name and blob. An empty string stands for any."""
    index: _NewFiles = {}
    for change in changes:
        if change.before is None and (blob := blob_of(change.after)):
            for key in product((basename(change.path), ""), (blob, "")):
                index.setdefault(key, []).append(change)
    return index


class LaterWork:
    """The rest of the current branch, as seen from the `selected` checkpoints."""

    def __init__(
        self, state: State, workspace: Path, blobs: BlobStore, selected: Sequence[Applied]
    ) -> None:
        self._state, self._workspace, self._blobs = state, workspace, blobs
        self._selected = {applied.checkpoint.seq for applied in selected}
        self._own: dict[str, list[FileChange]] = {}
        self._later: dict[str, list[_Edit]] = defaultdict(list)  # After a path's last own change.
        for applied in state.files.applied:
            for change in applied.checkpoint.changes:
                if applied.checkpoint.seq in self._selected:
                    self._own.setdefault(change.path, []).append(change)
                    self._later[change.path] = []
                elif applied.checkpoint.cause != "uncertain":
                    self._later[change.path].append(_Edit(applied, change))
        self._new_files: dict[int, _NewFiles] = {}  # By checkpoint.
        self._histories: dict[str, list[_Edit]] = {}

    def at_current_path(self, change: FileChange) -> FileChange:
        """Return an edit under the name that the agent has since given its file."""
        if all(blob_of(c.before) and blob_of(c.after) for c in self._own[change.path]):
            return replace(change, path=self._current_path(change.path))
        return change

    @property
    def moved_away(self) -> Iterator[Conflict]:
        """The selected new files that the agent has since moved."""
        for path, changes in self._own.items():
            if changes[0].before is None and (now := self._current_path(path)) != path:
                yield Conflict(path, f"it has been moved to {shown_path(now)} since")

    def explain(
        self, conflicts: Sequence[Conflict], steps: Sequence[Step]
    ) -> tuple[tuple[Conflict, ...], tuple[Dependent, ...]]:
        """Return the conflicts, each with who caused it, and the calls that are in the way."""
        reversals = defaultdict(list)
        for step in steps if conflicts else ():
            for change in step.directed(step.event.changes):
                reversals[change.path].append(change)
        first_names = {self._current_path(path): path for path in self._own} if conflicts else {}
        explained, dependents = list(conflicts), list[Dependent]()
        for at, conflict in enumerate(conflicts[:_EXPLAINED_MAX]):
            path = conflict.path if conflict.path in self._own else first_names.get(conflict.path)
            with suppress(RefoldError):  # It cannot be read, as the conflict says already.
                if path and (authors := self._in_the_way(path, reversals[conflict.path])):
                    reason = f"{conflict.reason} (by {self._named(authors)})"
                    explained[at] = Conflict(conflict.path, reason)
                    calls = (self._origin(each) for each in authors if each)
                    dependents += (Dependent(conflict.path, c.turn, c.seq, c.prompt) for c in calls)
        return tuple(explained), tuple(dict.fromkeys(dependents))

    def with_author(self, left: Conflict) -> Conflict:
        """Name the later turns that also changed an ignored folder or a large file."""
        first = min(self._selected, default=0)
        authors: list[Applied | None] = [
            applied
            for applied in self._state.files.applied
            if (checkpoint := applied.checkpoint).seq > first
            and checkpoint.seq not in self._selected
            and checkpoint.backup
            and left.path in checkpoint.backup.paths
        ]
        also = f"; {self._named(authors)} also changed it" if authors else ""
        return Conflict(left.path, left.reason + also)

    def _current_path(self, path: str) -> str:
        history = self._history(path)
        return history[-1].change.path if history else path

    def _history(self, path: str) -> list[_Edit]:
        """Return the agent's later changes to a file, following it when it is moved."""
        if path not in self._histories:
            history, pending = [], self._later[path][::-1]
            while pending:
                by, change = pending.pop()
                if by and (arrival := self._arrival(by, change)):
                    change, seq = replace(arrival, before=change.before), by.checkpoint.seq
                    edits = reversed(self._later[arrival.path])
                    pending = [each for each in edits if each.by and each.by.checkpoint.seq > seq]
                history.append(_Edit(by, change))
            self._histories[path] = history
        return self._histories[path]

    def _arrival(self, by: Applied, deletion: FileChange) -> FileChange | None:
        """Return the new file that a deleted one was moved to, if any."""
        if deletion.after or not (blob := blob_of(deletion.before)):
            return None
        if (seq := by.checkpoint.seq) not in self._new_files:
            self._new_files[seq] = _index_new_files(by.checkpoint.changes)
        index, name = self._new_files[seq], basename(deletion.path)
        if len(equal := index.get((name, blob), ())) > 1:
            # Equal files of a moved folder differ only in the folders above them.
            path = deletion.path[::-1]
            return max(equal[:_EQUAL_MAX], key=lambda c: len(commonprefix([path, c.path[::-1]])))
        likely = (index.get(key, ()) for key in ((name, blob), ("", blob), (name, ""), ("", "")))
        candidates = islice(chain.from_iterable(likely), _MOVE_CANDIDATES_MAX)
        return next(filter(Deletions([deletion], self._blobs).source_of, candidates), None)

    def _in_the_way(self, path: str, reversal: list[FileChange]) -> list[Applied | None]:
        """Return the authors of the later changes that cannot be kept without the selected ones."""
        merger = StateMerger(lambda path, digest: self._blobs[digest])
        edits, state = [], self._own[path][-1].after
        now = read_state(self._workspace, self._current_path(path), merger.hold)
        for by, change in (*self._history(path), _Edit(None, FileChange(path, now, now))):
            edits += [_Edit(None, FileChange(path, state, change.before)), _Edit(by, change)]
            state = change.after
        edits = [edit for edit in edits if edit.change.before != edit.change.after or edit.by]
        # Find the last version that could be reverted, and redo the rest on top of the result.
        for start in reversed(range(len(edits) + 1)):
            with suppress(Clash):
                version = edits[start].change.before if edits[start:] else now
                without = merger.apply(path, reversal, version)
                if edits[start:] or self._current_path(path) == path:
                    break
        else:
            return [None]  # Someone changed it between two of the selected changes.
        authors: list[Applied | None] = []
        done = reverted_paths(self._state)
        for by, change in edits[start:]:
            merger.winner = None
            try:
                without = merger.apply(path, [change], without)
                authors = authors or [by]
            except Clash:
                merger.winner = "change"
                without = merger.apply(path, [change], without)
                authors.append(by)
        lasting = [by for by in authors if not by or path not in done.get(by.checkpoint.seq, ())]
        return [by for by in lasting if not (by and by.reverted)] or lasting or authors

    def _named(self, authors: Sequence[Applied | None]) -> str:
        own_turns = {len(a.prompts) for a in self._state.files.applied if self._is_selected(a)}
        names = []
        for author in authors:
            origin = author and self._origin(author)
            if not origin:
                names.append("you")
            elif author and author.reverted:
                names.append(f"the revert at event {origin.seq}")
            elif origin.tool == "adopt":
                names.append(f"the work that was merged at event {origin.seq}")
            elif origin.turn in own_turns:
                names.append(f"the call at event {origin.seq} in turn {origin.turn}")
            else:
                names.append(f"turn {origin.turn}")
        return " and ".join(dict.fromkeys(names))

    def _is_selected(self, applied: Applied) -> bool:
        return applied.checkpoint.seq in self._selected

    def _origin(self, applied: Applied) -> Origin:
        return self._origins[applied.checkpoint.seq]

    @cached_property
    def _origins(self) -> dict[int, Origin]:
        return origins(self._state)
