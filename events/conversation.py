"""Applies an event to the conversation of the current branch. This is half of the reducer."""

import msgspec
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.chain import Chain
from refold.events.errors import IllegalEvent
from refold.events.history import Item, Printed, Step, Summary, ToolResult, estimate_tokens, weight
from refold.events.state import Conversation, Running, State, TurnState
from refold.events.team import delegate
from refold.events.values import Shell, ToolCall

_JOB_GONE = "Background job {} is gone: it ended when refold did. Start it again if you need it."


def reduce_branch(state: State, event: ev.Event) -> Conversation:
    conversation = state.conversation
    turn = conversation.turn or TurnState()
    match event:
        case ev.ModelRequested():
            _between_steps(conversation)
            return replace(conversation, request=event)
        case ev.ModelReplied() if turn.compaction:
            return replace(conversation, turn=replace(turn, answer=event))
        case ev.ModelReplied():
            return _reply(state, event, turn)
        case ev.ToolStarted():
            waiting = conversation.unstarted
            if not waiting or waiting[0].id != event.call_id:
                raise IllegalEvent(f"{event.call_id!r} is not the next call to start")
            return replace(conversation, started=(*conversation.started, Running(event)))
        case ev.ToolFinished():
            step = open_step(conversation, event.call_id)
            printed = conversation.running.printed if conversation.running else Printed()
            printed = printed.then(event.output)
            result = ToolResult(event, printed.clipped(event.limit) if event.limit > 1 else printed)
            tokens = conversation.tokens + result.tokens
            conversation = replace(conversation, started=conversation.started[1:], tokens=tokens)
            return _advance(conversation, replace(step, results=(*step.results, result)))
        case ev.ToolOutput():
            printed = running_call(conversation).printed.then(event.text)
            if event.stored:
                printed = printed.skipping(event.stored.size)
            return _progress(conversation, printed=printed)
        case ev.CallUnderstood():
            return _understand(conversation, event)
        case ev.ShellChanged():
            return replace(conversation, shell=event.shell)
        case ev.PatchStarted():
            return _progress(conversation, patch=event, patch_applied=False)
        case ev.PatchApplied():
            return _progress(conversation, patch_applied=True)
        case ev.Checkpoint(cause="exact") if conversation.running:
            return _progress(conversation, patch=None)
        case ev.JobEnded(with_refold=True):
            return with_note(conversation, _JOB_GONE.format(event.job))
        case ev.PlanUpdated():
            return replace(conversation, plan=event.steps)
        case ev.TasksPlanned() | ev.TaskStarted() | ev.TaskStepped() | ev.TaskFinished():
            return replace(conversation, team=delegate(conversation.team, event))
        # An interrupted request is logged only for its cost, so it is not retried.
        case ev.ModelFailed() if event.kind != "interrupted":
            return replace(conversation, turn=replace(turn, failures=(*turn.failures, event)))
        case ev.InputQueued():
            return replace(conversation, queued=(*conversation.queued, event))
        case ev.InputWithdrawn():
            return replace(
                conversation, queued=tuple(q for q in conversation.queued if q.seq != event.queued)
            )
        case ev.UserMessage():
            if conversation.turn is None:
                conversation = replace(
                    conversation,
                    prompts=conversation.prompts.then(event),
                    undo_points=conversation.undo_points.then(event),
                )
            queued = tuple(
                waiting for waiting in conversation.queued if waiting.seq != event.queued
            )
            return _say(replace(conversation, queued=queued, turn=TurnState()), event)
        case ev.ContextAdded(standing=True):
            return _say(
                replace(
                    conversation, standing_notes={**conversation.standing_notes, event.topic: event}
                ),
                event,
            )
        case ev.ContextAdded(wants_reply=True):
            return _say(replace(conversation, turn=replace(turn, answer=None)), event)
        case ev.ContextAdded():
            pending_notes = tuple(note for note in conversation.pending_notes if note != event.text)
            return _say(replace(conversation, pending_notes=pending_notes), event)
        case ev.CompactionStarted():
            _between_steps(conversation)
            return replace(
                conversation, turn=TurnState(compaction=event, compactions=turn.compactions)
            )
        case ev.Compacted():
            return _recount(state, _compact(conversation, event, turn))
        case ev.Excluded():
            target = {event.target}
            excluded = (
                conversation.excluded - target if event.restored else conversation.excluded | target
            )
            changed = replace(
                conversation, excluded=excluded, undo_points=conversation.undo_points.then(event)
            )
            return _recount(state, changed)
        # Someone else's folder and variables must not apply to this user's commands.
        case ev.Imported(origin="refold") | ev.Forked(trusted=False) | ev.Salvaged(trusted=False):
            return replace(conversation, shell=Shell())
        # The other program counted tokens with its own prompt and tools, so count again.
        case ev.Imported() if event.origin != "refold":
            return _recount(state, conversation)
        case ev.SessionResumed():
            return cut_short(conversation, "crashed") if turn.cut_short is None else conversation
        case ev.TurnInterrupted():
            return cut_short(conversation, "failed" if event.why else "interrupted", event.why)
        case ev.TurnEnded():
            _between_steps(conversation)
            return replace(conversation, turn=None)
    return conversation


