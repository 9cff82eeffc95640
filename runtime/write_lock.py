"""Lets only one session at a time write to a workspace."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from refold.events.log.journal import Journal
from refold.events.store.home import Home
from refold.events.store.lock import workspace_lock
from refold.runtime.concurrency import OnWait
from refold.sandbox.checkpoints.active_writes import ActiveWrites

# Recovers the session with this id. Returns False if another process has it open.
RecoverPeer = Callable[[str], Awaitable[bool]]

_POLL_S = 0.02
_PEER_WAIT_S = 15  # How long a resumed session is given to recover by itself.


class WriteLock:
    """The workspace's file lock, together with a record of the write that survives a kill."""

    def __init__(
        self,
        journal: Journal,
        home: Home,
        workspace: Path,
        on_wait: OnWait,
        recover_peer: RecoverPeer | None,
    ) -> None:
        self._journal, self._workspace = journal, workspace
        self._on_wait, self._recover_peer = on_wait, recover_peer
        self._lock = workspace_lock(home.folder, workspace)
        self._is_locked = False
        self._active_writes = ActiveWrites(home.folder)
        self._is_writer = False  # Whether this session is listed in `_active_writes`.
        journal.listeners.append(lambda *_: self._leave_if_logged())

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Hold the lock, and list this session as a writer until its write is logged."""
        await self._acquire()
        try:
            self._active_writes.enter(self._journal.path.stem, self._workspace)
            self._is_writer = self._is_locked = True
            yield
        finally:
            self._is_locked = False
            self._leave_if_logged()
            self._lock.release()

    async def _acquire(self) -> None:
        """Wait for the lock. First recover any session that was killed in the middle of a write."""
        tries = Counter[str]()
        while True:
            if self._lock.try_acquire():
                cut_off = list(self._active_writes.near(self._workspace))
                if not (cut_off and self._recover_peer) or self._journal.path.stem in cut_off:
                    return
                name = cut_off[0]
                tries[name] += 1
                is_late = tries[name] * _POLL_S > _PEER_WAIT_S
                if is_late:
                    self._active_writes.leave(name)
                self._lock.release()
                if is_late or await self._recover_peer(name):
                    continue
            self._on_wait("waiting for this folder: another session has a call running")
            await anyio.sleep(_POLL_S)

    def _leave_if_logged(self) -> None:
        """Take this session off the list of writers once the end of its write is logged.

        A call's result is logged after the lock is released, or never if the disk is full.
        """
        if self._is_writer and not self._is_locked and not self._journal.state.is_writing:
            self._is_writer = False
            self._active_writes.leave(self._journal.path.stem)
