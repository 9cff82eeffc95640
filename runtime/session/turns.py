"""The result of a turn, and a turn whose events can be read with `async for`."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import ObjectReceiveStream
from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.log.journal import Listener
from refold.events.state import Spent, State
from refold.runtime.concurrency import background_tasks


class Answer(Struct, frozen=True):
    """The result of one prompt or one compaction."""

    reason: ev.Ending
    text: str
    message: str  # The explanation, unless the reason is "done".
    spent: Spent  # For this work alone.


class Outcome:
    """A listener that collects the text and the ending of a turn."""

    text = ""
    ended: ev.TurnEnded

    def __call__(self, event: ev.Event, line: bytes, state: State) -> None:
        turn = state.conversation.turn
        if isinstance(event, ev.ModelReplied) and not (turn and turn.compaction):
            self.text = "" if event.calls else event.text
        elif isinstance(event, ev.Compacted) and turn and turn.compactions[-1].trigger == "manual":
            self.text = event.summary
        elif isinstance(event, ev.TurnEnded):
            self.ended = event


class Turn:
    """Yields each event once it is in the log. The work does not wait for its reader."""

    def __init__(self, events: ObjectReceiveStream[ev.Event]) -> None:
        self._events = events
        self._answer: Answer | None = None

    def __aiter__(self) -> AsyncIterator[ev.Event]:
        return aiter(self._events)

    @property
    def answer(self) -> Answer:
        if self._answer is None:
            raise UsageError("the turn has not ended. Read its events, or leave the `async with`")
        return self._answer


@asynccontextmanager
async def streamed(
    work: Callable[[], Awaitable[Answer]],
    listeners: list[Listener],
    interrupt: Callable[[], None],
) -> AsyncIterator[Turn]:
    """Run `work` in the background. Leaving the block early interrupts it and waits for its end."""
    sender, events = anyio.create_memory_object_stream[ev.Event](math.inf)
    turn, began, ended = Turn(events), anyio.Event(), anyio.Event()

    def listen(event: ev.Event, line: bytes, state: State) -> None:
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
