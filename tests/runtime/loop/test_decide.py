"""Tables of logs, each with the effect that `decide` must choose next."""

import importlib
import inspect

import pytest
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.values import Usage
from refold.runtime.loop import decide as effects
from refold.runtime.loop.decide import CallModel, Record, RunTool, decide
from support.logs import call
from support.sample_events import (
    ANSWER,
    ENDED,
    MODEL,
    PROMPT,
    RESUMED,
    TURN,
    calls,
    failure,
    finished,
    fold,
    started,
    step,
)

STEER = ev.InputQueued(text="Wait.")
INTERRUPT = ev.TurnInterrupted()
COMPACT = ev.CompactionStarted(trigger="manual", window=MODEL.window, keep=(), instruction="Sum.")
LONG_TURN = [ev.UserMessage(text="word " * 60_000), ANSWER, ENDED]
ROLLBACK = ev.RollbackStarted(move="undo", to=1, scope="both")
ADOPTION = ev.AdoptionStarted(run="other", model=MODEL, at=1, prompt="Go.", changes=())
HOOK = ev.HookStarted(hook="Stop", command="true", source="settings")


def table(rows):
    return pytest.mark.parametrize(("events", "expected"), rows.values(), ids=rows)


def failing_steps(count):
    return [event for n in range(count) for event in step(f"c{n}", "failed")]


def crowded(reply):
    return replace(reply, usage=Usage(input=95_000))


@table(
    {
        "a new session": ([], None),
        "a finished turn": (TURN, None),
        "a finished turn, resumed": ([*TURN, RESUMED], None),
        "a prompt": ([PROMPT], CallModel()),
        "two calls": ([PROMPT, calls("a", "b")], RunTool(call("a"))),
        "one call left": (
            [PROMPT, calls("a", "b"), started("a"), finished("a")],
            RunTool(call("b")),
        ),
        "all calls finished": ([PROMPT, *step("a")], CallModel()),
        "steering before any result": ([PROMPT, STEER, calls("a")], RunTool(call("a"))),
        "four equal failures": ([PROMPT, *failing_steps(4)], CallModel()),
        "a success among failures": (
            [PROMPT, *failing_steps(4), *step("ok"), *step("again", "failed")],
            CallModel(),
        ),
        "a first server error": ([PROMPT, failure()], CallModel(0.375)),
        "a fourth server error": ([PROMPT, *[failure()] * 4], CallModel(0.375 * 27)),
        "a long rate limit": (
            [PROMPT, failure(kind="rate_limit", retry_after_s=3600)],
            CallModel(3600),
        ),
        "a wait that the server names": ([PROMPT, failure(retry_after_s=120)], CallModel(120)),
        "errors before a reply": ([PROMPT, *[failure()] * 4, *step("a")], CallModel()),
        "one step left": ([ev.BudgetSet(max_steps=2), PROMPT, *step("a")], CallModel()),
        "an error is not a step": (
            [ev.BudgetSet(max_steps=1), PROMPT, failure(retry_after_s=1)],
            CallModel(1),
        ),
        "the last step's calls": (
            [ev.BudgetSet(max_steps=1), PROMPT, calls("a")],
            RunTool(call("a")),
        ),
        "a compaction": ([*TURN, COMPACT], CallModel()),
        "a hook that wants a reply": (
            [PROMPT, ANSWER, ev.ContextAdded(topic="hook", text="More.", wants_reply=True)],
            CallModel(),
        ),
    }
)
def test_the_next_request_or_call(events, expected):
    assert decide(fold(events)) == expected


