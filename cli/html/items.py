"""Builds the rows of the page's timeline. The page looks up long texts in the events."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from refold.cli.html import markdown
from refold.cli.present import audit_text, formatting
from refold.cli.present import records as view
from refold.cli.present.diffs import FileDiff
from refold.cli.present.event_text import EventLine
from refold.cli.present.presenter import Presenter
from refold.events import types as ev
from refold.events.errors import BlobError
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.values import ToolCall
from refold.events.views import audit
from refold.sandbox.checkpoints.unified_diff import file_diff

Item = dict[str, Any]

# Limits on diffs, which keep the page small enough to send as an attachment.
FILE_BYTES_MAX = 100_000
PAGE_BYTES_MAX = 5_000_000

# The page shows these in its header or footer, or in the row of a call or a task.
_SHOWN_ELSEWHERE = (
    *(ev.SessionStarted, ev.SessionResumed, ev.Exported),
    *(ev.ConnectionMade, ev.PlanUpdated, ev.TaskStarted, ev.TaskStepped),
)
# A rollback does not take these back, so they are never marked as abandoned.
_ON_EVERY_BRANCH = (
    *(ev.ModelSwitched, ev.BudgetSet, ev.AccessSet, ev.GrantRevoked, ev.ToolsChanged),
    *(ev.Forked, ev.Imported, ev.Purged, ev.Salvaged),
)


class PageFile(Struct):
    """A changed file as the page's script gets it."""

    path: str
    action: str
    by: audit.Author
    diff: str = ""  # Only the hunks.
    added: int = 0
    removed: int = 0
    note: str = ""


class Items:
    """Makes the rows of one session.

    Rows for calls, edits and rollbacks come from the audit, which knows what happened to them
    later in the log. All other rows come from the presenter's records.
    """

    def __init__(
        self, auditor: audit.Auditor, blobs: BlobStore, keys: Secrets, withheld: Set[str]
    ) -> None:
        self._entries = {entry.seq: entry for entry in auditor.entries()}
        self._branch = auditor.branch()
        self._blobs, self._keys, self._withheld = blobs, keys, withheld
        self._diff_bytes_left = PAGE_BYTES_MAX
        self._asked: dict[str, tuple[int, int]] = {}  # The reply and the part that hold a call.
        self._calls: dict[int, Item] = {}  # By the seq of the call's start.

    def of(self, history: Sequence[tuple[ev.Event, State]]) -> Iterator[Item]:
        presenter = Presenter()
        for event, state in history:
            drawn = [self._draw(record, event, state) for record in presenter.present(event, state)]
            if item := self._from_audit(event.seq) or next(filter(None, drawn), None):
                abandoned = self._branch.abandons(event.seq)
                item.setdefault("abandoned", abandoned and not isinstance(event, _ON_EVERY_BRANCH))
                item["seq"] = event.seq
                yield item

    def _from_audit(self, seq: int) -> Item | None:
        match self._entries.get(seq):
            case audit.AuditCall() as call:
                return self._calls.setdefault(seq, self._call(call))
            case audit.Edit() | audit.AuditRollback() as entry:
                return self._changes(entry)
        return None

    def _draw(self, record: view.Record, event: ev.Event, state: State) -> Item | None:
        running = state.conversation.running
        call_row = running and self._calls.get(running.started.seq)
        match record:
            case view.Prompt():
                when = "" if record.starts_turn else ", typed meanwhile"
                return {"kind": "prompt", "label": f"Turn {len(state.conversation.prompts)}{when}"}
            case view.Reply():
                return self._reply(record.step.reply)
            case view.Output() if call_row:
                call_row["pieces"].append(event.seq)
            case view.Plan() if call_row:
                call_row["plan"] = record.steps
            case EventLine(event=ev.ApprovalDecided(call_id=call_id)) if call_id:
                pass  # The call's row has it.
            case EventLine(event=ev.TaskFinished()):
                tone = "good" if record.severity == "success" else "bad"
                return {"kind": "task", "outcome_tone": tone}
            case EventLine() if not isinstance(event, _SHOWN_ELSEWHERE):
                return {
                    "kind": "note",
                    "label": record.type.replace("_", " ").capitalize(),
                    "text": record.text,
                    "tone": "bad" if record.severity == "error" else None,
                }
        return None

    def _reply(self, reply: ev.ModelReplied) -> Item | None:
        for index, part in enumerate(reply.parts):
            if isinstance(part, ToolCall):
                self._asked[part.id] = reply.seq, index
        if reply.calls and reply.stop == "end" and not (reply.text + reply.reasoning).strip():
            return None
        prose = markdown.tree(reply.text)
        return {"kind": "reply", "prose": prose, "stop": reply.stop}

    def _call(self, call: audit.AuditCall) -> Item:
        # Redaction logs a changed private file as uncovered. The page still lists it as changed.
        hidden = [each.path for each in call.uncovered if each.path in self._withheld]
        call = replace(call, uncovered=[g for g in call.uncovered if g.path not in self._withheld])
        return {
            "kind": "call",
            "tool": call.tool,
            "command": call.command,
            "asked": self._asked.get(call.call_id),
            "result": audit_text.outcome(call),
            "outcome": call.outcome,
            "tone": None if call.outcome == "ok" else "bad",
            "duration_ms": call.duration_ms,
            "confinement": call.confinement and audit_text.confinement(call.confinement),
            "network": bool(call.confinement and call.confinement.network),
            "remarks": [*audit_text.permissions(call), *audit_text.other_effects(call)],
            "pieces": [],
            "finished": call.finished,
            "files": [*self._files(call.files), *map(_withheld_file, hidden)],
        }

    def _changes(self, entry: audit.Edit | audit.AuditRollback) -> Item:
        item = {"kind": "changes", "abandoned": False, "files": self._files(entry.files)}
        if isinstance(entry, audit.Edit):
            return item | {"label": "Edited outside the agent", "text": "while no call ran"}
        label = f"{entry.move.capitalize()} to #{entry.to}"
        scope = "files and conversation" if entry.scope == "both" else f"{entry.scope} only"
        return item | {"label": label, "text": scope, "move": True, "tone": "warn"}

    def _files(self, files: Iterable[audit.File]) -> list[PageFile]:
        """Return the diffs of changed files. Like git, this leaves out folders."""
        return [self._file(file) for file in files if file.change.is_of_a_file]

    def _file(self, file: audit.File) -> PageFile:
        before, after = file.before, file.after
        action = "added" if before is None else "deleted" if after is None else "changed"
        shown = PageFile(formatting.name(file.path), action, file.by)
        try:
            patch = file_diff(file.change, self._blobs, binary=False)
        except BlobError:
            return replace(shown, note="contents missing")
        diff = FileDiff.parse(file.path, patch.decode(errors="replace"))
        shown.added, shown.removed = diff.added, diff.removed
        if diff.binary:
            shown.note = "binary"
        elif before and after and before.mode and after.mode and before.mode != after.mode:
            shown.note = f"mode {before.mode:o} → {after.mode:o}"
        size = len(diff.hunks.encode())
        if size > min(FILE_BYTES_MAX, self._diff_bytes_left):
            return replace(shown, note="too large to show; see `refold diff`")
        self._diff_bytes_left -= size
        # Keys are masked in the log, but the blob store keeps files exactly as they were.
        return replace(shown, diff=self._keys.mask(diff.hunks))


def _withheld_file(path: str) -> PageFile:
    return PageFile(formatting.name(path), "changed", "agent", note="contents withheld")
