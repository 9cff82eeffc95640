"""Replacing one of refold's small files, so that a crash leaves the old one or the new."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from refold.events.errors import RefoldError
from refold.events.store.disk import make_private_folder, sync_folder, write_all
from refold.events.store.lock import WorkspaceLock


def lock_for(path: Path) -> WorkspaceLock:
    """Held from reading the file to replacing it, so that no process loses another's change."""
    return WorkspaceLock(path.parent / "locks" / path.name)


def replace_file(path: Path, content: bytes, *, keep_mode: bool = False) -> None:
    """A link stays a link. The file is owner-only, unless it keeps the mode that it had."""
    target = Path(os.path.realpath(path))
    try:
        make_private_folder(target.parent)
        descriptor, draft = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
        try:
            if keep_mode and target.exists():
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
            write_all(descriptor, content)
            os.fsync(descriptor)
            os.replace(draft, target)
        finally:
            os.close(descriptor)
            with suppress(FileNotFoundError):
                os.unlink(draft)
        sync_folder(target.parent)
    except OSError as error:
        raise RefoldError(f"cannot write {target}: {error.strerror}") from error
