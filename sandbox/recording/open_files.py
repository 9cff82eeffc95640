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

from msgspec.structs import replace

from refold.sandbox.files import inotify
from refold.sandbox.recording.event_queue import EventQueue
from refold.sandbox.recording.paths import WorkspacePaths
from refold.sandbox.recording.writes import Closed, Followed, PendingWrites

_EVENTS = inotify.MODIFY | inotify.CLOSE_WRITE | inotify.MOVED_TO | inotify.EXCL_UNLINK
_BATCH_S = 0.002  # Reading events in batches is cheaper than waking for each one.
_MAX_BATCHES = 64  # Without a limit, a busy writer could keep the reader going for ever.
_IDLE_MS = 1000

FolderEntry = tuple[int, str]  # The watch of a folder, and a name in it.


@dataclass(eq=False, slots=True)
class OpenFile:
    paths: list[str]  # The name that was opened, and then the file's other hard links.
    owners: list[int]  # One for each open that has not been closed, the latest last.
    entry: FolderEntry | None  # Without one, the file counts as open until its command ends.
    opened_at: float = 0
    is_new: bool = False  # The open created it, so no one else can have had it open before.
    is_shared: bool = False
    own_moves: int = 0  # The renames onto this name that a command is about to make.
    own_watch: int | None = None  # See `OpenFiles.count_every_close`.

    def take_event(self, mask: int) -> bool:
        """Take in an event for this file, and say whether it changed anything."""
        if mask & inotify.MOVED_TO:
            self.own_moves -= 1
            self.is_shared |= self.own_moves < 0
        elif mask & inotify.CLOSE_WRITE and self.owners:
            self.owners.pop()
        elif mask & inotify.CLOSE_WRITE or not (self.owners or self.is_shared):
            self.is_shared = True
        else:
            return False
        return True

    def as_entry(self) -> Followed:
        watch, name = self.entry or (0, "")
        paths = list(map(os.fsencode, self.paths))
        return Followed(
            paths, self.owners[:], watch, os.fsencode(name), self.own_moves, self.is_shared
        )


class OpenFiles:
    """The files that commands have open for writing. Hold `lock` while calling any method.

    `on_event` is called, with the lock held, when a file has been closed, replaced or shared.
    """

    def __init__(
        self,
        paths: WorkspacePaths,
        pending: PendingWrites,
        lock: threading.Lock,
        on_event: Callable[[OpenFile], None],
    ) -> None:
        self.by_path: dict[str, OpenFile] = {}
        self._paths, self._pending, self._lock, self._on_event = paths, pending, lock, on_event
        self._concluded: dict[FolderEntry | None, OpenFile] = {}
        self._by_entry: dict[FolderEntry | None, OpenFile] = {}
        self._watches: dict[str, int] = {}  # By folder.
        self._all_watches: set[int] = set()
        self._queue: EventQueue | None = None
        self._is_listening = False

    def queue(self) -> EventQueue | None:
        """Return the queue of events, or None if the system cannot provide one."""
        if not self._queue:
            with suppress(OSError):
                self._queue = EventQueue()
        return self._queue

    def entry_for(self, path: str) -> FolderEntry | None:
        """Watch a path's folder, and return what the events for that path will carry."""
        folder, _, name = path.rpartition("/")
        if not (watch := self._watches.get(folder) or self._watch(folder, _EVENTS)):
            return None
        self._watches[folder] = watch
        return watch, name

    def count_every_close(self, file: OpenFile) -> None:
        """Keep inotify from reporting two closes in a row as one.

        It only merges neighbours, and a watch on the file itself puts an event between them.
        """
        mask = inotify.CLOSE_WRITE | inotify.DONT_FOLLOW
        file.own_watch = file.own_watch or self._watch(file.paths[0], mask)

    def add(self, file: OpenFile, *, is_stored: bool = False) -> None:
        """Follow a file, or go on following one that has changed."""
        if not is_stored:
            self._pending.add(file.as_entry(), must_store=False)
        for path in file.paths:
            self.by_path[path] = file
        self._by_entry[file.entry] = file
        if self._queue and not self._is_listening:
            self._is_listening = True
            threading.Thread(target=self._listen, args=(self._queue,), daemon=True).start()

    def remove(self, file: OpenFile) -> None:
        for path in file.paths:
            self.by_path.pop(path, None)
        self._by_entry.pop(file.entry, None)

    def conclude(self, file: OpenFile) -> None:
        """Stop following a file whose result has been noted. Call `read_events` afterwards."""
        self.remove(file)
        self._concluded[file.entry] = file
        if self._queue and file.own_watch:
            self._queue.remove_watch(file.own_watch)
            self._all_watches.discard(file.own_watch)

    def read_events(self) -> None:
        for batch in self._queue.batches(_MAX_BATCHES) if self._queue else ():
            changed: dict[OpenFile, None] = {}
            for watch, mask, name in batch:
                if file := self._concluded.pop((watch, name), None):
                    self._note_late_write(file)
                elif (file := self._by_entry.get((watch, name))) and file.take_event(mask):
                    changed[file] = None
            for file in changed:
                self._on_event(file)
                if file.entry in self._by_entry:
                    self.add(file)
        self._concluded.clear()

    def take_last_events(self, data: bytes) -> None:
        """Find who else wrote to the files that were open at a kill, from the events it left."""
        files = {}
        for path, each in self._pending.followed.items():
            if (last := self._pending.last(os.fsdecode(path))) and last.status == "open":
                entry = each.watch, os.fsdecode(each.name)
                files[entry] = each, OpenFile([], each.owners[:], entry, own_moves=each.own_moves)
        for watch, mask, name in inotify.parse_events(data):
            if watch and (found := files.get((watch, name))):
                found[1].take_event(mask)
        for followed, file in files.values():
            if file.is_shared:
                self._pending.add(replace(followed, is_shared=True), must_store=False)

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
        files = self.by_path.values()
        used = {file.own_watch for file in files} | {f.entry[0] for f in files if f.entry}
        for watch in self._all_watches - used:
            if self._queue:
                self._queue.remove_watch(watch)
        self._all_watches &= used

    def close(self) -> None:
        if self._queue:
            self._queue.close()
        self._queue = None
        self._all_watches.clear()
        self.forget_folders()

    def _note_late_write(self, file: OpenFile) -> None:
        """Note that someone wrote to a file, perhaps before the command's result was read."""
        for last in filter(None, map(self._pending.last, file.paths)):
            self._pending.add(Closed(last.path, last.after, shared=True), must_store=False)

    def _watch(self, path: str, mask: int) -> int | None:
        with suppress(OSError):
            if queue := self.queue():
                self._all_watches.add(watch := queue.add_watch(self._paths.prefix + path, mask))
                return watch
        return None

    def _listen(self, queue: EventQueue) -> None:
        poll = select.poll()
        with suppress(ValueError):  # It has been closed already.
            poll.register(queue, select.POLLIN)
        while True:
            is_ready = poll.poll(_IDLE_MS)
            time.sleep(_BATCH_S)
            with self._lock:
                if self._queue is not queue or not (is_ready or self._by_entry):
                    self._is_listening = False
                    return
                self.read_events()
