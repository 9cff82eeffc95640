"""A session's parts and their life: opened and locked, taken over from a crash, and closed."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.access import Access
from refold.events.errors import RefoldError, UsageError
from refold.events.home import Home
from refold.events.journal import Journal, Listener
from refold.events.projects import find_log
from refold.events.state import Budget, State
from refold.events.values import ToolCall
from refold.runtime import opening
from refold.runtime.checkpointer import OnWait
from refold.runtime.extensions.setup import Setup
from refold.runtime.loop.decide import Effect, decide
from refold.runtime.loop.driver import Driver
from refold.runtime.models import Models
from refold.runtime.permissions.modes import AccessChoice, permission_after_plan
from refold.runtime.permissions.questions import Approver
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.settings import Settings
from refold.runtime.tools.tool import Lead
from refold.runtime.tools.toolbox import Toolbox
from refold.runtime.workbench import Workbench

if TYPE_CHECKING:
    import httpx

    from refold.runtime.mcp.config import McpServer

F = TypeVar("F", bound=Callable[..., Any])


class OpenSession:
    """The base of `Session`, whose docstring explains the arguments."""

    _is_subagent = False

    def __init__(
        self,
        workspace: Path | str = ".",
        *,
        resume: str | None = None,
        choice: ModelChoice = ModelChoice(),  # noqa: B008 (frozen)
        access: AccessChoice = AccessChoice(),  # noqa: B008
        approver: Approver | None = None,
        trust: bool = False,
        like: Setup | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        mcp_servers: "Mapping[str, McpServer] | None" = None,
        configured_servers: bool = True,
        memory: bool | None = None,
        listeners: Iterable[Listener] = (),
        on_wait: OnWait = lambda what: None,
        environment: Mapping[str, str] = os.environ,
        transport: "httpx.AsyncBaseTransport | None" = None,
    ) -> None:
        self.home = home = Home.named_in(environment)
        self.workspace = Path(workspace).resolve()
        if not self.workspace.is_dir():
            raise UsageError(f"there is no folder {workspace}")
        path = self._new_log_path() if resume is None else find_log(home, resume, self.workspace)
        with ExitStack() as unless_opened:
            journal = None if resume is None else self._open_log(path)
            if journal:
                unless_opened.callback(journal.close)
            state = journal.state if journal and journal.started else None
            if state:
                self.workspace = opening.workspace_of(state, self.workspace)
            if like:
                setup = like.at(self.workspace)
            else:
                setup = Setup(home, self.workspace, environment, trust=trust, patient=bool(state))
            self.setup = setup
            settings = setup.settings
            self.models = models = Models(
                home, setup.project.workspace, settings, environment, choice, state
            )
            self._toolbox = Toolbox(
                setup.project,
                settings,
                models.keys,
                mcp_servers or {},
                configured=configured_servers,
            )
            for function in tools:
                self.add_tool(function)
            self.workbench = Workbench(setup, path.stem, models.keys, access, state, self._toolbox)
            if state is None:
                models.check_key()  # Rather than leave an empty session.
            self._journal = journal = journal or opening.open_own(home, path)
            unless_opened.pop_all()
        journal.listeners += listeners
        self._approver, self._on_wait = approver, on_wait
        self._environment, self._transport = environment, transport
        # Work in a copy is a subagent's or a trial's, which memory must not sway unasked.
        self._uses_memory = False if like and memory is None else memory
        self._memory_warnings: set[ev.Warned] = set()
        self._attach()
        self._busy = False
        self._taken_over = False
        self._trust_asked = False
        self._is_new = state is None
        # While these are all that the user has chosen, settings trusted later still count.
        self._first_choice = choice if state is None else None
        self._first_access = access if state is None else None
        if state is None:
            self._begin()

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

    @property
    def settings(self) -> Settings:
        """The user's, with the project's on top as far as it is trusted."""
        return self.setup.settings

    @property
    def access(self) -> Access:
        return self.workbench.access

    def add_tool(
        self, function: F, *, name: str | None = None, ask: bool = False, read_only: bool = False
    ) -> F:
        """Offer a typed function to the model, from the next prompt on."""
        self._toolbox.add(function, name=name, ask=ask, read_only=read_only)
        return function

    def limit(self, *, max_steps: int | None = None, max_cost: float | None = None) -> None:
        """Allow this many more replies or US dollars. The limit holds across resumes."""
        if max_steps is not None or max_cost is not None:
            self._take_over()
            self._journal.append(ev.BudgetSet(max_steps=max_steps, max_cost=max_cost))

    def set_access(self, choice: AccessChoice) -> None:
        """Change the modes, also in the middle of a turn. They hold from the next call on."""
        self.workbench.switch(choice)
        self._first_access = None
        self._take_over()
        self.workbench.log_changes()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._toolbox.aclose()
                await self.workbench.aclose()
                await self.models.aclose()
        finally:
            self._journal.close()

    def _new_log_path(self) -> Path:
        return self.home.new_log_path()

    def _open_log(self, path: Path) -> Journal:
        return opening.open_own(self.home, path, self._is_subagent)

    async def _recover_neighbour(self, name: str) -> bool:
        from refold.runtime import neighbours

        return await neighbours.recover(self.home, self.workspace, self._environment, name)

    def _begin(self) -> None:
        values = self.settings.values
        self._take_over()
        self.limit(max_steps=values.max_steps, max_cost=values.max_cost)

    def _first_event(self) -> ev.SessionStarted:
        model, tools = self.models.model, self.workbench.tool_specs
        first = opening.first_event(self.id, self.workspace, model, tools)
        return replace(first, access=self.access)

    def _attach(self) -> None:
        journal, bench = self._journal, self.workbench
        self.models.attach(journal, self._transport)
        bench.attach(journal, self._approver, self._on_wait, self._lead())
        bench.checkpoints.recover_neighbour = self._recover_neighbour
        self._driver = Driver(
            journal, self.models.caller, bench.runner, bench.tell_model, self._before_effect
        )

    def _lead(self) -> Lead | None:
        return Lead(
            self.setup,
            self._environment,
            self._transport,
            self._approver,
            self._on_wait,
            self._leave_plan_mode,
            self._ask_guards,
        )

    async def _ask_guards(self, call: ToolCall) -> None:
        if hooks := self.workbench.hooks:
            await hooks.before_tool(call)

    async def _before_effect(self, effect: Effect) -> None:
        if hooks := self.workbench.hooks:
            await hooks.before(effect)

    def _leave_plan_mode(self) -> None:
        if self.access.permission == "plan":
            earlier = permission_after_plan(self.state, self.settings.values)
            self.set_access(AccessChoice(permission=earlier))

    async def _settle_trust(self) -> None:
        if self._approver and not self._trust_asked and (question := self.setup.question()):
            self._take_over()
            with self._driver.interruptible():
                if decision := await self.workbench.gate.trust(question):
                    self.setup.answer(trusted=decision.allowed)
        self._trust_asked = True
        if self.workbench.layers is not self.setup.layers:
            await self._adopt_settings()

    async def _adopt_settings(self) -> None:
        """Go on as if the project had been trusted when the session opened."""
        self.models.log_changes()
        self.workbench.log_changes()
        settings, state = self.settings, self.state
        choice, access = self._first_choice, self._first_access
        models = Models(
            self.home,
            self.workspace,
            settings,
            self._environment,
            choice or ModelChoice(),
            None if choice else state,
        )
        bench = Workbench(
            self.setup,
            self.id,
            models.keys,
            access or AccessChoice(),
            None if access else state,
            self._toolbox,
        )
        bench.succeed(self.workbench)
        with anyio.CancelScope(shield=True):
            await self.workbench.aclose()
            await self.models.aclose()
        self.models, self.workbench = models, bench
        self._toolbox.use(settings, models.keys)
        self._attach()
        if self._is_new and state.budget == Budget():
            self._begin()

    def _take_over(self) -> None:
        """Comes before this process's first event."""
        journal = self._journal
        if self._taken_over:
            return
        hidden = self.setup.hidden_inside
        if journal.started:
            opening.take_over(journal, self.workspace, hidden)
        else:
            journal.mend()
            journal.append(replace(self._first_event(), hidden=hidden))
        self._taken_over = True

    @asynccontextmanager
    async def _settled(self) -> AsyncIterator[None]:
        """One thing at a time, and first close what a crash or a cancelled task left open."""
        if self._busy:
            raise UsageError("a turn is running. `queue` adds to it, and `interrupt` ends it")
        self._busy = True
        try:
            if decide(self.state):
                self._take_over()
                if (turn := self.state.conversation.turn) and not turn.cut_short:
                    self._journal.append(ev.TurnInterrupted())
                await self._driver.run_until_idle()
            yield
            await self._driver.run_until_idle()  # A rollback into a turn leaves its calls open.
        finally:
            self._busy = False
            self._driver.forget_interrupt()

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[None]:
        """Like `_settled`, for work that sends requests: the key, trust and modes are in order."""
        self.models.check_key()
        if not self.workspace.is_dir():  # Rather than pay for a reply whose calls must all fail.
            raise RefoldError(
                f"{self.workspace} no longer exists. "
                f"`refold fork {self.id} --into DIR` builds its files again"
            )
        async with self._settled():
            self.setup.check()
            await self._settle_trust()
            if self.workbench.hooks:
                self.workbench.hooks.new_turn()
            self._take_over()
            self.models.log_changes()
            self.workbench.log_changes()
            await self.workbench.jobs.catch_up()
            try:
                yield
            finally:
                self.workbench.checkpoints.let_go()
