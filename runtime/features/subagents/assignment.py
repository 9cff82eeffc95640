"""Run one task: start its subagent, have its work reviewed, and merge the result."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError, StorageError
from refold.events.files import FileState, shown_path, some_paths
from refold.events.format1 import origin_of
from refold.events.store.manifest import read_inventory
from refold.events.types import TaskOutcome
from refold.events.values import Task, ToolCall
from refold.events.views.timeline import known_files
from refold.runtime.features.subagents import prompts
from refold.runtime.features.subagents.parent import Parent
from refold.runtime.features.subagents.subagent import Subagent, SubagentWorkspace
from refold.runtime.history.merge_back import Work, map_to_project, merge_into, patched_files
from refold.runtime.permissions.gate import Denied
from refold.runtime.session.turns import Answer
from refold.runtime.tools import patch
from refold.runtime.tools.tool import ToolContext
from refold.sandbox.checkpoints.restore import RestorePlan
from refold.sandbox.copies.path_mapper import PathMapper
from refold.sandbox.copies.workspace_copy import working_tree

MAX_SENT_BACK = 2
MAX_DIFF_CHARS = 500_000


class Assignment:
    def __init__(self, parent: Parent, task: Task) -> None:
        self._parent, self._context, self._task = parent, parent.context, task
        self._stopped = parent.subagent_of(task.id)
        self._name = (
            self._stopped.session if self._stopped else parent.context.home.new_log_path().stem
        )
        self._agent: Subagent | None = None

    async def run(self, prompt: str) -> None:
        """Run the task and log its end. An error becomes its outcome, unless the log is broken."""
        try:
            async with self._place() as place:
                outcome, report = await self._work(place, prompt)
                self._finish(
                    outcome, PathMapper(self._context.workspace, place.folder).to_project(report)
                )
        except RefoldError as error:
            if self._context.journal.is_broken:
                raise
            self._finish("stopped", f"Error: {error}")

    async def _work(self, place: SubagentWorkspace, prompt: str) -> tuple[ev.TaskOutcome, str]:
        async with self._subagent(place) as agent:
            answer, verdict = await agent.answer(prompt), ""
            if self._parent.team.planned.review and self._task.writes:
                answer, verdict = await self._reviewed(agent, answer, place)
            work = map_to_project(
                await agent.result(),
                agent.paths,
                place.linked,
                self._context.hidden_paths(),
                self._context.journal.blobs,
            )
        if answer.reason != "done":
            return "stopped", f"{answer.message}. Its work so far is kept, and not merged."
        if prompts.admits_failure(answer.text):
            landed = unmerged(self._context, work, "failed", "it failed")
        else:
            landed = await land(self._parent, self._task.id, work, agent.patches())
        return landed.outcome, _joined(landed.warning, verdict, answer.text, landed.details)

    async def _reviewed(
        self, agent: Subagent, answer: Answer, place: SubagentWorkspace
    ) -> tuple[Answer, str]:
        """Have the work reviewed and corrected. Return the last answer and the review's result."""
        while answer.reason == "done" and not prompts.admits_failure(answer.text):
            messages = agent.session.state.conversation.prompts
            sent_back = sum(origin_of(message) == "review" for message in messages)
            diff = patch.diff_of(self._context, (await agent.result()).proper)
            if not diff and self._task.role == "tester":
                break
            brief = prompts.for_review(self._task, answer.text, diff or "(no change)")
            task = Task(id=f"{self._task.id}/review {sent_back + 1}", role="reviewer", text=brief)
            review = self._parent.team.finished.get(task.id) if self._stopped else None
            review = review or await Assignment(self._parent, task)._review(place)
            if review.outcome == "stopped":
                why = f"Its review was stopped: {review.report}"
                return replace(answer, reason="failed", message=why), ""
            if approved := prompts.approves(review.report):
                return answer, "The reviewer approved it."
            if approved is None:
                return answer, f"The reviewer gave no verdict, and said:\n{review.report}"
            if sent_back >= MAX_SENT_BACK:
                return answer, f"Sent back twice, and the reviewer still objects:\n{review.report}"
            answer = await agent.work(prompts.SENT_BACK + review.report, "review")
        return answer, ""

    async def _review(self, place: SubagentWorkspace) -> ev.TaskFinished:
        """Run a reviewer in the copy that holds the work to review."""
        async with self._subagent(place) as agent:
            answer = await agent.answer(self._task.text)
            if answer.reason == "done" and prompts.approves(review := answer.text) is None:
                answer = await agent.work(prompts.VERDICT_WANTED)
                answer = replace(answer, text=_joined(answer.text, review))
        if answer.reason != "done":
            return self._finish("stopped", answer.message)
        return self._finish("done", answer.text)

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[SubagentWorkspace]:
        context, session = self._context, self._parent.session
        if not self._task.writes:
            yield SubagentWorkspace(context.workspace, session.project.environment)
            return
        if self._stopped and (known := known_files(self._stopped)):
            files: Mapping[str, FileState] = read_inventory(*known, context.journal.blobs).files
        else:
            files = await self._parent.current_files()
        hidden = session.project.hidden_paths(session.access.hidden)
        async with working_tree(
            context.home,
            context.workspace,
            files,
            session.project.environment,
            name=self._name,
            hidden=hidden,
        ) as tree:
            yield SubagentWorkspace(tree.folder, tree.environment, tree.linked)

    @asynccontextmanager
    async def _subagent(self, place: SubagentWorkspace) -> AsyncIterator[Subagent]:
        agent = Subagent(self._parent, self._task, place, self._name)
        async with agent.session:
            self._agent = agent
            agent.log_start()
            yield agent

    def _finish(self, outcome: ev.TaskOutcome, report: str) -> ev.TaskFinished:
        agent, journal = self._agent, self._context.journal
        session, head = (agent.session.id, agent.session.head) if agent else ("", "")
        finished = journal.append(
            ev.TaskFinished(
                task=self._task.id, outcome=outcome, report=report, session=session, head=head
            )
        )
        journal.sync()
        return finished


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, (part.strip("\n") for part in parts)))


