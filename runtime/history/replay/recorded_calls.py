"""Group a recording's events into the commands and patches that ran, and the changes between."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from refold.events import types as ev
from refold.events.history import ToolResult
from refold.events.state import State
from refold.events.values import ToolCall
from refold.runtime.history.replay.recording import Recording
from refold.runtime.tools.command import EXEC_COMMAND
from refold.runtime.tools.patch import APPLY_PATCH
from refold.runtime.tools.write_stdin import WRITE_STDIN, StdinArguments

_REPEATABLE = (EXEC_COMMAND.spec.name, APPLY_PATCH.spec.name)


@dataclass
class RecordedCall:
    """One tool call. If it became a job, this includes the later calls that only polled it."""

    call: ToolCall
    started: ev.ToolStarted
    state: State  # The state when the call started.
    call_ids: set[str]
    beside_a_job: bool
    job: int | None = None
    reached_a_host: bool = False
    results: list[ToolResult] = field(default_factory=list)
    # All checkpoints from the call's first change on.
    checkpoints: list[ev.Checkpoint] = field(default_factory=list)

    @property
    def finished(self) -> ev.ToolFinished:
        return self.results[-1].finished

    def caused(self, checkpoint: ev.Checkpoint) -> bool:
        return checkpoint.call_id in self.call_ids


def recorded_calls(recording: Recording, last: State) -> Iterator[RecordedCall | ev.Checkpoint]:
    """Yield calls and checkpoints in order. Each checkpoint appears once, alone or in a call.

    They come from the `last` state, in which a manifest that was logged in parts is whole.
    """
    checkpoints = iter(last.files.checkpoints)
    running: dict[str, RecordedCall] = {}  # By the id of the open call.
    waiting: list[RecordedCall] = []  # At most one job, as long as nothing else has run since.
    for before, event, after in recording.steps():
        if len(after.files.checkpoints) > len(before.files.checkpoints):
            checkpoint = next(checkpoints)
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
                for recorded in (*waiting, *running.values()):
                    recorded.reached_a_host |= event.call_id in recorded.call_ids
            case ev.ToolFinished() if event.call_id in running:
                recorded = running.pop(event.call_id)
                recorded.results.append(last_result(after))
                if event.outcome == "running" and not waiting:
                    waiting.append(recorded)
                else:
                    left_a_job = recorded.job is not None and len(recorded.results) == 1
                    recorded.beside_a_job |= left_a_job
                    yield recorded
    yield from waiting


def last_result(state: State) -> ToolResult:
    return state.conversation.latest_step.results[-1]


def _only_waits(call: ToolCall, job: int | None) -> bool:
    with suppress(ValueError, RecursionError):
        asked = msgspec.json.decode(call.arguments, type=StdinArguments)
        is_poll = call.name == WRITE_STDIN.spec.name and not (asked.chars or asked.terminate)
        return is_poll and asked.session_id == job
    return False
