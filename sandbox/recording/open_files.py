"""Notices when a command closes a file that it has written, and whether anyone else wrote to it.

Writes through an open descriptor or a mapping are not paused, so a file is the command's from its
open to its last close. inotify reports each close. A close or a write that no recorded open
accounts for must be someone else's.
"""

import fcntl
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from refold.sandbox.files import inotify
from refold.sandbox.recording.paths import WorkspacePaths

_EVENTS = inotify.MODIFY | inotify.CLOSE_WRITE | inotify.MOVED_TO | inotify.EXCL_UNLINK
_BATCH_S = 0.002  # Reading events in batches is cheaper than waking for each one.
_IDLE_MS = 1000


@dataclass(eq=False, slots=True)
class OpenFile:
    paths: list[str]  # The name that was opened, and then the file's other hard links.
    owners: list[int]  # One for each open that has not been closed, the latest last.
    opened_at: float
    is_new: bool  # The open created it, so no one else can have had it open before.
    is_shared: bool = False
    own_moves: int = 0  # The renames onto this name that a command is about to make.
    entry: tuple[int, str] = (-1, "")  # The watch of its folder, and its name there.

    def is_closed_by(self, mask: int) -> bool:
        """Take in an event for this file, and say whether it closes one of the recorded opens."""
        if mask & inotify.MOVED_TO:
            self.own_moves -= 1
            self.is_shared |= self.own_moves < 0
        elif not self.owners:
            self.is_shared = True
        elif mask & inotify.CLOSE_WRITE:
            self.owners.pop()
            return True
        return False


class OpenFiles:
    """The files that commands have open for writing. Hold `lock` while calling any method.

    `on_close` is called, with the lock held, when a file has been closed once or more.
    `on_late_write` is called if someone wrote to a file while it was being concluded.
    """

    def __init__(
        self,
        paths: WorkspacePaths,
        lock: threading.Lock,
        on_close: Callable[[OpenFile], None],
        on_late_write: Callable[[OpenFile], None],
    ) -> None:
        self.by_path: dict[str, OpenFile] = {}
        self._paths, self._lock, self._on_close = paths, lock, on_close
        self._on_late_write = on_late_write
        self._concluded: dict[tuple[int, str], OpenFile] = {}
        self._by_entry: dict[tuple[int, str], OpenFile] = {}
        self._watches: dict[str, int] = {}  # By folder.
        self._all_watches: set[int] = set()
        self._inotify: inotify.Inotify | None = None
        self._is_listening = False

    def add(self, file: OpenFile) -> None:
        """Follow a file. Without a watch, it counts as open until its command ends."""
        for path in file.paths:
            self.by_path[path] = file
        folder, _, name = file.paths[0].rpartition("/")
        if file.entry[0] < 0:
            file.entry = self._watches.get(folder) or self._watch(folder), name
        self._by_entry[file.entry] = file
        if self._inotify and not self._is_listening:
            self._is_listening = True
            threading.Thread(target=self._listen, args=(self._inotify,), daemon=True).start()

    def remove(self, file: OpenFile) -> None:
        for path in file.paths:
            self.by_path.pop(path, None)
        self._by_entry.pop(file.entry, None)

    def conclude(self, file: OpenFile) -> None:
        """Stop following a file whose result has been noted. Call `read_events` afterwards."""
        self.remove(file)
        self._concluded[file.entry] = file

    def read_events(self) -> None:
        while True:
            # A write to one of these may have come before its result was noted.
            concluded, self._concluded = self._concluded, {}
            closed: dict[OpenFile, None] = {}
            for watch, mask, name in self._inotify.read_events() if self._inotify else ():
                if file := concluded.pop((watch, name), None):
                    self._on_late_write(file)
                elif (file := self._by_entry.get((watch, name))) and file.is_closed_by(mask):
                    closed[file] = None
            for file in closed:
                self._on_close(file)
            if not self._concluded:
                return

    def has_writer(self, path: str) -> bool | None:
        """Say whether any process has a file open for writing, or None if that is unknown.

        The kernel grants a read lease only if none has.
        """
        try:
            folder, name = self._paths.locate(path)
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        except OSError:
            return None
        try:
            # Someone may open it during the lease. The usual signal for that would kill refold.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return True if isinstance(error, BlockingIOError) else None
        finally:
            os.close(descriptor)
        return False

    def forget_folders(self) -> None:
        """Stop trusting that a folder's path still leads to the folder that is watched."""
        self._watches.clear()

    def drop_unused_watches(self) -> None:
        self.forget_folders()
        used = {watch for watch, _ in self._by_entry}
        for watch in self._all_watches - used:
            if self._inotify:
                self._inotify.remove_watch(watch)
        self._all_watches &= used

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = None
        self._all_watches.clear()
        self.forget_folders()

    def _watch(self, folder: str) -> int:
        with suppress(OSError):
            self._inotify = self._inotify or inotify.Inotify()
            watch = self._inotify.add_watch(self._paths.prefix + folder, _EVENTS)
            self._watches[folder] = watch
            self._all_watches.add(watch)
            return watch
        return -1

    def _listen(self, source: inotify.Inotify) -> None:
        poll = select.poll()
        with suppress(ValueError):  # It has been closed already.
            poll.register(source, select.POLLIN)
        while True:
            is_ready = poll.poll(_IDLE_MS)
            time.sleep(_BATCH_S)
            with self._lock:
                if not self._inotify or not (is_ready or self._by_entry):
                    self._is_listening = False
                    return
                self.read_events()
