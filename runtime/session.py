"""A session that is open for work: the API that every interface calls."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

import anyio
from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.files import decode_path
from refold.events.home import Home
from refold.events.journal import Journal, Listener
from refold.events.secrets import Secrets
from refold.events.state import Spent, State
from refold.events.values import Model
from refold.runtime import opening
from refold.runtime.caller import ModelCaller
from refold.runtime.decide import delivery
from refold.runtime.driver import Driver
from refold.runtime.keys import Keys
from refold.runtime.providers.catalog import ModelChoice, at_usual_address, choose
from refold.runtime.tools.runner import ToolRunner
from refold.runtime.tools.tool import Bench
from refold.sandbox.commands import Sandbox

if TYPE_CHECKING:
    import httpx

MAX_PROMPT_BYTES = 4 * 2**20
DEFAULT_STALL_S = 300.0


class Answer(Struct, frozen=True):
    """How one prompt came out."""

    reason: ev.Ending
    text: str
    message: str  # Why, unless the reason is "done".
    spent: Spent  # On this prompt.


class Session:
    """Starts a session in `workspace`, or resumes one. Use it in `async with`.

    `resume` is an id, a prefix of one, "last" or a log's path. Listeners see each event once it
    is in the log. `transport` stands in for the network.
    """

    def __init__(
        self,
        workspace: Path | str = ".",
        *,
        resume: str | None = None,
        choice: ModelChoice = ModelChoice(),  # noqa: B008 (frozen)
        listeners: Iterable[Listener] = (),
        environment: Mapping[str, str] = os.environ,
        transport: "httpx.AsyncBaseTransport | None" = None,
    ) -> None:
        self.home = home = Home.named_in(environment)
        self.workspace = Path(workspace).resolve()
        if not self.workspace.is_dir():
            raise UsageError(f"there is no folder {workspace}")
        stall_s = _stall_s(environment)
        with ExitStack() as unless_opened:

            def open_log(path: Path) -> Journal:
                journal = Journal(path, home.blobs, Secrets({}))
                unless_opened.callback(journal.close)
                return journal

            # All that can be refused comes first, so that a refusal logs nothing.
            journal = None if resume is None else open_log(home.find(resume, self.workspace))
            if journal:
                self.workspace = opening.workspace_of(journal, home, self.workspace)
            keys = Keys(environment, self.workspace)
            model = choose(choice, self._current_model(journal) if journal else None)
            keys.for_provider(model.provider)

            self._journal = journal or open_log(home.new_log_path())
            self._journal.secrets = keys.secrets
            self._journal.listeners += [*listeners, self._notice]
            self._begin(model)
            self._caller = ModelCaller(self._journal, keys, stall_s, transport)
            unless_opened.pop_all()
        backend = environment.get("REFOLD_SANDBOX_BACKEND") or None
        self._sandbox = Sandbox(
            self.workspace, home.folder, self.id, keys.command_environment, backend
        )
        tools = ToolRunner(Bench(self._journal, home, self.workspace, self._sandbox))
        self._driver = Driver(self._journal, self._caller, tools)
        self._running = False

    @property
    def id(self) -> str:
        return self._journal.path.stem

    @property
    def path(self) -> Path:
        return self._journal.path

    @property
    def state(self) -> State:
        return self._journal.state

    @property
    def head(self) -> str:
        """The SHA-256 of the log so far."""
        return self._journal.head

    async def run(self, prompt: str) -> Answer:
        """Work on `prompt` until the turn ends."""
        check_prompt(prompt)
        if self._running:
            raise UsageError("a turn is running. `queue` adds to it")
        journal, self._running = self._journal, True
        try:
            await self._settle()
            self._text, before = "", self.state.spent
            for waiting in self.state.conversation.queued:
                journal.append(delivery(waiting))
            journal.append(ev.UserMessage(text=prompt))
            await self._driver.run_until_idle()
        finally:
            self._running = False
            self._driver.forget_interrupt()
        ended = self._ended
        return Answer(ended.reason, self._text, ended.message, self.state.spent - before)

    def queue(self, text: str) -> None:
        """Say something in the middle of a turn. It is delivered after the calls in hand."""
        check_prompt(text)
        self._journal.append(ev.InputQueued(text=text))

    def interrupt(self) -> None:
        """Stop the turn, and any command with it. The session stays usable."""
        if self._running:
            self._driver.interrupt()

    def limit(self, *, max_steps: int | None = None, max_cost: float | None = None) -> None:
        """Allow this many more requests or US dollars. The limit holds across resumes."""
        if max_steps is not None or max_cost is not None:
            self._journal.append(ev.BudgetSet(max_steps=max_steps, max_cost=max_cost))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._sandbox.aclose()
                await self._caller.aclose()
        finally:
            self._journal.close()

    def _current_model(self, journal: Journal) -> Model | None:
        if not journal.started:
            return None
        model = journal.state.model
        return at_usual_address(model) if opening.is_foreign(journal, self.home) else model

    def _begin(self, model: Model) -> None:
        journal = self._journal
        if journal.started:
            opening.take_over(journal, self.workspace)
            if model != self.state.model:
                journal.append(ev.ModelSwitched(model=model))
        else:
            journal.mend()
            journal.append(opening.first_event(self.id, self.workspace, model))

    async def _settle(self) -> None:
        """Close what a crash or a cancelled `run` left open, and tell the model what is new."""
        talk = self.state.conversation
        if talk.turn:
            if not talk.turn.cut_short:
                self._journal.append(ev.TurnInterrupted())
            await self._driver.run_until_idle()
        if self.state.conversation.workspace != self.state.workspace:
            text = f"The working directory is now {decode_path(self.state.workspace)}"
            self._journal.append(ev.ContextAdded(topic="workspace", text=text))

    def _notice(self, event: ev.Event, line: bytes, state: State) -> None:
        if isinstance(event, ev.ModelReplied):
            self._text = "" if event.calls else event.text
        elif isinstance(event, ev.TurnEnded):
            self._ended = event


def check_prompt(text: str) -> None:
    if not text.strip():
        raise UsageError('the prompt is empty. Give one, as in: refold -p "fix the failing test"')
    if len(text.encode(errors="replace")) > MAX_PROMPT_BYTES:
        raise UsageError("the prompt is over 4 MB. Put the text in a file, and name the file")


def _stall_s(environment: Mapping[str, str]) -> float:
    text = environment.get("REFOLD_STALL_TIMEOUT") or DEFAULT_STALL_S
    try:
        if 0 < (seconds := float(text)) < 10**6:
            return seconds
    except ValueError:
        pass
    raise UsageError(
        f"REFOLD_STALL_TIMEOUT is {text!r}. Set it to a number of seconds, such as 300"
    )
