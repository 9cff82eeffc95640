"""Works out what a paused operation will do to each path, and saves what it would destroy.

Each method saves first and notes its writes last, so it can be repeated if saving raises.
"""

import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from refold.sandbox.checkpoints.tree import FileEntry
from refold.sandbox.files.cache_folders import CacheFolders
from refold.sandbox.files.safe_read import stamp_of
from refold.sandbox.recording.command import CannotSave
from refold.sandbox.recording.open_files import OpenFile, OpenFiles
from refold.sandbox.recording.paths import WorkspacePaths, in_root_of, names_below
from refold.sandbox.recording.saver import LARGE_BYTES, Method, Saver
from refold.sandbox.recording.syscalls import Operation, WouldBlock
from refold.sandbox.recording.writes import Closed, PendingWrites, Slack, Version, Write, matches

_NO_REPLACE, _EXCHANGE = 1, 2  # The flags of renameat2.
_MAX_WAIT_S = 0.5  # How long to wait for a call that may also have failed.
_IN_FLIGHT_S = 2  # A call that was allowed to continue has been made after this long.

EntryOf = Callable[[str], FileEntry | None]  # Returns what the last checkpoint knows of a path.
# A file's old name, its new name and its version. A name outside the workspace is None.
Move = tuple[str | None, str | None, Version]


@dataclass(slots=True)
class Caller:
    """The thread that made a call, and what may be done on its behalf."""

    thread: int
    owner: int
    may_block: bool
    may_lose: bool

    @classmethod
    def on_behalf_of(cls, owner: int) -> "Caller":
        """Return a caller for the recorder's own work, which has no paused call to refuse."""
        return cls(0, owner, may_block=True, may_lose=True)


