"""The loop: decide, perform, and decide again on what was logged."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, assert_never

import anyio

from refold.events import types as ev
from refold.events.log.journal import Journal
from refold.events.values import ToolCall
from refold.runtime.loop.decide import (
    CallModel,
    Effect,
    Record,
    Recover,
    RunTool,
    Unfinished,
    decide,
)


class ModelEffects(Protocol):
    async def call(self) -> None:
        """Log one request, and its reply or failure."""


class ToolEffects(Protocol):
    async def run(self, call: ToolCall) -> None:
        """Log its result, and that of each call run beside it: once started, even if cancelled."""

    async def recover(self, work: Unfinished) -> None:
        """Clean up after work that an earlier process left unfinished, and log its end."""


class Driver:
    """`between_steps` is called once a reply has all its results, and may add context.

    `before` is shown each effect of a turn that is going on. What it logs may lead to another.
    """

    def __init__(
        self,
        journal: Journal,
        model: ModelEffects,
        tools: ToolEffects,
        between_steps: Callable[[], None],
        before: Callable[[Effect], Awaitable[None]],
    ) -> None:
        self._journal = journal
        self._model = model
        self._tools = tools
        self._between_steps = between_steps
        self._before = before
        self._effect: anyio.CancelScope | None = None
        self._interrupted = False

    async def run_until_idle(self) -> None:
        journal = self._journal
        while effect := decide(journal.state):
            turn = journal.state.conversation.turn
            if turn is None or turn.cut_short:
                await self._perform(effect)  # What tidies up must not itself be interrupted.
            elif self._interrupted:
                journal.append(ev.TurnInterrupted())
                self._interrupted = False
            else:
                with self.interruptible():
                    await self._before(effect)
                    if not self._interrupted and decide(journal.state) == effect:
                        await self._perform(effect)
            if journal.state.conversation.turn is None:
                journal.sync()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """`interrupt` ends the block."""
        with anyio.CancelScope() as self._effect:
            try:
                yield
            finally:
                self._effect = None

    def interrupt(self) -> None:
        """Stop the turn that is running, or about to."""
        self._interrupted = True
        if self._effect:
            self._effect.cancel()

    def forget_interrupt(self) -> None:
        self._interrupted = False

    async def _perform(self, effect: Effect) -> None:
        match effect:
            case Record(event):
                self._journal.append(event)
            case CallModel(after_s):
                await anyio.sleep(after_s)
                if decide(self._journal.state) == effect:  # The user may have spoken meanwhile.
                    await self._model.call()
            case RunTool(call):
                await self._tools.run(call)
                if not self._journal.state.conversation.step:
                    self._between_steps()
            case Recover(work):
                await self._tools.recover(work)
            case _:
                assert_never(effect)
