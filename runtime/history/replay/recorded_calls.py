"""A recording as the commands and patches that it ran, and the changes in between."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from refold.events import types as ev
from refold.events.history import ToolResult
from refold.events.state import State
from refold.events.values import ToolCall
from refold.runtime.history.replay.recording import Recording
from refold.runtime.tools.command import EXEC_COMMAND, WRITE_STDIN, StdinArguments
from refold.runtime.tools.patch import APPLY_PATCH

_REPEATABLE = (EXEC_COMMAND.spec.name, APPLY_PATCH.spec.name)


@dataclass
class RecordedCall:
    """One call, and if it became a job, the calls after it that only waited for that."""

    call: ToolCall
    started: ev.ToolStarted
    state: State  # When it started.
    call_ids: set[str]
    beside_a_job: bool
    job: int | None = None
    reached_a_host: bool = False
    results: list[ToolResult] = field(default_factory=list)
    checkpoints: list[ev.Checkpoint] = field(default_factory=list)  # From its first change on.

    @property
    def finished(self) -> ev.ToolFinished:
        return self.results[-1].finished

    def caused(self, checkpoint: ev.Checkpoint) -> bool:
        return checkpoint.call_id in self.call_ids


def attempts(recording: Recording) -> Iterator[RecordedCall | ev.Checkpoint]:
    """Each checkpoint comes once and in order, alone or in an attempt."""
    running: dict[str, RecordedCall] = {}  # By the id of the open call.
    waiting: list[RecordedCall] = []  # At most one job, which nothing has overtaken yet.
    for before, event, after in recording.steps():
        if after.files.checkpoints is not before.files.checkpoints:
            checkpoint = after.files.checkpoints.last
            if waiting and checkpoint.changes and not waiting[0].caused(checkpoint):
                yield waiting.pop()
            owner = next(iter([*waiting, *running.values()]), None)
            if owner and (owner.checkpoints or owner.caused(checkpoint)):
                owner.checkpoints.append(checkpoint)
            else:
                yield checkpoint
        match event:
            case ev.ToolStarted() if event.tool in (*_REPEATABLE, WRITE_STDIN.spec.name):
                call = before.conversation.unstarted[0]
                if waiting and _only_waits(call, waiting[0].job):
                    running[call.id] = waiting.pop()
                    running[call.id].call_ids.add(call.id)
                    continue
                if waiting:
                    yield waiting.pop()
                if event.tool in _REPEATABLE:
                    running[call.id] = RecordedCall(
                        call, event, before, {call.id}, bool(before.jobs)
                    )
            case ev.JobStarted() if event.call_id in running:
                running[event.call_id].job = event.job
            case ev.ConnectionMade(allowed=True):
                for attempt in (*waiting, *running.values()):
                    attempt.reached_a_host |= event.call_id in attempt.call_ids
            case ev.ToolFinished() if event.call_id in running:
                attempt = running.pop(event.call_id)
                attempt.results.append(last_result(after))
                if event.outcome == "running" and not waiting:
                    waiting.append(attempt)
                else:
                    left_a_job = attempt.job is not None and len(attempt.results) == 1
                    attempt.beside_a_job |= left_a_job
                    yield attempt
    yield from waiting


def last_result(state: State) -> ToolResult:
    return state.conversation.latest_step.results[-1]


def _only_waits(call: ToolCall, job: int | None) -> bool:
    with suppress(ValueError, RecursionError):
        asked = msgspec.json.decode(call.arguments, type=StdinArguments)
        is_poll = call.name == WRITE_STDIN.spec.name and not (asked.chars or asked.terminate)
        return is_poll and asked.session_id == job
    return False
