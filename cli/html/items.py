"""The rows of the page's timeline. Long texts stay in the events, where the page looks them up."""

from collections.abc import Iterator, Sequence, Set
from typing import Any

from msgspec.structs import replace

from refold.cli.html import markdown
from refold.cli.html.diffs import Diffs, withheld_file
from refold.cli.present import call_text, formatting
from refold.events import types as ev
from refold.events.state import State
from refold.events.values import ToolCall
from refold.events.views import audit

Item = dict[str, Any]

# These are part of another row, or say nothing to a reader. Any other event gets a row.
_WITHOUT_A_ROW = (
    ev.SessionStarted,
    ev.SessionResumed,
    ev.ModelRequested,
    ev.ConnectionMade,
    ev.ToolStarted,
    ev.ToolOutput,
    ev.PatchStarted,
    ev.PatchApplied,
    ev.TaskStarted,
    ev.TaskStepped,
    ev.ToolFinished,
    ev.Checkpoint,
    ev.RollbackStarted,
    ev.Exported,
)
# These follow the whole log, so no rollback abandons them.
_ON_EVERY_BRANCH = (
    *(ev.ModelSwitched, ev.BudgetSet, ev.AccessSet, ev.GrantRevoked, ev.ToolsChanged),
    *(ev.Forked, ev.Imported, ev.Purged, ev.Salvaged),
)


class Items:
    def __init__(self, auditor: audit.Auditor, diffs: Diffs, withheld: Set[str]) -> None:
        self._entries = {entry.seq: entry for entry in auditor.entries()}
        self._branch = auditor.branch()
        self._diffs = diffs
        self._withheld = withheld
        self._asked: dict[str, tuple[int, int]] = {}  # The reply and the part that hold a call.
        self._calls: dict[int, Item] = {}

    def of(self, history: Sequence[tuple[ev.Event, State]]) -> Iterator[Item]:
        for event, state in history:
            if item := self._item(event, state):
                abandoned = self._branch.abandons(event.seq)
                item.setdefault("abandoned", abandoned and not isinstance(event, _ON_EVERY_BRANCH))
                item["seq"] = event.seq
                yield item

    def _item(self, event: ev.Event, state: State) -> Item | None:
        match self._entries.get(event.seq):
            case audit.AuditCall() as call:
                return self._calls.setdefault(call.seq, self._call(call))
            case audit.Edit() | audit.AuditRollback() as entry:
                return self._changes(entry)
        conversation = state.conversation
        # Of calls that run side by side, only the first logs anything.
        running = conversation.running and self._calls.get(conversation.running.started.seq)
        match event:
            case ev.UserMessage():
                begins = conversation.prompts and conversation.prompts.last is event
                label = f"Turn {len(conversation.prompts)}" + (
                    "" if begins else ", typed meanwhile"
                )
                return {"kind": "prompt", "label": label}
            case ev.ModelReplied():
                # A summary is shown once, by its `compacted`.
                return (
                    None
                    if conversation.turn and conversation.turn.compaction
                    else self._reply(event)
                )
            case ev.ToolOutput() if running:
                running["pieces"].append(event.seq)
            case ev.PlanUpdated() if running:
                running["plan"] = event.steps
                return None
            case ev.ApprovalDecided() if event.call_id:  # It is in its call's row. A plan has none.
                return None
            case ev.TaskFinished():
                tone = "good" if event.outcome in ("done", "applied") else "bad"
                return {"kind": "task", "outcome_tone": tone}
            case ev.TurnEnded(reason="done"):
                return None
        return None if isinstance(event, _WITHOUT_A_ROW) else _note(event)

    def _reply(self, reply: ev.ModelReplied) -> Item | None:
        for index, part in enumerate(reply.parts):
            if isinstance(part, ToolCall):
                self._asked[part.id] = reply.seq, index
        if reply.calls and reply.stop == "end" and not (reply.text + reply.reasoning).strip():
            return None
        prose = markdown.tree(reply.text)
        return {"kind": "reply", "prose": prose, "stop": reply.stop}

    def _call(self, call: audit.AuditCall) -> Item:
        # Redaction turns a change to a private file into a gap. It was a change all the same.
        hidden = [gap.path for gap in call.uncovered if gap.path in self._withheld]
        call = replace(call, uncovered=[g for g in call.uncovered if g.path not in self._withheld])
        return {
            "kind": "call",
            "tool": call.tool,
            "command": call.command,
            "asked": self._asked.get(call.call_id),
            "result": call_text.outcome(call),
            "outcome": call.outcome,
            "tone": None if call.outcome == "ok" else "bad",
            "duration_ms": call.duration_ms,
            "confinement": call.confinement and call_text.confinement(call.confinement),
            "network": bool(call.confinement and call.confinement.network),
            "remarks": [*call_text.permissions(call), *call_text.traces(call)],
            "pieces": [],
            "finished": call.finished,
            "files": [*self._diffs.of(call.files), *map(withheld_file, hidden)],
        }

    def _changes(self, entry: audit.Edit | audit.AuditRollback) -> Item:
        item = {"kind": "changes", "abandoned": False, "files": self._diffs.of(entry.files)}
        if isinstance(entry, audit.Edit):
            return item | {"label": "Edited outside the agent", "text": "while no call ran"}
        label = f"{entry.move.capitalize()} to #{entry.to}"
        scope = "files and conversation" if entry.scope == "both" else f"{entry.scope} only"
        return item | {"label": label, "text": scope, "move": True, "tone": "warn"}


def _note(event: ev.Event) -> Item:
    failed = isinstance(event, ev.ModelFailed | ev.TurnEnded | ev.RollbackFailed | ev.EventLost)
    return {
        "kind": "note",
        "label": ev.type_of(event).replace("_", " ").capitalize(),
        "text": formatting.describe(event),
        "tone": "bad" if failed else None,
    }
