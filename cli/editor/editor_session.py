"""One session that an editor has open: its lifetime, prompts and slash commands."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from acp import RequestError, schema
from acp.connection import Connection
from pydantic import ValidationError

from refold.cli.actions.action import Invocation, Prompt
from refold.cli.actions.table import ACTIONS
from refold.cli.editor import approvals, menus
from refold.cli.editor.calls import fenced
from refold.cli.editor.prompts import Block, prompt_of
from refold.cli.editor.updates import Feed
from refold.cli.editor.wire import Wire, as_json
from refold.cli.present.advice import why_it_stopped
from refold.events import types as ev
from refold.events.errors import RefoldError, UsageError
from refold.runtime import Answer, Decision, Question, Session
from refold.runtime.sharing import gc

T = TypeVar("T")

_STOPS: dict[ev.Stop, schema.StopReason] = {"length": "max_tokens", "refused": "refusal"}


class EditorSession:
    session: Session

    def __init__(self, wire: Wire, connection: Connection, *, shows_notices: bool) -> None:
        self._connection = connection
        self.feed = Feed(wire, shows_notices=shows_notices)
        self._work: asyncio.Task[Any] | None = None
        self._is_cancelled = False
        self._closing = asyncio.Event()

    async def open(self, opener: Callable[..., Session], *, is_new: bool) -> None:
        """Open the session in its own task, because a request's task ends with its response."""
        opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def live() -> None:
            session = opener(approver=self._ask, listeners=[self.feed])
            self.session = self.feed.session = session
            async with session:
                if not opened.cancelled():
                    opened.set_result(None)
                    await self._closing.wait()
                    await self._idle()
            # Editors open a session with each new panel, and an unused one would be `last`.
            if is_new and self._is_unused():
                with suppress(RefoldError, OSError):
                    gc.delete(session.path, session.home)

        self._life = asyncio.create_task(live())
        try:
            await asyncio.wait([opened, self._life], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            opened.cancel()
            self._closing.set()
            raise
        if self._life.done():
            self._life.result()

    async def close(self) -> None:
        """Stop the turn and the background jobs, and release the log."""
        self.cancel()
        self._closing.set()
        await asyncio.shield(self._life)

    def greet(self) -> None:
        self.feed.send(
            schema.AvailableCommandsUpdate(available_commands=menus.commands(self.session))
        )
        for warning in self.session.project.new_warnings():
            self.feed.notice(warning)

    def cancel(self) -> None:
        self._is_cancelled = True
        self.session.interrupt()

    async def work(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` unless other work is running. Cancelling the request interrupts it."""
        if self._is_cancelled:  # A client need not wait for the cancelled turn's answer.
            await self._idle()
        if self._closing.is_set():
            raise UsageError("the session is closing")
        if self._work and not self._work.done():
            raise UsageError("a turn is running. Wait for it, or cancel it")
        self._is_cancelled = False
        self._work = task = asyncio.ensure_future(work())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.cancel()
            raise

    async def prompt(self, blocks: Sequence[Block], limits: dict[str, Any]) -> schema.StopReason:
        async def turn() -> schema.StopReason:
            text, images = prompt_of(blocks, self.session.workspace)
            answer = None if self._is_cancelled else await self._run_input(text, images, limits)
            if self._is_cancelled:
                self.feed.close_question(allowed=False)
                return "cancelled"
            return self._stop_reason(answer) if answer else "end_turn"

        return await self.work(turn)

    async def _run_input(
        self, text: str, images: list[bytes], limits: dict[str, Any]
    ) -> Answer | None:
        self.feed.last_response = None
        name, *rest = text.split(maxsplit=1) or [""]
        if name.startswith("/") and (action := ACTIONS.get(name[1:])):
            arguments = action.parse("".join(rest))
            if action.calls_model:
                self.session.limit(**limits)
                answer: Answer = await action.run(self.session, arguments)
                return answer
            result = await action.run(self.session, arguments)
            if not isinstance(result, Prompt):
                lines = action.describe(result, Invocation(self.session, arguments, "editor"))
                self.feed.say(fenced("\n".join(line for line, _ in lines)))
                return None
            text = result.text
        self.session.limit(**limits)
        return await self.session.run(text, images=images)

    def _stop_reason(self, answer: Answer) -> schema.StopReason:
        last = self.feed.last_response
        if answer.reason == "budget":
            self.feed.notice(answer.message)
            return "max_turn_requests"
        if isinstance(last, ev.ModelReplied) and last.stop in _STOPS and not last.calls:
            return _STOPS[last.stop]
        if answer.reason == "done":
            return "end_turn"
        raise RefoldError(why_it_stopped(answer, last, self.session, "editor"))

    async def _ask(self, question: Question) -> Decision:
        request, decisions = approvals.request_for(
            question, self.session, self.feed.about(question)
        )
        try:
            reply = await self._connection.send_request(
                "session/request_permission", as_json(request)
            )
            outcome = schema.RequestPermissionResponse.model_validate(reply).outcome
            if isinstance(outcome, schema.AllowedOutcome):
                return decisions[outcome.option_id]
        except (RequestError, ValidationError, KeyError, ConnectionError):
            self.feed.notice("The editor chose none of the options, so the turn stops.")
        # The user has decided nothing, so the log must not say that they refused.
        self.cancel()
        await anyio.sleep_forever()
        raise AssertionError("the interrupt ends the wait")

    def _is_unused(self) -> bool:
        return not any(
            each.conversation.undo_points or each.applied for each in self.session.state.past
        )

    async def _idle(self) -> None:
        if self._work and not self._work.done():
            await asyncio.wait([self._work])
