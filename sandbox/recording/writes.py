"""The writes to each path since the last checkpoint, kept in a file that survives a kill.

A write is noted before it happens, with the result that it should have. Its real result is
confirmed when the path is next looked at. If the path then holds something else, someone else has
changed it in between, and that change is not the command's.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from refold.events.git_changes import GitChange
from refold.events.store.disk import make_private_folder, write_all
from refold.events.types import Checkpoint
from refold.events.values import GitHead

_TIME_SLACK_NS = 3 * 10**9  # Some disks round a file's time to two seconds.


class Version(Struct, frozen=True, array_like=True, gc=False):
    """What was at a path at one moment."""

    mode: int  # With the bits for the type.
    key: str = ""  # Names a file's content, which keeps it when it is moved. Or a link's target.
    size: int = 0
    mtime_ns: int = 0
    inode: int = 0
    blob: str = ""  # Set if the content is in the blob store already.

    @property
    def has_content(self) -> bool:
        return not (stat.S_ISDIR(self.mode) or stat.S_ISLNK(self.mode))


# What a prediction leaves open: the permissions, the exact time, or all but the file's identity.
Slack = Literal["", "mode", "time", "all"]


def matches(expected: Version | None, found: Version | None, slack: Slack = "") -> bool:
    """Say whether two versions are the same, as far as their metadata shows."""
    if expected is None or found is None:
        return expected is found
    if slack == "all":
        return found.has_content and expected.inode in (0, found.inode)
    if (expected.mode ^ found.mode) & (~0o7777 if slack == "mode" else ~0):
        return False
    if not found.has_content:
        return expected.key == found.key
    drift_ns = abs(expected.mtime_ns - found.mtime_ns)
    is_on_time = drift_ns <= (_TIME_SLACK_NS if slack == "time" else 0)
    return is_on_time and (expected.size, expected.inode) == (found.size, found.inode)


class Write(Struct, array_like=True, tag=0, gc=False):
    """One change to one path."""

    owner: int  # The number of the event that started the command.
    path: bytes
    before: Version | None
    after: Version | None
    # "predicted": `after` is what the call should leave. "open": the command has the file open.
    # "shared": someone else wrote to the file while the command had it open.
    status: Literal["predicted", "open", "done", "shared"]
    slack: Slack = ""


class Closed(Struct, array_like=True, tag=1):
    """The command closed a file, which then held `after`."""

    path: bytes
    after: Version | None
    shared: bool


class HeadMove(Struct, array_like=True, tag=2):
    """A command is about to move git's HEAD."""

    owner: int
    before: GitHead
    after: GitHead


class Unreadable(Struct, array_like=True, tag=3):
    """A process did not let its memory be read, so the record of this command is incomplete."""

    owner: int


class Flushed(Struct, array_like=True, tag=4):
    """All earlier entries became these checkpoints, which follow event `seq` in the log."""

    seq: int
    checkpoints: list[Checkpoint]
    unfinished: list[Write]


class GitWrite(Struct, array_like=True, tag=5):
    """A command is about to change the repository."""

    owner: int
    changes: list[GitChange]
    base: str | None  # The commit that is checked out.
    in_operation: bool  # A merge or rebase is in progress.
    tips: list[str] = []  # The values of all refs, except those that an earlier entry has.
    operation: dict[str, str] | None = None  # The files of a merge or rebase, before any write.


class Followed(Struct, array_like=True, tag=6, gc=False):
    """The state of an `OpenFile`, which is only read after a kill."""

    paths: list[bytes]
    owners: list[int]
    watch: int
    name: bytes
    own_moves: int
    is_shared: bool


class GitLock(Struct, array_like=True, tag=7):
    """A command is about to take or release one of git's lock files. It is read after a kill."""

    path: bytes  # Absolute.
    ctime_ns: int | None  # Of the file that is being released, or None if it is being created.


Entry = Write | Closed | Followed | HeadMove | GitWrite | GitLock | Unreadable | Flushed


