"""Temporary folders for copies of a project, and the records of who owns them.

Commands cannot work under $REFOLD_HOME, so each folder is in the system's temporary folder. The
record $REFOLD_HOME/trees/NAME holds its path, and stays locked while its owner is alive.
"""

import os
import re
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
from msgspec import Struct

from refold.events.errors import RefoldError, UsageError
from refold.events.store.blobs import digest_of
from refold.events.store.disk import storing
from refold.events.store.lock import open_locked
from refold.sandbox.checkpoints.stat_cache import cache_path
from refold.sandbox.files.remove import remove
from refold.sandbox.processes import booted_ns

SPARE_S = 24 * 3600  # How long a killed run's folder is kept, in case the run is resumed.
ROOT_NAME = re.compile(r"refold-tree-[0-9a-f]{12}")

_NAME = re.compile(r"\w[\w.-]{0,199}")
_COMPLETE = "whole"  # A file that marks a root as fully built, and not yet partly removed.


class CopyLayout(Struct, frozen=True):
    """The folders that make up one copy of a project."""

    root: Path  # Holds helper files that belong beside the project, not in it.
    top: Path  # The copy of the repository's top folder.
    folder: Path  # The copy of the project: `top`, or a folder inside it.


class TempDirLease:
    """Owns an empty temporary folder for a copy of `source`, whose repository begins at `top`."""

    def __init__(self, home: Path, name: str, top: Path, source: Path) -> None:
        usual = Path(tempfile.gettempdir()).resolve()
        is_inside = usual.is_relative_to(top) or usual.is_relative_to(home)
        temp = Path("/var/tmp").resolve() if is_inside else usual
        # Reuse the earlier path if it is free, so that a resumed session's paths stay valid.
        root = temp / f"refold-tree-{digest_of(bytes(_record(home, name)))[:12]}"
        if os.path.lexists(root):
            root = temp / f"refold-tree-{os.urandom(6).hex()}"
        # Keep the project's folder name, because some tools depend on it.
        own_top = root / "files" / (top.name or "project")
        self.layout = CopyLayout(root, own_top, own_top / source.relative_to(top))
        self.writing = threading.Lock()  # Held by a thread that writes in the folder.
        self._record = _record(home, name)
        self._is_closed = False
        with storing(self._record):
            try:
                self._lock = open_locked(self._record, wait=False)
            except BlockingIOError:
                raise RefoldError(f"the working tree {name} is in use by another run") from None
        try:
            with storing(root):
                os.ftruncate(self._lock, 0)
                # Record the folder before creating it, so that a kill cannot leak it.
                os.write(self._lock, bytes(self.layout.folder))
                root.mkdir(0o700)
                self.layout.folder.mkdir(parents=True)
        except BaseException:
            self.close()
            raise

    def mark_complete(self) -> None:
        """Record that the copy is fully built, so that `abandoned` may return it."""
        with storing(self.layout.root):
            (self.layout.root / _COMPLETE).touch()

    def check_open(self) -> None:
        """Raise if the lease was closed, so that a writing thread stops."""
        if self._is_closed:
            raise RefoldError(f"the copy in {self.layout.folder} was cancelled")

    def close(self) -> None:
        """Wait for any writing thread to stop, then remove the folder."""
        self._is_closed = True
        with self.writing:
            _remove(self._record)
        os.close(self._lock)


@asynccontextmanager
async def leased_folder(
    home: Path, name: str, top: Path, source: Path
) -> AsyncIterator[TempDirLease]:
    """Lease an empty folder until the block ends. Old abandoned folders are removed first."""

    def clean_up() -> None:
        discard(home, name)
        sweep(home, spare_s=SPARE_S)

    await anyio.to_thread.run_sync(clean_up)
    lease = TempDirLease(home, name, top, source)
    try:
        yield lease
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(lease.close)


def abandoned(home: Path, name: str) -> Path | None:
    """Return the complete folder that a dead owner left under this name, if any.

    A folder from before the last reboot does not count. Files may have been cleaned out of it, and
    that would look like the owner's work.
    """
    for record in _lock_if_unowned(_record(home, name)):
        with suppress(OSError):
            folder = _folder(record)
            if (root := _root(folder)) and folder.is_dir():
                return folder if (root / _COMPLETE).stat().st_mtime_ns > booted_ns() else None
    return None


def discard(home: Path, name: str) -> None:
    """Remove the folder with this name, unless its owner is alive."""
    for record in _lock_if_unowned(_record(home, name)):
        _remove(record)


def sweep(
    home: Path,
    *,
    spare_s: float = 0,
    dry_run: bool = False,
    among: Callable[[str], bool] = bool,
) -> int:
    """Remove the folders whose owners are dead, and return how many there were.

    `among` selects folders by name. Those younger than `spare_s` seconds are kept.
    """
    count = 0
    for path in (path for path in (home / "trees").glob("*") if among(path.name)):
        with suppress(FileNotFoundError):
            status = path.stat()
            # An empty record may belong to an owner that is about to lock it.
            if status.st_mtime <= time.time() - (spare_s if status.st_size else SPARE_S):
                for record in _lock_if_unowned(path):
                    count += 1
                    if not dry_run:
                        _remove(record)
    return count


def _record(home: Path, name: str) -> Path:
    if not _NAME.fullmatch(name):  # The name may come from someone else's log.
        raise UsageError(f"{name!r} cannot name a working tree")
    return home / "trees" / name


def _lock_if_unowned(record: Path) -> Iterator[Path]:
    """Yield the record once, and lock it meanwhile, if it exists and has no owner."""
    with (
        suppress(FileNotFoundError, BlockingIOError),
        open(open_locked(record, shared=True, wait=False, flags=os.O_RDONLY)),
    ):
        yield record


def _folder(record: Path) -> Path:
    return Path(os.fsdecode(record.read_bytes()))


def _root(folder: Path) -> Path | None:
    """Return the root above `folder` if this user owns it. Another user may have taken the name."""
    with suppress(OSError):
        for above in folder.parents:
            if ROOT_NAME.fullmatch(above.name):
                return above if above.lstat().st_uid == os.geteuid() else None
    return None


def _remove(record: Path) -> None:
    """Remove a record and its folder. On failure the record stays, for a later sweep."""
    with suppress(OSError):
        folder = _folder(record)
        if root := _root(folder):
            (root / _COMPLETE).unlink(missing_ok=True)
            remove(root)
        cache_path(record.parent.parent, os.fspath(folder)).unlink(missing_ok=True)
        record.unlink()
