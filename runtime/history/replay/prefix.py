"""Check whether a request starts with the previous one, which a provider's cache requires."""

from bisect import bisect_left

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.state import State
from refold.events.values import Model
from refold.runtime.history.replay.diffs import diff_json
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.replay.requests import body_of, state_before
from refold.runtime.loop.render import Renderer


class Change(Struct, frozen=True):
    seq: int
    previous: int | None
    shared: int  # The length of the common prefix, in bytes.
    extends: bool
    reasons: tuple[str, ...]  # Why the request does not extend the previous one.
    diff: str


def change_from_previous(recording: Recording, request: ev.ModelRequested) -> Change:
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
