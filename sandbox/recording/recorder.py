"""The recorder of one session: finds whose call it is, and asks before anything is lost."""

import errno
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from refold.events.errors import RefoldError
from refold.events.store.backups import BackupStore
from refold.events.types import Checkpoint
from refold.events.values import GitHead
from refold.sandbox.checkpoints.partial_manifest import NotRead, UnreadPaths
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.git.repository import Repository
from refold.sandbox.process_mark import owner_of
from refold.sandbox.recording.command import CannotSave, RecordedCommand
from refold.sandbox.recording.effects import Caller, Effects, EntryOf
from refold.sandbox.recording.git_writes import git_lock, git_write, may_be_git_state
from refold.sandbox.recording.open_files import OpenFile
from refold.sandbox.recording.paths import WorkspacePaths, certain_error, in_root_of, seen_by
from refold.sandbox.recording.saver import Saver
from refold.sandbox.recording.syscalls import (
    SYSCALLS,
    Operation,
    OperationReader,
    PausedCall,
    WouldBlock,
)
from refold.sandbox.recording.tracing import is_refused, note_use
from refold.sandbox.recording.writes import (
    Flushed,
    HeadMove,
    PendingWrites,
    Unreadable,
    Write,
    matches,
)

_LOCK_WAIT_S = 0.005
_CLOSED_AFTER_S = 2


