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
from refold.events.log.journal import Journal, Listener
from refold.events.state import Budget, State
from refold.events.store.home import Home
from refold.events.store.session_lookup import find_log
from refold.events.values import ToolCall
from refold.runtime.checkpointer import OnWait
from refold.runtime.config.settings import Settings
from refold.runtime.history import log
from refold.runtime.loop.decide import Effect, decide
from refold.runtime.loop.driver import Driver
from refold.runtime.permissions.modes import AccessChoice, permission_after_plan
from refold.runtime.permissions.questions import Approver
from refold.runtime.project.config import ProjectConfig
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session.models import Models
from refold.runtime.session.tool_host import ToolHost
from refold.runtime.tools.external import ExternalTools
from refold.runtime.tools.tool import SubagentContext

if TYPE_CHECKING:
    import httpx

    from refold.runtime.features.mcp.config import McpServer

F = TypeVar("F", bound=Callable[..., Any])


class SessionCore:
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
        inherit_from: ProjectConfig | None = None,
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
                self.workspace = log.workspace_of(state, self.workspace)
            if inherit_from:
                project_config = inherit_from.at(self.workspace)
            else:
                project_config = ProjectConfig(
                    home, self.workspace, environment, trust=trust, defer_errors=bool(state)
                )
            self.project_config = project_config
            settings = project_config.settings
            self.models = models = Models(
                home, project_config.project.workspace, settings, environment, choice, state
            )
            self._external_tools = ExternalTools(
                project_config.project,
                settings,
                models.keys,
                mcp_servers or {},
                configured=configured_servers,
            )
            for function in tools:
                self.add_tool(function)
            self.tool_host = ToolHost(
                project_config, path.stem, models.keys, access, state, self._external_tools
            )
            if state is None:
                models.check_key()  # Rather than leave an empty session.
            self._journal = journal = journal or log.open_own(home, path)
            unless_opened.pop_all()
        journal.listeners += listeners
        self._approver, self._on_wait = approver, on_wait
        self._environment, self._transport = environment, transport
        # Work in a copy is a subagent's or a trial's, which memory must not sway unasked.
        self._uses_memory = False if inherit_from and memory is None else memory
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
        return self.project_config.settings

    @property
    def access(self) -> Access:
        return self.tool_host.access

    def add_tool(
        self, function: F, *, name: str | None = None, ask: bool = False, read_only: bool = False
    ) -> F:
        """Offer a typed function to the model, from the next prompt on."""
        self._external_tools.add(function, name=name, ask=ask, read_only=read_only)
        return function

    def limit(self, *, max_steps: int | None = None, max_cost: float | None = None) -> None:
        """Allow this many more replies or US dollars. The limit holds across resumes."""
        if max_steps is not None or max_cost is not None:
            self._take_over()
            self._journal.append(ev.BudgetSet(max_steps=max_steps, max_cost=max_cost))

    def set_access(self, choice: AccessChoice) -> None:
        """Change the modes, also in the middle of a turn. They hold from the next call on."""
        self.tool_host.switch(choice)
        self._first_access = None
        self._take_over()
        self.tool_host.log_changes()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._external_tools.aclose()
                await self.tool_host.aclose()
                await self.models.aclose()
        finally:
            self._journal.close()

    def _new_log_path(self) -> Path:
        return self.home.new_log_path()

    def _open_log(self, path: Path) -> Journal:
        return log.open_own(self.home, path, self._is_subagent)

    async def _recover_peer(self, name: str) -> bool:
        from refold.runtime.session import peer_recovery

        return await peer_recovery.recover(self.home, self.workspace, self._environment, name)

    def _begin(self) -> None:
        values = self.settings.values
        self._take_over()
        self.limit(max_steps=values.max_steps, max_cost=values.max_cost)

    def _first_event(self) -> ev.SessionStarted:
        model, tools = self.models.model, self.tool_host.tool_specs
        first = log.first_event(self.id, self.workspace, model, tools)
        return replace(first, access=self.access)

    def _attach(self) -> None:
        journal, context = self._journal, self.tool_host
        self.models.attach(journal, self._transport)
        context.attach(journal, self._approver, self._on_wait, self._subagent_context())
        context.checkpoints.recover_peer = self._recover_peer
        self._driver = Driver(
            journal, self.models.caller, context.runner, context.tell_model, self._before_effect
        )

    def _subagent_context(self) -> SubagentContext | None:
        return SubagentContext(
            self.project_config,
            self._environment,
            self._transport,
            self._approver,
            self._on_wait,
            self._leave_plan_mode,
            self._ask_guards,
        )

    async def _ask_guards(self, call: ToolCall) -> None:
        if hooks := self.tool_host.hooks:
            await hooks.before_tool(call)

    async def _before_effect(self, effect: Effect) -> None:
        if hooks := self.tool_host.hooks:
            await hooks.before(effect)

    def _leave_plan_mode(self) -> None:
        if self.access.permission == "plan":
            earlier = permission_after_plan(self.state, self.settings.values)
            self.set_access(AccessChoice(permission=earlier))

    async def _resolve_trust(self) -> None:
        if (
            self._approver
            and not self._trust_asked
            and (question := self.project_config.question())
        ):
            self._take_over()
            with self._driver.interruptible():
                if decision := await self.tool_host.gate.trust(question):
                    self.project_config.answer(trusted=decision.allowed)
        self._trust_asked = True
        if self.tool_host.layers is not self.project_config.layers:
            await self._reload_settings()

    async def _reload_settings(self) -> None:
        """Go on as if the project had been trusted when the session opened."""
        self.models.log_changes()
        self.tool_host.log_changes()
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
        context = ToolHost(
            self.project_config,
            self.id,
            models.keys,
            access or AccessChoice(),
            None if access else state,
            self._external_tools,
        )
        context.succeed(self.tool_host)
        with anyio.CancelScope(shield=True):
            await self.tool_host.aclose()
            await self.models.aclose()
        self.models, self.tool_host = models, context
        self._external_tools.use(settings, models.keys)
        self._attach()
        if self._is_new and state.budget == Budget():
            self._begin()

    def _take_over(self) -> None:
        """Comes before this process's first event."""
        journal = self._journal
        if self._taken_over:
            return
        hidden = self.project_config.hidden_inside
        if journal.started:
            log.take_over(journal, self.workspace, hidden)
        else:
            journal.mend()
            journal.append(replace(self._first_event(), hidden=hidden))
        self._taken_over = True

    @asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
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
        """Like `_exclusive`, for work that sends requests: key, trust and modes are in order."""
        self.models.check_key()
        if not self.workspace.is_dir():  # Rather than pay for a reply whose calls must all fail.
            raise RefoldError(
                f"{self.workspace} no longer exists. "
                f"`refold fork {self.id} --into DIR` builds its files again"
            )
        async with self._exclusive():
            self.project_config.check()
            await self._resolve_trust()
            if self.tool_host.hooks:
                self.tool_host.hooks.new_turn()
            self._take_over()
            self.models.log_changes()
            self.tool_host.log_changes()
            await self.tool_host.jobs.catch_up()
            try:
                yield
            finally:
                self.tool_host.checkpoints.let_go()
