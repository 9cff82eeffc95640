"""Records which sessions are in the middle of a write. Unlike a lock, this survives a kill.

$REFOLD_HOME/writers/SESSION is a link to that session's workspace. A session that gets the lock and
finds another's link knows that a write was cut off, and that no log has its outcome yet.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from refold.events.store.disk import make_private_folder, storing


class ActiveWrites:
    def __init__(self, home: Path) -> None:
        self._folder = home / "writers"

    def enter(self, session: str, workspace: Path) -> None:
        with storing(self._folder), suppress(FileExistsError):
            make_private_folder(self._folder)
            os.symlink(workspace, self._folder / session)

    def leave(self, session: str) -> None:
        # A link that is left behind only makes the next writer check the log.
        with suppress(OSError):
            os.unlink(self._folder / session)

    def near(self, workspace: Path) -> Iterator[str]:
        """Yield the sessions that are writing in this folder, or in one above or below it."""
        for session in os.listdir(self._folder) if self._folder.is_dir() else ():
            with suppress(OSError):
                other = (self._folder / session).readlink()
                if not other.is_dir():
                    self.leave(session)
                elif other.is_relative_to(workspace) or workspace.is_relative_to(other):
                    yield session
