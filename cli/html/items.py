"""Builds the rows of the page's timeline. The page looks up long texts in the events."""

from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.cli.html.prepared import Prepared
from refold.cli.html.versions import WITHHELD
from refold.cli.present import audit_text, formatting
from refold.cli.present import records as view
from refold.cli.present.diffs import FileDiff
from refold.cli.present.event_text import EventLine
from refold.cli.present.presenter import Presenter
from refold.events import types as ev
from refold.events.errors import BlobError
from refold.events.files import FileState
from refold.events.format1 import needed_network
from refold.events.secrets.masking import Secrets
from refold.events.state import State
from refold.events.store.blobs import BlobStore
from refold.events.values import Model, ToolCall
from refold.events.views import audit
from refold.events.views.timeline import way_between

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
_MODEL_FIELDS = {"name": "model", "base_url": "address", "wire": "transport"}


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
    later in the log. Each reply has a row. All other rows come from the presenter's records.
    A row's `tags` are what the page's filters and summary count.
    """

    def __init__(
        self,
        auditor: audit.Auditor,
        blobs: BlobStore,
        keys: Secrets,
        withheld: Set[str],
        prepared: Prepared,
    ) -> None:
        self._entries = {entry.seq: entry for entry in auditor.entries()}
        self._branch = auditor.branch()
        self._blobs, self._keys, self._withheld = blobs, keys, withheld
        self._prepared = prepared
        self._diff_bytes_left = PAGE_BYTES_MAX
        self._asked: dict[str, tuple[ev.ModelReplied, int]] = {}  # The part that holds each call.
        self._calls: dict[int, Item] = {}  # By the seq of the call's start.
        self._repairs: dict[str, ev.CallUnderstood] = {}
        self._reverted: set[int] = set()  # The checkpoints that a revert in effect reverses.
        self._steps = 0

    def of(self, history: Sequence[tuple[ev.Event, State]]) -> Iterator[Item]:
        presenter, before = Presenter(), history[0][1]
        reverts = (each.reverted for each in history[-1][1].files.applied if each.reverted)
        self._reverted = {seq for revert in reverts for seq in revert.checkpoints}
        for event, state in history:
            drawn = [self._draw(record, event, state) for record in presenter.present(event, state)]
            if item := self._own_row(event, before, state) or next(filter(None, drawn), None):
                abandoned = self._branch.abandons(event.seq)
                item.setdefault("abandoned", abandoned and not isinstance(event, _ON_EVERY_BRANCH))
                prompts = state.conversation.prompts
                if prompts and not item.get("move"):
                    item |= {"turn": len(prompts), "prompt": prompts.last.seq}
                item["seq"] = event.seq
                yield item
            before = state

    def _own_row(self, event: ev.Event, before: State, state: State) -> Item | None:
        match self._entries.get(event.seq), event:
            case audit.AuditCall() as call, _:
                return self._calls.setdefault(event.seq, self._call(call))
            case audit.Edit() as edit, _:
                return self._edit(edit)
            case audit.AuditRollback() as rollback, ev.RolledBack() as moved:
                return self._rollback(rollback, moved, before, state)
            case _, ev.ModelReplied() as reply:
                turn = before.conversation.turn
                return self._reply(reply, is_summary=bool(turn and turn.compaction))
            case _, ev.ModelSwitched():
                return _model_change(before.model, state.model)
        return None

    def _draw(self, record: view.Record, event: ev.Event, state: State) -> Item | None:
        running = state.conversation.running
        call_row = running and self._calls.get(running.started.seq)
        match record:
            case view.Prompt():
                when = "" if record.starts_turn else ", typed meanwhile"
                return {"kind": "prompt", "label": f"Turn {len(state.conversation.prompts)}{when}"}
            case view.Output() if call_row:
                call_row["pieces"].append(event.seq)
            case view.Plan() if call_row:
                call_row["plan"] = record.steps
            case view.Call(started=started, result=result) if started and result:
                # Landlock refuses a name lookup before it has an address, so no trace has that.
                how = started.confinement
                is_traced = how and how.recorded and how.backend == "bubblewrap"
                row = self._calls.get(started.seq)
                if row and not is_traced and needed_network(result.finished):
                    row["tags"] = sorted({*row["tags"], "network", "blocked"})
            case EventLine(event=ev.ApprovalDecided(call_id=call_id)) if call_id:
                pass  # The call's row has it.
            case EventLine(event=ev.CallUnderstood() as repair):
                self._repairs[repair.call_id] = repair
            case EventLine(event=ev.TaskFinished()):
                return {"kind": "task", "tags": _tags(failed=record.severity != "success")}
            case EventLine() if not isinstance(event, _SHOWN_ELSEWHERE):
                return {
                    "kind": "note",
                    "label": record.type.replace("_", " ").capitalize(),
                    "text": record.text
                    + (f"\n{event.output}".rstrip() if isinstance(event, ev.JobEnded) else ""),
                    "tags": _tags(
                        failed=record.severity == "error"
                        or (isinstance(event, ev.Checked) and event.exit_code != 0),
                        approval=isinstance(event, ev.ApprovalDecided | ev.GrantRevoked),
                    ),
                }
        return None

    def _reply(self, reply: ev.ModelReplied, *, is_summary: bool) -> Item:
        for index, part in enumerate(reply.parts):
            if isinstance(part, ToolCall):
                self._asked[part.id] = reply, index
                self._repairs.pop(part.id, None)  # Some servers reuse call ids.
        self._steps += 1
        return {
            "kind": "reply",
            "label": f"Step {self._steps}" + ", which wrote a summary" * is_summary,
            # A summary is shown in a row of its own.
            "prose": [] if is_summary else self._prepared.prose(reply.text),
            "stop": reply.stop,
        }

    def _call(self, call: audit.AuditCall) -> Item:
        # Redaction logs a changed private file as uncovered. The page still lists it as changed.
        hidden = [each.path for each in call.uncovered if each.path in self._withheld]
        call = replace(call, uncovered=[g for g in call.uncovered if g.path not in self._withheld])
        reply, index = self._asked.get(call.call_id, (None, 0))
        request = reply and reply.parts[index]
        if repair := self._repairs.get(call.call_id):
            request = ToolCall(repair.call_id, repair.tool, repair.arguments)
        asks_for_network = isinstance(request, ToolCall) and request.given.get("network") is True
        refused = call.denied_connections or not all(each.allowed for each in call.connections)
        was_denied = asks_for_network and call.outcome == "denied"
        blocked = refused or was_denied
        online = call.confinement is not None and call.confinement.network
        fetches = call.started and view.tool_kind(call.tool) == "fetch"
        return {
            "kind": "call",
            "tool": call.tool,
            "command": call.command,
            "asked": reply and (reply.seq, index),
            "about": None if reply else call.arguments,  # For a call that refold made itself.
            "reverted": any(file.seq in self._reverted for file in call.files),
            "programs": "\n".join(audit_text.programs(call)),
            "repair": repair and repair.seq,
            "result": audit_text.outcome(call),
            "outcome": call.outcome,
            "duration_ms": call.duration_ms,
            "confinement": call.confinement and audit_text.confinement(call.confinement),
            "remarks": [*audit_text.permissions(call), *audit_text.other_effects(call)],
            "pieces": [],
            "finished": call.finished,
            "files": [*self._files(call.files), *map(_withheld_file, hidden)],
            "tags": _tags(
                command=call.started and call.command,
                failed=call.outcome not in (None, "ok", "running"),
                network=online or fetches or blocked or call.connections,
                blocked=blocked,
                approval=call.approvals,
                yours=call.tool == "user" or any(file.by == "shared" for file in call.files),
            ),
        }

    def _edit(self, edit: audit.Edit) -> Item:
        return {
            "kind": "changes",
            "abandoned": False,
            "label": "Edited by you",
            "text": "or by a program outside the agent",
            "files": self._files(edit.files),
            "tags": ["yours"],
        }

    def _rollback(
        self, entry: audit.AuditRollback, event: ev.RolledBack, before: State, state: State
    ) -> Item:
        plan = before.rollback
        scope = "files and conversation" if entry.scope == "both" else f"{entry.scope} only"
        facts = [scope, *audit_text.ignored_changes(entry)]
        expected = _paths_to_restore(before, state)
        if kept := {*expected, *event.unwritten} - {file.path for file in entry.files}:
            facts.append(f"not restored: {formatting.names(kept)}")
        if plan and plan.as_checkpoint(event, before.files.git).git_changes:
            facts.append(f"git was moved too, to {(state.files.git.commit or 'no commit')[:12]}")
        item = {"kind": "changes", "move": True, "files": self._files(entry.files)}
        if entry.move == "revert":  # Unlike a rollback, it is on a branch, and can be undone.
            return item | {"label": f"Revert of {entry.reverted}", "text": "; ".join(facts[1:])}
        label = f"{entry.move.capitalize()} to #{entry.to}"
        return item | {"abandoned": False, "label": label, "text": "; ".join(facts)}

    def _files(self, files: Iterable[audit.File]) -> list[PageFile]:
        """Return the diffs of changed files. Like git, this leaves out folders."""
        return [self._file(file) for file in files if file.change.is_of_a_file]

    def _file(self, file: audit.File) -> PageFile:
        before, after = file.before, file.after
        action = "added" if before is None else "deleted" if after is None else "changed"
        shown = PageFile(formatting.name(file.path), action, file.by)
        try:
            patch = self._prepared.patch(file.change, self._blobs)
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
    return PageFile(formatting.name(path), "changed", "agent", note=WITHHELD)


def _tags(**conditions: object) -> list[str]:
    return [tag for tag, holds in conditions.items() if holds]


def _paths_to_restore(before: State, after: State) -> set[str]:
    """Return the files that differ between the two sides of a rollback, in the agent's changes."""
    reversed_, applied = way_between(before.files.applied, after.files.applied)
    changes = [change.reversed() for each in reversed_ for change in each.checkpoint.changes]
    changes += (change for each in applied for change in each.checkpoint.changes)
    first: dict[str, FileState | None] = {}
    last = {}
    for change in filter(lambda change: change.is_of_a_file, changes):
        first.setdefault(change.path, change.before)
        last[change.path] = change.after
    return {path for path in first if first[path] != last[path]}


def _model_change(old: Model, new: Model) -> Item:
    """Return a row that says what changed. A new model's limits and options follow from it."""
    is_switch = old.name != new.name
    names = ("name", "base_url", "wire", "effort") if is_switch else new.__struct_fields__
    values = ((name, getattr(old, name), getattr(new, name)) for name in names)
    changes = (
        f"{_MODEL_FIELDS.get(name, name.replace('_', ' '))}: {_shown(was)} → {_shown(now)}"
        for name, was, now in values
        if was != now and name != "usual_url"
    )
    label = "Model switched" if is_switch else "Model settings changed"
    return {"kind": "note", "label": label, "text": "; ".join(changes)}


def _shown(value: object) -> str:
    return value if value and isinstance(value, str) else msgspec.json.encode(value).decode()
