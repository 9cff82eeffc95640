"""`reduce(state, event)`: the only place where state changes. No clock, disk or randomness."""

from typing import assert_never

import msgspec
from msgspec.structs import replace

from refold.events import FORMAT
from refold.events import types as ev
from refold.events.errors import IllegalEvent
from refold.events.history import Printed, Result, Step, estimate_tokens
from refold.events.state import Budget, Conversation, Running, Spent, State, Turn


def reduce(state: State | None, event: ev.Event) -> State:
    if state is None:
        return _start(event)
    match event:
        case ev.ModelDelta() | ev.EventLost():
            return state  # A reply counts only once it is whole.
        case ev.SessionStarted():
            raise IllegalEvent("the session has already started")
        case ev.SessionResumed():
            state = replace(state, workspace=event.workspace, too_new=_too_new(event, state))
        case ev.Salvaged():
            return replace(state, session=event.session)
        case ev.Unknown():
            return replace(state, too_new=f"line {event.seq} is an unknown {event.name!r} event")
        case ev.ModelSwitched():
            return replace(state, model=event.model)
        case ev.BudgetSet():
            return replace(state, budget=_budget(state, event))
        case ev.ModelReplied() | ev.ModelFailed():
            state = replace(state, spent=_spend(state.spent, event))
    return replace(state, conversation=_converse(state, event))


ConversationEvent = (
    ev.SessionResumed
    | ev.InputQueued
    | ev.UserMessage
    | ev.ContextAdded
    | ev.ModelRequested
    | ev.ModelReplied
    | ev.ModelFailed
    | ev.ToolStarted
    | ev.ToolOutput
    | ev.PatchStarted
    | ev.PatchApplied
    | ev.PlanUpdated
    | ev.ToolFinished
    | ev.TurnInterrupted
    | ev.TurnEnded
)


def _converse(state: State, event: ConversationEvent) -> Conversation:
    talk = state.conversation
    match event:
        case ev.ModelRequested():
            _between_steps(talk)
            return replace(talk, request=event)
        case ev.ModelReplied():
            _between_steps(talk)
            # Some servers report no usage.
            tokens = event.usage.input + event.usage.output or talk.tokens + _weigh(event)
            turn = Turn(answer=None if event.calls else event)
            return _advance(replace(talk, turn=turn, tokens=tokens), Step(event, state.model))
        case ev.ToolStarted():
            _open_step(talk, event.call_id)
            if talk.running:
                raise IllegalEvent(f"call {event.call_id!r} has already started")
            return replace(talk, running=Running(event))
        case ev.ToolFinished():
            step = _open_step(talk, event.call_id)
            printed = talk.running.printed if talk.running else Printed()
            result = Result(event, printed.then(event.output))
            talk = replace(talk, running=None, tokens=talk.tokens + estimate_tokens(result.text))
            return _advance(talk, replace(step, results=(*step.results, result)))
        case ev.ToolOutput():
            running = _running(talk)
            printed = running.printed.then(event.text)
            if event.stored:
                printed = printed.skipping(event.stored.size)
            return replace(talk, running=replace(running, printed=printed))
        case ev.PatchStarted():
            return replace(talk, running=replace(_running(talk), patch=event))
        case ev.PatchApplied():
            return replace(talk, running=replace(_running(talk), patch=None))
        case ev.PlanUpdated():
            return replace(talk, plan=event.steps)
        case ev.ModelFailed():
            turn = talk.turn or Turn()
            return replace(talk, turn=replace(turn, failures=(*turn.failures, event)))
        case ev.InputQueued():
            return replace(talk, queued=(*talk.queued, event))
        case ev.UserMessage():
            queued = tuple(waiting for waiting in talk.queued if waiting.seq != event.queued)
            prompts = talk.prompts if talk.turn else talk.prompts.then(event)
            return _say(replace(talk, queued=queued, prompts=prompts, turn=Turn()), event)
        case ev.ContextAdded(topic="workspace"):
            return _say(replace(talk, workspace=state.workspace), event)
        case ev.ContextAdded():
            return _say(talk, event)
        case ev.SessionResumed():
            return _cut_short(talk, "crashed")
        case ev.TurnInterrupted():
            return _cut_short(talk, "interrupted")
        case ev.TurnEnded():
            _between_steps(talk)
            return replace(talk, turn=None)
        case _:
            assert_never(event)


def _start(event: ev.Event) -> State:
    if not isinstance(event, ev.SessionStarted):
        raise IllegalEvent("a log begins with session_started")
    tokens = estimate_tokens(event.instructions) + _weigh(event.tools)
    state = State(
        session=event.session,
        workspace=event.workspace,
        model=event.model,
        instructions=event.instructions,
        tools=event.tools,
        conversation=Conversation(event.workspace, tokens=tokens),
    )
    return replace(state, too_new=_too_new(event, state))


def _too_new(event: ev.SessionStarted | ev.SessionResumed, state: State) -> str | None:
    if event.format > FORMAT:
        return f"refold {event.version} wrote it in format {event.format}"
    return state.too_new


def _budget(state: State, event: ev.BudgetSet) -> Budget:
    spent, budget = state.spent, state.budget
    return Budget(
        steps=budget.steps if event.max_steps is None else spent.steps + event.max_steps,
        cost=budget.cost if event.max_cost is None else spent.cost + event.max_cost,
    )


def _spend(spent: Spent, event: ev.ModelReplied | ev.ModelFailed) -> Spent:
    return Spent(
        steps=spent.steps + isinstance(event, ev.ModelReplied),
        usage=spent.usage + event.usage,
        cost=spent.cost + (event.cost or 0.0),
        unpriced=spent.unpriced + (event.cost is None),
    )


def _weigh(value: object) -> int:
    return estimate_tokens(msgspec.json.encode(value).decode())


def _say(talk: Conversation, message: ev.UserMessage | ev.ContextAdded) -> Conversation:
    _between_steps(talk)
    tokens = talk.tokens + estimate_tokens(message.text)
    return replace(talk, history=talk.history.then(message), tokens=tokens)


def _advance(talk: Conversation, step: Step) -> Conversation:
    if step.open_calls:
        return replace(talk, step=step)
    return replace(talk, step=None, history=talk.history.then(step))


def _cut_short(talk: Conversation, reason: ev.Ending) -> Conversation:
    if talk.turn is None or talk.turn.cut_short:
        return talk
    return replace(talk, turn=replace(talk.turn, cut_short=reason))


def _between_steps(talk: Conversation) -> None:
    if talk.step:
        raise IllegalEvent(f"call {talk.step.open_calls[0].id!r} has no result yet")


def _open_step(talk: Conversation, call_id: str) -> Step:
    # Providers reject a call with two results, so a late duplicate must not get in.
    if talk.step is None or talk.step.open_calls[0].id != call_id:
        raise IllegalEvent(f"{call_id!r} is not the next open call")
    return talk.step


def _running(talk: Conversation) -> Running:
    if talk.running is None:
        raise IllegalEvent("no call is running")
    return talk.running
