"""Compute the agent's net changes, leaving out the user's edits."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from refold.events.errors import UsageError
from refold.events.files import FileChange, FileState, Uncovered
from refold.events.state import Applied, State
from refold.events.store.blobs import BlobStore, digest_of
from refold.runtime.history.moves import Deletions
from refold.sandbox.checkpoints.merge import merge
from refold.sandbox.checkpoints.unified_diff import Contents, is_binary


class Net(Struct, frozen=True):
    changes: list[FileChange]  # Relative to each path as the agent first found it.
    contents: Contents  # The blob store, plus the versions that merging produced.
    mixed: list[str]  # Paths where the agent built on the user's edits, so the diff has some.
    uncertain: list[str]  # Left out, because either the agent or the user changed them.
    uncovered: list[Uncovered]  # Changed, but never stored.


def applied_in(state: State, turn: int | None) -> list[Applied]:
    """Return the agent's checkpoints on the current branch, or in one of its turns."""
    if turn is None:
        return list(state.files.applied)
    prompts = list(state.conversation.prompts)
    if not 1 <= turn <= len(prompts):
        raise UsageError(f"there is no turn {turn}: this branch has {len(prompts)}")
    return [a for a in state.files.applied if a.prompts and a.prompts.last is prompts[turn - 1]]


def net_changes(applied: Sequence[Applied], blobs: BlobStore, wanted: Callable[[str], bool]) -> Net:
    """Combine checkpoints into one change for each wanted path."""
    total = _Total(blobs)
    uncertain: set[str] = set()
    uncovered: dict[str, Uncovered] = {}
    for checkpoint in (each.checkpoint for each in applied):
        uncovered |= {gap.path: gap for gap in checkpoint.uncovered}
        if checkpoint.may_be_the_users:
            uncertain.update(change.path for change in checkpoint.changes)
        else:
            total.add(checkpoint.changes)
    changes = [
        FileChange(path, first, total.last[path])
        for path, first in sorted(total.first.items())
        if first != total.last[path] and wanted(path)
    ]
    return Net(
        changes=changes,
        contents=total,
        mixed=[change.path for change in changes if change.path in total.mixed],
        uncertain=sorted(filter(wanted, uncertain)),
        uncovered=[
            gap
            for path, gap in sorted(uncovered.items())
            if wanted(path) and gap.reason not in ("git's own", "refold's own")
        ],
    )


class _Total:
    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._merged: dict[str, bytes] = {}
        self.first: dict[str, FileState | None] = {}
        self.last: dict[str, FileState | None] = {}  # With only the agent's changes.
        self.mixed: set[str] = set()

    def __getitem__(self, digest: str) -> bytes:
        return self._merged[digest] if digest in self._merged else self._blobs[digest]

    def add(self, changes: Sequence[FileChange]) -> None:
        for change in changes:
            self.first.setdefault(change.path, change.before)
            self.last.setdefault(change.path, change.before)
        # The user's edits must not come back in under a file's new name.
        edited = [
            change
            for change in changes
            if not change.after
            and (self.last[change.path] != change.before or change.path in self.mixed)
        ]
        results, deletions = {}, Deletions(edited, self)
        for change in changes:
            source = deletions.source_of(change) or change
            results[change.path] = self._rebase(change, source)
        self.last |= results
        self.mixed -= {path for path, state in results.items() if state is None}

    def _rebase(self, change: FileChange, source: FileChange) -> FileState | None:
        """Apply one change of the agent's to the version that lacks the user's edits."""
        found, ours, left = source.before, self.last[source.path], change.after
        if source.path in self.mixed:
            self.mixed.add(change.path)
        if ours == found or left is None:
            return left
        if not (found and found.blob and ours and ours.blob and left.blob):
            if blob_of(left) or blob_of(ours):
                self.mixed.add(change.path)
            return left
        mode = ours.mode if found.mode == left.mode else left.mode
        return FileState(self._merge(change.path, found.blob, ours.blob, left.blob), mode)

    def _merge(self, path: str, found: str, ours: str, left: str) -> str:
        if found in (ours, left):
            return left if found == ours else ours
        versions = self[found], self[ours], self[left]
        is_text = not any(map(is_binary, versions))
        merged = merge(*versions) if is_text else None
        if merged is None:
            self.mixed.add(path)
            merged = merge(*versions, force=True) if is_text else None
        if merged is None:
            return left
        self._merged[digest := digest_of(merged)] = merged
        return digest


def blob_of(state: FileState | None) -> str | None:
    return state.blob if state else None
