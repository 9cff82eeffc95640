"""Logs the rest of a large workspace's manifest while the first calls run.

`sandbox/checkpoints/partial_manifest.py` explains why the parts add up to one moment.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio

from refold.events.errors import RefoldError
from refold.events.log.journal import Journal
from refold.runtime.concurrency import OnWait

if TYPE_CHECKING:
    from refold.sandbox.checkpoints.tracker import Baseline, Tracker
    from refold.sandbox.recording.recorder import Recorder

READING = "reading the workspace for checkpoints"
_PARTS_MAX = 16  # Each part is synced to disk. After this many, a write waits for all the rest.
_POLL_S, _IDLE_POLL_S = 0.005, 0.02


class ManifestParts:
    """Completes the log's partial manifest. `tracking` provides the tracker that began it."""

    def __init__(
        self,
        journal: Journal,
        on_wait: OnWait,
        tracking: Callable[[], AbstractContextManager["Tracker"]],
        recorder: Callable[[], "Recorder"],
    ) -> None:
        self._journal, self._on_wait = journal, on_wait
        self._tracking, self._recorder = tracking, recorder
        self.partial = journal.state.files.partial_manifest if journal.started else None
        self._parts = 0
        self._tasks: set[Future[None]] = set()

    def follow(self) -> None:
        """Go on from the manifest that has just been logged, which may be whole already."""
        self._tell_recorder()
        if self.partial:
            self._in_background(asyncio.get_running_loop(), self._log_rest_when_read())

    async def read(self, paths: Sequence[str] | None = None) -> None:
        """Return once the manifest has these paths, or with None once it is whole."""
        while first := self.partial:
            with self._tracking() as tracker:
                since_ns = first.ts * 10**6
                if whole := tracker.finish(since_ns):
                    self.log(whole)
                    return
                if paths is not None and not self._recorder().unread.among(paths):
                    return
                if paths and self._parts < _PARTS_MAX:
                    self._parts += 1
                    self.log(tracker.read(paths, since_ns))
                    continue
            self._on_wait(READING)
            await anyio.sleep(_POLL_S)

    async def read_to_change(self, paths: Sequence[str]) -> None:
        """Return once the manifest has everything that a write to these paths can change."""
        from refold.sandbox.checkpoints.partial_manifest import NotRead

        await self.read(paths)
        try:
            self._recorder().unread.check(paths)
        except NotRead:
            await self.read()

    def log(self, fuller: "Baseline") -> None:
        assert self.partial
        self._journal.append(fuller.completing(self.partial, self._journal.state.files.git))
        self._journal.sync()  # A paused write to this part is about to go ahead.
        self._tell_recorder()

    def cancel(self) -> None:
        """Stop waiting for parts. The writes that are paused for one fail."""
        for task in self._tasks.copy():
            task.cancel()

    def _tell_recorder(self) -> None:
        from refold.sandbox.checkpoints.partial_manifest import UnreadPaths

        self.partial = self._journal.state.files.partial_manifest
        recorder, gaps = self._recorder(), self.partial.uncovered if self.partial else ()
        recorder.read = partial(self._read_for_write, asyncio.get_running_loop())
        recorder.unread = UnreadPaths(recorder.paths.prefix, gaps)

    def _read_for_write(self, loop: asyncio.AbstractEventLoop, paths: Sequence[str]) -> bool:
        """Like `read`, for the thread of a paused write. Return whether the write may go on."""
        try:
            self._in_background(loop, self.read(paths or None)).result()
        except (CancelledError, RefoldError, RuntimeError):  # The last is for a closed loop.
            return False
        return True

    async def _log_rest_when_read(self) -> None:
        """Complete the manifest as soon as possible, even during a long command or a question."""
        with suppress(RefoldError):  # The next call reports it.
            while self.partial:
                await anyio.sleep(_IDLE_POLL_S)
                await self.read(())

    def _in_background(
        self, loop: asyncio.AbstractEventLoop, work: Coroutine[None, None, None]
    ) -> Future[None]:
        task = asyncio.run_coroutine_threadsafe(work, loop)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
