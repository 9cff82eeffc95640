"""Detect moved files. The log records a move as one deletion and one creation."""

from collections.abc import Iterable, Iterator
from itertools import islice

from refold.events.files import FileChange
from refold.sandbox.checkpoints.unified_diff import Contents

_COMPARED_MAX = 50
_SHARED_MIN = 0.5  # The share of the longer version's lines that a moved file must keep.


class Deletions:
    """The files that some changes deleted, indexed so that a move of many files stays cheap."""

    def __init__(self, changes: Iterable[FileChange], blobs: Contents) -> None:
        self._blobs = blobs
        # By blob, where "" stands for any, and by each ending of the path.
        self._index: dict[tuple[str, str], list[tuple[str, FileChange]]] = {}
        for change in changes:
            if not change.after and change.before and (blob := change.before.blob):
                for ending in _endings(change.path):
                    for key in (blob, ending), ("", ending):
                        self._index.setdefault(key, []).append((blob, change))

    def source_of(self, change: FileChange) -> FileChange | None:
        """Return the deletion that `change` was moved from, with or without edits."""
        if not (self._index and change.after and (blob := change.after.blob)):
            return None
        if unedited := next(self._likeliest(change.path, blob), None):
            return unedited[0][1]
        if change.before:
            return None
        lines, sources = _distinct_lines(self._blobs[blob]), {}
        shares: dict[str, float] = {}
        for group in self._likeliest(change.path, ""):
            untried = (each for each in group if each[0] not in shares)
            for old, source in islice(untried, _COMPARED_MAX - len(shares)):
                old_lines = _distinct_lines(self._blobs[old])
                shares[old] = len(lines & old_lines) / max(len(lines), len(old_lines), 1)
                sources[old] = source
            if shares[closest := max(shares, key=shares.__getitem__)] >= _SHARED_MIN:
                return sources[closest]
        return None

    def _likeliest(self, path: str, blob: str) -> Iterator[list[tuple[str, FileChange]]]:
        """Yield ever larger groups of deletions, starting with those whose paths end most alike."""
        return filter(None, (self._index.get((blob, ending)) for ending in _endings(path)))


def _endings(path: str) -> list[str]:
    """Return `a/b/c`, `b/c`, `c` and the empty string."""
    names = path.split("/")
    return ["/".join(names[start:]) for start in range(len(names) + 1)]


def _distinct_lines(content: bytes) -> set[bytes]:
    return set(map(bytes.strip, content.splitlines())) - {b""}
