"""Follow who wrote each line of a file from version to version, for `blame` and the page."""

import codecs
from dataclasses import dataclass
from typing import Generic, TypeVar

from refold.sandbox.checkpoints.merge import matching_lines
from refold.sandbox.checkpoints.unified_diff import Contents

File = TypeVar("File")
Owner = TypeVar("Owner")
_Removed = dict[bytes, Owner | None]  # The last owner of each line that has been removed.


@dataclass(frozen=True)
class Version(Generic[Owner]):
    blob: str | None
    lines: list[bytes]
    owners: list[Owner | None]


def split_lines(content: bytes) -> list[bytes]:
    """Split into lines, ignoring a BOM and the kind of line ending."""
    lines = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").split(b"\n")
    return lines if lines[-1] else lines[:-1]


class Authorship(Generic[File, Owner]):
    """Tracks the author of each line from version to version. None means the user."""

    def __init__(self, blobs: Contents) -> None:
        self._blobs = blobs
        self._latest: dict[File, Version[Owner]] = {}
        self._seen: dict[str | None, list[Owner | None]] = {}
        self._seen_since_rollback: set[str | None] = set()
        self._removed: _Removed[Owner] = {}

    def latest(self, file: File) -> Version[Owner]:
        """Return the file's version after the last write to it."""
        return self._latest.get(file, Version(None, [], []))

    def found(
        self, file: File, blob: str | None, lines: list[bytes] | None = None
    ) -> Version[Owner]:
        """Return the file's version after any edits by the user. This changes nothing."""
        return self._found(file, blob, lines, {})

    def play(
        self,
        file: File,
        source: File,
        before: str | None,
        after: str | None,
        origin: Owner | None,
        merged: File | None = None,
    ) -> Version[Owner]:
        """Apply a write. `source` differs from `file` in a move, and a rollback has no origin.

        If the write merges the file `merged`, new lines keep the authors that they have there.
        Returns the version that the write replaced.
        """
        old, lines = self._found(source, before, None, self._removed), self._lines(after)
        self._remember(old)
        seen = self._seen.get(after)
        if origin is None:  # A rollback only restores lines, so they keep their authors.
            added = list(seen or map(self._removed.get, lines))
            self._seen_since_rollback.clear()
        elif merged is not None:
            added = _carry_over(self.latest(merged), lines, [None] * len(lines), self._removed)
        elif seen and after in self._seen_since_rollback:
            # After `git stash pop`, the user's lines are still the user's.
            added = [None if owner is None else origin for owner in seen]
        else:
            added = [origin] * len(lines)
        self._latest[file] = Version(after, lines, _carry_over(old, lines, added, self._removed))
        self._remember(self._latest[file])
        return old

    def _found(
        self, file: File, blob: str | None, lines: list[bytes] | None, removed: _Removed[Owner]
    ) -> Version[Owner]:
        latest = self.latest(file)
        if blob == latest.blob:
            return latest
        lines = self._lines(blob) if lines is None else lines
        if blob in self._seen_since_rollback:  # For example, after switching git branches.
            return Version(blob, lines, self._seen[blob])
        return Version(blob, lines, _carry_over(latest, lines, [None] * len(lines), removed))

    def _remember(self, version: Version[Owner]) -> None:
        self._seen[version.blob] = version.owners
        self._seen_since_rollback.add(version.blob)

    def _lines(self, blob: str | None) -> list[bytes]:
        return split_lines(self._blobs[blob]) if blob else []


def _carry_over(
    old: Version[Owner], lines: list[bytes], owners: list[Owner | None], removed: _Removed[Owner]
) -> list[Owner | None]:
    """Give unchanged lines their old owners. Other lines keep the entry in `owners`."""
    gone = set(range(len(old.lines)))
    for at_old, at_new in matching_lines(old.lines, lines):
        owners[at_new] = old.owners[at_old]
        gone.remove(at_old)
    removed |= {old.lines[at]: old.owners[at] for at in gone}
    return owners
