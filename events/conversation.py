"""The reducer's other half: what an event does to the conversation of the current branch."""

import msgspec
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.chain import Chain
from refold.events.errors import IllegalEvent
from refold.events.history import Item, Printed, Result, Step, Summary, estimate_tokens, weight
from refold.events.state import Conversation, Running, State, Turn
from refold.events.team import delegate

_JOB_GONE = "Background job {} is gone: it ended when refold did. Start it again if you need it."


def converse(state: State, event: ev.Event) -> Conversation:
    talk = state.conversation
    turn = talk.turn or Turn()
    match event:
        case ev.ModelRequested():
            _between_steps(talk)
            return replace(talk, request=event)
        case ev.ModelReplied() if turn.compaction:
            return replace(talk, turn=replace(turn, answer=event))
        case ev.ModelReplied():
            return _reply(state, event, turn)
        case ev.ToolStarted():
            waiting = talk.unstarted
            if not waiting or waiting[0].id != event.call_id:
                raise IllegalEvent(f"{event.call_id!r} is not the next call to start")
            return replace(talk, started=(*talk.started, Running(event)))
        case ev.ToolFinished():
            step = open_step(talk, event.call_id)
            printed = talk.running.printed if talk.running else Printed()
            result = Result(event, printed.then(event.output))
            tokens = talk.tokens + result.tokens
            talk = replace(talk, started=talk.started[1:], tokens=tokens)
            return _advance(talk, replace(step, results=(*step.results, result)))
        case ev.ToolOutput():
            printed = running_call(talk).printed.then(event.text)
            if event.stored:
                printed = printed.skipping(event.stored.size)
            return _progress(talk, printed=printed)
        case ev.PatchStarted():
            return _progress(talk, patch=event, patch_applied=False)
        case ev.PatchApplied():
            return _progress(talk, patch_applied=True)
        case ev.Checkpoint(cause="exact") if talk.running:
            return _progress(talk, patch=None)
        case ev.JobEnded(with_refold=True):
            return with_note(talk, _JOB_GONE.format(event.job))
        case ev.PlanUpdated():
            return replace(talk, plan=event.steps)
        case ev.TasksPlanned() | ev.TaskStarted() | ev.TaskStepped() | ev.TaskFinished():
            return replace(talk, team=delegate(talk.team, event))
        # A request that the user cut off is logged for its cost, and is no failure to retry.
        case ev.ModelFailed() if event.kind != "interrupted":
            return replace(talk, turn=replace(turn, failures=(*turn.failures, event)))
        case ev.InputQueued():
            return replace(talk, queued=(*talk.queued, event))
        case ev.InputWithdrawn():
            return replace(talk, queued=tuple(q for q in talk.queued if q.seq != event.queued))
        case ev.UserMessage():
            if talk.turn is None:
                talk = replace(talk, prompts=talk.prompts.then(event), marks=talk.marks.then(event))
            queued = tuple(waiting for waiting in talk.queued if waiting.seq != event.queued)
            return _say(replace(talk, queued=queued, turn=Turn()), event)
        case ev.ContextAdded(standing=True):
            return _say(replace(talk, told={**talk.told, event.topic: event}), event)
        case ev.ContextAdded(wants_reply=True):
            return _say(replace(talk, turn=replace(turn, answer=None)), event)
        case ev.ContextAdded():
            untold = tuple(note for note in talk.untold if note != event.text)
            return _say(replace(talk, untold=untold), event)
        case ev.CompactionStarted():
            _between_steps(talk)
            return replace(talk, turn=Turn(compaction=event, compactions=turn.compactions))
        case ev.Compacted():
            return _recount(state, _compact(talk, event, turn))
        case ev.Excluded():
            target = {event.target}
            excluded = talk.excluded - target if event.restored else talk.excluded | target
            changed = replace(talk, excluded=excluded, marks=talk.marks.then(event))
            return _recount(state, changed)
        # The other program's count of tokens was with its own prompt and tools.
        case ev.Imported() if event.origin != "refold":
            return _recount(state, talk)
        case ev.SessionResumed():
            return cut_short(talk, "crashed") if turn.cut_short is None else talk
        case ev.TurnInterrupted():
            return cut_short(talk, "failed" if event.why else "interrupted", event.why)
        case ev.TurnEnded():
            _between_steps(talk)
            return replace(talk, turn=None)
    return talk


def cut_short(talk: Conversation, reason: ev.Ending, why: str = "") -> Conversation:
    return replace(talk, turn=replace(talk.turn, cut_short=reason, why=why)) if talk.turn else talk


def with_note(talk: Conversation, note: str) -> Conversation:
    return replace(talk, untold=(*talk.untold, note)) if note else talk


def fixed_tokens(state: State) -> int:
    return estimate_tokens(state.instructions + msgspec.json.encode(state.tools).decode())


def _reply(state: State, event: ev.ModelReplied, turn: Turn) -> Conversation:
    talk, step = state.conversation, Step(event, state.model)
    _between_steps(talk)
    reported = event.usage.input + event.usage.output
    tokens = reported or talk.tokens + weight(step)  # Some servers report no usage.
    turn = Turn(
        answer=None if event.calls else event,
        compactions=turn.compactions if state.is_crowded(tokens) else (),
    )
    return _advance(replace(talk, turn=turn, tokens=tokens), step)


def _compact(talk: Conversation, event: ev.Compacted, turn: Turn) -> Conversation:
    started = turn.compaction
    if started is None:
        raise IllegalEvent("no compaction was started")
    keep = set(started.keep)
    replaced = tuple(item for item in talk.history if item.seq not in keep)
    history = Chain[Item]().then(Summary(event.seq, event.summary, replaced))
    return replace(
        talk,
        history=history.extended(item for item in talk.history if item.seq in keep),
        marks=talk.marks.then(started) if started.trigger == "manual" else talk.marks,
        turn=Turn(compactions=(*turn.compactions, started)),
    )


def _recount(state: State, talk: Conversation) -> Conversation:
    """The provider's last count was of another context, so all of it is an estimate again."""
    return replace(talk, tokens=fixed_tokens(state) + sum(map(weight, talk.context)))


def _say(talk: Conversation, message: ev.UserMessage | ev.ContextAdded) -> Conversation:
    _between_steps(talk)
    return replace(talk, history=talk.history.then(message), tokens=talk.tokens + weight(message))


def _advance(talk: Conversation, step: Step) -> Conversation:
    """A step enters the history once each of its calls has a result."""
    if step.open_calls:
        return replace(talk, step=step)
    return replace(talk, step=None, history=talk.history.then(step))


def _progress(talk: Conversation, **changes: object) -> Conversation:
    return replace(talk, started=(replace(running_call(talk), **changes), *talk.started[1:]))


def _between_steps(talk: Conversation) -> None:
    if talk.step:
        raise IllegalEvent(f"call {talk.step.open_calls[0].id!r} has no result yet")


def open_step(talk: Conversation, call_id: str) -> Step:
    # Providers reject a call with two results, so a late duplicate must not get in.
    if talk.step is None or talk.step.open_calls[0].id != call_id:
        raise IllegalEvent(f"{call_id!r} is not the next open call")
    return talk.step


def running_call(talk: Conversation) -> Running:
    if talk.running is None:
        raise IllegalEvent("no call is running")
    return talk.running
