"""Helpers for private, durable writes and for bounded reads."""

import errno
import fcntl
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from refold.events.errors import Command, StorageError


@contextmanager
def storing(place: Path) -> Iterator[None]:
    """Convert a failed write inside the block into the error that stops the run."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"cannot write {place}: {error.strerror}. refold stopped rather than work unrecorded",
            "Fix that, then continue with ",
            Command("--continue"),
        ) from error


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(0o700, exist_ok=True)
        sync_folder(folder.parent)


def sync_file(descriptor: int) -> None:
    """Make what was written to a file survive a power cut."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        with suppress(OSError):  # Network disks do not support this.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Sync a folder, so that a new or renamed entry survives a power cut."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def read_at_most(path: Path, megabytes: int) -> bytes:
    """Return a file's content. Raise OSError if it is larger than the limit."""
    with path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > megabytes << 20:
            raise OSError(errno.EFBIG, f"it is over {megabytes} MB", str(path))
        return file.read(size)


def write_all(descriptor: int, content: bytes) -> None:
    rest = memoryview(content)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    """Map a file into memory for reading. Raise ValueError if it is empty."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        yield content
