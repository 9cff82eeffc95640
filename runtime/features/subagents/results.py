"""Build the result of a `delegate` call: the outcome of each task, in the order given."""

from refold.events.team import Team
from refold.events.types import TaskFinished, TaskOutcome
from refold.runtime.features.subagents.parent import Parent
from refold.runtime.tools.tool import ActiveCall

SUCCESSES: tuple[TaskOutcome, ...] = ("done", "applied")

_SURELY_SHOWN_CHARS = 4000  # In a longer result, the model may not see the middle.
_VERIFY = "Changes were merged into your files, but never tested together. Verify them."
_RESUME = "Call delegate with resume set to go on with the stopped tasks; finished ones stay done."
_REPLAN = "Not all went as planned. Read why, then make a new plan for what is left."


def conclude(parent: Parent, call: ActiveCall, why_cut_off: str) -> None:
    """Log an end for each task that has none, and fill in the call's result."""
    journal, team = parent.context.journal, parent.team
    for name in dict.fromkeys((*(task.id for task in team.planned.tasks), *team.started)):
        if name not in team.finished:
            session = team.started[name].session if name in team.started else ""
            state = "Its work so far is kept." if session else "It had not begun."
            report = f"{why_cut_off} {state}"
            journal.append(
                TaskFinished(task=name, outcome="stopped", report=report, session=session)
            )
    team = parent.team
    call.output = _report(team)
    if len(call.output) > _SURELY_SHOWN_CHARS:
        ends = (team.finished[task.id] for task in team.planned.tasks)
        call.notes.append(f"The tasks: {', '.join(f'{end.task} {end.outcome}' for end in ends)}.")
    call.notes += _advice(team)
    if call.outcome == "ok" and not any(t.outcome in SUCCESSES for t in team.finished.values()):
        call.outcome = "failed"


def _report(team: Team) -> str:
    sections = []
    for task in team.planned.tasks:
        ended = team.finished[task.id]
        earlier = ", in the earlier call" if ended.seq < team.planned.seq else ""
        sections.append(
            f"## Task {task.id} ({task.role}): {ended.outcome}{earlier}\n{ended.report}"
        )
    return "\n\n".join(sections)


def _advice(team: Team) -> list[str]:
    ends = [(task, team.finished[task.id]) for task in team.planned.tasks]
    outcomes = {end.outcome for _, end in ends}
    kept = [
        f"`refold diff {end.session}` (task {task.id})"
        for task, end in ends
        if task.writes and end.session and end.outcome not in SUCCESSES
    ]
    advice = []
    if "applied" in outcomes:
        advice.append(_VERIFY)
    if "stopped" in outcomes:
        advice.append(_RESUME)
    if outcomes & {"failed", "conflict"}:
        advice.append(_REPLAN)
    if kept:
        advice.append(f"The user can see work that was not merged with {', '.join(kept)}.")
    return advice
