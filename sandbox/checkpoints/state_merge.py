"""Applies logged changes to a path that has changed since, in memory."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from refold.events.files import FileChange, FileState
from refold.events.store.blobs import digest_of
from refold.sandbox.files.states import is_folder, mode_of

T = TypeVar("T")


class Clash(Exception):
    """The change cannot be applied. The message says why."""


class StateMerger:
    """`read` returns a blob, given the path that it belongs to and its digest.

    `winner` says who wins a conflict: the change, or what is there. By default it raises Clash.
    """

    def __init__(
        self,
        read: Callable[[str, str], bytes],
        winner: Literal["change", "current"] | None = None,
    ) -> None:
        self._read, self.winner = read, winner
        self._held: dict[str, bytes] = {}

    def hold(self, content: bytes) -> str:
        """Keep content that is not in the store, and return its digest."""
        self._held[digest := digest_of(content)] = content
        return digest

    def content(self, path: str, digest: str) -> bytes:
        """Return a blob, which may be the result of a merge."""
        return self._held[digest] if digest in self._held else self._read(path, digest)

    def apply(
        self, path: str, changes: Sequence[FileChange], state: FileState | None
    ) -> FileState | None:
        """Return `state` with the changes applied in order."""
        runs = runs_of((change.before, change.after) for change in changes)
        try:
            return self._follow(path, runs, state)
        except Clash:
            # Changes that cancel out, such as a turn and its revert, conflict with nothing.
            if len(runs) > 1:
                with suppress(Clash):
                    start = runs[0][0]
                    net = runs_of([(start, self._follow(path, runs, start))])
                    return self._follow(path, net, state)
            raise

    def _follow(
        self, path: str, runs: list[list[FileState | None]], state: FileState | None
    ) -> FileState | None:
        for run in runs:
            state = run[-1] if state in run else self._merge(path, run[0], state, run[-1])
        return state

    def _merge(
        self, path: str, base: FileState | None, ours: FileState | None, theirs: FileState | None
    ) -> FileState | None:
        """Apply the change from `base` to `theirs` to `ours`, which is the current state."""
        if is_folder(ours) and is_folder(theirs):
            return theirs if self.winner == "change" else ours
        if is_folder(ours) and is_folder(base):
            return theirs  # Only its mode has changed, and its contents are merged separately.
        if ours is None and is_folder(base) and is_folder(theirs):
            return None
        if base and base.blob and ours and ours.blob and theirs and theirs.blob:
            blob = self._merge_contents(path, base.blob, ours.blob, theirs.blob)
            # Each bit that the step flips takes the step's value.
            flipped = mode_of(base) ^ mode_of(theirs)
            return FileState(blob, (mode_of(ours) & ~flipped) | (mode_of(theirs) & flipped))
        if self.winner:
            return theirs if self.winner == "change" else ours
        if base is None and ours and theirs and ours.blob and ours.blob == theirs.blob:
            return ours
        if ours is None:
            raise Clash("it has been deleted since")
        if base is None:
            raise Clash("something else has been put there since")
        raise Clash("it has changed since, and would be " + ("replaced" if theirs else "deleted"))

    def _merge_contents(self, path: str, base: str, ours: str, theirs: str) -> str:
        if theirs in (base, ours):
            return ours
        if ours == base:
            return theirs
        from refold.sandbox.checkpoints.merge import merge

        if self.winner == "current":  # The last version wins a forced merge.
            ours, theirs = theirs, ours
        versions = [self.content(path, digest) for digest in (base, ours, theirs)]
        if any(b"\0" in version for version in versions):
            if self.winner:
                return theirs
            raise Clash("it is a binary file and has changed since")
        merged = merge(*versions, force=bool(self.winner))
        if merged is None:
            raise Clash("the same lines have changed since")
        return self.hold(merged)


def runs_of(changes: Iterable[tuple[T, T]]) -> list[list[T]]:
    """Return the states that a value goes through, cut wherever someone else changed it.

    Runs that end where they began are left out.
    """
    runs: list[list[T]] = []
    for before, after in changes:
        if not runs or runs[-1][-1] != before:
            runs.append([before])
        runs[-1].append(after)
    return [run for run in runs if run[0] != run[-1]]
