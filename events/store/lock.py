"""File locks between processes. The kernel releases a lock when its process dies."""

import fcntl
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from refold.events.store.disk import make_private_folder, storing


def open_locked(
    path: Path, *, shared: bool = False, wait: bool = True, flags: int = os.O_RDWR | os.O_CREAT
) -> int:
    """Open and lock a file, and return the descriptor. Closing it releases the lock.

    Without `wait`, raise BlockingIOError if the lock is taken.
    """
    if flags & os.O_CREAT:
        make_private_folder(path.parent)
    descriptor = os.open(path, flags, 0o600)
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


class FileLock:
    """A lock on a lock file. `with` waits for it, and `try_acquire` does not.

    The `parents` are locked too, in shared mode. That excludes whoever holds one of them, but not
    another lock that has the same parents.
    """

    def __init__(self, path: Path, parents: Sequence[Path] = (), *, shared: bool = False) -> None:
        self._files = [*((parent, True) for parent in parents), (path, shared)]
        self._held: list[int] = []

    def try_acquire(self) -> bool:
        """Take the lock if it is free. Return False if anyone holds it, even this object."""
        return self._acquire(wait=False)

    def release(self) -> None:
        """Release the lock, if this object holds it."""
        _unlock(self._held)

    def __enter__(self) -> None:
        self._acquire(wait=True)

    def __exit__(self, *_: object) -> None:
        self.release()

    def _acquire(self, *, wait: bool) -> bool:
        opened: list[int] = []
        with storing(self._files[-1][0]):
            try:
                for path, shared in self._files:
                    opened.append(open_locked(path, shared=shared, wait=wait))
                self._held, opened = opened, []
            except BlockingIOError:
                return False
            finally:
                _unlock(opened)
        return True


def unlock_and_close(descriptor: int) -> None:
    """Release a lock at once. Closing alone would leave it to a child that was just forked."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _unlock(descriptors: list[int]) -> None:
    while descriptors:
        unlock_and_close(descriptors.pop())


def peer_lock(home: Path) -> FileLock:
    """Return the lock that a process holds while it recovers another session's log."""
    return FileLock(home / "locks" / "neighbours")


def workspace_lock(home: Path, workspace: Path) -> FileLock:
    """Return the lock that lets one tool call at a time write in a workspace.

    It also excludes sessions in parent folders, which would take these writes for their own.
    """
    folder = workspace.resolve()
    *parents, own = (
        home / "locks" / hashlib.sha256(os.fsencode(each)).hexdigest()[:32]
        for each in (*reversed(folder.parents), folder)
    )
    return FileLock(own, parents)
