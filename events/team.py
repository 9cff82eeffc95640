"""Tracks the progress of a `delegate` call. This is the reducer's part for subagents."""

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import IllegalEvent

SHARED_GRANT = "a subagent's call"  # The `asked` value of a grant that a parent inherits.


class Team(Struct, frozen=True):
    """The progress of each task. The reviews of task `a` are named `a/review 1` and so on."""

    planned: ev.TasksPlanned
    started: dict[str, ev.TaskStarted] = {}  # In each, `at` is the last event that was billed.
    finished: dict[str, ev.TaskFinished] = {}

    def is_final(self, task: str) -> bool:
        """Return whether the task has ended in a way that resuming would not change."""
        return task in self.finished and self.finished[task].outcome not in ("stopped", "skipped")


def delegate(
    team: Team | None, event: ev.TasksPlanned | ev.TaskStarted | ev.TaskStepped | ev.TaskFinished
) -> Team:
    if isinstance(event, ev.TasksPlanned):
        return _continue(team, event) if team else Team(event)
    if team is None:
        raise IllegalEvent("no tasks were planned")
    if isinstance(event, ev.TaskFinished):
        return replace(team, finished={**team.finished, event.task: event})
    if isinstance(event, ev.TaskStarted):
        finished = {name: end for name, end in team.finished.items() if name != event.task}
        return Team(team.planned, {**team.started, event.task: event}, finished)
    if event.task not in team.started:
        raise IllegalEvent(f"task {event.task!r} has not started")
    billed = replace(team.started[event.task], at=event.at)
    return replace(team, started={**team.started, event.task: billed})


def _continue(earlier: Team, planned: ev.TasksPlanned) -> Team:
    started, finished = {}, {}
    today = {old: new for new, old in planned.continued.items()}
    for old, start in earlier.started.items():
        task, slash, review = old.partition("/")
        if task in today:
            name = today[task] + slash + review
            started[name] = replace(start, task=name)
            if earlier.is_final(old):
                finished[name] = replace(earlier.finished[old], task=name)
    return Team(planned, started, finished)
