"""Rebuild a recording's requests, compare consecutive ones, or render them for another model."""

from bisect import bisect_left
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError, UsageError
from refold.events.log.request_splices import rebuild
from refold.events.state import State
from refold.events.values import Model
from refold.events.views.timeline import point_named
from refold.runtime.config.settings import Settings
from refold.runtime.history.replay.diffs import diff_json
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.replay.report import RerenderedRequest
from refold.runtime.loop.render import Renderer, Request, render
from refold.runtime.providers.catalog import ModelChoice, choose


class Rerenderer:
    """Renders each request as an extension of the previous rendered one, not the logged one.

    Otherwise every request that differs from the log would be encoded again from its start.
    """

    def __init__(self, recording: Recording) -> None:
        self._renderer = Renderer(recording.blobs)
        self._last: ev.ModelRequested | None = None

    def request(self, state: State) -> Request:
        conversation = replace(state.conversation, request=self._last)
        request = self._renderer.request(replace(state, conversation=conversation))
        self._last = request.event
        return request


def translated(
    recording: Recording, choice: ModelChoice, settings: Settings
) -> Iterator[RerenderedRequest]:
    """Render every request for another model."""
    renderer = Rerenderer(recording)
    for state, event, _ in recording.steps():
        if isinstance(event, ev.ModelRequested):
            state = with_model(state, choice, settings)
            made = renderer.request(state).event
            yield RerenderedRequest(
                seq=event.seq,
                model=state.model.name,
                wire=state.model.wire,
                size=made.size,
                sha256=made.sha256,
                extends=made.base is not None,
                fits=state.conversation.tokens < state.window,
            )


def with_model(state: State, choice: ModelChoice, settings: Settings) -> State:
    model = choose(choice, state.model, settings)
    return state if model == state.model else replace(state, model=model, window=model.window)


def request_at(recording: Recording, point: str | None) -> ev.ModelRequested:
    """Return the request numbered `point`, the first after a named point, or the last."""
    requests = recording.requests
    if not requests:
        converted = any(gap.reason == "converted" for gap in recording.gaps)
        why = "another agent's log does not keep them" if converted else "none was sent"
        raise RefoldError(f"this session has no requests: {why}")
    if point is None:
        return requests[-1]
    seq = point_named(point, recording.last_state(), len(recording.events))
    earlier = [request for request in requests if request.seq < seq]
    later = requests[len(earlier) :]
    if point.strip().isdigit():
        found = [request for request in later[:1] if request.seq == seq]
    else:
        found = later[:1] if not recording.in_gap(seq + 1) else []
    if not found:
        nearest = " or ".join(f"--at {request.seq}" for request in (*earlier[-1:], *later[:1]))
        raise UsageError(f"no request was logged at {point.strip()}. The nearest: {nearest}")
    return found[0]


def state_before(recording: Recording, request: ev.ModelRequested) -> State:
    return next(state for state, event, _ in recording.steps() if event is request)


def body_of(recording: Recording, request: ev.ModelRequested) -> bytes:
    """Return the exact bytes that were sent."""
    try:
        return rebuild(recording.events, request, recording.blobs)
    except RefoldError:
        # Salvage may have lost the request that this one was spliced onto.
        state = state_before(recording, request)
        if Renderer(recording.blobs).request(state).event.sha256 != request.sha256:
            raise
        return render(state, recording.blobs)


class Change(Struct, frozen=True):
    seq: int
    previous: int | None
    shared: int  # The length of the common prefix, in bytes.
    extends: bool
    reasons: tuple[str, ...]  # Why the request does not extend the previous one.
    diff: str


def change_from_previous(recording: Recording, request: ev.ModelRequested) -> Change:
    """Compare a request with the previous one. A cache needs it to extend that one."""
    body = body_of(recording, request)
    previous = next((r for r in reversed(recording.requests) if r.seq < request.seq), None)
    if previous is None:
        diff = diff_json(b"", body, "nothing", f"request {request.seq}")
        return Change(request.seq, None, 0, False, ("it is the session's first request",), diff)
    before = body_of(recording, previous)
    shared = bisect_left(
        range(len(body)), True, key=lambda at: not before.startswith(body[: at + 1])
    )
    # The tail holds what varies from one request to the next, and is never part of the prefix.
    extends = shared >= len(before) - len(previous.tail.encode())
    reasons = () if extends else tuple(_reasons(recording, previous, request))
    diff = diff_json(before, body, f"request {previous.seq}", f"request {request.seq}")
    return Change(request.seq, previous.seq, shared, extends, reasons, diff)


def _reasons(
    recording: Recording, previous: ev.ModelRequested, request: ev.ModelRequested
) -> list[str]:
    old, new = state_before(recording, previous), state_before(recording, request)
    between = recording.events[previous.seq : request.seq - 1]
    causes = [
        f"at event {e.seq}, {cause}" for e in between if (cause := _cause(recording, e, old, new))
    ]
    if causes:
        return causes
    if any(turn and turn.compaction for turn in (old.conversation.turn, new.conversation.turn)):
        return ["the history was shortened to fit in a request for a summary"]
    if previous.redacted or request.redacted:
        return ["text in it was redacted afterwards"]
    return ["no event explains it, so the way that refold renders requests changed"]


def _cause(recording: Recording, event: ev.Event, old: State, new: State) -> str:
    """Describe how `event` broke the prefix. Return an empty string if it had no net effect."""
    then, now = old.conversation, new.conversation
    match event:
        case ev.ModelSwitched(model=model) if _renders_differently(recording, old, new.model):
            return f"the model became {model.name} ({model.wire}, effort {model.effort})"
        case ev.ToolsChanged() if old.tools != new.tools:
            return "the tools changed"
        case ev.Compacted():
            return "a summary replaced the older history"
        case ev.RolledBack() if event.scope != "files" and (
            now.history.since(then.history) is None or now.excluded != then.excluded
        ):
            return f"{event.move} moved the conversation to event {event.to}"
        case ev.Excluded() if event.target in now.excluded ^ then.excluded:
            return f"event {event.target} was {'put back' if event.restored else 'excluded'}"
        case ev.Salvaged():
            return "the log was salvaged"
    return ""


def _renders_differently(recording: Recording, state: State, model: Model) -> bool:
    def prefix(state: State) -> list[bytes]:
        return Renderer(recording.blobs).request(state).chunks[:-1]

    return prefix(state) != prefix(replace(state, model=model))