class Effects:
    """Turns operations into pending writes. Hold `lock` while calling any method."""

    def __init__(
        self,
        paths: WorkspacePaths,
        pending: PendingWrites,
        saver: Saver,
        entry_of: EntryOf,
        lock: threading.Lock,
    ) -> None:
        self._paths, self._pending, self._saver, self._entry_of = paths, pending, saver, entry_of
        self.open_files = OpenFiles(paths, pending, lock, self._after_event)
        self.caches = CacheFolders(paths.prefix)
        # The owner of each key whose content no checkpoint has seen. It may overwrite that freely.
        self._fresh: dict[str, int] = {}
        self._names: dict[int, list[str]] | None = None  # By inode, once a hard link has mattered.
        self._latest: dict[int, tuple[float, list[Write]]] = {}  # By thread.

    def record(self, caller: Caller, operation: Operation, absolute: list[str]) -> None:
        """Note an operation, given the resolved path of each of its places."""
        kind, value = operation.kind, operation.value
        last = self._pending.last(absolute[-1][len(self._paths.prefix) :])
        if kind in ("rename", "unlink") or (last and last.status != "done"):
            self.wait_for_other_threads(caller)
        if kind not in ("open", "mkdir"):
            self.open_files.read_events()
        if kind == "rename":
            self._rename(caller, absolute[0], absolute[1], value or 0)
        elif kind == "link":
            self._link(caller, *absolute)
        elif (path := self._paths.inside(absolute[0])) is None:
            return
        elif kind == "open":
            self._open(caller, path, value or 0)
        elif kind == "unlink":
            self._unlink(caller, path)
        elif kind == "mkdir":
            self._create(caller, path, Version(stat.S_IFDIR), "mode")
        elif kind == "symlink":
            self._create(caller, path, Version(stat.S_IFLNK, operation.target), "mode")
        elif kind == "mknod":
            self._create(caller, path, self._new_content(caller.owner), "all")
        else:
            self._change_in_place(caller, path, operation)

    def wait_for_other_threads(self, caller: Caller) -> None:
        """Wait until the kernel has made the calls that other threads were just allowed to make.

        Until then, a path does not show what this call will find there.
        """
        now = time.monotonic()
        for thread, (noted_at, writes) in list(self._latest.items()):
            if thread == caller.thread:
                continue
            while self._is_in_flight(writes) and time.monotonic() < noted_at + _MAX_WAIT_S:
                if not caller.may_block:
                    raise WouldBlock
                if not os.path.exists(f"/proc/{thread}"):
                    break  # The call has failed.
                time.sleep(0.0002)
            if noted_at < now - _IN_FLIGHT_S or not self._is_in_flight(writes):
                del self._latest[thread]

    def _is_in_flight(self, writes: list[Write]) -> bool:
        """Judge a call by its last unconfirmed write. Moving an open file confirms one at once."""
        for write in reversed(writes):
            path = os.fsdecode(write.path)
            if write.status in ("predicted", "open") and self._pending.last(path) is write:
                return matches(write.before, self.version_at(path))
        return False

    def version_at(self, path: str) -> Version | None:
        """Return what is at a path now, with the key that its content is known by."""
        return self._version(path, self._paths.status(path))

    def close_file(self, file: OpenFile) -> None:
        """Finish the writes to a file that no command has open any longer."""
        self.open_files.conclude(file)
        for path in file.paths:
            self.finish_open(path, is_shared=file.is_shared)

    def finish_open(self, path: str, *, is_shared: bool) -> None:
        """Note what an open file holds now as the result of its write."""
        last = self._pending.last(path)
        if not last or last.status != "open":
            return
        before, found = last.before, self.version_at(path)
        if before and found:
            is_shared |= before.inode != found.inode
            if matches(before, found, "mode") and self._saver.is_unchanged(path, before):
                found = replace(before, mode=found.mode)
            elif found.size <= LARGE_BYTES and self._is_covered(path):
                # If the user edits it before the next checkpoint, the two can be told apart.
                with suppress(CannotSave):
                    self._saver.save(path, found, "copy", may_block=True)
        self._pending.add(Closed(last.path, found, is_shared), must_store=False)

    def split(self, file: OpenFile, caller: Caller) -> None:
        """End the current write to an open file, and begin one for the caller."""
        self.open_files.count_every_close(file)
        for path in file.paths:
            self.finish_open(path, is_shared=file.is_shared)
            if found := self.version_at(path):
                self._fresh.pop(found.key, None)
                self._save(caller, path, found, "copy")
                self._pending.add(self._opening(caller.owner, path, found))

    def in_flight(self) -> list[Write]:
        """Return the writes that the kernel may not have made yet."""
        since = time.monotonic() - _IN_FLIGHT_S
        recent = (write for at, writes in self._latest.values() if at > since for write in writes)
        return [write for write in recent if write.status == "predicted"]

    def start_batch(self, carried: list[Write]) -> None:
        """Forget what was only true until the checkpoint that has just been made."""
        self.caches, self._names = CacheFolders(self._paths.prefix), None
        self._fresh = {w.after.key: w.owner for w in carried if w.after and w.status == "open"}
        if not carried:
            self._latest.clear()
        self.open_files.drop_unused_watches()

    def _open(self, caller: Caller, path: str, flags: int) -> None:
        status = self._paths.status(path)
        if status or path in self.open_files.by_path:  # A new name has no events to wait for.
            self.open_files.read_events()
        is_for_writing = flags & os.O_ACCMODE != os.O_RDONLY
        if status is None:
            if flags & os.O_CREAT and is_for_writing:
                self._begin_writing(caller, path, None)
            elif flags & os.O_CREAT:
                self._create(caller, path, self._new_content(caller.owner), "all")
            return
        will_fail = flags & os.O_CREAT and flags & os.O_EXCL
        seen = in_root_of(caller.thread, self._paths.prefix + path)
        if will_fail or not stat.S_ISREG(status.st_mode) or not os.access(seen, os.W_OK):
            return
        if is_for_writing:
            self._begin_writing(caller, path, status)
        elif flags & os.O_TRUNC:
            self._change_in_place(caller, path, Operation("truncate", [], 0))

    def _begin_writing(self, caller: Caller, path: str, status: os.stat_result | None) -> None:
        if file := self.open_files.by_path.get(path):
            if file.owners[-1:] != [caller.owner]:
                self.split(file, caller)
            file.owners.append(caller.owner)
            file.opened_at = time.monotonic()
            self.open_files.add(file)
            return
        versions = self._with_hard_links(caller, path, status)
        for name, version in versions.items():
            self._save(caller, name, version, "copy")
        writes = [self._opening(caller.owner, *each) for each in versions.items()]
        entry, now = self.open_files.entry_for(path), time.monotonic()
        file = OpenFile([*versions], [caller.owner], entry, now, is_new=not status)
        if status:  # Someone may have saved it during the backup, before events were followed.
            file.is_shared = not matches(versions[path], self.version_at(path), "mode")
        self._pending.add(*writes, file.as_entry())
        if file.is_new:
            self._latest[caller.thread] = now, writes
        else:
            self.open_files.count_every_close(file)
        self.open_files.add(file, is_stored=True)

    def _opening(self, owner: int, path: str, before: Version | None) -> Write:
        return Write(owner, os.fsencode(path), before, self._new_content(owner), "open")

    def _after_event(self, file: OpenFile) -> None:
        path, last = file.paths[0], self._pending.last(file.paths[0])
        if not file.owners:
            # The close may have been the user's, in which case the command's is still to come.
            was_just_created = file.is_new and time.monotonic() - file.opened_at < 0.01
            if was_just_created or not self.open_files.has_writer(path):
                self.close_file(file)
        elif last and last.owner != file.owners[-1]:
            with suppress(OSError):
                self.split(file, Caller.on_behalf_of(file.owners[-1]))

    def _unlink(self, caller: Caller, path: str) -> None:
        status = self._paths.status(path)
        if status is None:
            return
        if stat.S_ISDIR(status.st_mode):
            self.open_files.forget_folders()
        version = self._save_before_unlink(caller, path, status)
        self._note(caller, [(path, version, None, "")])

    def _save_before_unlink(
        self, caller: Caller, path: str, status: os.stat_result | None
    ) -> Version | None:
        is_open = (file := self._detach(path)) is not None
        if file and file.paths and file.entry and file.entry[1] == path.rpartition("/")[2]:
            # The watched name is going. The file's other names stay open until the command ends.
            self.open_files.remove(file)
            file.entry = None
            self.open_files.add(file)
        version = self._version(path, status)
        # A saved link would change with the file's other names, or through an open descriptor.
        is_alone = status and status.st_nlink == 1 and not is_open
        self._save(caller, path, version, "link" if is_alone else "copy")
        return version

    def _detach(self, path: str) -> OpenFile | None:
        """Finish the write to an open file under a name that it is about to lose."""
        if file := self.open_files.by_path.get(path):
            self.open_files.remove(file)
            self.finish_open(path, is_shared=file.is_shared)
            file.paths.remove(path)
            if file.paths:
                self.open_files.add(file)
        return file

    def _create(self, caller: Caller, path: str, version: Version, slack: Slack) -> None:
        if self._paths.status(path) is None:
            self._note(caller, [(path, None, version, slack)])

    def _change_in_place(self, caller: Caller, path: str, operation: Operation) -> None:
        """Note a truncation, or a change of the mode or the time."""
        kind, value = operation.kind, operation.value
        status = None if path in self.open_files.by_path else self._paths.status(path)
        if status is None or stat.S_ISLNK(status.st_mode):
            return  # An open file's write takes in whatever happens to it.
        if kind == "chmod" and value is not None and value & 0o7777 == status.st_mode & 0o7777:
            return
        if kind != "chmod" and not stat.S_ISREG(status.st_mode):
            return
        changes: list[tuple[str, Version | None, Version | None, Slack]] = []
        for name, before in self._with_hard_links(caller, path, status).items():
            assert before
            if kind == "truncate":
                self._save(caller, name, before, "copy")
                key = self._new_content(caller.owner).key
                after = Version(before.mode, key, value or 0, time.time_ns(), before.inode)
            elif kind == "utime":
                after = replace(before, mtime_ns=max(-(2**33), min(value or 0, 2**33)) * 10**9)
            else:
                after = replace(before, mode=stat.S_IFMT(before.mode) | (value or 0) & 0o7777)
            changes.append((name, before, after, "mode" if kind == "chmod" else "time"))
        self._note(caller, changes)

    def _link(self, caller: Caller, source: str, destination: str) -> None:
        old_name, new_name = self._paths.inside(source), self._paths.inside(destination)
        if new_name is None:
            # The command can now write to the file under a name that is not recorded.
            if old_name and not destination.startswith(self._paths.prefix):
                self._open(caller, old_name, os.O_WRONLY)
            return
        if self._paths.status(new_name):
            return
        version = self._new_content(caller.owner)
        if file := self.open_files.by_path.get(old_name or ""):
            self._pending.add(self._opening(caller.owner, new_name, None))
            file.paths.append(new_name)
            self._names = None
            self.open_files.add(file)
        elif not source.startswith("/proc/") and (status := self._status_for(caller, source)):
            self._note(caller, [(new_name, None, _describe(source, status, version.key), "")])
            if self._names is not None:
                self._names.setdefault(status.st_ino, []).extend(filter(None, (old_name, new_name)))
        else:
            self._note(caller, [(new_name, None, version, "all")])  # It has no name so far.

    def _rename(self, caller: Caller, source: str, destination: str, flags: int) -> None:
        old_name, new_name = self._paths.inside(source), self._paths.inside(destination)
        if old_name and old_name == new_name:  # At most its spelling changes.
            new_name = self._paths.inside(destination, as_typed=True)
        if old_name == new_name or not (status := self._status_for(caller, source)):
            return
        replaced = self._paths.status(new_name) if new_name else None
        other = self._status_for(caller, destination) if flags & _EXCHANGE else None
        if not other and _cannot_replace(destination, replaced, status, flags):
            return
        moves = self._moves(caller, source, status, old_name, new_name)
        before: dict[str, Version | None] = {}
        if other:
            moves += self._moves(caller, destination, other, new_name, old_name)
        elif new_name and replaced:
            before[new_name] = self._save_before_unlink(caller, new_name, replaced)
        before |= {old: version for old, _, version in moves if old}
        for move in moves:
            self._save_moved(caller, move)
        # Each open file, with whether the name that moves is the one that is watched.
        still_open = [
            (file, old == file.paths[0], new)
            for old, new, _ in moves
            if (file := self.open_files.by_path.get(old or ""))
        ]
        after: dict[str, Version | None] = {old: None for old, _, _ in moves if old}
        for old in after:
            self._detach(old)
        after |= {new: version for _, new, version in moves if new}
        self._note(caller, [(path, before.get(path), after[path], "") for path in after])
        for file, is_watched, new in still_open:
            if new:
                self._pending.add(self._opening(caller.owner, new, after[new]))
                # A file that moves with its folder keeps its watch.
                self._reattach(file, new, is_watched, needs_watch=new in (old_name, new_name))
        self._names = None

    def _save_moved(self, caller: Caller, move: Move) -> None:
        old, new, version = move
        if not old:
            return
        # A checkpoint needs the content, or no path that undo restores will hold it.
        if not new or self._is_covered(old) or self.caches.holding(new):
            self._save(caller, old, version, "copy")
        elif version.size <= LARGE_BYTES and self._is_covered(new):
            self._save(caller, old, version, "copy", even_fresh=True)

    def _reattach(self, file: OpenFile, name: str, is_watched: bool, *, needs_watch: bool) -> None:
        """Follow an open file under the name that a rename is about to give it."""
        self.open_files.remove(file)
        file.paths.insert(0 if is_watched else len(file.paths), name)
        if is_watched and needs_watch:
            file.entry = self.open_files.entry_for(name)
            file.own_moves += 1
        self.open_files.add(file)

    def _moves(
        self, caller: Caller, source: str, status: os.stat_result, old: str | None, new: str | None
    ) -> list[Move]:
        """List the old name, the new name and the version of everything that a rename moves."""
        found = {"": status}
        source = in_root_of(caller.thread, source)
        if stat.S_ISDIR(status.st_mode):
            if not caller.may_block:
                raise WouldBlock
            self.open_files.forget_folders()
            for below, entry in names_below(source):
                with suppress(OSError):
                    found[below] = entry.stat(follow_symlinks=False)
        moves = []
        for below, each in found.items():
            if old and (file := self.open_files.by_path.get(old + below)):
                self.finish_open(old + below, is_shared=file.is_shared)
            version = self._version(old + below, each) if old else None
            version = version or _describe(source + below, each, self._saver.new_key())
            moves.append((old and old + below, new and new + below, version))
        return moves

    def _note(
        self, caller: Caller, changes: list[tuple[str, Version | None, Version | None, Slack]]
    ) -> None:
        writes = [
            Write(caller.owner, os.fsencode(path), before, after, "predicted", slack)
            for path, before, after, slack in changes
        ]
        self._pending.add(*writes)
        self._latest[caller.thread] = time.monotonic(), writes

    def _save(
        self,
        caller: Caller,
        path: str,
        version: Version | None,
        method: Method,
        *,
        even_fresh: bool = False,
    ) -> None:
        if not version or not version.has_content or version.blob:
            return
        if self._fresh.get(version.key) == caller.owner and not even_fresh:
            return
        if self.caches.holding(path) and not self._is_covered(path):
            return
        try:
            self._saver.save(path, version, method, may_block=caller.may_block)
        except CannotSave:
            if not (caller.may_lose or even_fresh):
                raise

    def _new_content(self, owner: int) -> Version:
        key = self._saver.new_key()
        self._fresh[key] = owner
        return Version(stat.S_IFREG, key)

    def _version(self, path: str, status: os.stat_result | None) -> Version | None:
        if status is None:
            return None
        found = _describe(self._paths.prefix + path, status, "")
        if not found.has_content:
            return found
        if last := self._pending.last(path):
            before_slack: Slack = "all" if last.status == "open" else "mode"
            after_slack = last.slack if last.status == "predicted" and last.slack else before_slack
            for known, slack in ((last.after, after_slack), (last.before, before_slack)):
                if known and matches(known, found, slack):
                    return replace(found, key=known.key, blob=known.blob)
        entry = self._entry_of(path)
        blob = entry.content.hex() if entry and entry.stamp == stamp_of(status) else ""
        return replace(found, key=self._saver.key_for(path, status), blob=blob)

    def _with_hard_links(
        self, caller: Caller, path: str, status: os.stat_result | None
    ) -> dict[str, Version | None]:
        """Return the version at a path, and at each other name of that file in the workspace."""
        versions = {path: self._version(path, status)}
        if not status or status.st_nlink == 1 or not stat.S_ISREG(status.st_mode):
            return versions
        if self._names is None:
            if not caller.may_block:
                raise WouldBlock
            self._names = {}
            for below, entry in names_below(self._paths.prefix[:-1]):
                self._names.setdefault(entry.inode(), []).append(below[1:])
        for name in self._names.get(status.st_ino, ()):
            other = self._paths.inside(self._paths.prefix + name) and self._paths.status(name)
            if other and os.path.samestat(status, other) and name not in versions:
                versions[name] = self._version(name, other)
        return versions

    def _is_covered(self, path: str) -> bool:
        entry = self._entry_of(path) if path else None
        return bool(entry and entry.mode and not entry.reason)

    def _status_for(self, caller: Caller, absolute: str) -> os.stat_result | None:
        """Return what the caller finds at an absolute path, which may be outside the workspace."""
        try:
            return os.lstat(in_root_of(caller.thread, absolute))
        except OSError:
            return None


def _cannot_replace(
    absolute: str, replaced: os.stat_result | None, moved: os.stat_result, flags: int
) -> bool:
    """Say whether a rename will fail because of what is at its destination."""
    if replaced is None or flags & _EXCHANGE:
        return bool(flags & _EXCHANGE)
    is_folder = stat.S_ISDIR(replaced.st_mode)
    if flags & _NO_REPLACE or os.path.samestat(replaced, moved):
        return True
    return is_folder != stat.S_ISDIR(moved.st_mode) or (is_folder and any(names_below(absolute)))


def _describe(absolute: str, status: os.stat_result, key: str) -> Version:
    if stat.S_ISDIR(status.st_mode):
        return Version(status.st_mode)
    if stat.S_ISLNK(status.st_mode):
        with suppress(OSError):
            return Version(status.st_mode, os.readlink(absolute))
    return Version(status.st_mode, key, status.st_size, status.st_mtime_ns, status.st_ino)
