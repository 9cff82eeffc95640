"""Keep a folder equal to one set of recorded files after another, whatever commands do to it."""

import os
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path

from refold.events.files import FileState, decode_path, encode_path
from refold.events.store.blobs import BlobStore
from refold.sandbox.checkpoints.tree import join
from refold.sandbox.checkpoints.watch import Watcher
from refold.sandbox.copies.materialize import materialize
from refold.sandbox.files.remove import remove, unlock
from refold.sandbox.files.safe_read import stamp_of

WATCHED_ABOVE = 5000  # Fewer paths are all checked in a few hundredths of a second.
_OLD_MTIME_S = 1_000_000_000
_WATCHES_MAX = 100_000


class FolderSync:
    """Writes only what differs from the last sync, or was changed on the disk since.

    With `watch`, the paths of a large folder are checked only if inotify has seen a write in it.
    With `backdate`, files get a time long ago. `check_cancelled` may raise to stop a sync.
    """

    def __init__(
        self,
        folder: Path,
        blobs: BlobStore,
        *,
        backdate: bool,
        watch: bool,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._folder, self._blobs, self._check_cancelled = folder, blobs, check_cancelled
        self._backdate, self._watch = backdate, watch
        self.files: Mapping[str, FileState] | None = None  # What the last sync asked for.
        self.stamps: dict[str, int] = {}  # Of the files and links that it left.
        self._order: Mapping[str, int] = {}
        self._watcher: Watcher | None = None
        self._watched: set[str] = set()

    def sync(
        self,
        wanted: Mapping[str, FileState],
        order: Mapping[str, int],
        *,
        spared: Set[Path],
        stale: Iterable[str],
    ) -> None:
        """Make the folder hold `wanted`, and nothing else but `spared`. `stale` paths are removed.

        Files are backdated in `order`. The mappings must not change afterwards.
        """
        earlier = self.files or {}
        differing = _differing(wanted, earlier) | _differing(order, self._order)
        touched = self._touched(wanted, differing.union(stale))
        watcher, self._watcher = self._watcher, None  # After a failure, every path is checked.
        folders = None if self.files is None else self._prune(wanted, differing, touched, spared)
        among = wanted.keys() if touched is None else touched & wanted.keys()
        missing = {path: wanted[path] for path in among if path not in self.stamps}
        self.stamps |= materialize(
            missing,
            self._folder,
            self._blobs,
            existing=folders,
            mtime_of=(lambda p: _OLD_MTIME_S + order.get(p, 0)) if self._backdate else None,
            check_cancelled=self._check_cancelled,
        )
        self.files, self._order = wanted, order
        if self._watch and len(wanted) > WATCHED_ABOVE:
            self._watch_folders(watcher, missing if watcher else wanted)

    def stop_watching(self) -> None:
        self._watch = False
        if self._watcher:
            self._watcher.close()

    def _touched(self, wanted: Mapping[str, FileState], paths: set[str]) -> set[str] | None:
        """Return the paths to check so that `paths` can be written, or None if that is all."""
        # After any write, a file may have changed through a hard link, which no event would name.
        if not self._watcher or self._watcher.drain():
            return None
        touched = paths | _folders_above(paths)
        # A folder that is not wanted is removed with all that it holds.
        removed = tuple(
            f"{folder}/"
            for folder in touched & self._watched
            if folder and not ((state := wanted.get(folder)) and state.is_folder)
        )
        self._watched = {each for each in self._watched if not f"{each}/".startswith(removed)}
        return touched.union(
            path for path in (wanted if removed else ()) if path.startswith(removed)
        )

    def _prune(
        self,
        wanted: Mapping[str, FileState],
        differing: Set[str],
        touched: Set[str] | None,
        spared: Set[Path],
    ) -> list[str]:
        """Delete each entry that is not wanted or was changed. Return the folders that remain."""
        stamps = self.stamps
        self.stamps = {} if touched is None else stamps.copy()
        for path in touched or ():
            self.stamps.pop(path, None)
        folders = [""]
        for folder in folders:  # The list grows during the loop.
            unlock(place := f"{self._folder}/{decode_path(folder)}")
            for entry in list(os.scandir(place)):
                path = join(folder, encode_path(entry.name))
                if touched is not None and path not in touched:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    if (state := wanted.get(path)) and state.is_folder:
                        folders.append(path)
                        continue
                elif path not in differing:
                    stamp = stamp_of(entry.stat(follow_symlinks=False))
                    if stamps.get(path) == stamp:
                        self.stamps[path] = stamp
                        continue
                if Path(entry.path) not in spared:
                    remove(Path(entry.path))
        return folders[1:]

    def _watch_folders(self, watcher: Watcher | None, written: Mapping[str, FileState]) -> None:
        watcher = watcher or Watcher(
            os.fspath(self._folder), watches_max=_WATCHES_MAX, file_watches_max=0
        )
        watcher.drain()  # These were our own writes.
        folders = {"", *_folders_above(written), *(p for p, s in written.items() if s.is_folder)}
        try:
            for folder in map(decode_path, folders):
                watcher.watch_folder(folder, os.lstat(f"{self._folder}/{folder}"))
        except PermissionError:
            return
        self._watched |= folders
        # One that is not watched would count as changed, so all paths are checked anyway.
        self._watcher = None if watcher.unwatched else watcher


def _differing(one: Mapping[str, object], other: Mapping[str, object]) -> set[str]:
    changed = {path for path, value in one.items() if other.get(path) != value}
    return changed | (other.keys() - one.keys())


def _folders_above(paths: Iterable[str]) -> set[str]:
    folders, level = set[str](), set(paths)
    while level := {path.rpartition("/")[0] for path in level} - folders:
        folders |= level
    return folders
