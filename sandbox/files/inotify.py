"""A thin wrapper of Linux's inotify, which reports changes to files and folders."""

import errno
import os
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from refold.sandbox.kernel import call, libc

if TYPE_CHECKING:
    from mmap import mmap

# The bits of a mask, named as in inotify(7) without the prefix IN_.
MODIFY, ATTRIB, CLOSE_WRITE = 0x2, 0x4, 0x8
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
DELETE_SELF, MOVE_SELF = 0x400, 0x800
Q_OVERFLOW, IGNORED, DONT_FOLLOW, EXCL_UNLINK = 0x4000, 0x8000, 0x2000000, 0x4000000
ENTRY_CHANGES = MOVED_FROM | MOVED_TO | CREATE | DELETE
ALL_CHANGES = MODIFY | ATTRIB | CLOSE_WRITE | ENTRY_CHANGES | DELETE_SELF | MOVE_SELF

_HEADER = struct.Struct("iIII")
_READ_BYTES = 64 * 1024
_MAX_READS = 64  # Without a limit, a busy writer could keep `read_events` going for ever.


class InotifyEvent(NamedTuple):
    """One change. `name` is the entry in a watched folder, or "" for the watched path itself."""

    watch: int
    mask: int
    name: str


class Inotify:
    """An inotify instance. Creating one raises OSError if the system cannot provide it."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Make a new instance, or take over one that another process has passed on."""
        if not hasattr(libc, "inotify_init1"):
            raise OSError(errno.ENOSYS, "this system has no inotify")
        if descriptor is None:
            descriptor = call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        # A file object closes its descriptor only once, however often `close` is called.
        self._file = os.fdopen(descriptor, "rb", 0)

    def fileno(self) -> int:
        """Return the descriptor, which is readable while events are queued."""
        return self._file.fileno()

    def add_watch(self, path: str | bytes | os.PathLike[str], mask: int) -> int:
        """Watch a path and return the watch's number, or raise OSError.

        All the names of one inode share a watch, and the latest mask replaces the earlier one.
        """
        return call("inotify_add_watch", self.fileno(), os.fsencode(path), mask)

    def remove_watch(self, watch: int) -> None:
        """Stop a watch. It is not an error if the kernel has already removed the watch."""
        libc.inotify_rm_watch(self.fileno(), watch)

    def read_events(self) -> Iterator[InotifyEvent]:
        """Yield the queued events without waiting. Q_OVERFLOW means that some were missed."""
        for _ in range(_MAX_READS):
            if not (data := self._file.read(_READ_BYTES)):
                return
            yield from map(InotifyEvent._make, parse_events(data))
        yield InotifyEvent(-1, Q_OVERFLOW, "")

    def read_into(self, buffer: "mmap") -> int:
        """Move queued events to a buffer without waiting, and return their size in bytes."""
        return self._file.readinto(buffer) or 0

    def close(self) -> None:
        """Remove every watch and close the descriptor."""
        self._file.close()


def parse_events(data: bytes) -> Iterator[tuple[int, int, str]]:
    """Yield the watch, the mask and the name of each event that was read from an instance."""
    end, last_start = 0, len(data) - _HEADER.size
    while end <= last_start:
        watch, mask, _, length = _HEADER.unpack_from(data, end)
        end += _HEADER.size + length
        yield watch, mask, os.fsdecode(data[end - length : end].rstrip(b"\0"))