class PendingWrites:
    """Every entry is written to the file before it takes effect. The file is not synced."""

    def __init__(self, file: Path) -> None:
        self.by_path: dict[str, list[Write]] = {}
        self.noted = 0  # Counts the writes, to show whether a call has added one.
        self.followed: dict[bytes, Followed] = {}  # The latest entry for each path.
        self.head_moves: list[HeadMove] = []
        self.git_writes: list[GitWrite] = []
        self.git_locks: dict[bytes, int | None] = {}  # The latest entry's time for each path.
        self.unreadable: set[int] = set()
        self.flushed: Flushed | None = None
        self._file, self._descriptor, self._size = file, -1, 0
        self._encode = msgspec.msgpack.Encoder().encode
        with suppress(FileNotFoundError):
            self._load(file.read_bytes())

    def __bool__(self) -> bool:
        return bool(self.by_path or self.head_moves or self.git_writes or self.unreadable)

    def last(self, path: str) -> Write | None:
        writes = self.by_path.get(path)
        return writes[-1] if writes else None

    def add(self, *entries: Entry, must_store: bool = True) -> None:
        """Store and apply entries. With `must_store`, a full disk raises and none is applied."""
        try:
            self._store(entries)
        except OSError:
            if must_store:
                raise
        for entry in entries:
            self._apply(entry)

    def confirm(self, path: str, found: Version | None) -> None:
        """Finish a path's last write, given what is at the path now."""
        writes = self.by_path.get(path)
        if not writes:
            return
        last = writes[-1]
        if last.status == "open" or (
            last.status == "predicted" and matches(last.after, found, last.slack)
        ):
            last.after, last.status = found, "done"
        elif last.status == "predicted" and matches(last.before, found):
            writes.pop()  # The call failed.
            return
        elif last.status == "predicted":
            last.status = "done"
        if len(writes) > 1 and (earlier := writes[-2]).status == last.status == "done":  # noqa: SIM102
            if earlier.owner == last.owner and earlier.after == last.before:
                earlier.after = writes.pop().after

    def forget(self, paths: list[str]) -> None:
        """Drop the writes to these paths. Call it only just after a checkpoint."""
        writes = (w for path, each in self.by_path.items() if path not in paths for w in each)
        self.add(Flushed(0, [], list(writes)), must_store=False)
        self.clear_file()

    def clear_file(self) -> None:
        """Forget the entries on disk, once the log has them all."""
        self.flushed = None
        if self._size and not self:
            self.close()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
        if not (self or self.flushed):
            self._file.unlink(missing_ok=True)
            self._size = 0

    def _apply(self, entry: Entry) -> None:
        if isinstance(entry, Write):
            path = os.fsdecode(entry.path)
            self.noted += 1
            self.confirm(path, entry.before)
            self.by_path.setdefault(path, []).append(entry)
        elif isinstance(entry, Closed):
            if (last := self.last(path := os.fsdecode(entry.path))) and (
                last.status == "open" or entry.shared
            ):
                last.after, last.status = entry.after, "shared" if entry.shared else "done"
                self.confirm(path, entry.after)
        elif isinstance(entry, Followed):
            for name in entry.paths:
                self.followed[name] = entry
        elif isinstance(entry, HeadMove):
            self.head_moves.append(entry)
        elif isinstance(entry, GitWrite):
            self.git_writes.append(entry)
        elif isinstance(entry, GitLock):
            self.git_locks[entry.path] = entry.ctime_ns
        elif isinstance(entry, Unreadable):
            self.unreadable.add(entry.owner)
        else:
            self.by_path = {os.fsdecode(write.path): [write] for write in entry.unfinished}
            self.head_moves, self.unreadable, self.flushed = [], set(), entry
            self.git_writes, self.git_locks = [], {}
            unfinished = {write.path for write in entry.unfinished} & self.followed.keys()
            self.followed = {name: self.followed[name] for name in unfinished}

    def _store(self, entries: tuple[Entry, ...]) -> None:
        if self._descriptor < 0:
            make_private_folder(self._file.parent)
            self._descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.ftruncate(self._descriptor, self._size)  # A kill may have left half a frame.
        body = self._encode(entries)
        try:
            write_all(self._descriptor, len(body).to_bytes(4) + body)
        except OSError:
            os.ftruncate(self._descriptor, self._size)
            raise
        self._size += 4 + len(body)

    def _load(self, content: bytes) -> None:
        """Apply each frame, a length and a list of entries, up to the first that is not whole."""
        decoder, view = msgspec.msgpack.Decoder(list[Entry]), memoryview(content)
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            while self._size < len(content):
                start = self._size + 4
                end = start + int.from_bytes(view[self._size : start])
                if end > len(content):
                    return
                for entry in decoder.decode(view[start:end]):
                    self._apply(entry)
                self._size = end
