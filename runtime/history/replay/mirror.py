"""Keep a temporary copy in step with the files that a recording describes."""

import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.files import FileChange, FileState, decode_path
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import Inventory, read_inventory
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.scratch_copy import ScratchCopy
from refold.sandbox.checkpoints.unified_diff import file_diff
from refold.sandbox.copies.path_mapper import PathMapper, map_file
from refold.sandbox.files.cache_folders import CacheFolders, folders_above
from refold.sandbox.files.states import locate

_NamesWorkspace = ev.SessionStarted | ev.SessionResumed | ev.Forked | ev.Imported


class Mirror:
    """Follows a recording's checkpoints, and brings the copy to the same state on request.

    What commands build in ignored folders stays between calls, as it did in the session.
    """

    def __init__(self, scratch: ScratchCopy, recording: Recording, blobs: BlobStore) -> None:
        self._scratch, self._copy, self._recorded_blobs = scratch, scratch.copy, blobs
        self._inventory = Inventory({}, {}, {})
        self._stale: set[str] = set()  # Paths at which the copy may not match the inventory.
        self._is_built = False
        self.missing: set[str] = set()  # Paths that the session had and the copy lacks.
        self.paths = _path_mapper(recording, scratch.copy.folder)

    def follow(self, checkpoint: ev.Checkpoint) -> None:
        """Apply a recorded checkpoint to the inventory. The copy changes at the next `sync`."""
        if checkpoint.manifest:
            self._stale.update(self._inventory.files)
            self._inventory = read_inventory(checkpoint.manifest, (), self._recorded_blobs)
            self._stale.update(self._inventory.files)
        for record in checkpoint.records:
            self._inventory.apply(record)
            self._stale.add(record.path)
        if checkpoint.call_id is None:
            paths = (each.path for each in checkpoint.uncovered if each.reason != "refold's own")
            self.missing.update(path for path in paths if not self._copy.is_linked(path))

    async def sync(self) -> None:
        """Make the copy match the recording, so that one difference does not cause others."""
        paths, self._stale = sorted(filter(self._is_known, self._stale)), set()
        with self._copy.blobs.batch() as put:
            files = {path: self._for_copy(path, put) for path in paths}
        if self._is_built:
            self._copy.restore(files)
        else:
            await self._scratch.sync_to({path: state for path, state in files.items() if state})
            self._is_built = True
            self._add_hidden_paths()

    def _add_hidden_paths(self) -> None:
        """Put an empty file or folder at each hidden path, whose content is not in the log."""
        for path, reason in self._inventory.uncovered.items():
            if reason == "hidden":
                with suppress(OSError, RefoldError):
                    place = locate(self._copy.folder, path)
                    original = Path(self.paths.to_project(str(place)))
                    place.mkdir() if original.is_dir() else place.touch(exist_ok=False)

    def differences(self, paths: Iterable[str]) -> dict[str, bytes]:
        """Return a patch from the recorded file to the copy's, for each path that differs."""
        caches = CacheFolders(str(self._copy.folder))
        known = {p for p in paths if self._is_known(p) and not self._in_cache(p, caches)}
        self._stale |= known
        changes = self._copy.changes(since=self._inventory.files, among=known)
        return {change.path: patch for change in changes if (patch := self._diff(change))}

    def _in_cache(self, path: str, caches: CacheFolders) -> bool:
        """Return whether a path is in a cache, then or now. A cache is never the same twice."""
        tags = (f"{folder}/CACHEDIR.TAG" for folder in folders_above(path))
        return bool(caches.holding(path)) or any(tag in self._inventory.files for tag in tags)

    def _is_known(self, path: str) -> bool:
        """Return whether the recording says what is at `path`, even if that is nothing."""
        if self._copy.is_linked(path):
            return False
        if state := self._inventory.files.get(path):
            if state.blob and state.blob not in self._recorded_blobs:
                self.missing.add(path)  # An export left it out.
                return False
            return True
        parents = map(str, PurePosixPath(path).parents)
        return self._inventory.uncovered.keys().isdisjoint((path, *parents))

    def _for_copy(self, path: str, put: Callable[[bytes], str]) -> FileState | None:
        state = self._inventory.files.get(path)
        if state and state.mode:  # Drop setuid and setgid: the log may come from someone else.
            state = replace(state, mode=state.mode & 0o777)
        return state and map_file(state, self.paths.to_copy, self._recorded_blobs, put)

    def _diff(self, change: FileChange) -> bytes:
        contents: dict[str, bytes] = {}

        def put(content: bytes) -> str:
            contents[name := str(len(contents))] = content
            return name

        normalize = partial(map_file, convert=self.paths.to_project, put=put, binary=True)
        before = change.before and normalize(change.before, blobs=self._recorded_blobs)
        after = change.after and normalize(change.after, blobs=self._copy.blobs)
        return file_diff(FileChange(change.path, before, after), contents, binary=False)


def _path_mapper(recording: Recording, folder: Path) -> PathMapper:
    """Map every folder in which the session has worked to `folder`."""
    events = (event for event in recording.events if isinstance(event, _NamesWorkspace))
    first, *later = (Path(decode_path(event.workspace)) for event in events)
    # The new path goes into shell commands that may not quote it, so it must need no quotes.
    plain = folder
    if shlex.quote(str(folder)) != str(folder):
        plain = folder.with_name("project")
        plain.symlink_to(folder)
    return PathMapper(first, plain, aliases={*later, folder} - {first})
