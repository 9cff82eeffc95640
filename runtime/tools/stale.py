"""Whether the model has seen a file since someone else changed it.

The log has the answer, so it holds after a restart and goes back with the conversation.
"""

import json
from collections.abc import Collection
from pathlib import Path

from refold.events.history import Step
from refold.events.state import State

REFUSAL = "Someone else has changed"


def unseen(state: State, paths: Collection[str]) -> set[str]:
    changed_at = {
        change.path: checkpoint.seq
        for checkpoint in state.files.checkpoints
        # A rollback's writes were never logged as a checkpoint, and the model is told of those.
        if checkpoint.cause in ("outside", "uncertain") and checkpoint.ts
        for change in checkpoint.changes
        if change.path in paths
    }
    return {path for path, seq in changed_at.items() if not _is_named_after(state, path, seq)}


def _is_named_after(state: State, path: str, seq: int) -> bool:
    conversation, name = state.conversation, Path(path).name
    spellings = name, json.dumps(name)[1:-1]
    for step in (
        item for item in (*conversation.context, conversation.step) if isinstance(item, Step)
    ):
        for call, result in zip(step.reply.calls, step.results, strict=False):
            finished = result.finished
            has_run = call.name != "apply_patch" and finished.outcome in ("ok", "failed", "running")
            is_shown = finished.seq > seq and (has_run or REFUSAL in finished.note)
            if is_shown and any(spelling in call.arguments for spelling in spellings):
                return True
    return False
