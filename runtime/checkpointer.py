"""Logs what happens to the workspace's files, and who did it."""

import os
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio.lowlevel import RunVar
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.chain import Chain
from refold.events.errors import BlobError, RefoldError
from refold.events.files import FileChange, Reason, decode_path
from refold.events.log.journal import Journal
from refold.events.store.home import Home
from refold.events.store.manifest import Inventory
from refold.events.values import GitHead
from refold.events.views.timeline import known_files
from refold.runtime.concurrency import OnWait
from refold.runtime.config.settings import Values
from refold.runtime.manifest_parts import READING, ManifestParts
from refold.runtime.write_lock import RecoverPeer, WriteLock
from refold.sandbox.exec import commands_ended_at, commands_lost_by, take_last_events
from refold.sandbox.recording.command import USER, Author

if TYPE_CHECKING:
    from refold.sandbox.checkpoints.tracker import Baseline, DetectedChanges, Tracker
    from refold.sandbox.recording.git_writes import GitSnapshot
    from refold.sandbox.recording.recorder import Recorder

_HEAD_START_S = 0.25  # If the model answers sooner, reading ahead would gain nothing.
_LAST_WRITES_S = 0.05  # For a job to finish with the files that it has just opened.
_FRESH_S = 600  # `gc` keeps blobs that no log names yet for longer than this.
# Parallel scans compete for the interpreter's lock, and take twice as long in total.
_ONE_SCAN = RunVar[anyio.CapacityLimiter]("one scan")


