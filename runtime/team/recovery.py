"""What a `delegate` call left when refold died. No subagent is set to work."""

from contextlib import suppress

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.reader import LogReader
from refold.events.values import Task
from refold.runtime.team import results
from refold.runtime.team.bills import bill_for
from refold.runtime.team.parent import Parent
from refold.runtime.team.subagent import Place, Subagent
from refold.runtime.tools.tool import Bench, Call
from refold.runtime.working_tree import left_behind, remove_tree


async def recover(bench: Bench, call: Call) -> None:
    if not (team := bench.journal.state.conversation.working_team):
        return  # It died before its graph was accepted.
    parent = Parent(bench, call.id)
    for name, started in team.started.items():
        if parent.subagent_of(name):
            if name not in team.finished:
                with suppress(RefoldError):  # One must not cost the others their results.
                    await _settle(parent, started)
            remove_tree(bench.home, started.session)
    results.conclude(parent, call, "refold was stopped.")


async def _settle(parent: Parent, started: ev.TaskStarted) -> None:
    """Bill its last request, and keep what its last command did to its copy."""
    bench = parent.bench
    for event in LogReader(bench.home.log_path(started.session)):
        if event.seq > started.at and (bill := bill_for(started.task, event)):
            bench.journal.append(bill)
    task = Task(id=started.task, role=started.role, text="")
    folder = left_behind(bench.home, started.session) if task.writes else bench.workspace
    if folder:
        place = Place(folder, parent.lead.environment)
        async with Subagent(parent, task, place, started.session) as agent:
            await agent.settle()
            await agent.result()
