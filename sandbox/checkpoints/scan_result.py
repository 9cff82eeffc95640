"""Collects what a scan finds, as the records that a checkpoint logs."""

from refold.events.files import Covered, FileChange, FileState, Reason, Uncovered
from refold.sandbox.checkpoints.move_detection import MoveDetector
from refold.sandbox.checkpoints.tree import FileEntry, logged


class ScanResult:
    def __init__(self) -> None:
        self._changes: dict[str, tuple[FileState | None, FileState | None]] = {}
        self._uncovered: dict[str, Reason] = {}
        self.touched: dict[str, Reason] = {}  # Uncovered paths that were seen to change.
        self._covered: dict[str, FileState | None] = {}
        self._arrivals = MoveDetector()

    def note(
        self, path: str, old: FileEntry | None, new: FileEntry, *, touched: bool = False
    ) -> None:
        """Record a path's old and new entries.

        `old` is None if nothing was known about the path, which is not the same as `ABSENT`.
        """
        self._arrivals.note(path, old, new)
        if old is None or old.reason:
            # Without an old state there is no change to report, only newly covered paths.
            if old and old.reason and touched:
                self.touched[path] = old.reason
            if not new.reason:
                self._covered[path] = new.state
        elif new.mode or not new.reason:
            self.changed(path, old.state, new.state)
        if new.reason and (old is None or old.reason != new.reason):
            self._uncovered[path] = new.reason
            self._covered.pop(path, None)

    def changed(self, path: str, before: FileState | None, after: FileState | None) -> None:
        if path in self._covered:
            self._covered[path] = after
        elif path:
            self._changes[path] = (self._changes.get(path, (before,))[0], after)

    def keep_moved_in(self, workspace: str, since_ns: int) -> None:
        """Stop reporting moved-in files as created, so that no undo deletes them."""
        for path in self._arrivals.older_than(workspace, since_ns):
            if path in self._changes and self._changes[path][0] is None:
                self._uncovered[path] = "moved in"
                self._covered[path] = self._changes.pop(path)[1]

    def changes(self) -> tuple[FileChange, ...]:
        return tuple(
            FileChange(logged(path), before, after)
            for path, (before, after) in sorted(self._changes.items())
            if before != after
        )

    def uncovered(self) -> tuple[Uncovered, ...]:
        found = sorted((self.touched | self._uncovered).items())
        return tuple(Uncovered(logged(path), why) for path, why in found)

    def covered(self) -> tuple[Covered, ...]:
        return tuple(Covered(logged(path), state) for path, state in sorted(self._covered.items()))
