"""One task, from its subagent's start to its result."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.files import FileState
from refold.events.manifest import read_inventory
from refold.events.timeline import known_files
from refold.events.values import Task
from refold.runtime.copies.copy_paths import out_of_copy
from refold.runtime.copies.working_tree import working_tree
from refold.runtime.session import Answer
from refold.runtime.team import briefs
from refold.runtime.team.landing import land, unmerged
from refold.runtime.team.parent import Parent
from refold.runtime.team.subagent import Place, Subagent
from refold.runtime.team.translation import Translation
from refold.runtime.tools import patch

MAX_SENT_BACK = 2


class Assignment:
    def __init__(self, parent: Parent, task: Task) -> None:
        self._parent, self._bench, self._task = parent, parent.bench, task
        self._stopped = parent.subagent_of(task.id)
        self._name = (
            self._stopped.session if self._stopped else parent.bench.home.new_log_path().stem
        )
        self._agent: Subagent | None = None

    async def run(self, prompt: str) -> None:
        """Logs its end. A failure is an outcome, unless nothing more can be logged."""
        try:
            async with self._place() as place:
                outcome, report = await self._work(place, prompt)
                self._finish(outcome, out_of_copy(report, self._bench.workspace, place.folder))
        except RefoldError as error:
            if self._bench.journal.is_broken:
                raise
            self._finish("stopped", f"Error: {error}")

    async def _work(self, place: Place, prompt: str) -> tuple[ev.TaskOutcome, str]:
        async with self._subagent(place) as agent:
            answer, verdict = await agent.answer(prompt), ""
            if self._parent.team.planned.review and self._task.writes:
                answer, verdict = await self._reviewed(agent, answer, place)
            work = Translation(self._bench, place.folder, place.lent).of(await agent.result())
        if answer.reason != "done":
            return "stopped", f"{answer.message}. Its work so far is kept, and not merged."
        if briefs.admits_failure(answer.text):
            landed = unmerged(self._bench, work, "failed", "it failed")
        else:
            landed = await land(self._parent, self._task.id, work, agent.patches())
        return landed.outcome, _joined(landed.warning, verdict, answer.text, landed.details)

    async def _reviewed(self, agent: Subagent, answer: Answer, place: Place) -> tuple[Answer, str]:
        """Its last answer, and how the reviewer took that."""
        while answer.reason == "done" and not briefs.admits_failure(answer.text):
            prompts = agent.state.conversation.prompts
            sent_back = sum(prompt.text.startswith(briefs.SENT_BACK) for prompt in prompts)
            diff = patch.diff_of(self._bench, (await agent.result()).proper)
            if not diff and self._task.role == "tester":
                break
            brief = briefs.for_review(self._task, answer.text, diff or "(no change)")
            task = Task(id=f"{self._task.id}/review {sent_back + 1}", role="reviewer", text=brief)
            review = self._parent.team.finished.get(task.id) if self._stopped else None
            review = review or await Assignment(self._parent, task)._review(place)
            if review.outcome == "stopped":
                why = f"Its review was stopped: {review.report}"
                return replace(answer, reason="failed", message=why), ""
            if approved := briefs.approves(review.report):
                return answer, "The reviewer approved it."
            if approved is None:
                return answer, f"The reviewer gave no verdict, and said:\n{review.report}"
            if sent_back >= MAX_SENT_BACK:
                return answer, f"Sent back twice, and the reviewer still objects:\n{review.report}"
            answer = await agent.work(briefs.SENT_BACK + review.report)
        return answer, ""

    async def _review(self, place: Place) -> ev.TaskFinished:
        """In the copy of the one whose work it is."""
        async with self._subagent(place) as agent:
            answer = await agent.answer(self._task.text)
            if answer.reason == "done" and briefs.approves(review := answer.text) is None:
                answer = await agent.work(briefs.VERDICT_WANTED)
                answer = replace(answer, text=_joined(answer.text, review))
        if answer.reason != "done":
            return self._finish("stopped", answer.message)
        return self._finish("done", answer.text)

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[Place]:
        bench, lead = self._bench, self._parent.lead
        if not self._task.writes:
            yield Place(bench.workspace, lead.environment)
            return
        if self._stopped and (known := known_files(self._stopped)):
            files: Mapping[str, FileState] = read_inventory(*known, bench.journal.blobs).files
        else:
            files = await self._parent.current_files()
        hidden = lead.setup.hidden_paths
        async with working_tree(
            bench.home, bench.workspace, files, lead.environment, name=self._name, hidden=hidden
        ) as tree:
            yield Place(tree.folder, tree.environment, tree.lent)

    @asynccontextmanager
    async def _subagent(self, place: Place) -> AsyncIterator[Subagent]:
        async with Subagent(self._parent, self._task, place, self._name) as self._agent:
            self._agent.take_up()
            yield self._agent

    def _finish(self, outcome: ev.TaskOutcome, report: str) -> ev.TaskFinished:
        agent, journal = self._agent, self._bench.journal
        session, head = (agent.id, agent.head) if agent else ("", "")
        finished = journal.append(
            ev.TaskFinished(
                task=self._task.id, outcome=outcome, report=report, session=session, head=head
            )
        )
        journal.sync()
        return finished


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, (part.strip("\n") for part in parts)))
