"""Distinguishes a new file from one that was moved in from an uncovered place.

After `mv data backup`, with `data` ignored, the files in `backup` look new. An undo that deleted
them could not put `data` back. Their birth time shows that they are older, if the system reports
it.
"""

import ctypes
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from refold.sandbox.checkpoints.tree import ABSENT, FileEntry
from refold.sandbox.kernel import libc

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which is never ahead of a new file's birth time.
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX = struct.Struct("I12xI60xqI164x")  # The valid fields, the link count and the birth time.


def file_clock_ns() -> int:
    return time.clock_gettime_ns(_FILE_CLOCK) if sys.platform == "linux" else time.time_ns()


class MoveDetector:
    def __init__(self) -> None:
        self._appeared: dict[str, int] = {}
        self._departed: set[int] = set()

    def note(self, path: str, old: FileEntry | None, new: FileEntry) -> None:
        if old == ABSENT and new.inode:
            self._appeared[path] = new.inode
        elif old and old.inode != new.inode:
            self._departed.add(old.inode)

    def older_than(self, workspace: str, since_ns: int) -> Iterator[str]:
        """Yield the paths that seem new, but existed at that time under an uncovered name."""
        for path, inode in self._appeared.items():
            if inode not in self._departed and _is_only_copy(f"{workspace}/{path}", since_ns):
                yield path


def _is_only_copy(path: str, born_before_ns: int) -> bool:
    if sys.platform == "darwin":
        with suppress(OSError):
            status = os.lstat(path)
            return status.st_nlink == 1 and 0 < status.st_birthtime * 1e9 < born_before_ns
        return False
    answer = ctypes.create_string_buffer(_STATX.size)
    statx = getattr(libc, "statx", None)
    if not statx or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, 0xFFF, answer):
        return False
    fields, links, seconds, nanoseconds = _STATX.unpack(answer)
    is_older = 0 < seconds * 1_000_000_000 + nanoseconds < born_before_ns
    return bool(fields & _STATX_BTIME and links == 1 and is_older)
