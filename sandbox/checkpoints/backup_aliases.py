"""Finds the other keys under which a session has known the content of a backup.

A rollback moves a backup into the workspace. If a command or another rollback then takes that file
away again, it is saved under a different key, which may belong to another branch of the session.
"""

from collections import defaultdict
from collections.abc import Iterable

from refold.events.files import FileChange
from refold.events.store.backups import BackupState
from refold.sandbox.files.states import is_same

_Sighting = tuple[str, int, int]  # A path, a size and a time.


class BackupAliases:
    """Two keys name the same content if it was at the same path with the same size and time."""

    def __init__(self, changes: Iterable[FileChange]) -> None:
        self._keys = defaultdict[_Sighting, set[str]](set)
        self._sightings = defaultdict[str, set[_Sighting]](set)
        self._ambiguous: set[_Sighting] = set()
        for change in changes:
            ends = [end for end in (change.before, change.after) if isinstance(end, BackupState)]
            for end in ends:
                sighting = change.path, end.size, end.mtime_ns
                self._keys[sighting].add(end.key)
                self._sightings[end.key].add(sighting)
            # Unpacking an archive can change the content and keep both the size and the time.
            if len({end.key for end in ends}) > 1 and is_same(*ends):
                self._ambiguous.add(sighting)

    def of(self, key: str) -> list[str]:
        found, seen = [key], {key}
        for each in found:
            for sighting in self._sightings[each] - self._ambiguous:
                found += sorted(self._keys[sighting] - seen)
                seen |= self._keys[sighting]
        return found
