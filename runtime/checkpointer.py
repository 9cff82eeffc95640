"""Logging what happens to the workspace's files, and whose doing it is."""

import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio.lowlevel import RunVar
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.chain import Chain
from refold.events.errors import BlobError, RefoldError
from refold.events.files import FileChange, Reason, decode_path, encode_path, fate_of, shown_path
from refold.events.log.journal import Journal
from refold.events.store.home import Home
from refold.events.store.lock import workspace_lock
from refold.events.store.manifest import Inventory
from refold.events.values import GitHead
from refold.events.views.timeline import known_files
from refold.sandbox.checkpoints.active_writes import ActiveWrites

if TYPE_CHECKING:
    from refold.sandbox.checkpoints.lifeline import Lifeline
    from refold.sandbox.checkpoints.tracker import Tracker

OnWait = Callable[[str], None]  # Is told what is taking time. May be called from a thread.

_HEAD_START_S = 0.25  # A model that answers sooner than this leaves no time worth using.
_FILE_CLOCK_LAG_NS = 20_000_000
_POLL_S = 0.02
_PEER_WAIT_S = 15  # For a session that has been resumed to recover by itself.
_FRESH_S = 600  # `gc` spares blobs that no log names yet for longer than this.
# Threads that scan side by side fight over the interpreter's lock, and take twice as long in all.
_ONE_SCAN = RunVar[anyio.CapacityLimiter]("one scan")


