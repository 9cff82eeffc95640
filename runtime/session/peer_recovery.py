"""Recovering another session that died in the middle of a write, before writing beside it.

Left until its own resume, it would take our changes for its command's, and we would build on half
of its patch. No model is asked, and nothing is run.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from refold.events.errors import RefoldError, SessionBusy, StorageError
from refold.events.log.journal import Journal
from refold.events.store.home import Home
from refold.events.store.lock import peer_lock
from refold.runtime.history import log
from refold.runtime.session.core import SessionCore
from refold.sandbox.checkpoints.active_writes import ActiveWrites


class _PeerSession(SessionCore):
    def _open_log(self, path: Path) -> Journal:
        return log.open_own(self.home, path, defer_errors=False)

    async def recover(self) -> None:
        before = self.path.stat()
        try:
            async with self._exclusive():
                ActiveWrites(self.home.folder).leave(self.id)
        finally:
            os.utime(self.path, ns=(before.st_atime_ns, before.st_mtime_ns))  # `last` goes by it.


async def recover(home: Home, workspace: Path, environment: Mapping[str, str], name: str) -> bool:
    """False if it is in other hands, which may yet do this."""
    if not (lock := peer_lock(home.folder)).try_acquire():
        return False
    try:
        async with _PeerSession(workspace, resume=name, environment=environment) as peer:
            await peer.recover()
    except SessionBusy:
        return False
    except StorageError:
        raise
    except RefoldError:  # It is damaged or deleted, which must not hold up the others.
        ActiveWrites(home.folder).leave(name)
    finally:
        lock.release()
    return True
