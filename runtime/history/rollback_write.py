"""Writes a planned rollback to the workspace, all or nothing, and finishes one that was killed."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError, StorageError
from refold.events.files import FileChange, decode_path, shown_path
from refold.events.log.journal import Journal
from refold.events.store.backups import BackupState, BackupStore
from refold.runtime.concurrency import run_in_thread
from refold.runtime.history.git_plan import as_logged, write_git
from refold.runtime.history.rollback import Rollback, note_for_model
from refold.sandbox.checkpoints.restore import Conflict, finish_write_and_merge
from refold.sandbox.files.backup_writer import BackupWriter, folders_unlocked, staging_folder
from refold.sandbox.files.states import StateReader
from refold.sandbox.files.transaction import write_changes
from refold.sandbox.recording.writes import PendingWrites

_OLDEST_TIME_NS = 315_619_200 * 10**9  # 2 January 1980. A zip file cannot hold an earlier time.
_NEARLY_FULL_BYTES = 256 << 20
_LARGE_BYTES = 1 << 20


async def carry_out(
    journal: Journal, workspace: Path, backups: BackupStore, planned: Rollback
) -> Rollback:
    """Write a plan, and return it with the paths that someone changed in the meantime."""
    journal.begin()
    git = planned.git_to_write
    started = journal.append(
        ev.RollbackStarted(
            move=planned.move,
            to=journal.seq if planned.reverted else planned.to,
            scope=planned.scope,
            changes=planned.changes,
            backup=planned.backup,
            mtimes=planned.mtimes,
            note=note_for_model(journal.state, planned),
            git_changes=as_logged(git, workspace) if git else None,
            git=git.head if git else None,
            reverted=planned.reverted,
        )
    )
    journal.sync()
    write = partial(write_changes, workspace, started.changes, journal.blobs, through_links=False)
    try:
        unwritten = await run_in_thread(
            partial(_write, journal, workspace, backups, started, write, is_resumed=False)
        )
    except StorageError:
        raise
    except RefoldError as error:
        journal.append(ev.RollbackFailed(message=str(error)))
        raise
    _log_end(journal, started, unwritten)
    changed = [Conflict(path, "it has changed since") for path in unwritten]
    if started.backup and (workspace / (stage := staging_folder(started.backup.id))).exists():
        changed.append(Conflict(stage, "it holds replaced files that did not fit in the backups"))
    return replace(planned, unrestored=(*planned.unrestored, *changed))


def finish(
    journal: Journal, workspace: Path, backups: BackupStore, started: ev.RollbackStarted
) -> None:
    """Finish a rollback that was killed. Only what is still as the plan found it is written."""
    write = partial(
        finish_write_and_merge, workspace, started.changes, journal.blobs, through_links=False
    )
    _log_end(journal, started, _write(journal, workspace, backups, started, write, is_resumed=True))


@contextmanager
def explaining_a_full_disk(
    journal: Journal, workspace: Path, backups: BackupStore
) -> Iterator[None]:
    """If a disk is full, name the largest file that the agent made and undo deletes."""
    try:
        yield
    except RefoldError as error:
        if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        pending = PendingWrites(backups.pending / journal.path.stem)
        checkpoints = [applied.checkpoint for applied in journal.state.files.applied]
        checkpoints += pending.flushed.checkpoints if pending.flushed else ()
        made = {path for path, each in pending.by_path.items() if each and not each[0].before}
        for each in checkpoints:
            index = each.backup and backups.read_index(each.backup.id)
            changes = (*each.changes, *(index.changes if index else ()))
            made.update(change.path for change in changes if change.before is None)
        reader = StateReader(workspace)
        sizes = [(s.size, p) for p in made if isinstance(s := reader.read(p), BackupState)]
        size, path = max(sizes, default=(0, ""))
        if size < _LARGE_BYTES:
            raise
        raise RefoldError(
            error.cause,
            f"The agent made {shown_path(path)} ({size / 1e6:,.0f} MB). Delete that file to free "
            "the space, and then run this command again",
        ) from error


def _write(
    journal: Journal,
    workspace: Path,
    backups: BackupStore,
    started: ev.RollbackStarted,
    write_covered: Callable[[], tuple[str, ...] | None],
    *,
    is_resumed: bool,
) -> tuple[str, ...]:
    """Write the covered files between taking away the ignored ones and putting them back."""
    index = started.backup and backups.read_index(started.backup.id)
    private = index.changes if index else []
    name = started.backup.id if index and started.backup else ""
    writer = BackupWriter(workspace, private, name, backups, journal.blobs)
    covered = {change.path for change in started.changes}
    made = cache(partial(_keys_made_by_the_agent, journal, backups))
    _wait_for_next_second(workspace, started.changes)
    with folders_unlocked(workspace, [*covered, *(c.path for c in private)], skip=covered):
        is_covered_written = False
        try:
            writer.clear()
            unwritten = write_covered() or ()
            is_covered_written = True
            unwritten += tuple(writer.place())
            unwritten += _write_git(workspace, started, is_resumed=is_resumed)
        except RefoldError:
            writer = writer.reversed()
            writer.clear()
            if is_covered_written:
                backwards = [change.reversed() for change in started.changes]
                finish_write_and_merge(workspace, backwards, journal.blobs, through_links=False)
            writer.place()
            writer.set_folder_modes()
            writer.release(lambda key: key in made())
            raise
    if private:
        writer.set_folder_modes()
        # When the agent has filled the disk, the space matters more than a redo.
        taken = sum(c.before.size for c in private if isinstance(c.before, BackupState))
        is_nearly_full = shutil.disk_usage(backups.folder).free < min(taken, _NEARLY_FULL_BYTES)
        writer.release(lambda key: key in made(), free_space=is_nearly_full)
    for path, (_, mtime_ns) in started.mtimes.items():
        if path in covered and path not in unwritten:
            with suppress(OSError, OverflowError):
                times = time.time_ns(), mtime_ns or _OLDEST_TIME_NS
                os.utime(workspace / decode_path(path), ns=times, follow_symlinks=False)
    return unwritten


def _keys_made_by_the_agent(journal: Journal, backups: BackupStore) -> set[str]:
    """Return the keys of what the agent wrote on this branch, and did not just move or touch."""
    found, written = set[str](), set[str]()
    for applied in journal.state.files.applied:
        checkpoint = applied.checkpoint
        index = checkpoint.backup and backups.read_index(checkpoint.backup.id)
        is_own = checkpoint.cause == "recorded" and not applied.reverted
        for change in index.changes if index and is_own else ():
            for keys, end in ((found, change.before), (written, change.after)):
                keys.update([end.key] if isinstance(end, BackupState) else ())
    return written - found


def _write_git(
    workspace: Path, started: ev.RollbackStarted, *, is_resumed: bool
) -> tuple[str, ...]:
    """Move git last, since a failure can then be taken back. After a kill, it may have to stay."""
    try:
        if started.git_changes:
            write_git(workspace, started.git_changes, started.move)
    except RefoldError:
        if not is_resumed:
            raise
        return (".git",)
    return ()


def _wait_for_next_second(workspace: Path, changes: tuple[FileChange, ...]) -> None:
    """Python trusts its bytecode if the source has the same size and time, in whole seconds."""
    for change in changes:
        if change.path.endswith(".py") and change.before and change.after:
            path = workspace / decode_path(change.path)
            with suppress(OSError):
                wait_s = int(path.stat().st_mtime) + 1.02 - time.time()
                if 0 < wait_s < 1.1 and (path.parent / "__pycache__").is_dir():
                    time.sleep(wait_s)


def _log_end(journal: Journal, started: ev.RollbackStarted, unwritten: tuple[str, ...]) -> None:
    journal.append(
        ev.RolledBack(move=started.move, to=started.to, scope=started.scope, unwritten=unwritten)
    )
    journal.sync()
