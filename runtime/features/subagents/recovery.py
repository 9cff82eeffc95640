"""Recover a `delegate` call whose process died. No subagent continues its work here."""

from contextlib import suppress
from pathlib import Path

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log.reader import LogReader
from refold.events.store.home import summarise
from refold.events.values import Task
from refold.runtime.features.subagents import results
from refold.runtime.features.subagents.parent import Parent
from refold.runtime.features.subagents.subagent import Subagent, SubagentWorkspace, bill_for
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import ActiveCall
from refold.sandbox.copies import lease


async def recover(session: Session, call: ActiveCall) -> None:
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
    task = Task(id=started.task, role=started.role, text="")
    folder: Path | None = context.workspace
    if task.writes:
        folder = lease.abandoned(context.home.folder, started.session)
    if folder:
        place = SubagentWorkspace(folder, parent.session.project.environment)
        agent = Subagent(parent, task, place, started.session)
        async with agent.session:
            await agent.session.recover()
            await agent.result()
