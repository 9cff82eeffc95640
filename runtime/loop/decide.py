"""Decide what must happen next. This is pure, so a replay decides as the live run did."""

from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import Command, RefoldError
from refold.events.state import Conversation, Running, State, TurnState
from refold.events.values import ToolCall
from refold.runtime.loop import compaction, repetition
from refold.runtime.loop.retries import retry_wait_s


class CallModel(Struct, frozen=True):
    after_s: float = 0.0


class RunTool(Struct, frozen=True):
    """Run a call. If it only reads, the read-only calls after it may run in parallel."""

    call: ToolCall


Unfinished = Running | ev.HookStarted | ev.RollbackStarted | ev.AdoptionStarted


class Recover(Struct, frozen=True):
    """Clean up after work whose process died, and log its end.

    A call or a hook is never run again. A rollback or an adoption is completed.
    """

    work: Unfinished


class Record(Struct, frozen=True):
    """Append an event."""

    event: ev.Event


Effect = CallModel | RunTool | Recover | Record

_NOT_RUN = "Not run: the turn ended before this call."
_STEERED = "Not run: the user has sent a message. Read it, then call again if this still applies."
_BRANCHED = "Not run to its end: the user cut the history here. Check what it did."
_STILL_RUNNING = (
    "Not run: an earlier command is still running. Call again if this does not need it."
)
_STOPPED_EARLY = {
    "length": "the answer was cut off at the model's output limit",
    "refused": "the provider's content filter cut off the answer",
}


def decide(state: State) -> Effect | None:
    """Return the next effect, or None if the session is idle."""
    conversation = state.conversation
    turn = conversation.turn
    # An effect always runs to its end, so unfinished work means that its process has died.
    if work := state.rollback or state.adoption or state.hook:
        return Recover(work)
    if turn is None:
        return None
    if conversation.unstarted and not (turn.cut_short or _why_skip(conversation)):
        return RunTool(conversation.unstarted[0])
    if conversation.running and turn.cut_short != "branched":
        return Recover(conversation.running)
    if conversation.step:
        call_id, note = conversation.step.open_calls[0].id, _why_not_run(conversation, turn)
        return Record(ev.ToolFinished(call_id=call_id, outcome="not_run", note=note))
    if turn.cut_short:
        return _end(turn.cut_short, turn.why)
    if turn.compaction:
        return Record(compaction.finish(state, turn.answer)) if turn.answer else _ask(state, turn)
    if turn.compactions and turn.compactions[-1].trigger == "manual":
        return _end("done")
    if conversation.steering:
        return Record(delivery(conversation.steering[0]))
    if turn.answer:
        problem = _STOPPED_EARLY.get(turn.answer.stop, "")
        return _end("failed" if problem else "done", problem)
    return _give_up(conversation) or _make_room(state, turn) or _ask(state, turn)


def delivery(waiting: ev.InputQueued) -> ev.UserMessage:
    return ev.UserMessage(text=waiting.text, queued=waiting.seq, images=waiting.images)


def limit_reached(state: State, under_way: int = 0) -> RefoldError | None:
    """Return the limit that forbids another request, counting those `under_way`, if any."""
    spent, budget = state.spent, state.budget
    steps, cost = Command("--max-steps"), Command("--max-cost")
    if budget.steps is not None and spent.steps + under_way >= budget.steps:
        return RefoldError("the step limit is reached", "Continue with a new ", steps)
    if budget.cost is not None and spent.cost >= budget.cost:
        return RefoldError("the cost limit is reached", "Continue with a new ", cost)
    if budget.cost is not None and spent.unpriced > budget.unpriced:
        return RefoldError(
            "the cost limit cannot be kept, since the provider did not report what a request used",
            *("Give ", cost, " again to go on, or use ", steps, " in a new session"),
        )
    return None


def _why_not_run(conversation: Conversation, turn: TurnState) -> str:
    if conversation.running:
        return _BRANCHED
    return _NOT_RUN if turn.cut_short else _why_skip(conversation)


def _why_skip(conversation: Conversation) -> str:
    """Return why the rest of a reply's calls must not run, or "" if they may."""
    if conversation.running or not (conversation.step and conversation.step.results):
        return ""
    last = conversation.step.results[-1].finished
    if conversation.steering and conversation.steering[0].seq < last.seq:
        return _STEERED
    return _STILL_RUNNING if last.yielded in ("slow", "user") or last.note == _STILL_RUNNING else ""


def _give_up(conversation: Conversation) -> Record | None:
    loop = repetition.current_loop(conversation)
    return _end("failed", loop.why_stopped) if loop and loop.is_stuck else None


def _make_room(state: State, turn: TurnState) -> Record | None:
    """Start a compaction if the context is too full. Return None if the request can be sent."""
    if turn.failures and turn.failures[-1].kind == "overflow":
        if any(earlier.trigger == "overflow" for earlier in turn.compactions):
            return None
        started = compaction.start(state, "overflow")
    elif not state.needs_compaction(state.conversation.tokens):
        return None
    elif len(turn.compactions) >= compaction.MAX_IN_A_ROW:
        return _end("failed", str(compaction.why_still_full(state)))
    else:
        # If nothing can be replaced, send the request anyway: the token count is an estimate.
        started = compaction.start(state, "threshold")
    return Record(started) if started else None


def _ask(state: State, turn: TurnState) -> Effect:
    wait_s = retry_wait_s(turn)
    if wait_s is None:
        failure = turn.failures[-1]
        if turn.compaction:
            return _end("failed", f"the summary failed, so nothing changed: {failure.message}")
        cause = f" ({compaction.why_still_full(state)})" if failure.kind == "overflow" else ""
        return _end("failed", failure.message + cause)
    if why := limit_reached(state):
        return _end("budget", str(why))
    return CallModel(wait_s)


def _end(reason: ev.Ending, message: str = "") -> Record:
    return Record(ev.TurnEnded(reason=reason, message=message))
