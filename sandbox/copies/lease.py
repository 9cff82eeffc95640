"""Where temporary project folders are, and whose.

Commands cannot work under $REFOLD_HOME, so each is in the system's temporary folder.
$REFOLD_HOME/trees/NAME holds its path, and is locked for as long as its owner lives.
"""

import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError, UsageError
from refold.events.store.blobs import digest_of
from refold.events.store.disk import storing
from refold.events.store.lock import open_locked
from refold.sandbox.checkpoints.stat_cache import cache_path
from refold.sandbox.files.remove import remove, remove_in_background

SPARE_S = 24 * 3600  # A resume may want what a killed run left.
ROOT_NAME = re.compile(r"refold-tree-[0-9a-f]{12}")

_NAME = re.compile(r"\w[\w.-]{0,199}")
_WHOLE = "whole"  # In a root from when it is filled until anything removes old files from it.


class CopyPaths(Struct, frozen=True):
    root: Path  # Owner-only. It also holds what belongs beside the project.
    top: Path  # Stands for the top of the project's repository.
    folder: Path  # Stands for the project.


class TempDirLease:
    """An empty folder for the project `source`, whose repository begins at `top`."""

    def __init__(self, home: Path, name: str, top: Path, source: Path) -> None:
        usual = Path(tempfile.gettempdir()).resolve()
        is_unfit = usual.is_relative_to(top) or usual.is_relative_to(home)
        temp = Path("/var/tmp").resolve() if is_unfit else usual
        # The same place as before, if it is free, so that a resumed session's paths still hold.
        root = temp / f"refold-tree-{digest_of(bytes(_record(home, name)))[:12]}"
        if os.path.lexists(root) or _record(home, root.name).exists():
            root = temp / f"refold-tree-{os.urandom(6).hex()}"
        # Under the project's own name, since some tools go by it.
        own_top = root / "files" / (top.name or "project")
        self.place = CopyPaths(root, own_top, own_top / source.relative_to(top))
        self.filling = threading.Lock()  # Held by a thread that writes there.
        self.is_large = False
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
                os.write(self._lock, bytes(self.place.folder))  # First, so that no kill hides it.
                root.mkdir(0o700)
                self.place.folder.mkdir(parents=True)
        except BaseException:
            self.close()
            raise

    def mark_whole(self) -> None:
        with storing(self.place.root):
            (self.place.root / _WHOLE).touch()

    def check_open(self) -> None:
        if self._is_closed:
            raise RefoldError(f"{self.place.folder} is no longer wanted")

    def close(self) -> None:
        self._is_closed = True
        with self.filling:
            if not (self.is_large and self._hand_over_removal()):
                _remove(self._record)
        os.close(self._lock)

    def _hand_over_removal(self) -> bool:
        """Deleting can take seconds. Move the folder away, and leave rm the lock and the rest."""
        root = self.place.root
        with suppress(OSError, subprocess.CalledProcessError):
            _forget_stamps(self._record, self.place.folder)
            self.place.top.parent.rename(root / "removed")
            self._record = self._record.rename(self._record.with_name(root.name))
            remove_in_background(root, self._record, keep_open=self._lock)
            return True
        return False


def abandoned(home: Path, name: str) -> Path | None:
    """The folder that a dead owner left.

    Not one that a restart or a cleaner may have damaged: the harm would pass for work.
    """
    up_s = time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    for record in _unowned(_record(home, name)):
        with suppress(OSError):
            folder = _folder(record)
            if (root := _root(folder)) and folder.is_dir():
                return folder if (root / _WHOLE).stat().st_mtime > time.time() - up_s else None
    return None


def discard(home: Path, name: str) -> None:
    """One whose owner lives is left alone."""
    for record in _unowned(_record(home, name)):
        _remove(record)


def sweep(
    home: Path,
    *,
    spare_s: float = 0,
    dry_run: bool = False,
    among: Callable[[str], bool] = bool,
) -> int:
    """Remove the folders whose owners are dead, and count them. `among` chooses by name."""
    count = 0
    for path in (path for path in (home / "trees").glob("*") if among(path.name)):
        with suppress(FileNotFoundError):
            status = path.stat()
            # An empty record may be about to be locked.
            if status.st_mtime <= time.time() - (spare_s if status.st_size else SPARE_S):
                for record in _unowned(path):
                    count += 1
                    if not dry_run:
                        _remove(record)
    return count


def _record(home: Path, name: str) -> Path:
    if not _NAME.fullmatch(name):  # It may come from someone else's log.
        raise UsageError(f"{name!r} cannot name a working tree")
    return home / "trees" / name


def _unowned(record: Path) -> Iterator[Path]:
    """Yields the record, and keeps it locked meanwhile, only if it exists and has no owner."""
    with (
        suppress(FileNotFoundError, BlockingIOError),
        open(open_locked(record, shared=True, wait=False, flags=os.O_RDONLY)),
    ):
        yield record


def _folder(record: Path) -> Path:
    return Path(os.fsdecode(record.read_bytes()))


def _root(folder: Path) -> Path | None:
    """Its root, if that is the user's own: after a restart, anyone may take the name."""
    with suppress(OSError):
        for above in folder.parents:
            if ROOT_NAME.fullmatch(above.name):
                return above if above.lstat().st_uid == os.geteuid() else None
    return None


def _remove(record: Path) -> None:
    """If that fails the record stays, for a later sweep."""
    with suppress(OSError):
        folder = _folder(record)
        if root := _root(folder):
            (root / _WHOLE).unlink(missing_ok=True)
            remove(root)
        _forget_stamps(record, folder)
        record.unlink()


def _forget_stamps(record: Path, folder: Path) -> None:
    cache_path(record.parent.parent, os.fspath(folder)).unlink(missing_ok=True)
