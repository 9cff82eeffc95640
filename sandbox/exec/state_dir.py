"""A session's folder under $REFOLD_HOME/sandbox, which exists while its sandbox does.

stamp   when the last command's processes were all gone, or 0 while one runs. The supervisor
        then touches it every second. If refold dies, it adds the recorder's last events
tmp/    the commands' temporary folder
git/    copies of the repositories that a command could damage
tools/  scripts and settings that refold gives to commands, which can only read them
caches/ package caches that are not to outlast the session
proof/  where an untried backend shows that it can refuse a write
env-*   the project's .env without its keys
owed    the pending repair, from the start of a command that could damage git until it is repaired
repaired  the notes on a repair that was made after a crash, until the session has logged them
"""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

from refold.events.store.blobs import digest_of
from refold.events.store.disk import storing
from refold.events.store.lock import open_locked
from refold.sandbox.files.remove import remove

LONGEST_TEMP = 60
_TIME_BYTES = 20


class SandboxStateDir:
    def __init__(self, home: Path, session_id: str) -> None:
        self.home = home
        self.folder = home / "sandbox" / session_id
        self.end_time_file = self.folder / "stamp"
        self.temp = self.folder / "tmp"
        self.git = self.folder / "git"
        self.tools = self.folder / "tools"
        self.caches = self.folder / "caches"
        self.proof = self.folder / "proof"
        self.repair_file = self.folder / "owed"
        self.repair_notes = self.folder / "repaired"
        self.set_aside = home / "set-aside" / session_id  # This is kept after the rest is removed.
        self._link = Path(f"/tmp/refold-{zlib.crc32(bytes(self.temp)):08x}")

    def open(self) -> int:
        """Create the folder, and return a descriptor of the end time file.

        That file is locked for as long as refold or a supervisor has it open.
        """
        with storing(self.folder):
            end_time_file = open_locked(self.end_time_file, shared=True)
            # A call may be logged and its command never start, so the file always needs a time.
            if not os.fstat(end_time_file).st_size:
                write_end_time(end_time_file, time.time_ns())
            self.temp.mkdir(0o700, exist_ok=True)
            self.proof.mkdir(exist_ok=True)
            self.tools.mkdir(exist_ok=True)
        tidy_after_dead_sessions(self.folder.parent.parent)
        return end_time_file

    def add_tool(self, name: str, text: str) -> Path:
        """Write a file for commands, under its hash, so that a running job's files never change."""
        content = os.fsencode(text)
        path = self.tools / digest_of(content)[:16] / name
        if not path.exists():
            with storing(path):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
                path.chmod(0o700)
        return path

    def short_name_of_temp(self) -> Path:
        """Return a short path to the temporary folder.

        A Unix socket's whole path must fit in about 100 bytes.
        """
        if len(bytes(self.temp)) <= LONGEST_TEMP:
            return self.temp
        with suppress(OSError):
            self._link.symlink_to(self.temp)
            _remove_dangling_links()
        return self._link if self._is_linked() else self.temp

    def _is_linked(self) -> bool:
        try:
            return _is_own(self._link) and self._link.readlink() == self.temp
        except OSError:
            return False

    def in_use(self) -> bool:
        try:
            os.close(open_locked(self.end_time_file, wait=False, flags=os.O_RDONLY))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def ended_at(self) -> int | None:
        try:
            return int(self.end_time_file.read_bytes()[:_TIME_BYTES]) or None
        except (OSError, ValueError):
            return None

    def take_last_events(self) -> bytes:
        """Return the events that a supervisor saved when refold died, and remove them."""
        with suppress(OSError):
            if events := self.end_time_file.read_bytes()[_TIME_BYTES:]:
                os.truncate(self.end_time_file, _TIME_BYTES)
                return events
        return b""

    def tidy(self, *, keep_end_time: bool) -> None:
        """Remove what is no longer needed.

        git's backup stays while a repair is pending, because it may be the only copy.
        """
        with suppress(OSError):
            if self._is_linked():
                self._link.unlink()
            for path in (self.temp, self.tools, self.caches, *self.folder.glob("env-*")):
                remove(path)
            if not self.repair_file.exists():
                remove(self.git if keep_end_time else self.folder)


def tidy_after_dead_sessions(home: Path) -> None:
    for folder in home.glob("sandbox/*"):
        other = SandboxStateDir(home, folder.name)
        if other.temp.exists() and not other.in_use():
            other.tidy(keep_end_time=True)


def write_end_time(end_time_file: int, nanoseconds: int) -> None:
    os.pwrite(end_time_file, b"%20d" % nanoseconds, 0)


def _is_own(link: Path) -> bool:
    return link.lstat().st_uid == os.geteuid()


def _remove_dangling_links() -> None:
    """Remove the links of killed sessions whose home folder is gone, since nothing else would."""
    for link in Path("/tmp").glob("refold-????????"):
        with suppress(OSError):
            if _is_own(link) and link.readlink().match("sandbox/*/tmp") and not link.exists():
                link.unlink()