class Checkpointer:
    """Scans one session's workspace around each call, and logs the changes as checkpoints.

    `hidden_paths` returns the paths that commands cannot read. They are never stored.
    `records_reads` returns whether the audit also gets the files that commands read.
    If the workspace `is_temporary`, what a kill leaves unread could never be read later. So its
    manifest is taken whole, and not in parts while the first calls run.
    """

    def __init__(
        self,
        journal: Journal,
        home: Home,
        workspace: Path,
        on_wait: OnWait,
        settings: Values,
        *,
        hidden_paths: Callable[[], Iterable[Path]] = tuple,
        records_reads: Callable[[], bool] = lambda: False,
        recover_peer: RecoverPeer | None = None,
        is_temporary: bool = True,
    ) -> None:
        self._journal, self._home, self._workspace = journal, home, workspace
        self._settings, self._hidden_paths = settings, hidden_paths
        self._on_wait, self._records_reads = on_wait, records_reads
        self._lock = WriteLock(journal, home, workspace, on_wait, recover_peer)
        journal.listeners.append(lambda event, *_: self._after_event(event))
        self._tracker: Tracker | None = None
        self._starting = anyio.Lock(fast_acquire=True)
        self._manifest: tuple[ev.Checkpoint, float] | None = None  # Taken, but not logged yet.
        self._awaited = False
        self._scanned_in_turn: int | None = None
        self.unseen_when_recorded: set[str] | None = None  # Only a replay sets this.
        self._inventory = Inventory({}, {}, {})
        self._inventory_of = Chain[ev.Checkpoint]()  # The checkpoints applied to `_inventory`.
        self._git_before: GitSnapshot | None = None  # While an unrecorded git command runs.
        self._killed_at_ns = 0  # When the commands of an earlier process were last running.
        self._is_temporary = is_temporary
        self._parts = ManifestParts(journal, on_wait, self._tracking, lambda: self._recorder)
        self._failure = RefoldError("the workspace is no longer being followed")

    @property
    def is_partial(self) -> bool:
        """Whether the log's manifest still lacks a part of the workspace."""
        return self._parts.partial is not None

    @property
    def uncovered_paths(self) -> Mapping[str, Reason]:
        """The paths that the last scan did not cover."""
        checkpoints = self._journal.state.files.checkpoints
        added = checkpoints.since(self._inventory_of)
        for checkpoint in checkpoints if added is None else added:
            if checkpoint.manifest:
                self._inventory = Inventory({}, {}, {})
            for record in checkpoint.records:
                self._inventory.apply(record)
        self._inventory_of = checkpoints
        return self._inventory.uncovered

    def recorder(self) -> "Recorder | None":
        """Return what the sandbox should tell of each write, unless recording is off."""
        if not self._settings.record_writes or sys.platform != "linux":
            return None
        self._recorder.records_reads = self._records_reads()
        return self._recorder

    async def get_ready(self) -> None:
        """Read the workspace while the model thinks, so that the first call need not wait."""
        await anyio.sleep(_HEAD_START_S)
        with suppress(RefoldError):  # The call that needs it will try again, and report.
            if not self.is_partial:
                await self._start(in_parts=True)
        turn = len(self._journal.state.conversation.prompts)
        if (tracker := self._tracker) and self._scanned_in_turn not in (None, turn):

            def progress(_: int) -> None:
                anyio.from_thread.check_cancelled()

            tracker.suspect(await anyio.to_thread.run_sync(tracker.find_unreported, progress))
            if tracker is self._tracker:
                self._scanned_in_turn = turn

    def locked(self) -> AbstractAsyncContextManager[None]:
        """Keep all other sessions, in any process, from writing to the workspace."""
        return self._lock.held()

    @asynccontextmanager
    async def jobs_paused(self) -> AsyncIterator[None]:
        """Hold back the writes of recorded jobs, so that the files stay as they were logged."""
        await self.finish_manifest()
        if not self._journal.state.jobs:
            yield
            return
        self._recorder.is_running.clear()
        try:
            await anyio.sleep(_LAST_WRITES_S)
            yield
        finally:
            self._recorder.is_running.set()

    async def before(self, also: Sequence[str] = (), *, wait: bool = True) -> None:
        """Log what jobs and the user did since the last call. `also` is covered from now on.

        The caller need not `wait` for the whole manifest of a large workspace if it will write
        only to `also`, or only through recorded commands.
        """
        is_full = await self._prepare_scan(in_parts=not wait)
        if self.is_partial and wait:
            await self._parts.read()
        elif self.is_partial:
            await self._parts.read_to_change([decode_path(path) for path in also])
        self._log_changes(self._background_author(), also=also, is_full=is_full)

    async def ensure_scanned(self, *, afresh: bool = False) -> None:
        """Make sure that `uncovered_paths` is known, or with `afresh` that it is up to date.

        While `is_partial`, it names whole folders as not read yet.
        """
        if afresh or not self._journal.state.files.checkpoints:
            await self.before(wait=False)

    async def finish_manifest(self) -> None:
        """Wait until the log has the whole manifest, if this process has logged a part of it."""
        if self._tracker:
            await self._parts.read()

    def after_command(self, started: ev.ToolStarted, owner: int | None = None) -> None:
        """Log what a call did. `owner` is the event that started the job that it waited for."""
        owner = owner or started.seq
        is_recorded = self._is_recorded(started, owner)
        default = self._background_author() if is_recorded else Author("observed", started.call_id)
        snapshot, self._git_before = self._git_before, None
        if snapshot and (write := snapshot.since(owner=0)):  # No owner means the default author.
            with self._recorder.lock:
                self._recorder.pending.add(write, must_store=False)
        self._log_changes(default, {owner: Author("recorded", started.call_id)})

    def after_patch(self, patch: ev.PatchStarted) -> None:
        self._log_changes(self._background_author(), patch=patch)

    def log_patch(self, patch: ev.PatchStarted) -> None:
        if patch.changes:
            git, call_id = self._journal.state.files.git, patch.call_id
            self._journal.append(
                ev.Checkpoint(cause="exact", call_id=call_id, changes=patch.changes, git=git)
            )

    async def after_crash(
        self, started: ev.ToolStarted, ended_ns: int, *, has_rebooted: bool
    ) -> list[str]:
        """Log what a command did whose end nobody saw. Return the paths that it may have changed.

        The record is not synced, so it may be incomplete if the machine has been restarted.
        """
        from refold.sandbox.checkpoints.crash_times import split_by_time

        earlier = self._journal.state.files.applied
        await self._prepare_scan()
        self._killed_at_ns = ended_ns
        if self._is_recorded(started, started.seq) and not has_rebooted:
            self.after_command(started)
        else:
            own = {started.seq: Author("recorded", started.call_id)}
            git = self._journal.state.files.git
            split = partial(split_by_time, self._workspace, started.ts, ended_ns, git)
            default = Author("observed", started.call_id)
            self._log_changes(default, own, split=split)
        return [
            path
            for applied in self._journal.state.files.applied.since(earlier) or ()
            for path in applied.checkpoint.paths
        ]

    def close(self) -> None:
        """Stop following the workspace. The next call starts again from the log."""
        self._parts.cancel()
        self._stop_tracker()

    def _stop_tracker(self) -> None:
        if self._tracker:
            self._tracker.close()
        self._tracker = self._manifest = self._scanned_in_turn = None
        if "_recorder" in vars(self) and not self._recorder.commands:
            with self._recorder.lock:
                self._recorder.close()

    @cached_property
    def _recorder(self) -> "Recorder":
        from refold.sandbox.recording.recorder import Recorder

        home, session = self._home.folder, self._journal.path.stem
        recorder = Recorder(
            self._workspace,
            self._home.backups,
            session,
            self._settings.backup_budget_bytes,
            lambda path: tracker.entry(path) if (tracker := self._tracker) else None,
        )
        if recorder.pending:
            ended_ns = commands_ended_at(home, session) or commands_lost_by(home, session)
            self._killed_at_ns = ended_ns or 0
        recorder.effects.open_files.take_last_events(take_last_events(home, session))
        return recorder

    def _after_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ToolStarted | ev.HookStarted):
            self._snapshot_git(event.as_call if isinstance(event, ev.HookStarted) else event)
        if isinstance(event, ev.RolledBack) and "_recorder" in vars(self):
            with self._recorder.lock:
                self._recorder.forget_replaced_files()

    def _snapshot_git(self, started: ev.ToolStarted) -> None:
        """Read the repository before an unrecorded command that calls git to change it.

        During any other unrecorded command, a change to the repository is more likely the user's.
        """
        self._git_before, confinement = None, started.confinement
        if not confinement or confinement.recorded or confinement.git == "read-only":
            return
        from refold.sandbox.recording.git_writes import GitSnapshot
        from refold.sandbox.shell.git_calls import may_change_git

        if started.may_write and may_change_git(started.command or ""):
            self._git_before = GitSnapshot(self._workspace)

    async def _prepare_scan(self, *, in_parts: bool = False) -> bool:
        """Get the tracker running. Return whether the next scan should compare every path."""
        if self._manifest and time.monotonic() - self._manifest[1] > _FRESH_S:
            self._stop_tracker()
        self._awaited = True
        turn = len(self._journal.state.conversation.prompts)
        # Once a turn, also find what inotify does not report, such as a write through a mapping.
        is_full = self._scanned_in_turn not in (None, turn)
        self._scanned_in_turn = turn
        if self._recorder.pending.flushed:
            self._stop_tracker()  # The tracker must start from a log that has these checkpoints.
            self._log_flushed()
        try:
            await self._start(in_parts=in_parts)
        finally:
            self._awaited = False
        if self._manifest:
            taken, self._manifest = self._manifest[0], None
            with self._tracking() as tracker:
                if taken.is_partial and (whole := tracker.finish(time.time_ns())):
                    taken = replace(taken, manifest=whole.manifest, uncovered=whole.uncovered)
                self._journal.append(taken)
            self._parts.follow()
        return is_full

    @contextmanager
    def _tracking(self) -> Iterator["Tracker"]:
        """Provide the running tracker. If an error has stopped it, raise that error again."""
        if not self._tracker:
            raise self._failure
        try:
            yield self._tracker
        except BaseException as error:
            self._stop_tracker()  # The tracker now knows more than the log does.
            self._failure = error if isinstance(error, RefoldError) else self._failure
            raise

    async def _start(self, *, in_parts: bool = False) -> None:
        async with self._starting:
            while self._tracker is None:
                limiter = _ONE_SCAN.get(None) or anyio.CapacityLimiter(1)
                _ONE_SCAN.set(limiter)
                paths = self._recorder.paths
                inside = (str(p) for p in self._hidden_paths() if str(p).startswith(paths.prefix))
                paths.hidden = [path.removeprefix(paths.prefix) for path in inside]
                in_parts = in_parts and not self._is_temporary and self.recorder() is not None
                read = partial(self._read_workspace, in_parts=in_parts)
                if rest := await anyio.to_thread.run_sync(read, limiter=limiter):
                    self._parts.log(rest)

    def _read_workspace(self, *, in_parts: bool) -> "Baseline | None":
        """Start the tracker. If the log's manifest is partial, only return a whole one instead."""
        from refold.sandbox.checkpoints.tracker import Tracker

        def progress(paths: int) -> None:
            anyio.from_thread.check_cancelled()
            if self._awaited:
                self._on_wait(f"{READING}: {paths:,} paths")

        blobs, hidden = self._journal.blobs, self._recorder.paths.hidden
        tracker = Tracker(self._workspace, blobs, self._home.folder, hidden=hidden)
        if known := known_files(self._journal.state):
            with suppress(BlobError):  # A lost manifest must not end the session: take another.
                if first := self._parts.partial:
                    return tracker.complete(known[0], first.ts * 10**6, progress)
                tracker.resume(*known, progress)
                self._tracker = tracker
                return None
        taken = tracker.start(progress, in_parts=in_parts and not known)
        manifest = ev.Checkpoint(
            cause="manifest",
            manifest=taken.manifest,
            uncovered=taken.uncovered,
            git=GitHead(taken.head, taken.branch),
        )
        self._tracker, self._manifest = tracker, (manifest, time.monotonic())
        return None

    def _is_recorded(self, started: ev.ToolStarted, owner: int) -> bool:
        is_watched = bool(started.confinement and started.confinement.recorded)
        return is_watched and owner not in self._recorder.pending.unreadable

    def _background_author(self) -> Author:
        """Return the author of unrecorded changes: the user, unless an unrecorded job runs."""
        for job in reversed(self._journal.state.jobs):
            if job.started.may_write and not self._is_recorded(job.started, job.started.seq):
                return Author("uncertain", job.call.id)
        return USER

    def _log_changes(
        self,
        default: Author,
        authors: Mapping[int, Author] = {},
        *,
        also: Iterable[str] = (),
        is_full: bool = False,
        patch: ev.PatchStarted | None = None,
        split: Callable[[ev.Checkpoint], Sequence[ev.Checkpoint]] = lambda each: [each],
    ) -> None:
        """Scan, give each change its author, and log the checkpoints. Commands wait meanwhile."""
        from refold.sandbox.recording.attribution import Attribution

        journal, recorder = self._journal, self._recorder
        jobs = {j.started.seq: Author("recorded", j.call.id, j.id) for j in journal.state.jobs}
        known = jobs | dict(authors)
        with self._tracking() as tracker, recorder.lock:
            is_idle = journal.state.conversation.turn is None
            recorder.confirm_writes(self._killed_at_ns, split_open_files=is_idle)
            found = tracker.scan(
                also, full=is_full, guess=default != USER, again=recorder.confirm_late_writes
            )
            if patch:
                found = self._without_patch(found, patch)
            attribution = Attribution(
                recorder, tracker, journal.blobs, lambda o: known.get(o, default), default
            )
            made = attribution.checkpoints(found, journal.state.files.git)
            made = [part for each in made for part in split(each)]
            if recorder.pending:
                recorder.flush(journal.seq, made, attribution.needed_keys, attribution.carried)
                self._log_flushed()
            else:
                for checkpoint in made:
                    journal.append(checkpoint)

    def _log_flushed(self) -> None:
        """Log the checkpoints that the record was turned into, except those logged already."""
        pending = self._recorder.pending
        assert pending.flushed
        logged = 0
        for checkpoint in reversed(self._journal.state.files.checkpoints):
            if checkpoint.seq <= pending.flushed.seq:
                break
            logged += 1
        for checkpoint in pending.flushed.checkpoints[logged:]:
            self._journal.append(checkpoint)
        pending.clear_file()

    def _without_patch(self, found: "DetectedChanges", patch: ev.PatchStarted) -> "DetectedChanges":
        """Log the patch, and return what else has changed."""
        written = {change.path: change.after for change in patch.changes}
        edits = {(c.before, c.after) for c in patch.changes if c.before and c.after}
        others = [change for change in found.changes if change.path not in written]
        # Another name of a hard-linked file changes with it.
        hard_links = {
            c.path: c for c in others if (c.before, c.after) in edits and self._links(c.path) > 1
        }
        self.log_patch(replace(patch, changes=(*patch.changes, *hard_links.values())))
        rest = [change for change in others if change.path not in hard_links] + [
            FileChange(change.path, written[change.path], change.after)
            for change in found.changes
            if written.get(change.path, change.after) != change.after
        ]
        return replace(found, changes=tuple(rest))

    def _links(self, path: str) -> int:
        with suppress(OSError):
            return os.lstat(self._workspace / decode_path(path)).st_nlink
        return 0
