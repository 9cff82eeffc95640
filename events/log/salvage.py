"""Copy what is left of a damaged log into a new session."""

from pathlib import Path

from refold.events import types as ev
from refold.events.errors import IllegalEvent, RefoldError
from refold.events.log import lines
from refold.events.log.journal import Journal
from refold.events.log.reader import MAX_LINE_BYTES, as_written

_MOST_MISSING = 100_000  # A larger jump in event numbers means that the number is damaged.
_LOST_RESULT = "The record of this call's result was lost, so its outcome is unknown."


def copy_readable(source: Path, target: Journal, new_start: ev.SessionStarted) -> list[int]:
    """Copy every event that is still valid, keeping its number. Return the lost numbers.

    `new_start` replaces the first line if that line is damaged.
    """
    lost: list[int] = []

    def fill_place() -> None:
        lost.append(target.seq + 1)
        target.append(ev.EventLost() if target.started else new_start)

    events, line_count = _readable(source)
    for event in events:
        if not target.seq < event.seq <= line_count + _MOST_MISSING:
            continue
        while target.seq + 1 < event.seq:
            step = target.state.conversation.step if target.started else None
            if step and event.seq - target.seq <= _results_needed(target, event) + 1:
                # A result was lost here. Without a substitute, no later event would be legal.
                lost.append(target.seq + 1)
                call_id = step.open_calls[0].id
                target.append(
                    ev.ToolFinished(call_id=call_id, outcome="unknown", note=_LOST_RESULT)
                )
            else:
                fill_place()
        try:
            target.append(event)
        except IllegalEvent:
            fill_place()
    if not target.started:
        raise RefoldError(f"{source} holds no event that can be saved")
    return lost


def _results_needed(target: Journal, event: ev.Event) -> int:
    """Count the open calls that must have finished before `event`."""
    step = target.state.conversation.step
    ids = [call.id for call in step.open_calls] if step else []
    if isinstance(event, ev.ToolOutput | ev.PlanUpdated | ev.SessionResumed):
        return 0
    call_id = getattr(event, "call_id", None)
    return ids.index(call_id) if call_id in ids else len(ids)


def _readable(source: Path) -> tuple[list[ev.Event], int]:
    """Return the events that can be read, in order, and the number of lines."""
    events, line_count = [], 0
    with source.open("rb") as file:
        while line := file.readline(MAX_LINE_BYTES):
            line_count += 1
            is_whole = len(line) < MAX_LINE_BYTES
            event = lines.decode(as_written(line.strip(b"\0"))) if is_whole else None
            if event and not isinstance(event, ev.Unknown):
                events.append(event)
    return sorted(events, key=lambda event: event.seq), line_count
