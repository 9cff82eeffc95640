"""Rebuild a recording's requests as they were sent, or render them for another model."""

from collections.abc import Iterator

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError, UsageError
from refold.events.log.request_splices import rebuild
from refold.events.state import State
from refold.events.views.timeline import point_named
from refold.runtime.config.settings import Settings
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
