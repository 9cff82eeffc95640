"""Run the graph of tasks of a `delegate` call, or recover a call whose process died."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.format1 import origin_of
from refold.events.log.reader import LogReader
from refold.events.store.home import summarise
from refold.events.values import Task
from refold.runtime.concurrency import background_tasks
from refold.runtime.features.subagents import graph, prompts, results
from refold.runtime.features.subagents.arguments import DelegateArguments
from refold.runtime.features.subagents.assignment import Assignment
from refold.runtime.features.subagents.parent import Parent
from refold.runtime.features.subagents.role_names import offered_roles
from refold.runtime.features.subagents.subagent import Subagent, SubagentWorkspace, bill_for
from refold.runtime.permissions.gate import Denied
from refold.runtime.session.feature import command_in
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import ActiveCall
from refold.sandbox.copies import lease

MAX_PARALLEL = 4


async def delegate(session: Session, call: ActiveCall, arguments: DelegateArguments) -> None:
    journal = session.journal
    # An accepted plan continues the user's prompt, so `/plan` and `/team` still apply after it.
    messages = reversed(journal.state.conversation.prompts)
    prompt = next((m.text for m in messages if origin_of(m) != "plan_accepted"), "")
    command = command_in(prompt, session.features.plugins)
    earlier = journal.state.conversation.team
    planned = graph.planned(call.id, arguments, earlier, offered_roles(session))
    planned = replace(planned, review=planned.review or command == "team")
    parent = Parent(session, call.id)
    texts = {task.text for task in earlier.planned.tasks} if earlier else set()
    parent.reworded = {task.id for task in planned.tasks if task.text not in texts}
    journal.append(ev.ToolStarted(call_id=call.id, tool=call.tool))
    await _get_approval(parent, planned.tasks, is_requested=command in ("plan", "team"))
    journal.append(planned)
    try:
        await _run(parent, planned.tasks)
    finally:
        if not journal.is_broken:
            results.conclude(parent, call, "It was interrupted.")


async def _get_approval(parent: Parent, tasks: Sequence[Task], *, is_requested: bool) -> None:
    """Ask the user to accept the graph if it is a plan. Raise if the tasks may not run.

    If nobody can be asked, a plan that the user requested runs, except in plan mode.
    """
    gate, writes = parent.context.gate, any(task.writes for task in tasks)
    is_planning = gate.access.permission == "plan"
    if parent.session.approver and (is_requested or (is_planning and writes)):
        decision = await gate.plan(graph.outline(tasks), parent.call_id)
        if not decision.allowed:
            if decision.reason:
                raise Denied(f"Nothing was run. Submit an amended graph: {decision.reason}")
            parent.context.journal.append(ev.TurnInterrupted())
            raise Denied("The user cancelled this plan. Nothing was run.")
        parent.session.leave_plan_mode()
    if writes:
        await gate.refuse_if_read_only(parent.call_id)


async def _run(parent: Parent, tasks: Sequence[Task]) -> None:
    """Start each task as soon as its dependencies have ended and a slot is free."""
    slots, ends = anyio.Semaphore(MAX_PARALLEL), {task.id: anyio.Event() for task in tasks}

    async def run_one(task: Task) -> None:
        for name in task.after:
            await ends[name].wait()
        if task.id not in parent.team.finished:  # An earlier call may have finished it.
            await _work_or_skip(parent, task, slots)
        ends[task.id].set()

    async with background_tasks(*(partial(run_one, task) for task in tasks)):
        for end in ends.values():
            await end.wait()


async def _work_or_skip(parent: Parent, task: Task, slots: anyio.Semaphore) -> None:
    needed = [parent.team.finished[name] for name in task.after]
    if lacking := [result for result in needed if result.outcome not in results.SUCCESSES]:
        why = f"It needs task {lacking[0].task}, whose outcome is {lacking[0].outcome}."
        parent.context.journal.append(ev.TaskFinished(task=task.id, outcome="skipped", report=why))
        return
    async with slots:
        await Assignment(parent, task).run(prompts.for_task(task, needed))


async def recover(session: Session, call: ActiveCall) -> None:
    """Log an end for each task that was cut off. No subagent continues its work here."""
    context = session.context
    if not (team := context.journal.state.conversation.working_team):
        return  # The process died before the graph was accepted.
    parent = Parent(session, call.id)
    for name, started in team.started.items():
        if name not in team.finished and parent.subagent_of(name):
            with suppress(RefoldError):  # One failure must not lose the other results.
                await _recover_task(parent, started)

    def is_spent(tree: str) -> bool:
        """Return whether a copy is this session's, or was left before its subagent had a log."""
        log = context.home.log_path(tree)
        summary = summarise(log) if log.is_file() else None
        return not summary or summary.parent == context.journal.state.session

    lease.sweep(context.home.folder, among=is_spent)
    results.conclude(parent, call, "refold was stopped.")


async def _recover_task(parent: Parent, started: ev.TaskStarted) -> None:
    """Bill a subagent's last request, and log what its last command did to its copy."""
    context = parent.context
    for event in LogReader(context.home.log_path(started.session)):
        if event.seq > started.at and (bill := bill_for(started.task, event)):
            context.journal.append(bill)
    review = Task(id=started.task, role=started.role, text="")  # No graph lists a review.
    task = next((each for each in parent.team.planned.tasks if each.id == started.task), review)
    folder: Path | None = context.workspace
    if task.writes:
        folder = lease.abandoned(context.home.folder, started.session)
    if folder:
        place = SubagentWorkspace(folder, parent.session.project.environment)
        agent = Subagent(parent, task, place, started.session)
        async with agent.session:
            await agent.session.recover()
            await agent.result()
