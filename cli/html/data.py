"""Collects the data about a session that is embedded in its page."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from refold.cli.html.items import Items
from refold.cli.html.prepared import Prepared, withheld_in
from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.events import VERSION
from refold.events import types as ev
from refold.events.chain import Chain
from refold.events.log.reader import DamagedLog, LogReader
from refold.events.log.request_splices import output_events
from refold.events.log.subagent_logs import Member, subagents
from refold.events.secrets.masking import Secrets
from refold.events.state import Applied, State
from refold.events.store.blobs import BlobStore
from refold.events.values import Image
from refold.events.views import audit
from refold.events.walk import values_in
from refold.runtime.history.origin import origins

History = Sequence[tuple[ev.Event, State]]
_AFTER_A_PAUSE = (ev.SessionResumed, ev.Forked, ev.Imported, ev.Salvaged, ev.Exported, ev.Purged)


def session_data(
    log: Path,
    blobs: BlobStore,
    keys_in: Callable[[State], Secrets],
    wait_for: Callable[[], Prepared] = Prepared,
) -> dict[str, Any]:
    """Return the data of a session, with each subagent's data in the same form under `tasks`."""
    data, keys = _log_data(log, blobs, keys_in, wait_for)
    data["tasks"] = [
        {
            "task": member.task,
            "role": member.role,
            "named": member.named,
            "seq": member.seq,
            "outcome": member.ends[-1].outcome if member.ends else "unfinished",
            "work": _subagent_data(member, blobs, keys),
        }
        for member in subagents(log)
    ]
    for task in data["tasks"]:
        if not task["work"]:
            data["summary"]["notices"].append(
                f"The log of task {task['task']} is missing or damaged."
            )
    return data


def _subagent_data(member: Member, blobs: BlobStore, keys: Secrets) -> dict[str, Any] | None:
    try:
        return _log_data(member.log, blobs, lambda state: keys)[0] if member.log else None
    except DamagedLog:
        return None


def _log_data(
    log: Path,
    blobs: BlobStore,
    keys_in: Callable[[State], Secrets],
    wait_for: Callable[[], Prepared] = Prepared,
) -> tuple[dict[str, Any], Secrets]:
    reader = LogReader(log)
    events, lines = [], []
    for event, line in reader.with_lines():
        events.append(event)
        if not isinstance(event, ev.ModelDelta):  # The reply holds their text.
            lines.append(msgspec.Raw(line.strip()))
    history = list(audit.walk(events, log))
    auditor = audit.Auditor()
    for event, state in history:
        auditor.add(event, state)
    entries = auditor.entries()
    keys = keys_in(history[-1][1])
    finished = (event.seq for event, _ in history if isinstance(event, ev.ToolFinished))
    data = {
        "id": history[-1][1].session,
        "summary": _summary(history, entries),
        "provenance": _provenance(history, reader),
        "events": lines,
        "pieces": {seq: [piece.seq for piece in output_events(events, seq)] for seq in finished},
        "images": {
            image.blob: blobs[image.blob]  # Bytes are encoded as base64, as in a request.
            # Images cannot be redacted, so a redacted page leaves them out.
            for event in (() if isinstance(events[-1], ev.Exported) else events)
            for image in values_in(event, Image)
            if image.blob in blobs
        },
        "writers": _writers(history, entries),
        "steps": [
            {"seq": e.answered, "usage": e.usage, "cost": e.cost, "abandoned": e.abandoned}
            for e in entries
            if isinstance(e, audit.AuditRequest) and e.answered
        ],
        **_states(history),
    }
    prepared = wait_for()  # As late as possible.
    data["items"] = list(Items(auditor, blobs, keys, withheld_in(events), prepared).of(history))
    data["history"] = prepared.history(events, entries, history[-1][1], blobs, keys)
    return data, keys


def _summary(history: History, entries: Sequence[audit.AuditEntry]) -> dict[str, Any]:
    state = history[-1][1]
    prompt = next((prompt.text for prompt in state.conversation.prompts), "")
    requests = [entry for entry in entries if isinstance(entry, audit.AuditRequest)]
    others = [
        audit.AuditRequest(
            model="", base_url="", usage=e.usage, cost=e.cost, answered=None if e.failed else e.at
        )
        for e, _ in history
        if isinstance(e, ev.TaskStepped)
    ]
    others += (
        audit.AuditRequest(model="", base_url="", cost=e.cost)
        for e, _ in history
        if isinstance(e, ev.ServiceCharged)
    )
    notices = [
        state.too_new and f"A newer refold wrote part of this log: {state.too_new}.",
        state.conversation.turn
        and "The last turn is unfinished: it was still running, or was cut off.",
        any(request.inherited for request in requests)
        and "This is a fork. Its figures include what it inherited.",
    ]
    return {
        "title": one_line(prompt.strip().partition("\n")[0], 120) or f"Session {state.session}",
        "project": formatting.name(PurePosixPath(state.workspace).name or "/"),
        "models": list(dict.fromkeys(request.model for request in requests)) or [state.model.name],
        "began": history[0][0].ts % (2**33 * 1000),
        "working_ms": _working_ms(history),
        "turns": len(state.conversation.prompts),
        "check": _check(history),
        "spent": audit.spent_on(requests + others),
        "notices": list(filter(None, notices)),
    }


