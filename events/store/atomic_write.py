"""Replace a file so that a crash leaves either the old content or the new."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from refold.events.errors import RefoldError
from refold.events.store.disk import make_private_folder, sync_file, sync_folder
from refold.events.store.lock import FileLock


@contextmanager
def atomic_write(path: Path, draft: Path | None = None) -> Iterator[IO[bytes]]:
    """Yield an owner-only temporary file, which is synced and renamed to `path` afterwards.

    If the block raises, `path` stays as it was. The temporary file is `draft`, which may exist
    already, or else `.NAME.XXXXXXXX` beside `path`. A failed write raises OSError.
    """
    mode = "wb" if draft else "xb"
    draft = draft or path.with_name(f".{path.name[:60]}.{os.urandom(4).hex()}")
    with open(draft, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            yield file
            file.flush()
            sync_file(file.fileno())
            draft.rename(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
    sync_folder(path.parent)


def replace_file(path: Path, content: bytes, *, keep_mode: bool = False) -> None:
    """Write a file atomically, or raise RefoldError. A symbolic link is followed and kept.

    The new file is owner-only, unless `keep_mode` gives it the old file's mode.
    """
    target = Path(os.path.realpath(path))
    try:
        make_private_folder(target.parent)
        with atomic_write(target) as file:
            if keep_mode and target.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            file.write(content)
    except OSError as error:
        raise RefoldError(f"cannot write {target}: {error.strerror}") from error


def lock_for(path: Path) -> FileLock:
    """Return the lock to hold from reading a file to replacing it, so that no update is lost."""
    return FileLock(path.parent / "locks" / path.name)
