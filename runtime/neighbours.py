"""Recovering another session that died in the middle of a write, before writing beside it.

Left until its own resume, it would take our changes for its command's, and we would build on half
of its patch. No model is asked, and nothing is run.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from refold.events.errors import RefoldError, SessionBusy, StorageError
from refold.events.home import Home
from refold.events.journal import Journal
from refold.runtime import opening
from refold.runtime.open_session import OpenSession
from refold.sandbox.checkpoints.lock import neighbours_lock
from refold.sandbox.checkpoints.writers import Writers


class _Neighbour(OpenSession):
    def _open_log(self, path: Path) -> Journal:
        return opening.open_own(self.home, path, patient=False)

    async def recover(self) -> None:
        before = self.path.stat()
        try:
            async with self._settled():
                Writers(self.home.folder).leave(self.id)
        finally:
            os.utime(self.path, ns=(before.st_atime_ns, before.st_mtime_ns))  # `last` goes by it.


async def recover(home: Home, workspace: Path, environment: Mapping[str, str], name: str) -> bool:
    """False if it is in other hands, which may yet do this."""
    if not (lock := neighbours_lock(home.folder)).try_acquire():
        return False
    try:
        async with _Neighbour(workspace, resume=name, environment=environment) as neighbour:
            await neighbour.recover()
    except SessionBusy:
        return False
    except StorageError:
        raise
    except RefoldError:  # It is damaged or deleted, which must not hold up the others.
        Writers(home.folder).leave(name)
    finally:
        lock.release()
    return True