class Recorder:
    """Records the writes of one session's commands.

    `handle` and `refused` are called from the listeners' threads, and `descriptors` needs no lock.
    Hold `lock` for other methods.
    """

    def __init__(
        self, workspace: Path, store: BackupStore, session: str, budget: int, entry_of: EntryOf
    ) -> None:
        self.lock = threading.Lock()
        self.is_running = threading.Event()  # While it is clear, each paused call stays paused.
        self.is_running.set()
        self.store = store
        self.records_reads = False  # It only applies to sandboxes that start afterwards.
        self.commands: dict[int, RecordedCommand] = {}  # Those that may be running, by owner.
        self.paths = WorkspacePaths(os.path.realpath(workspace))
        self.pending = PendingWrites(store.pending / session)
        self.saver = Saver(self.paths, store, budget)
        self.effects = Effects(self.paths, self.pending, self.saver, entry_of, self.lock)
        self.unread = UnreadPaths()
        # Waits until such paths are in the log's manifest, and says whether they are.
        self.read: Callable[[Sequence[str]], bool] = lambda paths: False
        self._reader: OperationReader | None = None
        self._undecided: list[str] = []  # The paths whose last write may still be to come.

    def handle(self, call: PausedCall, *, may_block: bool) -> int:
        """Record a paused call. Return 0 to let it continue, or the error that it should get.

        Raises WouldBlock if the work is slow and `may_block` is false.
        """
        if not self.is_running.is_set():
            if not may_block:
                raise WouldBlock
            self.is_running.wait()
        owner = _owner_of(call.thread)
        if owner < 0:  # A process can change its mark, and is still some command's.
            owner = max(self.commands.copy(), default=0)
        while command := self.commands.get(owner):
            caller = Caller(
                call.thread, owner, may_block=may_block, may_lose=bool(command.may_lose)
            )
            if not self.lock.acquire(timeout=-1 if may_block else _LOCK_WAIT_S):
                raise WouldBlock
            try:
                return self._record(call, caller, command)
            except (CannotSave, NotRead) as error:
                problem = error
            except WouldBlock:
                raise
            except Exception:  # Otherwise every command would wait for ever.
                if not self.unread:
                    return self._give_up_on(call, command)
                problem = NotRead()  # This call could change any path.
            finally:
                self.lock.release()
            if not may_block:
                raise WouldBlock
            if isinstance(problem, NotRead):
                if not self.read(problem.paths):
                    return errno.EIO
            elif not command.allows(problem):
                return errno.EPERM
        return 0

    def confirm_writes(self, ended_ns: int, *, split_open_files: bool) -> None:
        """Confirm every write that is over. Those that may still be to come are left predicted.

        `ended_ns` is when the commands of a killed session were last running.
        """
        effects = self.effects
        # A checkpoint must not end on content that a job is about to replace without a backup.
        effects.wait_for_other_threads(Caller.on_behalf_of(0))
        effects.open_files.read_events()
        for file in set(effects.open_files.by_path.values()):
            self._confirm_open_file(file, split=split_open_files)
        effects.open_files.read_events()
        in_flight = {id(write) for write in effects.in_flight() if write.owner in self.commands}
        self._undecided = []
        for path, writes in self.pending.by_path.items():
            if not writes or writes[-1].status not in ("open", "predicted"):
                continue
            if id(writes[-1]) in in_flight:
                self._undecided.append(path)
            elif writes[-1].status == "predicted":
                self.pending.confirm(path, effects.version_at(path))
            elif path not in effects.open_files.by_path:  # It was open when refold was killed.
                effects.finish_open(path, is_shared=self._was_shared(path, ended_ns))
        self.confirm_late_writes()

    def confirm_late_writes(self) -> bool:
        """Confirm the calls that the kernel has made since it let them continue. Say if any was."""
        earlier, self._undecided = self._undecided, []
        for path in earlier:
            last, found = self.pending.by_path[path][-1], self.effects.version_at(path)
            if matches(last.before, found):
                self._undecided.append(path)
            else:
                self.pending.confirm(path, found)
        return len(self._undecided) < len(earlier)

    def forget_replaced_files(self) -> None:
        """Stop following the open files that a rollback has replaced or deleted."""
        for file in set(self.effects.open_files.by_path.values()):
            last, status = self.pending.last(file.paths[0]), self.paths.status(file.paths[0])
            if not (last and last.before and status and last.before.inode == status.st_ino):
                self.effects.open_files.remove(file)
                self.pending.forget(file.paths)

    def flush(
        self, seq: int, checkpoints: list[Checkpoint], needed: set[str], carried: list[Write]
    ) -> None:
        """Replace the record with checkpoints that are to follow event `seq` in the log.

        `needed` are the keys of the content that they name, and `carried` the unfinished writes.
        """
        self.pending.add(Flushed(seq, checkpoints, carried), must_store=False)
        ends = (end for write in carried for end in (write.before, write.after))
        self.saver.finish(needed, {end.key for end in ends if end})
        self.effects.start_batch(carried)
        self.paths.close()

    def close(self) -> None:
        """Release everything. The recorder can still be used afterwards."""
        self.effects.open_files.close()
        self.saver.close()
        self.pending.close()
        self.paths.close()

    def refused(self, thread: int, address: str) -> None:
        """Note a connection that the sandbox has refused. This needs no lock."""
        if command := self.commands.get(_owner_of(thread)):
            command.deny_connection(address)

    def descriptors(self) -> dict[str, int]:
        """Return what a supervisor needs to finish the record if refold dies."""
        queue = self.effects.open_files.queue()
        return queue.descriptors if queue else {}

    def _was_shared(self, path: str, ended_ns: int) -> bool:
        """Say whether someone else has written to a file that was open when refold was killed."""
        followed, status = self.pending.followed.get(os.fsencode(path)), self.paths.status(path)
        return bool((followed and followed.is_shared) or (status and status.st_ctime_ns > ended_ns))

    def _confirm_open_file(self, file: OpenFile, *, split: bool) -> None:
        effects, path = self.effects, file.paths[0]
        file.owners[:] = [owner for owner in file.owners if owner in self.commands]
        # An open may have failed, or two closes of a new file may have been reported as one.
        is_old = time.monotonic() - file.opened_at > _CLOSED_AFTER_S
        if not file.owners or (is_old and effects.open_files.has_writer(path) is False):
            effects.close_file(file)
            return
        last, owner = self.pending.last(path), file.owners[-1]
        if split or not last or (last.status, last.owner) != ("open", owner):
            effects.split(file, Caller.on_behalf_of(owner))

    def _record(self, call: PausedCall, caller: Caller, command: RecordedCommand) -> int:
        if not command.has_begun:  # The supervisor is starting the shell, which is in the log.
            command.has_begun = call.name == "execve"
            command.reads = set() if self.records_reads else None
            return 0
        try:
            self._reader = self._reader or OperationReader()
            operation = self._reader.read(call)
        except PermissionError:
            raise  # The process does not let its memory be read.
        except OSError:
            return 0  # The process is gone, or its call has a bad address and will fail.
        if operation is None:
            return 0
        try:
            absolute = self._resolve(caller, operation)
        except OSError as error:
            seen = [seen_by(call.thread, place) for place in operation.places]
            return certain_error(operation, seen) if self.paths.prefix in str(error.filename) else 0
        only_uses = operation.kind in ("exec", "read")
        if only_uses or (self.records_reads and operation.can_read):
            note_use(command, call.thread, operation, absolute[0], self.paths)
        return 0 if only_uses else self._record_write(caller, command, operation, absolute)

    def _resolve(self, caller: Caller, operation: Operation) -> list[str]:
        with suppress(FileNotFoundError):
            return [self.paths.resolve(caller.thread, place) for place in operation.places]
        self.effects.wait_for_other_threads(caller)  # One of them may be making the folder.
        return [self.paths.resolve(caller.thread, place) for place in operation.places]

    def _record_write(
        self, caller: Caller, command: RecordedCommand, operation: Operation, absolute: list[str]
    ) -> int:
        is_ordinary = absolute[-1].startswith(self.paths.prefix) and "/.git/" not in absolute[-1]
        if command.is_read_only or not is_ordinary:
            refused = is_refused(command, caller.thread, operation, absolute[-1])
            if refused and len(absolute) == 1:
                return 0
        if self.unread:
            inside = map(self.paths.inside, absolute)
            self.unread.check(inside, only_creates=operation.kind == "mkdir")
        is_git_state = may_be_git_state(operation.kind, absolute[-1])
        if is_git_state and not caller.may_block:
            raise WouldBlock
        if not is_ordinary and (lock := git_lock(operation.kind, absolute[0])):
            self.pending.add(lock, must_store=False)
        noted = self.pending.noted
        try:
            if is_git_state:
                self._note_git_write(caller.owner, absolute)
            if operation.kind == "rename" and absolute[0] == f"{absolute[1]}.lock":
                self._note_head_move(caller.owner, absolute[1])
            self.effects.record(caller, operation, absolute)
        except (OSError, RefoldError):
            return errno.ENOSPC  # The entry could not be stored, so the write must not happen.
        if not is_ordinary or noted != self.pending.noted:
            return 0
        return certain_error(operation, [in_root_of(caller.thread, path) for path in absolute])

    def _give_up_on(self, call: PausedCall, command: RecordedCommand) -> int:
        """Let a call go unrecorded. What the record then fails to explain is judged by time."""
        command.is_partial = True
        may_write = SYSCALLS[call.name].kind != "exec" and not command.is_read_only
        if may_write and command.owner not in self.pending.unreadable:
            self.pending.add(Unreadable(command.owner), must_store=False)
        return 0

    def _note_git_write(self, owner: int, paths: list[str]) -> None:
        if write := git_write(Path(self.paths.prefix), owner, paths, self.pending.git_writes):
            self.pending.add(write)

    def _note_head_move(self, owner: int, ref_file: str) -> None:
        """git changes a ref by writing REF.lock and renaming it."""
        repository = Repository.containing(Path(self.paths.prefix))
        before = GitHead(*repository.head())
        value = os.fsdecode(read_file(f"{ref_file}.lock")[:4096]).strip()
        if ref_file == f"{repository.git_dir}/HEAD":
            branch = value.removeprefix("ref: refs/heads/")
            is_detached = branch == value
            commit = value if is_detached else repository.resolve(f"refs/heads/{branch}")
            after = GitHead(commit, None if is_detached else branch)
        elif ref_file == f"{repository.common_dir}/refs/heads/{before.branch}":
            after = GitHead(value, before.branch)
        else:
            return
        if after != before and value.isprintable():
            self.pending.add(HeadMove(owner, before, after))


def _owner_of(thread: int) -> int:
    """Return the owner in a process's mark: 0 for refold's own, and -1 if it is not valid."""
    try:
        owner = owner_of(thread)
    except OSError:
        return -1
    return owner if 0 <= owner < 1 << 31 else -1
