"""A turn whose events are read with `async for`."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import anyio
from anyio.abc import ObjectReceiveStream

from refold.events.errors import UsageError
from refold.events.log.journal import Listener
from refold.events.state import State
from refold.events.types import Event
from refold.runtime.concurrency import background_tasks

if TYPE_CHECKING:
    from refold.runtime.session.session import Answer


class Turn:
    """Yields each event once it is in the log. The work does not wait for its reader."""

    def __init__(self, events: ObjectReceiveStream[Event]) -> None:
        self._events = events
        self._answer: Answer | None = None

    def __aiter__(self) -> AsyncIterator[Event]:
        return aiter(self._events)

    @property
    def answer(self) -> "Answer":
        if self._answer is None:
            raise UsageError("the turn has not ended. Read its events, or leave the `async with`")
        return self._answer


@asynccontextmanager
async def streamed(
    work: "Callable[[], Awaitable[Answer]]",
    listeners: list[Listener],
    interrupt: Callable[[], None],
) -> AsyncIterator[Turn]:
    """Leaving the block early interrupts the work, and waits until the log says so."""
    sender, events = anyio.create_memory_object_stream[Event](math.inf)
    turn, began, ended = Turn(events), anyio.Event(), anyio.Event()

    def listen(event: Event, line: bytes, state: State) -> None:
        sender.send_nowait(event)

    async def run() -> None:
        listeners.append(listen)
        try:
            with sender, anyio.CancelScope(shield=True):
                began.set()
                turn._answer = await work()
        finally:
            listeners.remove(listen)
            ended.set()

    with events:
        async with background_tasks(run):
            try:
                await began.wait()
                yield turn
            finally:
                if not ended.is_set():
                    interrupt()
                with anyio.CancelScope(shield=True):
                    await ended.wait()
