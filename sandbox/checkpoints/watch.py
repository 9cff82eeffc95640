"""Use inotify to find the paths of a workspace that may have changed.

A path that cannot be watched is always reported. The kernel queues an event before the write that
causes it returns, so no thread has to listen.
"""

import ctypes
import os
import select
import sys
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from refold.sandbox.files import inotify
from refold.sandbox.kernel import libc

# Closing is the only sign of a write through mmap.
_FILE_EVENTS = inotify.MODIFY | inotify.ATTRIB | inotify.CLOSE_WRITE | inotify.DONT_FOLLOW
_FOLDER_EVENTS = _FILE_EVENTS | inotify.ENTRY_CHANGES | inotify.DELETE_SELF

# The file systems that only this kernel writes to, by statfs type: ext2 to ext4, XFS, Btrfs, tmpfs,
# overlayfs, ZFS, F2FS and bcachefs. NFS, FUSE, 9p and virtiofs do not report remote writes.
_LOCAL_FILE_SYSTEMS = {
    0xEF53,
    0x58465342,
    0x9123683E,
    0x1021994,
    0x794C7630,
    0x2FC12FC1,
    0xF2F52010,
    0xCA451A4E,
}


class Watches(NamedTuple):
    """What one process has added to an inotify instance, for another process to take over."""

    paths: dict[int, tuple[str, ...]]
    unwatched: set[str]
    is_local: dict[int, bool]
    has_every_file: bool


class Watcher:
    """The watches on one workspace. Paths are relative to the workspace, which is ""."""

    def __init__(
        self, workspace: str, watches_max: int, file_watches_max: int, shared: int | None = None
    ) -> None:
        """`shared` is the descriptor that another process's watcher has returned from `share`."""
        self._workspace = workspace
        self._paths: dict[int, tuple[str, ...]] = {}  # One inode can have several names.
        self._is_local: dict[int, bool] = {}
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)
        self._inotify: inotify.Inotify | None = None
        self._watches_max = self._file_watches_max = 0
        self.unwatched = {""}  # These paths must be compared with the disk in every scan.
        self.found_hard_link = False  # Set when a file may have other names that are not watched.
        self._watches_every_file = True
        # The events that may be for the watches of another process, until those are taken over.
        self._held: set[inotify.InotifyEvent] | None = None
        if sys.platform != "linux":
            return
        with suppress(OSError):
            # Other programs, such as the user's editor, share this limit.
            allowance = int(Path("/proc/sys/fs/inotify/max_user_watches").read_bytes())
            self._watches_max = min(watches_max, allowance // 2)
            self._file_watches_max = min(file_watches_max, allowance // 16)
            self._mounts = select.poll()
            mounts = os.open("/proc/self/mountinfo", os.O_RDONLY)
            self._resources.callback(os.close, mounts)
            self._mounts.register(mounts, select.POLLPRI)
            self._inotify = self._resources.enter_context(closing(inotify.Inotify(shared)))

    def watch_folder(self, path: str, status: os.stat_result) -> None:
        """Watch a folder and its entries, or add the folder to `unwatched`."""
        if not self._add(path, status, _FOLDER_EVENTS):
            self.unwatched.add(path)

    def watch_file(self, path: str, status: os.stat_result) -> None:
        """Watch a file itself, if it has hard links or there are watches to spare.

        A folder's watch misses a write that is made through a hard link in another folder.
        """
        count, is_linked = len(self._paths), status.st_nlink > 1
        is_wanted = is_linked or count < self._file_watches_max
        is_watched = is_wanted and self._add(path, status, _FILE_EVENTS)
        self._watches_every_file &= is_watched
        if is_linked:
            is_new_link = not is_watched or len(self._paths) > count
            self.found_hard_link |= is_new_link and not self._watches_every_file
            if not is_watched and path.rpartition("/")[0] not in self.unwatched:
                self.unwatched.add(path)

    @property
    def is_all_local(self) -> bool:
        """Whether all the files' times are known to come from this machine's clock."""
        return bool(self._is_local) and all(self._is_local.values())

    def drain(self) -> set[str]:
        """Return the paths that may have changed since the last call, each with its subtree."""
        paths = self.drain_unwatched()
        if not self._inotify:
            return paths | {""}
        if self._mounts.poll(0):
            self._is_local.clear()
            paths.add("")
        return paths | self._paths_of(self._inotify.read_events())

    def drain_unwatched(self) -> set[str]:
        """Like `drain`, but leave the events in the queue."""
        paths, self.unwatched, self.found_hard_link = self.unwatched, set(), False
        return paths

    def share(self) -> int | None:
        """Return a descriptor with which another process can add watches, if watches work here."""
        if not (self._inotify and self._add("", os.stat(self._workspace), _FOLDER_EVENTS)):
            return None
        self._held = set()
        return self._inotify.fileno()

    @property
    def watches(self) -> Watches:
        return Watches(self._paths, self.unwatched, self._is_local, self._watches_every_file)

    def take_over(self, added: Watches) -> None:
        """Go on with the watches that the other process has added."""
        for watch, names in self._paths.items():
            # Events for this watch have been reported without the names that only it knows.
            others = set(added.paths.get(watch, ())).difference(names)
            self.unwatched |= others
            added.paths[watch] = (*names, *others)
        self._paths = added.paths
        self._is_local |= added.is_local
        self._watches_every_file &= added.has_every_file
        held, self._held = self._held or (), None
        in_order = sorted(held, key=lambda event: event.mask & inotify.IGNORED)
        self.unwatched |= added.unwatched | self._paths_of(in_order)

    def close(self) -> None:
        """Stop watching. After this, `drain` reports the whole workspace."""
        self._inotify = None
        self._resources.close()

    def _paths_of(self, events: Iterable[inotify.InotifyEvent]) -> set[str]:
        paths = set()
        for event in events:
            watch, mask, name = event
            if mask & inotify.Q_OVERFLOW:
                paths.add("")
            if self._held is not None and watch not in self._paths:
                self._held.add(event)
            for path in self._paths.get(watch, ()):
                paths.add(f"{path}/{name}" if path and name else path or name)
            if mask & inotify.IGNORED:
                self._paths.pop(watch, None)
        return paths

    def _add(self, path: str, status: os.stat_result, events: int) -> bool:
        if not self._inotify or len(self._paths) >= self._watches_max:
            return False
        absolute = os.fsencode(f"{self._workspace}/{path}")
        if status.st_dev not in self._is_local:
            statfs = (ctypes.c_ulong * 32)()  # Its first field is the type.
            if libc.statfs(absolute, statfs) < 0:
                return False
            self._is_local[status.st_dev] = statfs[0] & 0xFFFFFFFF in _LOCAL_FILE_SYSTEMS
        if not self._is_local[status.st_dev]:
            return False
        try:
            watch = self._inotify.add_watch(absolute, events)
        except OSError:
            return False
        if path not in (names := self._paths.get(watch, ())):
            self._paths[watch] = (*names, path)
        return True