@table(
    {
        "an answer": ([PROMPT, ANSWER], "done"),
        "an answer with a follow-up": ([PROMPT, replace(STEER, follow_up=True), ANSWER], "done"),
        "an answer in the last step": ([ev.BudgetSet(max_steps=1), PROMPT, ANSWER], "done"),
        "a manual compaction": ([*TURN, COMPACT, ANSWER, ev.Compacted(summary="S")], "done"),
        "a truncated answer": ([PROMPT, replace(ANSWER, stop="length")], "failed"),
        "a filtered answer": ([PROMPT, replace(ANSWER, stop="refused")], "failed"),
        "a lasting error": ([PROMPT, failure("auth", retryable=False)], "failed"),
        "a fifth server error": ([PROMPT, *[failure()] * 5], "failed"),
        "too long a wait": ([PROMPT, failure(retry_after_s=121)], "failed"),
        "five equal failures": ([PROMPT, *failing_steps(5)], "failed"),
        "a hook's stop": ([PROMPT, ev.TurnInterrupted(why="No.")], "failed"),
        "an interrupt": ([PROMPT, INTERRUPT], "interrupted"),
        "an interrupt, then a crash": ([PROMPT, INTERRUPT, RESUMED], "interrupted"),
        "a crash": ([PROMPT, RESUMED], "crashed"),
        "the step limit": ([ev.BudgetSet(max_steps=2), PROMPT, *step("a"), *step("b")], "budget"),
        "the cost limit": ([ev.BudgetSet(max_cost=0.001), PROMPT, *step("a")], "budget"),
        "a cost limit with an unknown price": (
            [ev.BudgetSet(max_cost=9), PROMPT, replace(ANSWER, cost=None), ENDED, PROMPT],
            "budget",
        ),
    }
)
def test_why_a_turn_ends(events, expected):
    event = decide(fold(events)).event

    assert (type(event), event.reason) == (ev.TurnEnded, expected)


@table(
    {
        "an interrupt": ([PROMPT, calls("a", "b"), INTERRUPT], "a"),
        "a crash": ([PROMPT, calls("a", "b"), started("a"), finished("a"), RESUMED], "b"),
        "steering": ([PROMPT, calls("a", "b"), started("a"), STEER, finished("a")], "b"),
        "a rollback into a call": (
            [
                PROMPT,
                *step("a"),
                ANSWER,
                ENDED,
                replace(ROLLBACK, to=4),
                ev.RolledBack(move="undo", to=4, scope="both"),
            ],
            "a",
        ),
    }
)
def test_a_call_that_must_not_run_still_gets_a_result(events, expected):
    event = decide(fold(events)).event

    assert (type(event), event.call_id, event.outcome) == (ev.ToolFinished, expected, "not_run")


@table(
    {
        "between steps": ([PROMPT, STEER, *step("a")], 3),
        "after an answer": ([PROMPT, ANSWER, STEER], 4),
        "the oldest first": ([PROMPT, STEER, STEER], 3),
        "unless it was withdrawn": ([PROMPT, STEER, STEER, ev.InputWithdrawn(queued=3)], 4),
    }
)
def test_steering_is_delivered(events, expected):
    assert decide(fold(events)) == Record(ev.UserMessage(text="Wait.", queued=expected))


@table(
    {
        "a full window": (
            [*LONG_TURN, PROMPT, crowded(calls("a")), started("a"), finished("a")],
            "threshold",
        ),
        "an overflow": ([*LONG_TURN, PROMPT, failure("overflow", retryable=False)], "overflow"),
    }
)
def test_why_a_compaction_starts(events, expected):
    event = decide(fold(events)).event

    assert (type(event), event.trigger) == (ev.CompactionStarted, expected)


# Each row has the type and the number of the event that began the unfinished work.
@table(
    {
        "a call": ([PROMPT, calls("a", "b"), started("a")], (ev.ToolStarted, 4)),
        "the first of two calls": (
            [PROMPT, calls("a", "b"), started("a"), started("b")],
            (ev.ToolStarted, 4),
        ),
        "a hook": ([*TURN, HOOK], (ev.HookStarted, 5)),
        "a hook before a call": ([PROMPT, calls("a"), HOOK], (ev.HookStarted, 4)),
        "a rollback": ([*TURN, ROLLBACK], (ev.RollbackStarted, 5)),
        "an adoption": ([*TURN, ADOPTION], (ev.AdoptionStarted, 5)),
    }
)
def test_work_that_a_crash_cut_off_is_recovered_first_and_never_run_again(events, expected):
    effect = decide(fold([*events, RESUMED]))
    started = getattr(effect.work, "started", effect.work)

    assert isinstance(effect, effects.Recover)
    assert (type(started), started.seq) == expected


def test_the_reducer_decide_and_the_driver_stay_short():
    modules = "events.reducer", "events.conversation", "runtime.loop.decide", "runtime.loop.driver"
    sources = (inspect.getsource(importlib.import_module(f"refold.{name}")) for name in modules)
    assert sum(source.count("\n") for source in sources) < 800