def cut_short(conversation: Conversation, reason: ev.Ending, why: str = "") -> Conversation:
    return (
        replace(conversation, turn=replace(conversation.turn, cut_short=reason, why=why))
        if conversation.turn
        else conversation
    )


def with_note(conversation: Conversation, note: str) -> Conversation:
    return (
        replace(conversation, pending_notes=(*conversation.pending_notes, note))
        if note
        else conversation
    )


def fixed_tokens(state: State) -> int:
    return estimate_tokens(state.instructions + msgspec.json.encode(state.tools).decode())


def _reply(state: State, event: ev.ModelReplied, turn: TurnState) -> Conversation:
    conversation, step = state.conversation, Step(event, state.model)
    _between_steps(conversation)
    reported = event.usage.input + event.usage.output
    tokens = reported or conversation.tokens + weight(step)  # Some servers report no usage.
    turn = TurnState(
        answer=None if event.calls else event,
        compactions=turn.compactions if state.needs_compaction(tokens) else (),
    )
    return _advance(replace(conversation, turn=turn, tokens=tokens), step)


def _understand(conversation: Conversation, event: ev.CallUnderstood) -> Conversation:
    step = conversation.step
    call = next((each for each in conversation.unstarted if each.id == event.call_id), None)
    if not (step and call):
        raise IllegalEvent(f"{event.call_id!r} is not waiting to start")
    meant = ToolCall(call.id, event.tool, event.arguments)
    calls = tuple(meant if each is call else each for each in step.calls)
    return replace(conversation, step=replace(step, understood=calls))


def _compact(conversation: Conversation, event: ev.Compacted, turn: TurnState) -> Conversation:
    started = turn.compaction
    if started is None:
        raise IllegalEvent("no compaction was started")
    keep = set(started.keep)
    replaced = tuple(item for item in conversation.history if item.seq not in keep)
    history = Chain[Item]().then(Summary(event.seq, event.summary, replaced))
    return replace(
        conversation,
        history=history.extended(item for item in conversation.history if item.seq in keep),
        undo_points=conversation.undo_points.then(started)
        if started.trigger == "manual"
        else conversation.undo_points,
        turn=TurnState(compactions=(*turn.compactions, started)),
    )


def _recount(state: State, conversation: Conversation) -> Conversation:
    """Estimate the tokens again, because the provider's last count was of another context."""
    return replace(
        conversation, tokens=fixed_tokens(state) + sum(map(weight, conversation.context))
    )


def _say(conversation: Conversation, message: ev.UserMessage | ev.ContextAdded) -> Conversation:
    _between_steps(conversation)
    return replace(
        conversation,
        history=conversation.history.then(message),
        tokens=conversation.tokens + weight(message),
    )


def _advance(conversation: Conversation, step: Step) -> Conversation:
    """Move the step into the history once each of its calls has a result."""
    if step.open_calls:
        return replace(conversation, step=step)
    return replace(conversation, step=None, history=conversation.history.then(step))


def _progress(conversation: Conversation, **changes: object) -> Conversation:
    return replace(
        conversation,
        started=(replace(running_call(conversation), **changes), *conversation.started[1:]),
    )


def _between_steps(conversation: Conversation) -> None:
    if conversation.step:
        raise IllegalEvent(f"call {conversation.step.open_calls[0].id!r} has no result yet")


def open_step(conversation: Conversation, call_id: str) -> Step:
    # Providers reject a call with two results, so a late duplicate is refused.
    if conversation.step is None or conversation.step.open_calls[0].id != call_id:
        raise IllegalEvent(f"{call_id!r} is not the next open call")
    return conversation.step


def running_call(conversation: Conversation) -> Running:
    if conversation.running is None:
        raise IllegalEvent("no call is running")
    return conversation.running
