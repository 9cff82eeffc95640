"""One call that can write at a time in a workspace, across processes."""

import fcntl
import os
from pathlib import Path

from refold.events.blobs import digest_of
from refold.events.disk import make_private_folder, storing


class WorkspaceLock:
    """It dies with its process. `with` waits for it; `try_acquire` never does."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        """False if anyone holds it, this object included."""
        return self._acquire(fcntl.LOCK_EX | fcntl.LOCK_NB)

    def release(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was just forked has it open too.
            os.close(descriptor)

    def __enter__(self) -> None:
        self._acquire(fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        self.release()

    def _acquire(self, how: int) -> bool:
        with storing(self._path):
            make_private_folder(self._path.parent)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, how)
            except BaseException as error:
                os.close(descriptor)
                if isinstance(error, BlockingIOError):
                    return False
                raise
        self._descriptor = descriptor
        return True


def workspace_lock(home: Path, workspace: Path) -> WorkspaceLock:
    return WorkspaceLock(home / "locks" / digest_of(os.fsencode(workspace.resolve()))[:32])
