"""Choose when to inject a fault, and read from the log which phase it hit."""

import json
from typing import NamedTuple


class Trigger(NamedTuple):
    """A fault is injected a random time after `marker` is logged, or after the start."""

    marker: bytes
    within_s: float
    step: str = ""  # The model step that produces the marker.


TRIGGERS = (
    Trigger(b"", 1.0),
    Trigger(b'"model_requested"', 0.15, "stream"),
    Trigger(b'"tool_started"', 0.15, "command"),
    Trigger(b'"git_refs"', 0.05, "commit"),
    Trigger(b'"patch_started"', 0.06, "patch"),
    Trigger(b'"compaction_started"', 0.08, "fill the window"),
    Trigger(b'"task_started"', 0.6, "team"),
    Trigger(b'"patch_started"', 0.05, "team"),
)
AT_ROLLBACK = Trigger(b'"rollback_started"', 0.15)
AT_RECOVERY = Trigger(b'"session_resumed"', 0.05)

BETWEEN = "between steps"
_BEGINS = {
    "user_message": BETWEEN,
    "model_requested": "streaming",
    "model_replied": BETWEEN,
    "model_failed": BETWEEN,
    "tool_finished": BETWEEN,
    "compaction_started": "compaction",
    "compacted": BETWEEN,
    "tasks_planned": "subagents",
    "task_finished": "subagents",
    "rollback_started": "rollback",
    "rolled_back": "idle",
    "rollback_failed": "idle",
    "turn_ended": "idle",
}
_TOOLS = {"exec_command": "command", "apply_patch": "patch", "delegate": "subagents"}


def events_in(log):
    """Parse a log, ignoring a half-written last line."""
    return [json.loads(line) for line in log.split(b"\n")[:-1]]


def phase_at_end(log):
    phase = "idle"
    for event in events_in(log):
        kind = event["type"]
        if kind == "session_resumed":
            phase = "idle" if phase == "idle" else "recovery"
        elif phase == "recovery":
            phase = "idle" if _BEGINS.get(kind) == "idle" else phase
        elif phase == "compaction" and kind.startswith("model_"):
            continue
        elif kind == "tool_started":
            phase = _TOOLS[event["tool"]]
        elif kind == "patch_started" and event.get("task"):
            phase = "merge"
        else:
            phase = _BEGINS.get(kind, phase)
    return phase
