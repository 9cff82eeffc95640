"""Building a point's files in a new folder."""

import errno
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from refold.events.errors import BlobError, RefoldError, UsageError
from refold.events.files import FileState, decode_path
from refold.events.store.blobs import BlobStore
from refold.events.store.disk import write_all
from refold.sandbox.files.remove import remove
from refold.sandbox.files.safe_read import stamp_of
from refold.sandbox.files.transaction import FileError, split_path


def materialize(
    files: Mapping[str, FileState],
    folder: Path,
    blobs: BlobStore,
    *,
    date_s: float | None = None,
    progress: Callable[[], None] = lambda: None,
) -> dict[int, bytes]:
    """Fill a folder that is missing or empty. After a failure it is as it was.

    Nothing in it can be lost, so this does without the staging and syncing of `write_changes`.
    `progress` may raise to stop. Returns each file's hash by its stamp, for a stat cache.
    """
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder")
    except OSError as error:
        kind = RefoldError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UsageError
        raise kind(f"cannot make the folder {folder}: {error.strerror}") from error
    filling = _Filling(os.fspath(folder), blobs, date_s)
    try:
        paths = sorted(files)  # A folder, or a link in its place, comes before what it holds.
        contents = blobs.get_all(filter(None, (files[path].blob for path in paths)))
        for path in paths:
            progress()
            filling.add(path, files[path], next(contents)[1] if files[path].blob else None)
    except BaseException:
        for entry in folder.iterdir() if existed else [folder]:
            remove(entry)
        raise
    for place, mode in reversed(filling.modes):
        os.chmod(place, mode)
    return filling.digests


class _Filling:
    def __init__(self, top: str, blobs: BlobStore, date_s: float | None) -> None:
        self._top, self._blobs, self._date_s = top, blobs, date_s
        self._folders = {top}  # Writing only in those made here, it never follows a link.
        self.modes: list[tuple[str, int]] = []  # They come last, as a folder may be read-only.
        self.digests: dict[int, bytes] = {}

    def add(self, path: str, state: FileState, content: bytes | None) -> None:
        place = self._top
        try:
            for name in split_path(path):
                if place not in self._folders:
                    os.mkdir(place)
                    self._folders.add(place)
                place = f"{place}/{name}"
            if state.link is not None:
                os.symlink(decode_path(state.link), place)
            elif state.blob is None:
                os.mkdir(place, 0o700)
                self._folders.add(place)
                self.modes.append((place, (state.mode or 0) & 0o7777))
            else:
                content = self._blobs[state.blob] if content is None else content  # Says why not.
                # Someone else's log must not make a program that runs with our rights.
                self._write(place, state.blob, content, (state.mode or 0) & 0o777)
        except BlobError as error:
            raise BlobError(f"cannot build {path!r}: {error}") from error
        except FileExistsError as error:
            raise FileError(path, "a file or a symbolic link is in its way") from error
        except (OSError, ValueError) as error:
            raise FileError(path, getattr(error, "strerror", None) or str(error)) from error

    def _write(self, place: str, blob: str, content: bytes, mode: int) -> None:
        descriptor = os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            write_all(descriptor, content)
            os.fchmod(descriptor, mode)
            if self._date_s:
                os.utime(descriptor, (self._date_s, self._date_s))
            self.digests[stamp_of(os.fstat(descriptor))] = bytes.fromhex(blob)
        finally:
            os.close(descriptor)
