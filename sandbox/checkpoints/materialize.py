"""Building a point's files in a new folder."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from refold.events.blobs import BlobStore
from refold.events.disk import write_all
from refold.events.errors import BlobError, UsageError
from refold.events.files import FileState, decode_path
from refold.sandbox.files import FileError, locate


def materialize(
    files: Mapping[str, FileState],
    folder: Path,
    blobs: BlobStore,
    *,
    progress: Callable[[], None] = lambda: None,
) -> dict[int, bytes]:
    """Fill a folder that is missing or empty. After a failure it is as it was.

    Nothing in it can be lost, so this does without the staging and syncing of `write_changes`.
    """
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder")
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
    try:
        paths = sorted(files)  # A folder, or a link in its place, comes before what it holds.
        made = [(_create(folder, path, files[path], blobs), files[path]) for path in paths]
    except BaseException:
        for entry in folder.iterdir():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        if not existed:
            folder.rmdir()
        raise
    for place, state in reversed(made):
        if state.is_folder:  # Only now, because it may be read-only.
            os.chmod(place, (state.mode or 0) & 0o7777)
    return {}


def _create(folder: Path, path: str, state: FileState, blobs: BlobStore) -> str:
    place = os.fspath(locate(folder, path))
    try:
        if not os.path.isdir(above := os.path.dirname(place)):
            os.makedirs(above)
        if state.link is not None:
            os.symlink(decode_path(state.link), place)
        elif state.blob is None:
            os.mkdir(place, 0o700)
        else:
            descriptor = os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                write_all(descriptor, blobs[state.blob])
                # Someone else's log must not make a program that runs with our rights.
                os.fchmod(descriptor, (state.mode or 0) & 0o777)
            finally:
                os.close(descriptor)
    except BlobError as error:
        raise BlobError(f"cannot build {path!r}: {error}") from error
    except (OSError, ValueError) as error:
        raise FileError(path, getattr(error, "strerror", None) or str(error)) from error
    return place
