"""One call that can write at a time in a workspace, across processes."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from refold.events.store.blobs import digest_of
from refold.events.store.disk import make_private_folder, storing


class WorkspaceLock:
    """It dies with its process. `with` waits for it; `try_acquire` never does.

    It also keeps out the holders of the locks `around` it, but not others within those.
    """

    def __init__(self, path: Path, around: Sequence[Path] = ()) -> None:
        self._wanted = [*((outer, fcntl.LOCK_SH) for outer in around), (path, fcntl.LOCK_EX)]
        self._held: list[int] = []

    def try_acquire(self) -> bool:
        """False if anyone holds it, this object included."""
        return self._acquire(fcntl.LOCK_NB)

    def release(self) -> None:
        _let_go(self._held)

    def __enter__(self) -> None:
        self._acquire(0)

    def __exit__(self, *_: object) -> None:
        self.release()

    def _acquire(self, flags: int) -> bool:
        opened: list[int] = []
        own = self._wanted[-1][0]
        try:
            with storing(own), suppress(BlockingIOError):
                make_private_folder(own.parent)
                for path, kind in self._wanted:
                    opened.append(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
                    fcntl.flock(opened[-1], kind | flags)
                self._held, opened = opened, []
                return True
        finally:
            _let_go(opened)
        return False


def _let_go(descriptors: list[int]) -> None:
    while descriptors:
        descriptor = descriptors.pop()
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was just forked has it open too.
        os.close(descriptor)


def peer_lock(home: Path) -> WorkspaceLock:
    """Held by whoever has another session's log open, only to recover it."""
    return WorkspaceLock(home / "locks" / "neighbours")


def workspace_lock(home: Path, workspace: Path) -> WorkspaceLock:
    """A session in a folder above sees the same files, and would take our writes for its own."""
    folder = workspace.resolve()
    *around, own = (
        home / "locks" / digest_of(os.fsencode(each))[:32]
        for each in (*reversed(folder.parents), folder)
    )
    return WorkspaceLock(own, around)
