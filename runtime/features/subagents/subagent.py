"""A session that works for another: with its budget, and never with more permission."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.access import Access
from refold.events.errors import RefoldError
from refold.events.history import Step, uncompacted
from refold.events.state import Spent, State
from refold.events.values import Model, Role, Task, ToolCall
from refold.runtime.concurrency import background_tasks
from refold.runtime.features.hooks.claude_tools import uses_in
from refold.runtime.features.subagents import prompts
from refold.runtime.features.subagents.parent import Parent
from refold.runtime.features.subagents.usage import bill_for
from refold.runtime.history.merge_back import Work, work_of
from refold.runtime.loop.decide import CallModel, Effect, limit_reached
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.permissions.questions import Decision, Question
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session.session import Answer, Session
from refold.runtime.tools.tool import SubagentContext
from refold.sandbox.copies.path_mapper import PathMapper


class SubagentWorkspace(NamedTuple):
    folder: Path
    environment: Mapping[str, str]
    linked: tuple[str, ...] = ()


class Subagent(Session):
    _is_subagent = True

    def __init__(self, parent: Parent, task: Task, place: SubagentWorkspace, name: str) -> None:
        """`name` is the session's id. If there is such a session, it goes on."""
        self._parent, self._task, self._name = parent, task, name
        self.paths = PathMapper(parent.context.workspace, place.folder)
        subagent_context = parent.subagent_context
        access = self._allowed()
        super().__init__(
            place.folder,
            resume=name if parent.context.home.log_path(name).exists() else None,
            choice=_choice(parent.context.journal.state.model, task.role),
            access=AccessChoice(permission=access.permission, sandbox=access.sandbox),
            approver=self._ask_user if subagent_context.approver else None,
            inherit_from=subagent_context.project_config,
            configured_servers=False,
            environment=place.environment,
            transport=subagent_context.transport,
        )
        self._trust_asked = True

    def take_up(self) -> None:
        """From here on the parent's log follows this one."""
        task, journal = self._task, self._parent.context.journal
        self._journal.sync()
        journal.append(
            ev.TaskStarted(task=task.id, role=task.role, session=self.id, at=self._journal.seq)
        )
        self._journal.listeners.append(self._report_step)

    async def answer(self, prompt: str) -> Answer:
        """One that was stopped has had the prompt, and may even have answered it."""
        await self.end_open_turn()
        conversation = self.state.conversation
        last = next(
            (i for i in reversed(conversation.history) if not isinstance(i, ev.ContextAdded)), None
        )
        if not conversation.prompts:
            return await self.work(prompt)
        if self._task.id in self._parent.reworded:
            return await self.work(f"{prompts.CARRY_ON} It is now:\n\n{prompt}")
        if isinstance(last, Step) and not last.reply.calls and last.reply.stop == "end":
            return Answer("done", last.reply.text, "", Spent())
        return await self.work(prompts.CARRY_ON)

    async def work(self, prompt: str, origin: ev.PromptOrigin = "user") -> Answer:
        """Another model wrote the prompt, so none of what a user's may invoke applies to it."""
        project = self._parent.context.workspace
        message = ev.UserMessage(origin=origin, text=self.paths.to_copy_if_present(prompt))
        meanwhile = [self.tool_host.checkpoints.get_ready] if self._task.writes else []
        try:
            async with self._asking(), background_tasks(*meanwhile):
                self._follow_parent()
                self._bring_model_up_to_date(message)
                if "role" not in self.state.conversation.standing_notes:
                    self._journal.append(prompts.for_role(self._task.role, project))
                return await self._turn(message)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(RefoldError):
                await self.end_open_turn()
            raise
        finally:
            self._parent.asking.discard(self._task.id)

    async def end_open_turn(self) -> None:
        """End the turn that an interrupt or a crash left open."""
        async with self._exclusive():
            pass

    async def result(self) -> Work:
        """What it has changed. Its jobs are stopped first."""
        await self.tool_host.jobs.aclose()
        self._journal.sync()
        return work_of(self.state, self.workspace, self._journal.blobs)

    def patches(self) -> Iterator[ToolCall]:
        """Those that it has applied, as its parent would have written them."""
        parent = self._parent
        history = uncompacted(self.state.conversation.history)
        for step in (item for item in history if isinstance(item, Step)):
            for call, result in zip(step.reply.calls, step.results, strict=False):
                uses = uses_in(call, self.workspace) if result.finished.outcome == "ok" else ()
                if any(use.name in ("Edit", "Write") for use in uses):
                    text = self.paths.to_project(call.arguments)
                    yield replace(call, id=parent.call_id, arguments=text)

    def _new_log_path(self) -> Path:
        return self.home.log_path(self._name)

    def _begin(self) -> None:
        self.tool_host.set_access(self._allowed())
        self._take_over()

    def _first_event(self) -> ev.SessionStarted:
        return replace(super()._first_event(), parent=self._parent.context.journal.state.session)

    def _subagent_context(self) -> SubagentContext | None:
        return None

    async def _before_effect(self, effect: Effect) -> None:
        self._follow_parent()
        await super()._before_effect(effect)
        parent, turn = self._parent, self.state.conversation.turn
        parent.asking.discard(self._task.id)
        if isinstance(effect, CallModel) and turn and not turn.cut_short:
            if why := limit_reached(parent.context.journal.state, len(parent.asking)):
                self._journal.append(ev.TurnInterrupted(why=str(why)))
            else:
                parent.asking.add(self._task.id)

    def _allowed(self) -> Access:
        context = self._parent.context
        access = context.journal.state.authority.access or Access()
        if self._task.writes:
            # Through a folder that holds the project, it could get past the merge, and into .git.
            project, places = context.workspace, context.sandbox.writable_paths(access)
            apart = (os.fspath(place) for place in places if not project.is_relative_to(place))
            return replace(access, writable=tuple(apart))
        # With `full` it could leave the sandbox, and write, without asking.
        permission = "auto" if access.permission == "full" else access.permission
        return replace(access, permission=permission, sandbox="read-only", writable=())

    def _follow_parent(self) -> None:
        """The user may change the modes and the grants at any time."""
        if (allowed := self._allowed()) != self.state.authority.access:
            self.tool_host.set_access(allowed)
            self.tool_host.log_changes()
        context = self._parent.context
        rules = context.gate.judge.allowed + context.journal.state.authority.grants
        self.tool_host.gate.judge.allowed = tuple(map(self.paths.rule_to_copy, rules))
        for rule in set(self.state.authority.grants) - set(rules):
            self._journal.append(ev.GrantRevoked(rule=rule))

    async def _ask_user(self, question: Question) -> Decision:
        parent, task = self._parent, self._task
        assert parent.subagent_context.approver
        why = f"{question.why} (for task {task.id}, {task.role})"
        async with parent.attention:
            decision = await parent.subagent_context.approver(
                replace(question, call_id=parent.call_id, why=why)
            )
        if decision.allowed and decision.scope != "once" and not decision.command:
            parent.context.gate.share(parent.call_id, question.rules)
        return decision

    def _report_step(self, event: ev.Event, line: bytes, state: State) -> None:
        if bill := bill_for(self._task.id, event):
            self._parent.asking.discard(self._task.id)
            self._parent.context.journal.append(bill)


def _choice(model: Model, role: Role) -> ModelChoice:
    """The parent's model. Looking things up needs little thought."""
    return ModelChoice(
        model=model.name,
        base_url=model.base_url if model.usual_url else None,
        transport=model.wire,
        effort="low" if role == "explorer" and model.effort != "off" else model.effort,
    )
