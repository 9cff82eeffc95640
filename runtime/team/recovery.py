"""What a `delegate` call left when refold died. No subagent is set to work."""

from contextlib import suppress
from pathlib import Path

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.home import summarise
from refold.events.reader import LogReader
from refold.events.values import Task
from refold.runtime.team import results
from refold.runtime.team.bills import bill_for
from refold.runtime.team.parent import Parent
from refold.runtime.team.subagent import Place, Subagent
from refold.runtime.tools.tool import Bench, Call
from refold.sandbox.trees import claims


async def recover(bench: Bench, call: Call) -> None:
    if not (team := bench.journal.state.conversation.working_team):
        return  # It died before its graph was accepted.
    parent = Parent(bench, call.id)
    for name, started in team.started.items():
        if name not in team.finished and parent.subagent_of(name):
            with suppress(RefoldError):  # One must not cost the others their results.
                await _settle(parent, started)

    def is_spent(tree: str) -> bool:
        """Ours, or one that was killed before its subagent began, so that no log names it."""
        log = bench.home.log_path(tree)
        summary = summarise(log) if log.is_file() else None
        return not summary or summary.parent == bench.journal.state.session

    claims.sweep(bench.home.folder, among=is_spent)
    results.conclude(parent, call, "refold was stopped.")


async def _settle(parent: Parent, started: ev.TaskStarted) -> None:
    """Bill its last request, and keep what its last command did to its copy."""
    bench = parent.bench
    for event in LogReader(bench.home.log_path(started.session)):
        if event.seq > started.at and (bill := bill_for(started.task, event)):
            bench.journal.append(bill)
    task = Task(id=started.task, role=started.role, text="")
    folder: Path | None = bench.workspace
    if task.writes:
        folder = claims.abandoned(bench.home.folder, started.session)
    if folder:
        place = Place(folder, parent.lead.environment)
        async with Subagent(parent, task, place, started.session) as agent:
            await agent.settle()
            await agent.result()
