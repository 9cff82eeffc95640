"""A subagent's requests, as its parent's log has them."""

from refold.events import types as ev
from refold.events.values import ToolCall

_LONGEST_SHOWN = 300


def bill_for(task: str, event: ev.Event) -> ev.TaskStepped | None:
    if not isinstance(event, ev.ModelReplied | ev.ModelFailed):
        return None
    return ev.TaskStepped(
        task=task,
        at=event.seq,
        usage=event.usage,
        cost=event.cost,
        failed=isinstance(event, ev.ModelFailed),
        calls=tuple(map(_in_brief, event.calls)) if isinstance(event, ev.ModelReplied) else (),
    )


def _in_brief(call: ToolCall) -> str:
    """Whole or not at all, since redaction could not recognise the start of a secret."""
    if (command := call.command) is not None and len(shown := f"$ {command}") <= _LONGEST_SHOWN:
        return shown
    return call.name
