"""Reads paths that may not be regular files, and may change while they are read."""

import os
import stat
import time
from contextlib import suppress

READ_BYTES_MAX = 256 * 1024 * 1024
_TICK_NS, _COARSE_TICK_NS = 50_000_000, 2_000_000_000


def stamp_of(status: os.stat_result) -> int:
    """Return a number that changes whenever the file does.

    It includes ctime, because a program can set mtime back.
    """
    return hash(
        (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    )


def is_stable(status: os.stat_result) -> bool:
    """Return whether the file is old enough for its stamp to be trusted.

    A file that is written twice within one tick of the file system's clock keeps its stamp.
    """
    tick = _TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    return time.time_ns() - status.st_ctime_ns > tick


def file_stamp(path: str) -> int:
    try:
        return stamp_of(os.stat(path))
    except (OSError, ValueError):
        return 0


def read_start(
    path: str | os.PathLike[str], size: int, flags: int = 0, folder: int | None = None
) -> bytes:
    """Read up to `size` bytes, without blocking if the file has just become a FIFO."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=folder)
    try:
        pieces = []
        while size and (piece := os.read(descriptor, size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)
    finally:
        os.close(descriptor)


def list_folder(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Return a folder's entries sorted by name, or an empty list if it cannot be read."""
    with suppress(OSError), os.scandir(os.fspath(folder)) as entries:
        return sorted(entries, key=lambda entry: entry.name)
    return []


def read_file(path: str | os.PathLike[str], flags: int = 0) -> bytes:
    """Return a regular file's bytes, or b"" if it cannot be read."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= READ_BYTES_MAX:
            return read_start(path, status.st_size, flags)
    return b""
