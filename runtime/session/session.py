"""`Session`: a project, a log and a list of features, open for work."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.access import Access
from refold.events.errors import RefoldError, UsageError
from refold.events.files import encode_path
from refold.events.log.journal import Journal, Listener
from refold.events.state import COMPACT_SHARE, Budget, JobState, State
from refold.runtime.checkpointer import Checkpointer
from refold.runtime.concurrency import OnWait, background_tasks, run_in_thread
from refold.runtime.config.settings import Settings
from refold.runtime.history import log
from refold.runtime.loop import compaction
from refold.runtime.loop.decide import CallModel, Effect, Record, Unfinished, decide, delivery
from refold.runtime.loop.driver import Driver
from refold.runtime.permissions import modes
from refold.runtime.permissions.gate import Gate
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.permissions.questions import Approver, Decision, Question
from refold.runtime.project import grants
from refold.runtime.project.instructions import Instructions
from refold.runtime.project.project import Project
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session.access import check_access, choose_access
from refold.runtime.session.feature import Feature, Features, Plugin, command_in, find_tool
from refold.runtime.session.history_methods import HistoryMethods
from refold.runtime.session.models import Models
from refold.runtime.session.notes import Notes
from refold.runtime.session.prompts import check_prompt
from refold.runtime.session.turns import Answer, Outcome, Turn, streamed
from refold.runtime.tools import builtin_tools
from refold.runtime.tools.images import with_images
from refold.runtime.tools.jobs import Jobs
from refold.runtime.tools.runner import ToolRunner
from refold.runtime.tools.tool import Tool, ToolContext
from refold.sandbox.checkpoints.active_writes import ActiveWrites

if TYPE_CHECKING:
    import httpx


F = TypeVar("F", bound=Callable[..., Any])

MAX_CHECK_CHARS = 10_000
MAX_QUEUED = 100
_LAST_SCAN_S = 1
_PLAN_ACCEPTED = "The plan is accepted. Carry it out."


class Session(HistoryMethods):
    """Continues the log in `journal`, or starts it if it is empty. Use it in `async with`.

    The session owns the journal and closes it, also if it cannot be opened. `parent` is the id of
    the session whose subagent this is. `copy_of` is logged as the folder that the workspace is a
    temporary copy of. `refold.runtime.Session` builds all of these arguments from a folder.
    """

    # These depend on the settings, so they are replaced if the user trusts the project later.
    project: Project
    models: Models
    instructions: Instructions
    context: ToolContext

    def __init__(
        self,
        project: Project,
        journal: Journal,
        features: Sequence[Plugin | Feature],
        *,
        choice: ModelChoice = ModelChoice(),  # noqa: B008 (frozen)
        access: AccessChoice | Access = AccessChoice(),  # noqa: B008
        approver: Approver | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        listeners: Iterable[Listener] = (),
        on_wait: OnWait = lambda what: None,
        transport: "httpx.AsyncBaseTransport | None" = None,
        parent: str = "",
        copy_of: str = "",
    ) -> None:
        self.journal, self.home, self.workspace = journal, project.home, project.workspace
        self.approver, self.on_wait, self.transport = approver, on_wait, transport
        self.parent, self._copy_of = parent, copy_of
        if project.is_worktree:
            self._copy_of = encode_path(project.root)
        self.features = Features(self, features)
        self.is_new = not journal.started
        self._has_written = False
        self._functions: dict[str, Tool] = {}
        self._busy, self._trust_asked = False, bool(parent)
        self._warned = set(project.settings.warnings)  # Interfaces show these when they open.
        # Until the user changes these, settings that are trusted later still supply the defaults.
        self._first_choice = choice if self.is_new else None
        self._first_access = access if self.is_new else None
        state = None if self.is_new else journal.state
        try:
            for function in tools:
                self.add_tool(function)
            self._configure(project, choice, state, access, state)
            if self.is_new:
                self.models.check_key()
        except BaseException:
            log.discard_if_empty(journal)
            raise
        journal.listeners += [self._guard_settings, *listeners]
        journal.before_first_append(self._take_over)
        if self.is_new:
            journal.begin()
            self._apply_default_limits()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            with anyio.CancelScope(shield=True):
                try:
                    await self.features.aclose()
                finally:
                    await _close(self.context, self.models)
                    await self._sign()
        finally:
            self.journal.close()

    @property
    def id(self) -> str:
        return self.journal.path.stem

    @property
    def path(self) -> Path:
        return self.journal.path

    @property
    def state(self) -> State:
        return self.journal.state

    @property
    def head(self) -> str:
        """The SHA-256 of the log so far."""
        return self.journal.head

    @property
    def settings(self) -> Settings:
        """The user's settings, with the project's on top as far as the project is trusted."""
        return self.project.settings

    @property
    def access(self) -> Access:
        return self._access

    @property
    def jobs(self) -> tuple[JobState, ...]:
        """The commands that are running in the background."""
        return tuple(job for job in self.state.jobs if job.id in self.context.jobs.alive)

    @property
    def grants(self) -> tuple[str, ...]:
        """The allow rules in force: those of the settings, then those of this session."""
        return self.context.gate.judge.allowed + self.state.authority.grants

    # Running turns

    async def run(self, prompt: str | ev.UserMessage, *, images: Sequence[bytes] = ()) -> Answer:
        """Work on a user's prompt until the turn ends. A plan that they accept is carried out.

        `images` are the contents of image files, sent with those that the prompt names as `@path`.
        """
        if isinstance(prompt, str):
            check_prompt(prompt, self.features.plugins)
            prompt = self.models.message(prompt)
            prompt = with_images(prompt, images, self.models.model, self.journal.blobs)
        message: ev.UserMessage | None = prompt
        text, before = prompt.text, self.state.spent
        works = self.context.checkpoints.get_ready, self.models.caller.keep_warm
        async with self._working(), background_tasks(*works):
            for feature in self.features.active:
                if not await feature.before_prompt(text):
                    return Answer("interrupted", "", "", self.state.spent - before)
            is_command = command_in(text, self.features.plugins)
            skill = None if is_command else self.instructions.invocation(text)
            events = [event for each in self.features.active for event in each.prompt_events(text)]
            events += [skill] if skill else []
            while message:
                self._notes.before_message(message)
                answer = await self._turn(message, *events)
                message, events = await self._review_plan(answer), []
        return replace(answer, spent=self.state.spent - before)

    def turn(
        self, prompt: str | ev.UserMessage, *, images: Sequence[bytes] = ()
    ) -> AbstractAsyncContextManager[Turn]:
        """Like `run`, for `async with`. Iterate over the turn to get its events as they happen."""
        work = partial(self.run, prompt, images=images)
        return streamed(work, self.journal.listeners, self.interrupt)

    async def run_queued(self) -> Answer:
        """Start a turn with the first text that is still queued, such as a follow-up."""
        if not (queued := self.state.conversation.queued):
            raise UsageError("nothing is queued")
        return await self.run(delivery(queued[0]))

    async def send(self, message: ev.UserMessage) -> Answer:
        """Run one turn for a message that a program wrote.

        Nothing that is meant for a user's prompt applies: no skill, prompt hook or plan review.
        """
        scan = [self.context.checkpoints.get_ready] if self.access.sandbox != "read-only" else []
        async with self._working(), background_tasks(*scan, self.models.caller.keep_warm):
            self._notes.before_message(message)
            return await self._turn(message)

    async def run_own(
        self, command: str, on_output: Callable[[str], None], *, private: bool = False
    ) -> None:
        """Run the user's own command, without a sandbox. No rollback reverses its changes.

        The model is told about the command and its output, unless it is `private`.
        """
        from refold.runtime.session import user_command

        check_prompt(command)
        async with self._exclusive():
            with self.interruptible():
                await user_command.run(self.context, command, on_output, private=private)
            self.journal.sync()

    async def compact(self, focus: str = "") -> Answer:
        """Replace the older history with a summary, which is the answer's text."""
        async with self._working():
            if started := compaction.start(self.state, "manual", focus.strip()):
                with self.interruptible():
                    for feature in self.features.active:
                        await feature.before_compaction(focus.strip())
                return await self._turn(started)
        raise RefoldError("there is nothing to compact yet")

    async def warm_up(self) -> None:
        """Open the connection to the provider ahead of a prompt, such as while the user types.

        It sends no key and no data, is cheap to call often, and never raises a network error.
        """
        await self.models.caller.warm_up(self.models.model)

    def queue(self, text: str, *, follow_up: bool = False) -> None:
        """Add a message to the running turn. It is delivered after the current call.

        A `follow_up` stays queued until the turn ends, for `run_queued`.
        """
        check_prompt(text, self.features.plugins)
        if len(self.state.conversation.queued) >= MAX_QUEUED:
            raise UsageError(f"{MAX_QUEUED} messages are waiting already")
        message = self.models.message(text)
        self.journal.append(
            ev.InputQueued(text=message.text, images=message.images, follow_up=follow_up)
        )

    def withdraw(self) -> list[str]:
        """Remove all queued messages, and return their texts."""
        queued = self.state.conversation.queued
        for waiting in queued:
            self.journal.append(ev.InputWithdrawn(queued=waiting.seq))
        return [waiting.text for waiting in queued]

    def interrupt(self) -> None:
        """Stop the turn and its running command. The session stays usable."""
        if self._busy:
            self._driver.interrupt()

    def interruptible(self) -> AbstractContextManager[None]:
        """Return a context manager whose block is cancelled by `interrupt`."""
        return self._driver.interruptible()

    async def recover(self) -> None:
        """Finish whatever a crash or a cancelled task left open. No model is called."""
        async with self._exclusive():
            pass

    async def stop_job(self, job: int) -> None:
        """Stop a background job. Its output stays available to the model."""
        await self.context.jobs.named(job).stop()

    def background(self) -> bool:
        """Let the running command go on as a background job. Return False if there is none."""
        for job in self.context.jobs.foreground:
            job.must_yield = True
        return bool(self.context.jobs.foreground)

    def until(self, command: str) -> None:
        """Keep turns going until `command` passes in the sandbox. "" removes the check."""
        if "\0" in command or len(command) > MAX_CHECK_CHARS:
            raise UsageError("the check must be a shell command of up to 10,000 characters")
        if command.strip() != self.state.authority.until:
            self.journal.append(ev.UntilSet(command=command.strip()))
            self.features.refresh()

    # Changing the model, the tools and the permissions

    def add_tool(
        self, function: F, *, name: str | None = None, ask: bool = False, read_only: bool = False
    ) -> F:
        """Offer a typed function to the model, from the next prompt on."""
        from refold.runtime.tools.functions import function_tool

        tool = function_tool(function, name=name, ask=ask, read_only=read_only)
        # A program may have its own `read_image`, which then takes the place of refold's.
        is_taken = tool.name != "read_image" and find_tool(tool.name, self.features.plugins)
        if tool.name in self._functions or is_taken:
            raise UsageError(f"there is already a tool {tool.name}", "Give this one a `name`")
        self._functions[tool.name] = tool
        return function

    def limit(self, *, max_steps: int | None = None, max_cost: float | None = None) -> None:
        """Allow this many more replies or US dollars. The limit holds across resumes."""
        if max_steps is not None or max_cost is not None:
            self.journal.append(ev.BudgetSet(max_steps=max_steps, max_cost=max_cost))

    def switch(self, choice: ModelChoice) -> None:
        """Change the model, its address or its effort, from the next request on."""
        self.models.switch(choice)
        self._first_choice = None
        self.models.log_changes()

    def set_access(self, choice: AccessChoice | Access) -> None:
        """Change the modes from the next call on. If the new ones cannot work, nothing changes."""
        access = choose_access(choice, self.access, self.project, self.context.sandbox)
        check_access(access, self.project, self.context.sandbox)
        self._access, self._first_access = access, None
        self.refresh_tools()

    def leave_plan_mode(self) -> None:
        """Return to the permission mode that was in force before plan mode."""
        if self.access.permission == "plan":
            earlier = modes.permission_after_plan(self.state, self.settings.values)
            self.set_access(AccessChoice(permission=earlier))

    def refresh_tools(self) -> None:
        """Collect the tools again, and log the access and the tools if they have changed."""
        check_access(self.access, self.project, self.context.sandbox)
        if self.access != self.state.authority.access:
            self.journal.append(ev.AccessSet(access=self.access))
        self._collect_own_tools()
        external = [tool for _, tool in sorted(self._functions.items())]
        external += (tool for each in self.features.active for tool in each.external_tools())
        # No sandbox restricts external tools, so plan mode hides those that may write.
        is_planning = self.access.permission == "plan"
        self.tools |= {tool.name: tool for tool in external if tool.read_only or not is_planning}
        if (specs := tuple(tool.spec for tool in self.tools.values())) != self.state.tools:
            self.journal.append(ev.ToolsChanged(tools=specs))

    def revoke(self, rule: str) -> None:
        """Remove one of `grants`."""
        self.project.layers.check_revocable(rule)
        is_own = rule in self.state.authority.grants
        grants.revoke(rule, self.settings, self.journal if is_own else None)
        self.set_allow_rules(other for other in self.context.gate.judge.allowed if other != rule)

    def set_allow_rules(self, rules: Iterable[str]) -> None:
        """Replace the allow rules that came from the settings, for this process only."""
        self.context.gate.judge.allowed = tuple(rules)

    # Internals

    def _configure(
        self,
        project: Project,
        choice: ModelChoice,
        model_from: State | None,
        access: AccessChoice | Access,
        access_from: State | None,
    ) -> None:
        """Build everything that depends on the settings. Nothing is started or logged.

        Whatever a choice leaves open comes from the state beside it, or else from the settings.
        """
        journal, settings, workspace = self.journal, project.settings, self.workspace
        models = Models(project, journal, choice, model_from, self.transport)
        checkpoints = Checkpointer(
            journal,
            self.home,
            workspace,
            self.on_wait,
            settings.values,
            hidden_paths=lambda: self.context.hidden_paths(),
            records_reads=lambda: chosen.record_reads,
            recover_peer=self._recover_peer,
            is_temporary=bool(self.parent or self._copy_of) and not project.is_worktree,
        )
        jobs = Jobs(journal, checkpoints)
        jobs.is_idle = lambda: not self._busy
        jobs.opens_ports = not (self.parent or project.isolation.covered)
        sandbox = project.sandbox(
            self.id, on_connection=jobs.connected, recorder=checkpoints.recorder
        )
        logged = access_from.authority.access if access_from else None
        chosen: Access = choose_access(access, logged, project, sandbox)
        if not access_from or access != AccessChoice():  # A rollback needs no working access.
            check_access(chosen, project, sandbox)
        ask = self._ask if self.approver else None
        save_rules = partial(grants.save, settings)
        gate = Gate(journal, workspace, settings, checkpoints, sandbox, ask, save_rules)

        journal.secrets = project.keys.secrets
        self.project, self.models, self._access = project, models, chosen
        self.instructions = Instructions(project, lambda: self.access.hidden)
        self.context = ToolContext(journal, self.home, workspace, sandbox, checkpoints, gate, jobs)
        self._notes = Notes(journal, project, gate, self.instructions, self.features, self._warned)
        runner = ToolRunner(self.context, lambda: self.tools, self.features)
        self._driver = Driver(
            journal,
            call_model=models.caller.call,
            run_tool=runner.run,
            recover=partial(self._recover_work, runner),
            before_effect=self._before_effect,
            between_steps=self._notes.after_step,
        )
        self._collect_own_tools()

    def _collect_own_tools(self) -> None:
        self.features.refresh()
        self.tools = builtin_tools(self.access.harness, vision=self.models.model.vision)
        self.tools |= {tool.name: tool for each in self.features.active for tool in each.tools()}
        for feature in self.features.active:
            self.tools = {name: tool for name, tool in self.tools.items() if feature.offers(tool)}

    def _take_over(self) -> None:
        """Log this process's first event. The journal calls this before any other is appended."""
        self._has_written = True
        hidden = self.project.hidden_in_workspace(self.access.hidden)
        if self.journal.started:
            log.take_over(self.journal, self.workspace, hidden)
            return
        specs = tuple(tool.spec for tool in self.tools.values())
        first = log.first_event(
            self.id,
            self.workspace,
            self.models.model,
            specs,
            self.access.harness,
            self.settings.values,
        )
        self.journal.repair_tail()
        self.journal.append(
            replace(
                first,
                access=self.access,
                hidden=hidden,
                parent=self.parent,
                project=self._copy_of,
                worktree=self.project.is_worktree,
            )
        )

    async def _sign(self) -> None:
        """Sign the log if the settings name a key, and this process has added to the log."""
        if self.settings.values.signing_key and self._has_written and not self.parent:
            from refold.runtime.history.signing import sign_on_close

            try:
                await run_in_thread(partial(sign_on_close, self.journal, self.project))
            except RefoldError as error:
                self.journal.append(ev.Warned(text=f"the session was not signed: {error}"))

    def _apply_default_limits(self) -> None:
        if self.is_new and not self.parent and self.state.budget == Budget():
            values = self.settings.values
            self.limit(max_steps=values.max_steps, max_cost=values.max_cost)

    @asynccontextmanager
    async def _exclusive(self) -> AsyncIterator[None]:
        """Run one operation at a time. First finish what a crash or a cancelled task left open."""
        if self._busy:
            raise UsageError("a turn is running", "`queue` adds to it, and `interrupt` ends it")
        self._busy = True
        try:
            await self.context.jobs.finish_logging()
            if decide(self.state):
                self.journal.begin()  # This marks a turn that an earlier process left as crashed.
                if (turn := self.state.conversation.turn) and not turn.cut_short:
                    self.journal.append(ev.TurnInterrupted())
                await self._driver.run_until_idle()
            yield
            await self._driver.run_until_idle()  # A rollback into a turn leaves its calls open.
        finally:
            self._busy = False
            self._driver.forget_interrupt()
            self.context.jobs.log_ends_soon()

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        """Like `_exclusive`, for work that calls the model. Checks the key, trust and modes."""
        self.models.check_key()
        if not self.workspace.is_dir():  # Do not pay for a reply whose calls must all fail.
            raise RefoldError(
                f"{self.workspace} no longer exists",
                f"`refold fork {self.id} --into DIR` builds its files again",
            )
        async with self._exclusive():
            self.project.check()
            self.instructions.reload()
            self.journal.begin()  # The notes for the model depend on the workspace that this logs.
            await self._ask_for_trust()
            await self.context.sandbox.check_secrets(self.context.gate.access)
            self.models.log_changes()
            self.refresh_tools()
            if (at := self.settings.values.compact_at or COMPACT_SHARE) != self.state.compact_at:
                self.journal.append(ev.CompactionSet(at=at))
            await self.context.jobs.catch_up()
            await self.context.jobs.report_ends()
            for feature in self.features.active:
                feature.before_work()
            yield

    def _guard_settings(self, event: ev.Event, *_: object) -> None:
        """See that the agent gains nothing for a later session by editing the project's rules."""
        if isinstance(event, ev.Checkpoint) and event.cause != "outside":
            self.project.note_agents_changes(event.paths)

    async def _ask_for_trust(self) -> None:
        """Ask once whether to trust the project. If so, continue with its settings applied."""
        if self._trust_asked or not self.approver:
            return
        outside, decision = self.instructions.outside_files, None
        if question := self.project.trust_question(outside):
            with self.interruptible():
                decision = await self.context.gate.trust(question)
        self._trust_asked = True
        if decision and not decision.allowed:
            self.project.trust.refuse(outside)
        elif decision:
            project, earlier = self.project.grant_trust(outside), (self.context, self.models)
            self.models.log_changes()
            self.refresh_tools()
            choice, access = self._first_choice, self._first_access
            self._configure(
                project,
                choice or ModelChoice(),
                None if choice else self.state,
                access or AccessChoice(),
                None if access else self.state,
            )
            with anyio.CancelScope(shield=True):
                await _close(*earlier)
            self._apply_default_limits()

    async def _ask(self, question: Question) -> Decision:
        assert self.approver
        for feature in self.features.active:
            await feature.before_question(question)
        return await self.approver(question)

    async def _before_effect(self, effect: Effect) -> None:
        if isinstance(effect, CallModel):
            await self.context.jobs.report_ends()
        for feature in self.features.active:
            await feature.before_effect(effect)
        if isinstance(effect, Record) and isinstance(effect.event, ev.TurnEnded):
            await self.context.checkpoints.finish_manifest()

    async def _recover_work(self, runner: ToolRunner, work: Unfinished) -> None:
        from refold.runtime.session import recovery

        await recovery.recover(self.context, runner, work)

    async def _recover_peer(self, name: str) -> bool:
        from refold.runtime.session import recovery

        async def recover(project: Project, journal: Journal) -> None:
            async with Session(project, journal, self.features.plugins) as peer:
                await peer.recover()
                ActiveWrites(self.home.folder).leave(name)  # While its log is still locked.

        return await recovery.recover_peer(self.project, name, recover)

    async def _turn(self, *first_events: ev.Event) -> Answer:
        journal, before, outcome = self.journal, self.state.spent, Outcome()
        journal.listeners.append(outcome)
        try:
            for event in first_events:
                journal.append(event)
            await self._driver.run_until_idle()
        finally:
            journal.listeners.remove(outcome)
        ended = outcome.ended
        return Answer(ended.reason, outcome.text, ended.message, self.state.spent - before)

    async def _review_plan(self, answer: Answer) -> ev.UserMessage | None:
        """In plan mode, show the answer to the user as a plan. Return their reply, if any."""
        if self.access.permission != "plan" or answer.reason != "done" or not answer.text:
            return None
        decision = Decision(allowed=False)
        with self.interruptible():
            decision = await self.context.gate.plan(answer.text)
        if not decision.allowed:
            return ev.UserMessage(text=text) if (text := decision.reason.strip()) else None
        self.leave_plan_mode()
        text = f"{_PLAN_ACCEPTED}\n\n{decision.reason}".strip()
        return ev.UserMessage(text=text, origin="plan_accepted")


async def _close(context: ToolContext, models: Models) -> None:
    journal = context.journal
    try:
        await context.jobs.aclose()
        # Only an interrupted turn leaves this to do, and that user does not want to wait.
        with anyio.move_on_after(_LAST_SCAN_S), suppress(RefoldError):
            await context.checkpoints.finish_manifest()
    finally:
        context.checkpoints.close()
        await context.sandbox.aclose(cut_off=journal.started and journal.state.is_writing)
    await models.aclose()