class ChangeSet(NamedTuple):
    """The result of trying to merge a subagent's changes."""

    outcome: TaskOutcome
    warning: str = ""  # Shown before the subagent's report, since users see only the start.
    details: str = ""


async def land(parent: Parent, task: str, work: Work, patches: Iterable[ToolCall]) -> ChangeSet:
    """Merge all of a subagent's changes into the parent's workspace, or none of them."""
    session, context = parent.session, parent.context
    try:
        for call in patches:  # Hooks may check for the project's paths, not the copy's.
            async with parent.question_lock, parent.files_lock:
                await session.features.before_tool(call, session.tools[call.name])
        plan = await _merge(parent, task, work) if work.changes else RestorePlan((), (), ())
    except Denied as denial:
        return ChangeSet("denied", f"Its changes were not merged. {denial}")
    except StorageError:
        raise
    except RefoldError as error:
        return unmerged(context, work, "conflict", str(error))
    if plan.conflicts:
        conflicts = (f"{shown_path(each.path)}: {each.reason}" for each in plan.conflicts[:30])
        return unmerged(context, work, "conflict", f"{'; '.join(conflicts)}. Merge them by hand")
    missing = some_paths(f"{gap.path} ({gap.reason})" for gap in work.left_out)
    lost = f"Not merged, and deleted with the subagent's copy: {missing}." if work.left_out else ""
    if not plan.changes:
        return ChangeSet("done", lost)
    return ChangeSet("applied", lost, f"Merged: {some_paths(each.path for each in plan.changes)}")


def unmerged(context: ToolContext, work: Work, outcome: TaskOutcome, why: str) -> ChangeSet:
    """Report changes that were not merged, with their diff so that the parent can apply them."""
    if not (diff := prompts.clipped(patch.diff_of(context, work.proper), MAX_DIFF_CHARS)):
        return ChangeSet(outcome)
    return ChangeSet(outcome, f"None of its changes were merged: {why}.", f"Its changes:\n{diff}")


async def _merge(parent: Parent, task: str, work: Work) -> RestorePlan:
    context, call_id = parent.context, parent.call_id
    blobs, paths = context.journal.blobs, [change.path for change in work.changes]
    while True:
        approved = None
        async with parent.files_lock:
            is_judged = await context.gate.judges_patches(call_id)
        if is_judged and not (shown := merge_into(context.workspace, work, blobs)).conflicts:
            approved = shown.changes
            async with parent.question_lock:
                await context.gate.patch(
                    call_id, approved, partial(patch.diff_of, context, approved)
                )
        async with parent.files_lock, context.checkpoints.locked():
            await context.checkpoints.before(also=paths)
            plan = merge_into(context.workspace, work, blobs)
            if plan.conflicts or not plan.changes:
                return plan
            if not is_judged or plan.changes == approved:  # Otherwise the files changed: ask again.
                patch.write(
                    context, call_id, plan.changes, patched_files(plan.changes, blobs), task
                )
                return plan
