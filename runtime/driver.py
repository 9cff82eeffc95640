"""The loop: decide, perform, and decide again on what was logged."""

from typing import Protocol, assert_never

import anyio

from refold.events import types as ev
from refold.events.journal import Journal
from refold.events.state import Running
from refold.events.values import ToolCall
from refold.runtime.decide import (
    CallModel,
    Effect,
    FinishRollback,
    Record,
    RecoverTool,
    RunTool,
    decide,
)


class Model(Protocol):
    async def call(self) -> None:
        """Log one request, and its reply or failure."""


class Tools(Protocol):
    async def run(self, call: ToolCall) -> None:
        """Log the call's result. Once it has started, do so even when cancelled."""

    async def recover(self, running: Running) -> None:
        """Log the result of a call that an earlier process left unfinished."""

    async def finish_rollback(self, plan: ev.RollbackStarted) -> None:
        """Write the rest of one that an earlier process left, and log its end."""


class Driver:
    def __init__(self, journal: Journal, model: Model, tools: Tools) -> None:
        self._journal, self._model, self._tools = journal, model, tools
        self._effect: anyio.CancelScope | None = None
        self._interrupted = False

    async def run_until_idle(self) -> None:
        journal = self._journal
        while effect := decide(journal.state):
            turn = journal.state.conversation.turn
            if self._interrupted and turn and not turn.cut_short:
                journal.append(ev.TurnInterrupted())
                self._interrupted = False
                continue
            # What ends a turn must itself not be interrupted.
            with anyio.CancelScope() as scope:
                self._effect = scope if turn and not turn.cut_short else None
                await self._perform(effect)
            self._effect = None
            if journal.state.conversation.turn is None:
                journal.sync()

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
                await self._model.call()
            case RunTool(call):
                await self._tools.run(call)
            case RecoverTool(running):
                await self._tools.recover(running)
            case FinishRollback(plan):
                await self._tools.finish_rollback(plan)
            case _:
                assert_never(effect)
