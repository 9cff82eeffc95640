"""Write recorded files into a folder that holds none of the user's work."""

import errno
import os
from collections.abc import Callable, Collection, Mapping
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
    existing: Collection[str] | None = None,
    mtime_of: Callable[[str], float] | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> dict[str, int]:
    """Write `files` into `folder`, and return the stamp of each file and link by its path.

    The folder must be missing or empty, and a failure leaves it that way. To add to a folder that
    has content, list its real subfolders in `existing`. No file is ever overwritten, so this
    skips the staging and syncing that `write_changes` does.
    """
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if existing is None and any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder")
    except OSError as error:
        kind = RefoldError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UsageError
        raise kind(f"cannot make the folder {folder}: {error.strerror}") from error
    # Writing only inside folders that are known to be real means that no link is ever followed.
    top = str(folder)
    real_folders = {top, *(f"{folder}/{decode_path(path)}" for path in existing or ())}
    paths = sorted(files)  # A folder sorts before its contents.
    stamps = {}
    try:
        contents = blobs.get_all(filter(None, (files[path].blob for path in paths)))
        for path in paths:
            check_cancelled()
            content = next(contents)[1] if files[path].blob else None
            times = (mtime_of(path),) * 2 if mtime_of else None
            if status := _create(top, path, files[path], content, times, blobs, real_folders):
                stamps[path] = stamp_of(status)
    except BaseException:
        if existing is None:
            for entry in folder.iterdir() if existed else [folder]:
                remove(entry)
        raise
    for path in reversed(paths):  # A folder comes after its contents, since it may be read-only.
        if path not in stamps:
            target = f"{top}/{decode_path(path)}"
            if mtime_of:
                os.utime(target, (mtime_of(path),) * 2, follow_symlinks=False)
            os.chmod(target, (files[path].mode or 0) & 0o7777)
    return stamps


def _create(
    target: str,
    path: str,
    state: FileState,
    content: bytes | None,
    times: tuple[float, float] | None,
    blobs: BlobStore,
    real_folders: set[str],
) -> os.stat_result | None:
    """Create one path below the folder `target`. Return the status of a file or link."""
    try:
        for name in split_path(path):
            if target not in real_folders:
                os.mkdir(target)
                real_folders.add(target)
            target = f"{target}/{name}"
        if state.link is not None:
            os.symlink(decode_path(state.link), target)
            if times:
                os.utime(target, times, follow_symlinks=False)
            return os.lstat(target)
        if state.blob is not None:
            content = blobs[state.blob] if content is None else content  # Raises with the cause.
            descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                write_all(descriptor, content)
                # Drop setuid and setgid: the log may come from someone else.
                os.fchmod(descriptor, (state.mode or 0) & 0o777)
                if times:
                    os.utime(descriptor, times)
                return os.fstat(descriptor)
            finally:
                os.close(descriptor)
        if target not in real_folders:
            os.mkdir(target, 0o700)
            real_folders.add(target)
        return None
    except BlobError as error:
        raise BlobError(f"cannot build {path!r}: {error}") from error
    except FileExistsError as error:
        raise FileError(path, "a file or a symbolic link is in its way") from error
    except (OSError, ValueError) as error:
        raise FileError(path, getattr(error, "strerror", None) or str(error)) from error