def _working_ms(history: History) -> int:
    """Return the time spent inside turns, without any wait between a crash and the resume."""
    return sum(
        max(0, event.ts - earlier.ts)
        for (earlier, state), (event, _) in pairwise(history)
        if state.conversation.turn and not isinstance(event, _AFTER_A_PAUSE)
    )


def _check(history: History) -> dict[str, Any] | None:
    """Return the result of the check that `eval` or `compare` ran on this session."""
    check = next((event for event, _ in reversed(history) if isinstance(event, ev.Checked)), None)
    if check is None:
        return None
    ending = "ran out of time" if check.exit_code is None else f"exited with {check.exit_code}"
    return {
        "outcome": "passed" if check.exit_code == 0 else "failed",
        "subject": "",
        "reasons": [f"`{one_line(check.command, 200)}` {ending}"],
        "output": check.output.rstrip(),
    }


def _provenance(history: History, reader: LogReader) -> str:
    last, state = history[-1]
    is_redacted = isinstance(last, ev.Exported)
    head = last.old_head if isinstance(last, ev.Exported) else reader.chain.head
    # A purge or an earlier export has already masked what this copy would otherwise count.
    rewrites = [event for event, _ in history if isinstance(event, ev.Exported | ev.Purged)]
    redactions = formatting.counted(sum(each.redactions for each in rewrites), "redaction")
    withheld = formatting.counted(len({p for each in rewrites for p in each.withheld}), "file")
    redaction = f"{redactions}; {withheld} withheld."
    if not is_redacted:
        redaction = f"Not redacted now. Earlier: {redaction}" if rewrites else "Not redacted."
    return (
        f"Session {state.session}, rendered by refold {VERSION}. {redaction} The log's head: {head}"
    )


def _writers(history: History, entries: Iterable[audit.AuditEntry]) -> list[dict[str, Any]]:
    """Say who made each change to files, and for the agent's changes, after which prompt."""
    writers: dict[int, dict[str, Any]] = {
        file.seq: {"seq": file.seq, "by": file.by, "row": entry.seq}
        for entry in entries
        for file in entry.files
    }
    made_by = origins(history[-1][1])
    for event, state in history:
        if origin := made_by.get(event.seq):
            prompts = state.files.applied.last.prompts
            # A call that changed only withheld files is not among the entries' files.
            writers.setdefault(event.seq, {"seq": event.seq, "by": "agent", "row": origin.seq})
            writers[event.seq] |= {
                "turn": origin.turn,
                "prompt": prompts.last.seq if prompts else None,
                "model": origin.model,
                "subagent": origin.subagent,
            }
    return [writers[seq] for seq in sorted(writers)]


def _states(history: History) -> dict[str, Any]:
    """Return the state after each event. Shared values are listed once and referred to by index."""
    models: dict[str, int] = {}
    plans: dict[object, int] = {}
    applied_before: dict[int, int | None] = {}
    states = []
    for _, state in history:
        conversation, applied = state.conversation, state.files.applied
        if applied:
            applied_before[applied.last.checkpoint.seq] = _last_seq(applied.before)
        states.append(
            {
                "turn": len(conversation.prompts),
                "activity": _activity(state),
                "model": models.setdefault(formatting.model(state.model), len(models)),
                "plan": plans.setdefault(conversation.plan, len(plans)),
                "tokens": conversation.tokens,
                "window": state.window,
                "items": len(conversation.history),
                "spent": state.spent,
                "request": conversation.request and conversation.request.seq,
                "applied": _last_seq(applied),
            }
        )
    return {
        "states": states,
        "models": list(models),
        "plans": list(plans),
        "applied_before": applied_before,
    }


def _activity(state: State) -> str:
    if state.conversation.running:
        return "a call is running"
    return "working" if state.conversation.turn else "idle"


def _last_seq(applied: Chain[Applied]) -> int | None:
    return applied.last.checkpoint.seq if applied else None
