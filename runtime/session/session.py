"""A session that is open for work: the API that every interface calls."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from anyio.lowlevel import checkpoint_if_cancelled
from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import Command, RefoldError, UsageError
from refold.events.history import texts_of
from refold.events.state import JobState, Spent, State
from refold.runtime.concurrency import background_tasks, run_in_thread
from refold.runtime.features.subagents import plan_prompts
from refold.runtime.loop import compaction
from refold.runtime.loop.decide import delivery
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.permissions.questions import Decision
from refold.runtime.project import grants
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session.core import SessionCore
from refold.runtime.tools.images import with_images

if TYPE_CHECKING:
    from refold.runtime.features.mcp.servers import Servers
    from refold.runtime.features.memory.store import Memories
    from refold.runtime.history.adoption import Adoption
    from refold.runtime.history.fork import Fork
    from refold.runtime.history.rollback import Rollback
    from refold.runtime.session.turns import Turn

MAX_PROMPT_BYTES = 4 * 2**20
MAX_NAME_CHARS = 200
MAX_QUEUED = 100


class Answer(Struct, frozen=True):
    """How one prompt, or one compaction, came out."""

    reason: ev.Ending
    text: str
    message: str  # Why, unless the reason is "done".
    spent: Spent  # On this alone.


class Session(SessionCore):
    """Starts a session in `workspace`, or resumes one. Use it in `async with`.

    `resume` is an id, a prefix of one, or "last". Opening a session logs nothing by itself.
    Without an `approver`, whatever needs approval is denied. `trust` lets the project's own
    settings act, as they do once the user has trusted them. With `like`, the workspace is a copy
    of that project, whose settings, instructions and keys are used.
    Listeners see each event once it is in the log. `transport` stands in for the network.
    """

    @property
    def jobs(self) -> tuple[JobState, ...]:
        """The commands that are running in the background."""
        return tuple(job for job in self.state.jobs if job.id in self.tool_host.jobs.alive)

    @property
    def grants(self) -> tuple[str, ...]:
        """The allow rules in force: the settings', then this session's."""
        return self.tool_host.gate.judge.allowed + self.state.authority.grants

    @property
    def mcp(self) -> "Servers":
        """The MCP servers. They start at the first prompt, or with `mcp.start()`."""
        return self._external_tools.servers

    @property
    def memories(self) -> "Memories":
        """What the user has saved, for themselves and for this project."""
        from refold.runtime.features.memory.store import Memories

        return Memories(self.project_config.project.workspace, environment=self._environment)

    def turn(
        self, prompt: str, *, images: Sequence[bytes] = ()
    ) -> "AbstractAsyncContextManager[Turn]":
        """Like `run`, for `async with`: iterate over the turn for its events as they come."""
        from refold.runtime.session.turns import streamed

        listeners = self._journal.listeners
        return streamed(lambda: self.run(prompt, images=images), listeners, self.interrupt)

    async def run(self, prompt: str, *, images: Sequence[bytes] = ()) -> Answer:
        """Work on `prompt` until the turn ends. A plan that the user accepts is carried out.

        `images` are the contents of image files, sent beside those that it names with `@path`.
        """
        check_prompt(prompt)
        message = self.models.message(prompt)
        return await self._run(with_images(message, images, self.models.model, self._journal.blobs))

    async def run_queued(self) -> Answer:
        """Begin a turn with the first text that the last one left queued, such as a follow-up."""
        if not (queued := self.state.conversation.queued):
            raise UsageError("nothing is queued")
        return await self._run(delivery(queued[0]))

    async def run_own(
        self, command: str, on_output: Callable[[str], None], *, private: bool = False
    ) -> None:
        """Run the user's command, unconfined. No rollback takes back what it changes.

        The model is told of it and its output, unless it is `private`.
        """
        from refold.runtime.session import user_command

        check_prompt(command)
        async with self._exclusive():
            self._take_over()
            with self._driver.interruptible():
                await user_command.run(self.tool_host.context, command, on_output, private=private)
            self._journal.sync()

    async def compact(self, focus: str = "") -> Answer:
        """Replace the older history with a summary, which is the answer's text."""
        async with self._asking():
            if started := compaction.start(self.state, "manual", focus.strip()):
                if hooks := self.tool_host.hooks:
                    with self._driver.interruptible():
                        if why := await hooks.before_compaction("manual", focus.strip()):
                            raise RefoldError(why)
                return await self._turn(started)
        raise RefoldError("there is nothing to compact yet")

    def queue(self, text: str, *, follow_up: bool = False) -> None:
        """Say something in the middle of a turn. It is delivered after the call that is running.

        A `follow_up` stays queued until the turn's end, for `run_queued`.
        """
        check_prompt(text)
        if len(self.state.conversation.queued) >= MAX_QUEUED:
            raise UsageError(f"{MAX_QUEUED} messages are waiting already")
        message = self.models.message(text)
        self._take_over()
        self._journal.append(
            ev.InputQueued(text=message.text, images=message.images, follow_up=follow_up)
        )

    def withdraw(self) -> list[str]:
        """Take back all that is queued, and return it."""
        queued = self.state.conversation.queued
        for waiting in queued:
            self._take_over()
            self._journal.append(ev.InputWithdrawn(queued=waiting.seq))
        return [waiting.text for waiting in queued]

    def rename(self, name: str) -> None:
        """Listings show the name in place of the first prompt."""
        name = " ".join(name.split())
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise UsageError(f"a name has 1 to {MAX_NAME_CHARS} characters")
        self._take_over()
        self._journal.append(ev.SessionNamed(name=name))

    def interrupt(self) -> None:
        """Stop the turn, and any command with it. The session stays usable."""
        if self._busy:
            self._driver.interrupt()

    async def rollback(
        self,
        to: str,
        *,
        scope: ev.Scope = "both",
        keep: Collection[str] = (),
        force: bool = False,
        uncertain: bool = False,
        dry_run: bool = False,
        approve: "Callable[[Rollback], bool]" = lambda planned: True,
    ) -> "Rollback":
        """Go to a point: an event's number, "turn:N" or "start"; or "undo" or "redo".

        Nothing is written if the result names conflicts, or if `approve` refuses the plan.
        `uncertain` also moves the changes that may be a background job's, or the user's.
        """
        from refold.runtime.history import rollback

        journal, move = self._journal, rollback.move_named(to)
        if not force and scope != "conversation":
            rollback.check_folder(journal, self.workspace)
        cut_off = self.state.rollback if rollback.is_repeat(journal, to, scope) else None
        async with self._exclusive(), self.tool_host.checkpoints.locked():
            if cut_off and not dry_run:
                return rollback.as_finished(cut_off, self.workspace, journal.blobs)
            jobs = self.jobs if dry_run else self.state.jobs
            if jobs:  # So that what they changed is listed.
                self._take_over()
                await self.tool_host.jobs.catch_up()
            point = rollback.point_of(to, journal)
            plan = partial(
                rollback.plan,
                journal,
                self.workspace,
                move,
                point,
                scope,
                keep,
                force=force,
                uncertain=uncertain,
                dry_run=dry_run,
            )
            planned = await run_in_thread(plan)
            await checkpoint_if_cancelled()  # The last moment at which nothing has changed.
            if not (dry_run or planned.conflicts) and approve(planned):
                self._take_over()
                self.tool_host.checkpoints.close()
                await rollback.carry_out(journal, self.workspace, planned)
            return planned

    async def adopt(self, run: str) -> "Adoption":
        """Bring in the work of a run that `compare` forked from this session. Undo takes it back.

        Nothing is written if the result names conflicts.
        """
        from refold.runtime.history import adoption

        offer = adoption.offer_of(self.home.find(run, self.workspace), self.home, self.path)
        checkpoints = self.tool_host.checkpoints
        async with self._exclusive(), checkpoints.locked():
            planned = adoption.plan(self._journal, self.workspace, offer)
            if planned.changes:
                self._take_over()
                await checkpoints.before(also=[change.path for change in planned.changes])
                checkpoints.close()
                adoption.carry_out(self._journal, self.workspace, offer, planned)
            return planned

    def fork(self, at: str | None = None, *, into: Path | str | None = None) -> "Fork":
        """Copy the session up to a point. With `into`, its files are built in that new folder."""
        from refold.runtime.history.fork import fork

        return fork(self.path, self.home, self.workspace, at, None if into is None else Path(into))

    async def exclude(self, seq: int, *, restore: bool = False) -> None:
        """Take a prompt, reply, result or summary out of the context, or put it back."""
        async with self._exclusive():
            conversation = self.state.conversation
            if restore and seq not in conversation.excluded:
                raise UsageError(f"event {seq} is not excluded")
            if not restore and seq in conversation.excluded:
                raise UsageError(f"event {seq} is already excluded")
            if not restore and all(
                at != seq for i in conversation.history for at, _ in texts_of(i)
            ):
                raise UsageError(
                    f"event {seq} is not in the context",
                    "Name a user_message, model_replied, tool_finished or compacted event of "
                    "this branch. ",
                    Command("log"),
                    " lists them",
                )
            self._take_over()
            self._journal.append(ev.Excluded(target=seq, restored=restore))
            self._journal.sync()

    def switch(self, choice: ModelChoice) -> None:
        """Change the model, its address or its effort. The next request uses it."""
        self.models.switch(choice)
        self._first_choice = None
        self._take_over()
        self.models.log_changes()

    def revoke(self, rule: str) -> None:
        """Take back one of `grants`."""
        self.project_config.layers.check_revocable(rule)
        if is_own := rule in self.state.authority.grants:
            self._take_over()
        grants.revoke(rule, self.settings, self._journal if is_own else None)
        judge = self.tool_host.gate.judge
        judge.allowed = tuple(other for other in judge.allowed if other != rule)

    async def stop_job(self, job: int) -> None:
        """The model can still read what it printed."""
        await self.tool_host.jobs.named(job).stop()

    async def _admit(self, prompt: str) -> bool:
        """Raises if a hook holds the prompt back. False if the user did not wait for them."""
        self.project_config.instructions.reload()
        if not (hooks := self.tool_host.hooks):
            return True
        with self._driver.interruptible():
            await hooks.begin("startup" if self._is_new else "resume")
            await hooks.check_waiting()
            await hooks.check_prompt(prompt)
            return True
        return False

    async def _run(self, first: ev.UserMessage) -> Answer:
        message: ev.UserMessage | None = first
        prompt, before = first.text, self.state.spent
        async with self._asking(), background_tasks(self.tool_host.checkpoints.get_ready):
            await self._start_servers()
            if not await self._admit(prompt):
                return Answer("interrupted", "", "", self.state.spent - before)
            if (plan_request := plan_prompts.plan_request_in(prompt)) and self._approver:
                self.set_access(AccessChoice(permission="plan"))  # Until the graph is accepted.
            note = (
                plan_prompts.note(plan_request)
                if plan_request
                else self.project_config.instructions.invocation(prompt)
            )
            invoked = filter(None, [*self._recalled(prompt), note])
            while message:
                self._bring_model_up_to_date(message)
                answer = await self._turn(message, *invoked)
                message = await self._review_plan(answer)
        return replace(answer, spent=self.state.spent - before)

    def _recalled(self, prompt: str) -> list[ev.ContextAdded | ev.Warned]:
        conversation, chosen = self.state.conversation, self._uses_memory
        is_on = self.settings.values.memory if chosen is None else chosen
        try:  # An empty file matters only to a conversation that was given what it held.
            if not (is_on and (self.home.memories.stat().st_size or conversation.prompts)):
                return []
        except OSError:
            return []
        from refold.runtime.features.memory.recall import recall

        return recall(self.memories, conversation, prompt, self._memory_warnings)

    async def _start_servers(self) -> None:
        with self._driver.interruptible():
            await self.mcp.start(self._on_wait)
        self.tool_host.log_changes()
        for text in self.mcp.news():
            self._journal.append(ev.Warned(text=text))

    def _bring_model_up_to_date(self, message: ev.UserMessage) -> None:
        conversation, append = self.state.conversation, self._journal.append
        self.tool_host.tell_model()
        for note in dict.fromkeys(conversation.pending_notes):
            append(ev.ContextAdded(topic="files", text=note))
        if not message.queued:  # What an earlier turn left queued was said before this.
            for waiting in conversation.steering:
                append(delivery(waiting))

    async def _turn(self, *openers: ev.Event) -> Answer:
        journal, before, outcome = self._journal, self.state.spent, _Outcome()
        journal.listeners.append(outcome)
        try:
            for opener in openers:
                journal.append(opener)
            await self._driver.run_until_idle()
        finally:
            journal.listeners.remove(outcome)
        ended = outcome.ended
        return Answer(ended.reason, outcome.text, ended.message, self.state.spent - before)

    async def _review_plan(self, answer: Answer) -> ev.UserMessage | None:
        """In plan mode an answer is a plan. Returns what the user's verdict tells the model."""
        if self.access.permission != "plan" or answer.reason != "done" or not answer.text:
            return None
        decision = Decision(allowed=False)
        with self._driver.interruptible():
            decision = await self.tool_host.gate.plan(answer.text)
        said = decision.reason
        if decision.allowed:
            self._leave_plan_mode()
            said = f"{plan_prompts.PLAN_ACCEPTED}\n\n{said}"
            return ev.UserMessage(text=said.strip(), origin="plan_accepted")
        return ev.UserMessage(text=said.strip()) if said.strip() else None


class _Outcome:
    """Picks a turn's answer and its end out of its events."""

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


def check_prompt(text: str) -> None:
    if not text.strip():
        raise UsageError('the prompt is empty. Give one, as in: refold -p "fix the failing test"')
    if plan_prompts.plan_request_in(text) and len(text.split()) == 1:
        raise UsageError(f"name the task, as in: {text.strip()} add a --verbose flag")
    if len(text.encode(errors="replace")) > MAX_PROMPT_BYTES:
        raise UsageError("the prompt is over 4 MB. Put the text in a file, and name the file")