class Checkpointer:
    def __init__(self, journal: Journal, home: Home, workspace: Path, on_wait: OnWait) -> None:
        self._journal, self._home, self._workspace = journal, home, workspace
        self.on_wait = on_wait
        self._lock = workspace_lock(home.folder, workspace)
        self._is_locked = False
        self._active_writes = ActiveWrites(home.folder)
        self._is_writer = False  # Listed among them, until the end of its write is logged.
        self.recover_peer: Callable[[str], Awaitable[bool]] | None = None
        journal.listeners.append(lambda *_: self._leave_if_logged())
        self._tracker: Tracker | None = None
        self._starting = anyio.Lock(fast_acquire=True)
        self._manifest: tuple[ev.Checkpoint, float] | None = None  # Taken, but not logged yet.
        self._lifeline: Lifeline | None = None
        self._has_lifeline = False  # Or needs none, in this turn.
        self._awaited = False
        self._scanned_in_turn: int | None = None
        self.unseen_when_recorded: set[str] | None = None  # For a replay, whose log cannot say.
        self._inventory = Inventory({}, {}, {})
        self._inventory_of = Chain[ev.Checkpoint]()  # The checkpoints that it has taken in.

    @property
    def uncovered_paths(self) -> Mapping[str, Reason]:
        """What is not covered, as of the last look."""
        checkpoints = self._journal.state.files.checkpoints
        for checkpoint in checkpoints.since(self._inventory_of) or ():
            if checkpoint.manifest:
                self._inventory = Inventory({}, {}, {})
            for record in checkpoint.records:
                self._inventory.apply(record)
        self._inventory_of = checkpoints
        return self._inventory.uncovered

    async def get_ready(self) -> None:
        """Read the workspace while the model thinks, so that the first call need not wait."""
        await anyio.sleep(_HEAD_START_S)
        with suppress(RefoldError):  # The call that needs it will try again, and report.
            await self._start()

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Be the only one, in any process, who writes to the workspace."""
        await self._take_turn()
        try:
            self._active_writes.enter(self._journal.path.stem, self._workspace)
            self._is_writer = self._is_locked = True
            yield
        finally:
            self._is_locked = False
            self._leave_if_logged()
            self._lock.release()

    async def _take_turn(self) -> None:
        """Get the lock, at a moment when no other session's write is cut off."""
        tries = Counter[str]()
        while True:
            if self._lock.try_acquire():
                cut_off = list(self._active_writes.near(self._workspace))
                if not (cut_off and self.recover_peer) or self._journal.path.stem in cut_off:
                    return
                name = cut_off[0]
                tries[name] += 1
                is_late = tries[name] * _POLL_S > _PEER_WAIT_S
                if is_late:
                    self._active_writes.leave(name)
                self._lock.release()
                if is_late or await self.recover_peer(name):
                    continue
            self.on_wait("waiting for this folder: another session has a call running")
            await anyio.sleep(_POLL_S)

    def _leave_if_logged(self) -> None:
        """A call's result is logged after the lock is given up, or never if the disk is full."""
        if self._is_writer and not self._is_locked and not self._journal.state.is_writing:
            self._is_writer = False
            self._active_writes.leave(self._journal.path.stem)

    async def before(self, also: Iterable[str] = ()) -> None:
        """Log what others did since the last call. `also` is covered from now on."""
        self._log(await self._first_look(also))
        if not self._has_lifeline and self._journal.state.conversation.turn:
            self._hold_uncovered()

    async def ensure_scanned(self, *, afresh: bool = False) -> None:
        """Make sure that `uncovered_paths` is known, or with `afresh` that it is so now."""
        if afresh or not self._journal.state.files.checkpoints:
            await self.before()

    def after_command(self, call_id: str) -> list[str]:
        """Returns notes for the model."""
        lost = self._log(replace(self._look(), cause="observed", call_id=call_id))
        return [f"{shown_path(path)}: {fate_of(copy)}" for path, copy in lost.items()]

    def after_patch(self, patch: ev.PatchStarted) -> None:
        found = self._look()
        written = {change.path: change.after for change in patch.changes}
        edits = {(c.before, c.after) for c in patch.changes if c.before and c.after}
        others = [change for change in found.changes if change.path not in written]
        # Another name of a hard-linked file changes with it.
        twins = {
            c.path: c for c in others if (c.before, c.after) in edits and self._links(c.path) > 1
        }
        self.log_patch(replace(patch, changes=(*patch.changes, *twins.values())))
        rest = [change for change in others if change.path not in twins] + [
            FileChange(change.path, written[change.path], change.after)
            for change in found.changes
            if written.get(change.path, change.after) != change.after
        ]
        self._log(replace(found, changes=tuple(rest)))

    def log_patch(self, patch: ev.PatchStarted) -> None:
        git = self._journal.state.files.git
        self._log(
            ev.Checkpoint(cause="exact", call_id=patch.call_id, changes=patch.changes, git=git)
        )

    async def after_crash(self, started: ev.ToolStarted, ended_ns: int) -> Sequence[FileChange]:
        """Log what a command did whose end nobody saw. Returns what it changed, or may have."""
        from refold.sandbox.git.repository import Repository

        found, call_id = await self._first_look(()), started.call_id
        began_ns = started.ts * 10**6 - _FILE_CLOCK_LAG_NS
        doubtful = self._not_written_between(found.changes, began_ns, ended_ns)
        own = tuple(change for change in found.changes if change.path not in doubtful)
        moved_it = began_ns <= Repository.containing(self._workspace).head_changed_ns() <= ended_ns
        git = found.git if moved_it else self._journal.state.files.git
        self._log(replace(found, cause="observed", call_id=call_id, changes=own, git=git))
        rest = tuple(change for change in found.changes if change.path in doubtful)
        self._log(ev.Checkpoint(cause="uncertain", call_id=call_id, changes=rest, git=git))
        return found.changes

    def let_go(self) -> None:
        """Between turns, a file that the user deletes must give its space back."""
        if self._lifeline:
            self._lifeline.close()
        self._lifeline, self._has_lifeline = None, False

    def close(self) -> None:
        """Also after a rollback: the next call then starts again from the log."""
        self.let_go()
        if self._tracker:
            self._tracker.close()
        self._tracker = self._manifest = self._scanned_in_turn = None

    async def _first_look(self, also: Iterable[str]) -> ev.Checkpoint:
        if self._manifest and time.monotonic() - self._manifest[1] > _FRESH_S:
            self.close()
        self._awaited = True
        turn = len(self._journal.state.conversation.prompts)
        # Once a turn, also find what no notification tells of, such as a write through a mapping.
        scan = self._scanned_in_turn not in (None, turn)
        self._scanned_in_turn = turn
        try:
            await self._start()
        finally:
            self._awaited = False
        if self._manifest:
            self._journal.append(self._manifest[0])
            self._manifest = None
        return self._look(also, scan=scan)

    async def _start(self) -> None:
        async with self._starting:
            if self._tracker is None:
                limiter = _ONE_SCAN.get(None) or anyio.CapacityLimiter(1)
                _ONE_SCAN.set(limiter)
                await anyio.to_thread.run_sync(self._read_workspace, limiter=limiter)

    def _read_workspace(self) -> None:
        from refold.sandbox.checkpoints.tracker import Tracker

        def progress(paths: int) -> None:
            anyio.from_thread.check_cancelled()
            if self._awaited:
                self.on_wait(f"reading the workspace for checkpoints: {paths:,} paths")

        tracker = Tracker(self._workspace, self._journal.blobs, self._home.folder)
        if known := known_files(self._journal.state):
            with suppress(BlobError):  # A lost manifest must not end the session: take another.
                tracker.resume(*known, progress)
                self._tracker = tracker
                return
        taken = tracker.start(progress)
        manifest = ev.Checkpoint(
            cause="manifest",
            manifest=taken.manifest,
            uncovered=taken.uncovered,
            git=GitHead(taken.head, taken.branch),
        )
        self._tracker, self._manifest = tracker, (manifest, time.monotonic())

    def _look(self, also: Iterable[str] = (), *, scan: bool = False) -> ev.Checkpoint:
        assert self._tracker, "`before` comes first"
        try:
            look = self._tracker.scan(also, full=scan)
        except BaseException:
            self.close()
            raise
        return ev.Checkpoint(
            cause="outside",
            changes=look.changes,
            uncovered=look.uncovered,
            covered=look.covered,
            git=GitHead(look.head, look.branch),
        )

    def _hold_uncovered(self) -> None:
        self._has_lifeline = True
        uncovered_paths = [
            decode_path(path)
            for path, why in self.uncovered_paths.items()
            if why in ("ignored", "too large")
        ]
        # On a network's disk, a deleted file that is open keeps its folder from being removed.
        if uncovered_paths and self._tracker and self._tracker.is_local:
            from refold.sandbox.checkpoints.lifeline import Lifeline

            self._lifeline = Lifeline(self._workspace, uncovered_paths)

    def _set_aside(self, lifeline: "Lifeline", found: ev.Checkpoint) -> dict[str, str]:
        journal = self._journal
        folder = self._home.folder / "set-aside" / journal.path.stem / str(journal.seq + 1)
        saved = lifeline.save_deleted(folder, {decode_path(c.path) for c in found.changes})
        return {
            encode_path(gap): encode_path(folder / gap) if has_copy else ""
            for gap, has_copy in sorted(saved.items())
        }

    def _log(self, checkpoint: ev.Checkpoint) -> dict[str, str]:
        """Returns what it logged as `lost`."""
        state = self._journal.state
        active_writes = [job.call.id for job in state.jobs if job.started.may_write]
        if active_writes and checkpoint.cause == "outside" and checkpoint.changes:
            # The user's doing or a job's. A move of HEAD still counts as the user's.
            git = state.files.git
            self._log(replace(checkpoint, cause="uncertain", call_id=active_writes[-1], git=git))
            checkpoint = ev.Checkpoint(cause="outside", git=checkpoint.git)
        if self._lifeline and (active_writes or checkpoint.cause != "outside"):
            checkpoint = replace(checkpoint, lost=self._set_aside(self._lifeline, checkpoint))
        elif self._lifeline:
            self._lifeline.forget_deleted()
        if checkpoint.records or checkpoint.lost or checkpoint.git != self._journal.state.files.git:
            self._journal.append(checkpoint)
        return checkpoint.lost

    def _not_written_between(
        self, changes: Sequence[FileChange], began_ns: int, ended_ns: int
    ) -> set[str]:
        """A later file has the user's work in it. An earlier one came with a folder that was moved:
        by the command, perhaps, if it has gone from another place, and otherwise from outside.
        """
        departed = {change.before for change in changes if change.before}
        doubtful, made_in = set[str](), set[str]()
        for change in sorted(changes, key=lambda change: change.path, reverse=True):
            if (after := change.after) is None or change.path in made_in:
                continue
            was_moved = after in departed and not after.is_folder
            if (0 if was_moved else began_ns) <= self._ctime(change.path) <= ended_ns:
                made_in.update(map(str, Path(change.path).parents))
            else:
                doubtful.add(change.path)
        return doubtful

    def _status(self, path: str) -> os.stat_result | None:
        with suppress(OSError):
            return os.lstat(self._workspace / decode_path(path))
        return None

    def _links(self, path: str) -> int:
        return status.st_nlink if (status := self._status(path)) else 0

    def _ctime(self, path: str) -> int:
        return status.st_ctime_ns if (status := self._status(path)) else time.time_ns()
