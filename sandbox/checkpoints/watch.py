"""Where a workspace may have changed, by inotify. Whatever it cannot vouch for gets scanned.

The kernel queues an event before the write that causes it returns, so no thread has to listen.
"""

import ctypes
import os
import select
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from refold.sandbox.kernel import libc

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE, _DELETE_SELF = 0x40, 0x80, 0x100, 0x200, 0x400
_OVERFLOW, _WATCH_GONE, _DONT_FOLLOW = 0x4000, 0x8000, 0x2000000
# Closing is the only sign of a write through mmap.
_FILE_EVENTS = _MODIFY | _ATTRIB | _CLOSE_WRITE | _DONT_FOLLOW
_FOLDER_EVENTS = _FILE_EVENTS | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DELETE_SELF
_EVENT = struct.Struct("iIII")
_READ_BYTES = 64 * 1024
_READS_MAX = 64  # A busy writer could otherwise keep us reading for ever.

# File systems that only this kernel writes to, by statfs type: ext2 to ext4, XFS, Btrfs, tmpfs,
# overlayfs, ZFS, F2FS and bcachefs. NFS, FUSE, 9p and virtiofs report nothing of the other side.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x1021994, 0x794C7630, 0x2FC12FC1, 0xF2F52010, 0xCA451A4E}


class Watcher:
    def __init__(self, workspace: str, *, watches_max: int, file_watches_max: int) -> None:
        self._workspace = workspace
        self._paths: dict[int, tuple[str, ...]] = {}  # One inode can have several names.
        self._is_local: dict[int, bool] = {}
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)
        self._descriptor = -1
        self._watches_max = self._file_watches_max = 0
        self.unwatched = {""}  # What must be compared with the disk at every look.
        self.found_hard_link = False  # To a file that may have other, unwatched names.
        self._watches_every_file = True
        if sys.platform != "linux":
            return
        with suppress(OSError):
            # The user's editor draws on the same allowance.
            allowance = int(Path("/proc/sys/fs/inotify/max_user_watches").read_bytes())
            self._watches_max = min(watches_max, allowance // 2)
            self._file_watches_max = min(file_watches_max, allowance // 16)
            self._mounts = select.poll()
            mounts = os.open("/proc/self/mountinfo", os.O_RDONLY)
            self._resources.callback(os.close, mounts)
            self._mounts.register(mounts, select.POLLPRI)
            self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._descriptor >= 0:
                self._resources.callback(os.close, self._descriptor)

    def watch_folder(self, path: str, status: os.stat_result) -> None:
        if not self._add(path, status, _FOLDER_EVENTS):
            self.unwatched.add(path)

    def watch_file(self, path: str, status: os.stat_result) -> None:
        """A folder hears nothing of a write through a hard link elsewhere; the file itself does."""
        count, is_linked = len(self._paths), status.st_nlink > 1
        is_wanted = is_linked or count < self._file_watches_max
        is_watched = is_wanted and self._add(path, status, _FILE_EVENTS)
        self._watches_every_file &= is_watched
        if is_linked:
            is_news = not is_watched or len(self._paths) > count
            self.found_hard_link |= is_news and not self._watches_every_file
            if not is_watched and path.rpartition("/")[0] not in self.unwatched:
                self.unwatched.add(path)

    @property
    def is_all_local(self) -> bool:
        """Whether the files' times are known to come from this machine's clock."""
        return bool(self._is_local) and all(self._is_local.values())

    def drain(self) -> set[str]:
        """The paths to look at again, each with all that is below it."""
        paths, self.unwatched, self.found_hard_link = self.unwatched, set(), False
        if self._descriptor < 0:
            return paths | {""}
        if self._mounts.poll(0):
            self._is_local.clear()
            paths.add("")
        for watch, mask, name in self._events():
            if mask & _OVERFLOW:
                paths.add("")
            for path in self._paths.get(watch, ()):
                paths.add(f"{path}/{name}" if path and name else path or name)
            if mask & _WATCH_GONE:
                self._paths.pop(watch, None)
        return paths

    def close(self) -> None:
        self._descriptor = -1
        self._resources.close()

    def _events(self) -> Iterator[tuple[int, int, str]]:
        for _ in range(_READS_MAX):
            try:
                events = os.read(self._descriptor, _READ_BYTES)
            except BlockingIOError:
                return
            end = 0
            while end < len(events):
                watch, mask, _, length = _EVENT.unpack_from(events, end)
                end += _EVENT.size + length
                yield watch, mask, os.fsdecode(events[end - length : end].rstrip(b"\0"))
        yield -1, _OVERFLOW, ""

    def _add(self, path: str, status: os.stat_result, events: int) -> bool:
        if self._descriptor < 0 or len(self._paths) >= self._watches_max:
            return False
        absolute = os.fsencode(f"{self._workspace}/{path}")
        if status.st_dev not in self._is_local:
            statfs = (ctypes.c_ulong * 32)()  # Its first field is the type.
            if libc.statfs(absolute, statfs) < 0:
                return False
            self._is_local[status.st_dev] = statfs[0] & 0xFFFFFFFF in _LOCAL
        if not self._is_local[status.st_dev]:
            return False
        watch: int = libc.inotify_add_watch(self._descriptor, absolute, events)
        if watch >= 0 and path not in (names := self._paths.get(watch, ())):
            self._paths[watch] = (*names, path)
        return watch >= 0
