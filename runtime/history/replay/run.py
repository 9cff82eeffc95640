"""Replay a log or an export: compare each decision and request with the current code's.

The state always follows the recording, so one difference never causes another.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import anyio
import msgspec
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log.reader import DamagedLog, LogReader
from refold.events.log.request_splices import rebuild
from refold.events.log.subagent_logs import Member, lead_of, subagents
from refold.events.log.verify import recorded_heads
from refold.events.state import Running, State
from refold.events.store.home import Home
from refold.runtime.config.settings import load
from refold.runtime.history.archive import opened
from refold.runtime.history.log import workspace_of
from refold.runtime.history.replay.diffs import diff_json
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.replay.report import OnCall, ReplayReport
from refold.runtime.history.replay.requests import Rerenderer, translated
from refold.runtime.loop.decide import (
    CallModel,
    Effect,
    Record,
    Recover,
    RunTool,
    decide,
)
from refold.runtime.loop.render import Request
from refold.runtime.providers.catalog import ModelChoice

_WORDS = {"message", "note", "instruction", "summary"}  # Fields that only hold wording.
_GAPS = {
    "converted": "came from another agent, whose log has no requests or decisions of refold's",
    "damaged": "were salvaged from a damaged log",
}


def replay(
    source: Path,
    home: Home,
    current: Path,
    *,
    execute: bool = False,
    links: Sequence[str] = (),
    choice: ModelChoice | None = None,
    on_call: OnCall = lambda seq, command: None,
) -> ReplayReport:
    """Replay a session and its subagents. `links` come from its workspace, or from `current`."""
    with opened(source, home) as (path, blobs):
        settings, workspace = load(home.folder, os.environ), current
        if execute and home.keeps(path):
            workspace = workspace_of(LogReader(lead_of(path)).state(), current)

        def replay_one(log: Path, on_call: OnCall) -> ReplayReport:
            recording = Recording(log, blobs)
            translations = list(translated(recording, choice, settings)) if choice else []
            report = compare(recording)
            report.translations = translations
            if execute:
                from refold.runtime.history.replay.rerun import rerun

                anyio.run(rerun, recording, blobs, report, home, workspace, links, on_call)
            return report

        report = replay_one(path, on_call)
        for member in subagents(path):
            own = _of_subagent(member, replay_one, on_call)
            report.include(own, member.task, member.session)
        return report


def _of_subagent(
    member: Member, replay_one: Callable[[Path, OnCall], ReplayReport], on_call: OnCall
) -> ReplayReport:
    report, problem = ReplayReport(), "it is missing"
    try:
        if member.log:
            report = replay_one(member.log, lambda seq, cmd: on_call(seq, f"[{member.task}] {cmd}"))
            problem = "it was truncated or rewritten" if recorded_heads(member) == "lost" else ""
    except DamagedLog as damage:
        problem = f"it is damaged at line {damage.line}: {damage.fault}"
    if problem:
        report.add("log", 0, problem)
    return report


def compare(recording: Recording) -> ReplayReport:
    """Report where `decide` and the renderer differ from the recording."""
    report, renderer = ReplayReport(), Rerenderer(recording)
    for gap in recording.gaps:
        report.notes.append(
            f"Nothing to compare in events {gap.first} to {gap.last}: they {_GAPS[gap.reason]}."
        )
    for state, event, _ in recording.steps():
        if recording.in_gap(event.seq) or not _was_decided(state, event):
            continue
        effect = decide(state)
        if not _matches(event, effect):
            _add_decision(report, event, effect)
        elif isinstance(event, ev.ModelRequested):
            request = renderer.request(state)
            if request.event.sha256 != event.sha256:
                diff = partial(_request_diff, recording, event, request)
                report.add("wording", event.seq, "the same request is worded differently", diff)
            report.requests += 1
        report.decisions += 1
    return report


def _was_decided(state: State, event: ev.Event) -> bool:
    """Return whether the loop chose this event, rather than a user, provider or command."""
    conversation = state.conversation
    match event:
        case ev.UserMessage():
            return event.queued is not None and conversation.turn is not None
        case ev.CompactionStarted():
            return event.trigger != "manual"
        case ev.ToolFinished():
            return conversation.running is None or event.outcome in ("not_run", "unknown")
    return isinstance(
        event,
        ev.ModelRequested
        | ev.ToolStarted
        | ev.Compacted
        | ev.TurnEnded
        | ev.RolledBack
        | ev.RollbackFailed,
    )


def _matches(event: ev.Event, effect: Effect | None) -> bool:
    match effect, event:
        case Record(wanted), _:
            return _content(wanted) == _content(event)
        case RunTool(call), ev.ToolStarted():
            return call.id == event.call_id
        case RunTool(call), ev.ToolFinished():  # It was refused before it could start.
            return call.id == event.call_id and event.outcome != "not_run"
        case Recover(Running()), ev.ToolFinished():
            return event.outcome == "unknown"
        case CallModel(), ev.ModelRequested():
            return True
        case Recover(ev.RollbackStarted()), ev.RolledBack() | ev.RollbackFailed():
            return True
    return False


def _add_decision(report: ReplayReport, event: ev.Event, effect: Effect | None) -> None:
    if not (isinstance(effect, Record) and type(effect.event) is type(event)):
        summary = f"today refold would {intent(effect)}, but the recording has {_named(event)}"
        report.add("decision", event.seq, summary)
        return
    recorded, today = _content(event), _content(effect.event)
    changed = sorted(name for name in recorded | today if recorded.get(name) != today.get(name))
    report.add(
        "wording" if _WORDS.issuperset(changed) else "decision",
        event.seq,
        f"today's {ev.type_of(event)} has another {' and '.join(changed)}",
        lambda: diff_json(msgspec.json.encode(recorded), msgspec.json.encode(today)),
    )


def _content(event: ev.Event) -> dict[str, object]:
    return dict(msgspec.to_builtins(replace(event, seq=0, ts=0)))


def intent(effect: Effect | None) -> str:
    match effect:
        case None:
            return "wait for the user"
        case CallModel():
            return "ask the model"
        case RunTool(call):
            return f"run {call.name} ({call.id})"
        case Recover(Running()):
            return "find out what a call that was cut off had done"
        case Recover(ev.HookStarted()):
            return "find out what a hook that was cut off had done"
        case Recover(ev.RollbackStarted()):
            return "finish the rollback"
        case Recover():
            return "finish the adoption"
        case Record(event):
            return f"log {_named(event)}"


def _named(event: ev.Event) -> str:
    details = (getattr(event, name, "") for name in ("reason", "outcome", "trigger", "tool"))
    return ev.type_of(event) + "".join(f" ({detail})" for detail in details if detail)


def _request_diff(recording: Recording, recorded: ev.ModelRequested, today: Request) -> str:
    try:
        return diff_json(
            rebuild(recording.events, recorded, recording.blobs), b"".join(today.chunks)
        )
    except RefoldError as error:
        return f"No diff, since {error}.\n"
