"""Telling where a new file came from: the log has a move as one deletion and one creation."""

from collections.abc import Iterable
from posixpath import basename

from refold.events.files import FileChange, FileState
from refold.sandbox.checkpoints.unified_diff import Contents

_COMPARED_MAX = 50
_SHARED_MIN = 0.5  # Of the lines of the longer version.


def blob_of(state: FileState | None) -> str | None:
    return state.blob if state else None


def moved_from(
    change: FileChange, beside: Iterable[FileChange], blobs: Contents
) -> FileChange | None:
    """The deletion, among the same call's changes, whose file this one is, edited or not."""
    if not (blob := blob_of(change.after)):
        return None
    deleted = [other for other in beside if not other.after]
    # Namesakes go first.
    deleted.sort(key=lambda other: basename(other.path) != basename(change.path))
    gone = [(old, other) for other in deleted if (old := blob_of(other.before))]
    unedited = next((other for old, other in gone if old == blob), None)
    if unedited or change.before or not gone:
        return unedited
    lines = _distinct_lines(blobs[blob])

    def shared(old: str) -> float:
        old_lines = _distinct_lines(blobs[old])
        return len(lines & old_lines) / max(len(lines), len(old_lines), 1)

    scored = [(shared(old), other) for old, other in gone[:_COMPARED_MAX]]
    share, closest = max(scored, key=lambda found: found[0])
    return closest if share >= _SHARED_MIN else None


def _distinct_lines(content: bytes) -> set[bytes]:
    return set(map(bytes.strip, content.splitlines())) - {b""}
