"""A session that works for another. It shares its parent's budget and has no more permission."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.access import Access
from refold.events.errors import RefoldError, UsageError
from refold.events.history import Step, uncompacted
from refold.events.state import Spent, State
from refold.events.values import Model, Task, ToolCall
from refold.runtime.features.subagents import custom_role, prompts
from refold.runtime.features.subagents.parent import Parent
from refold.runtime.history import log
from refold.runtime.history.merge_back import Work, work_of
from refold.runtime.loop.decide import CallModel, Effect, limit_reached
from refold.runtime.permissions.questions import Decision, Question
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.session.feature import Feature
from refold.runtime.session.session import Session
from refold.runtime.session.turns import Answer
from refold.runtime.tools.patch import APPLY_PATCH
from refold.runtime.tools.tool import Tool
from refold.sandbox.copies.path_mapper import PathMapper
from refold.sandbox.shell.patch_calls import patch_in

_MAX_COMMAND_CHARS = 300


class SubagentWorkspace(NamedTuple):
    folder: Path
    environment: Mapping[str, str]
    linked: tuple[str, ...] = ()


class Subagent(Feature):
    """Opens the session of one task, and keeps its permissions in line with the parent's.

    `name` is the session's id. If that session exists, it is resumed.
    """

    def __init__(self, parent: Parent, task: Task, place: SubagentWorkspace, name: str) -> None:
        self._parent, self._task, owner = parent, task, parent.session
        self.paths = PathMapper(owner.workspace, place.folder)
        self._role = owner.instructions.roles.get(task.role) if task.custom else None
        project, choice = owner.project, _model_choice(owner.state.model, task.role)
        if self._role:
            project, choice = custom_role.project_for(self._role, project), self._choice(choice)
        project = project.for_copy(place.folder, place.environment, hidden=owner.access.hidden)
        access = self._allowed_access()
        self.session = Session(
            project,
            log.open_own(owner.home, owner.home.log_path(name), as_subagent=True),
            [self, *owner.features.plugins, _SharedBudget(self, parent, task.id)],
            choice=choice,
            access=access,
            approver=self._ask_user if owner.approver else None,
            transport=owner.transport,
            parent=owner.state.session,
        )

    def log_start(self) -> None:
        """Log the start of the task in the parent's log, and bill the parent from now on."""
        task, journal = self._task, self.session.journal
        journal.sync()
        self._parent.session.journal.append(
            ev.TaskStarted(task=task.id, role=task.role, session=self.session.id, at=journal.seq)
        )
        journal.listeners.append(self._report_step)

    async def answer(self, prompt: str) -> Answer:
        """Work on the task. A resumed subagent has had the prompt, and may have answered it."""
        await self.session.recover()
        if self._task.custom and not self._role:
            raise RefoldError(f"the role {self._task.role} is no longer defined")
        if self._role:
            self.session.limit(max_steps=self._role.max_steps)
        conversation = self.session.state.conversation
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
        """Run one turn, with the project's paths in the prompt changed to the copy's."""
        text = self.paths.to_copy_if_present(prompt)
        try:
            return await self.session.send(ev.UserMessage(text=text, origin=origin))
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(RefoldError):
                await self.session.recover()
            raise
        finally:
            self._parent.requesting.discard(self._task.id)

    async def result(self) -> Work:
        """Stop the subagent's jobs, and return what it has changed."""
        session = self.session
        await session.context.jobs.aclose()
        session.journal.sync()
        return work_of(session.state, session.workspace, session.journal.blobs)

    def patches(self) -> Iterator[ToolCall]:
        """Yield the patch calls that the subagent applied, with the parent's paths."""
        history = uncompacted(self.session.state.conversation.history)
        for step in (item for item in history if isinstance(item, Step)):
            for call, result in zip(step.calls, step.results, strict=False):
                is_patch = call.name == APPLY_PATCH.name or patch_in(call.command or "")
                if is_patch and result.finished.outcome == "ok":
                    text = self.paths.to_project(call.arguments)
                    yield replace(call, id=self._parent.call_id, arguments=text)

    def notes(self) -> Mapping[str, str]:
        if "role" in self.session.state.conversation.standing_notes:
            return {}
        owner, texts = self._parent.session, []
        if role := self._role:
            skills = (owner.instructions.skills.get(name.lower()) for name in role.skills)
            texts = [role.prompt, *(f"==> {s.path} <==\n{s.body}" for s in skills if s)]
        return {"role": prompts.for_role(self._task, owner.workspace, "\n\n".join(texts))}

    def offers(self, tool: Tool) -> bool:
        return not self._role or custom_role.offers(self._role, tool)

    def watches(self, call: ToolCall, tool: Tool) -> bool:
        return bool(self._role and call.command and self._role.tools)

    async def before_tool(self, call: ToolCall, tool: Tool) -> ToolCall:
        if self._role:
            verdict = custom_role.verdict(self._role, call, self.session.project)
            await self.session.context.gate.enforce(call.id, verdict, call.command or call.name)
        return call

    def before_work(self) -> None:
        self._follow_parent()

    async def before_effect(self, effect: Effect) -> None:
        self._follow_parent()

    def _choice(self, usual: ModelChoice) -> ModelChoice:
        """Choose the role's own model, or else say why the parent's is used."""
        assert self._role
        try:
            return custom_role.model_choice(self._role, usual, self._parent.session)
        except UsageError as error:
            why = f"the role {self._role.name} gets this session's model: {error.cause}"
            self._parent.session.journal.append(ev.Warned(text=why))
            return usual

    def _allowed_access(self) -> Access:
        context = self._parent.context
        access = context.journal.state.authority.access or Access()
        if (role := self._role) and (role.tools is not None or not role.has_tool("Bash")):
            access = replace(access, harness="safe")  # It has Read, Grep and Glob.
        if self._task.writes:
            # A writable folder that contains the project would bypass the merge and expose .git.
            project, folders = context.workspace, context.sandbox.writable_paths(access)
            others = (os.fspath(folder) for folder in folders if not project.is_relative_to(folder))
            return replace(access, writable=tuple(others))
        # In `full` mode a reader could leave the sandbox and write without asking.
        permission = "auto" if access.permission == "full" else access.permission
        return replace(access, permission=permission, sandbox="read-only", writable=())

    def _follow_parent(self) -> None:
        """Copy the parent's modes and grants, which the user may change at any time."""
        session, rules = self.session, self._parent.session.grants
        if (allowed := self._allowed_access()) != session.state.authority.access:
            session.set_access(allowed)
        session.set_allow_rules(map(self.paths.rule_to_copy, rules))
        for rule in set(session.state.authority.grants) - set(rules):
            session.journal.append(ev.GrantRevoked(rule=rule))

    async def _ask_user(self, question: Question) -> Decision:
        parent, task = self._parent, self._task
        assert parent.session.approver
        why = f"{question.why} (for task {task.id}, {task.role})"
        async with parent.question_lock:
            decision = await parent.session.approver(
                replace(question, call_id=parent.call_id, why=why)
            )
        if decision.allowed and decision.scope != "once" and not decision.command:
            parent.context.gate.share(parent.call_id, question.rules)
        return decision

    def _report_step(self, event: ev.Event, line: bytes, state: State) -> None:
        if bill := bill_for(self._task.id, event):
            self._parent.requesting.discard(self._task.id)
            self._parent.session.journal.append(bill)


