"""Validate the model's tasks, and turn them into a graph that can be run."""

import re
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from textwrap import indent
from typing import Literal

from refold.events.errors import RefoldError
from refold.events.team import Team
from refold.events.types import TasksPlanned
from refold.events.values import Task
from refold.runtime.features.subagents.arguments import DelegateArguments, GivenTask
from refold.runtime.features.subagents.results import SUCCESSES

Roles = Mapping[str, Literal["", "reader", "writer"]]  # The value of `Task.custom` for each.

MAX_TASKS = 30
MAX_TASK_CHARS = 100_000
_ID = re.compile(r"\w[\w .-]{0,39}")


def planned(
    call_id: str, arguments: DelegateArguments, earlier: Team | None, roles: Roles
) -> TasksPlanned:
    """Build the graph. `resume`, or a stopped task given again, continues the `earlier` team."""
    waiting = [t.id for t in earlier.planned.tasks if not earlier.is_final(t.id)] if earlier else []
    if arguments.resume and not arguments.tasks:
        if not (earlier and waiting):
            raise RefoldError("No task is waiting to be resumed.")
        tasks = earlier.planned.tasks
        continued = {task.id: task.id for task in tasks}
    else:
        tasks = _checked(arguments.tasks, roles)
        continued = _repeated(tasks, earlier, by_id=bool(arguments.resume)) if earlier else {}
        if not (earlier and _has_stopped(earlier, continued.values())):
            continued = {}
    review = bool(arguments.review or (earlier and continued and earlier.planned.review))
    return TasksPlanned(call_id=call_id, tasks=tasks, review=review, continued=continued)


def _has_stopped(team: Team, tasks: Iterable[str]) -> bool:
    ends = (team.finished.get(name) for name in tasks)
    return any(end is None or end.outcome == "stopped" for end in ends)


def _repeated(tasks: Sequence[Task], earlier: Team, *, by_id: bool) -> dict[str, str]:
    """Map new task ids to the earlier tasks that they continue.

    A task that failed, or that depends on a new task, starts again.
    """
    ids: dict[tuple[str, str], list[str]] = {}
    for task in earlier.planned.tasks:
        ids.setdefault((task.role, task.text), []).append(task.id)
    same = {task.id: left.pop(0) for task in tasks if (left := ids.get((task.role, task.text)))}
    if by_id:  # A model that resumes may reword the tasks.
        free = {
            (task.id, task.role) for task in earlier.planned.tasks if task.id not in same.values()
        }
        stopped = (t.id for t in tasks if (t.id, t.role) in free and not earlier.is_final(t.id))
        same = {name: name for name in stopped} | same
    after = {task.id: task.after for task in tasks}
    repeated: dict[str, str] = {}
    for name in TopologicalSorter(after).static_order():
        if name in same and all(needed in repeated for needed in after[name]):
            old = same[name]
            if not earlier.is_final(old) or earlier.finished[old].outcome in SUCCESSES:
                repeated[name] = old
    return repeated


def _checked(given: Sequence[GivenTask], roles: Roles) -> tuple[Task, ...]:
    """Validate the tasks. An error names the task that caused it."""
    if not 1 <= len(given) <= MAX_TASKS:
        raise _refusal(f"Give 1 to {MAX_TASKS} tasks, not {len(given)}")
    tasks: dict[str, Task] = {}
    for number, each in enumerate(given, 1):
        task = _task(each, number, roles)
        if tasks.setdefault(task.id, task) is not task:
            raise _refusal(f"Two tasks have the id {task.id!r}")
    for task in tasks.values():
        if unknown := [name for name in task.after if name not in tasks]:
            raise _refusal(f"Task {task.id!r} comes after {unknown[0][:40]!r}, which is no task")
    try:
        TopologicalSorter({task.id: task.after for task in tasks.values()}).prepare()
    except CycleError as error:
        raise _refusal(f"The dependencies form a cycle: {' -> '.join(error.args[1])}") from None
    return tuple(tasks.values())


def outline(tasks: Sequence[Task]) -> str:
    """Format the graph for the user to accept."""
    sections = []
    for task in tasks:
        after = f", after {', '.join(task.after)}" if task.after else ""
        sections.append(f"[{task.id}] {task.role}{after}\n{indent(task.text, '  ')}")
    return "\n\n".join(sections)


def _task(given: GivenTask, number: int, roles: Roles) -> Task:
    name = str(number if given.id is None else given.id).strip() or str(number)
    role, text = given.role.strip().lower(), given.task.strip()
    if not _ID.fullmatch(name):
        raise _refusal(f"The id {name[:40]!r} is not a name of up to 40 letters, digits and -_.")
    if role not in roles:
        known = ", ".join(roles)
        raise _refusal(f"Task {name!r} has the unknown role {role[:40]!r}. The roles: {known}")
    if not 0 < len(text) <= MAX_TASK_CHARS:
        raise _refusal(f"Task {name!r} needs a text of 1 to {MAX_TASK_CHARS:,} characters")
    said = (given.after, given.dependencies, given.depends_on)
    lists = (
        each if isinstance(each, tuple) else (each,) for each in said if each not in (None, "")
    )
    after = dict.fromkeys(str(other).strip() for each in lists for other in each)
    return Task(id=name, role=role, text=text, after=tuple(after), custom=roles[role])


def _refusal(problem: str) -> RefoldError:
    return RefoldError(f"{problem}. Nothing was run.")
