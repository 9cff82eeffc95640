"""`decide(state)`: what must happen next. Pure, so a replay decides as the live run did."""

from msgspec import Struct

from refold.events import types as ev
from refold.events.state import Running, State, Turn
from refold.events.values import ToolCall

MAX_ATTEMPTS = 5
FIRST_BACKOFF_S = 0.5
LONGEST_WAIT_S = 120  # Asked to wait longer, we stop: the user can continue later.


class CallModel(Struct, frozen=True):
    after_s: float = 0.0


class RunTool(Struct, frozen=True):
    call: ToolCall


class RecoverTool(Struct, frozen=True):
    """Find out what a call left behind when its process died. It is never run again."""

    running: Running


class Record(Struct, frozen=True):
    event: ev.Event


Effect = CallModel | RunTool | RecoverTool | Record

_NOT_RUN = "Not run: the turn ended before this call."
_STOPPED_EARLY = {
    "length": "the answer was cut off at the model's output limit",
    "refused": "the provider's content filter cut off the answer",
}


def decide(state: State) -> Effect | None:
    """None means that the session is idle."""
    talk = state.conversation
    turn = talk.turn
    if turn is None:
        return None
    if talk.running:  # An effect runs a call to its end, so whoever started this one is gone.
        return RecoverTool(talk.running)
    if talk.step:
        call = talk.step.open_calls[0]
        if turn.cut_short:
            return Record(ev.ToolFinished(call_id=call.id, outcome="not_run", note=_NOT_RUN))
        return RunTool(call)
    if turn.cut_short:
        return Record(ev.TurnEnded(reason=turn.cut_short))
    if talk.queued:
        return Record(delivery(talk.queued[0]))
    if turn.answer:
        problem = _STOPPED_EARLY.get(turn.answer.stop, "")
        return Record(ev.TurnEnded(reason="failed" if problem else "done", message=problem))
    wait_s = retry_wait_s(turn)
    if wait_s is None:
        return Record(ev.TurnEnded(reason="failed", message=turn.failures[-1].message))
    if limit := _limit_reached(state):
        return Record(ev.TurnEnded(reason="budget", message=limit))
    return CallModel(wait_s)


def delivery(waiting: ev.InputQueued) -> ev.UserMessage:
    return ev.UserMessage(text=waiting.text, queued=waiting.seq)


def retry_wait_s(turn: Turn) -> float | None:
    """How long to wait before the next request; None if there is to be none."""
    if not turn.failures:
        return 0.0
    failure = turn.failures[-1]
    if not failure.retryable or len(turn.failures) >= MAX_ATTEMPTS:
        return None
    if failure.retry_after_s is not None:
        return failure.retry_after_s if failure.retry_after_s <= LONGEST_WAIT_S else None
    jitter = 0.75 + failure.ts % 251 / 1000  # From the log, so that a replay waits the same.
    return FIRST_BACKOFF_S * 3.0 ** (len(turn.failures) - 1) * jitter


def _limit_reached(state: State) -> str | None:
    spent, budget = state.spent, state.budget
    if budget.steps is not None and spent.steps >= budget.steps:
        return "the step limit is reached. Continue with a new --max-steps"
    if budget.cost is not None and spent.cost >= budget.cost:
        return f"the cost limit is reached, at ${spent.cost:.4f}. Continue with a new --max-cost"
    return None