class _SharedBudget(Feature):
    """Ends the turn at the parent's limit. It comes last, so nothing delays an allowed request."""

    def __init__(self, agent: Subagent, parent: Parent, task: str) -> None:
        self._agent, self._parent, self._task = agent, parent, task

    async def before_effect(self, effect: Effect) -> None:
        parent, session = self._parent, self._agent.session
        parent.requesting.discard(self._task)
        turn = session.state.conversation.turn
        if isinstance(effect, CallModel) and turn and not turn.cut_short:
            if why := limit_reached(parent.session.state, len(parent.requesting)):
                session.journal.append(ev.TurnInterrupted(why=str(why)))
            else:
                parent.requesting.add(self._task)


def bill_for(task: str, event: ev.Event) -> ev.TaskStepped | None:
    """Return the event that bills the parent for a subagent's request, if `event` ends one."""
    if not isinstance(event, ev.ModelReplied | ev.ModelFailed | ev.ServiceCharged):
        return None
    return ev.TaskStepped(
        task=task,
        at=event.seq,
        usage=event.usage,
        cost=event.cost,
        failed=not isinstance(event, ev.ModelReplied),  # Then it counts as no step.
        calls=tuple(map(_summary, event.calls)) if isinstance(event, ev.ModelReplied) else (),
    )


def _summary(call: ToolCall) -> str:
    """Show a command whole or not at all, because redaction cannot recognise part of a secret."""
    shown = f"$ {call.command}"
    return shown if call.command is not None and len(shown) <= _MAX_COMMAND_CHARS else call.name


def _model_choice(model: Model, role: str) -> ModelChoice:
    """Use the parent's model. An explorer only looks things up, so it gets low effort."""
    return ModelChoice(
        model=model.name,
        base_url=model.base_url if model.usual_url else None,
        transport=model.wire,
        effort="low" if role == "explorer" and model.effort != "off" else model.effort,
    )
