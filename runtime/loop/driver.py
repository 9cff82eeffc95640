"""The loop: decide on an effect, perform it, and decide again from what was logged."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import assert_never

import anyio
from msgspec import Struct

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


class Driver(Struct):
    """Performs effects with the given functions, each of which logs what it does."""

    journal: Journal
    call_model: Callable[[], Awaitable[None]]
    run_tool: Callable[[ToolCall], Awaitable[None]]  # Logs a result even if it is cancelled.
    recover: Callable[[Unfinished], Awaitable[None]]
    before_effect: Callable[[Effect], Awaitable[None]]  # What it logs may change the effect.
    between_steps: Callable[[], None]  # Called when a reply has all its results.
    _scope: anyio.CancelScope | None = None
    _interrupted: bool = False

    async def run_until_idle(self) -> None:
        journal = self.journal
        while effect := decide(journal.state):
            turn = journal.state.conversation.turn
            if turn is None or turn.cut_short:
                await self._perform(effect)  # Cleaning up must not be interrupted.
            elif self._interrupted:
                journal.append(ev.TurnInterrupted())
                self._interrupted = False
            else:
                with self.interruptible():
                    await self.before_effect(effect)
                    if not self._interrupted and decide(journal.state) == effect:
                        await self._perform(effect)
            if journal.state.conversation.turn is None:
                journal.sync()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Run a block that `interrupt` cancels."""
        with anyio.CancelScope() as self._scope:
            try:
                yield
            finally:
                self._scope = None

    def interrupt(self) -> None:
        """Stop the turn that is running or about to start."""
        self._interrupted = True
        if self._scope:
            self._scope.cancel()

    def forget_interrupt(self) -> None:
        self._interrupted = False

    async def _perform(self, effect: Effect) -> None:
        match effect:
            case Record(event):
                self.journal.append(event)
            case CallModel(after_s):
                await anyio.sleep(after_s)
                if decide(self.journal.state) == effect:  # The user may have written meanwhile.
                    await self.call_model()
            case RunTool(call):
                await self.run_tool(call)
                if not self.journal.state.conversation.step:
                    self.between_steps()
            case Recover(work):
                await self.recover(work)
            case _:
                assert_never(effect)
