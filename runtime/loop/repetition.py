"""Notices when the model repeats the same calls, or the same text. This is pure."""

from itertools import islice
from typing import NamedTuple

from refold.events.history import Item, Step, ToolResult
from refold.events.lazy_regex import lazy_regex
from refold.events.state import Conversation
from refold.events.types import ContextAdded

REMIND_AT = (3, 5)
MAX_REPEATS = 8
MAX_FAILING_REPEATS = 5
_LONGEST_CYCLE = 3  # In replies, as when an edit, a test and the reverse edit repeat.
_FAILURES = ("failed", "denied", "refused", "timed_out")
_WAITED_MS = 5000
_DURATION = lazy_regex(r"(?<![\d.])\d{1,9}(?:\.\d{1,9})? ?m?s\b|\b\d\d:\d\d:\d\d\b")

CHECKED_CHARS = 8000
_LONGEST_UNIT = 1000
_SHORTEST_SENTENCE = 16


class Loop(NamedTuple):
    times: int  # How many times in a row the calls were made, with the same results.
    tool: str
    is_failing: bool

    @property
    def is_stuck(self) -> bool:
        return self.times >= (MAX_FAILING_REPEATS if self.is_failing else MAX_REPEATS)

    @property
    def reminder(self) -> str:
        return (
            f"You have made the same calls {self.times} times in a row, with the same results. "
            "Repeating them will not change that, and the turn will be ended. Use what you have, "
            "try something different, or tell the user what is blocking you."
        )

    @property
    def why_stopped(self) -> str:
        if self.is_failing:
            return (
                f"the model made the same failing {self.tool} call {self.times} times in a row, so "
                "the turn was ended. `refold log` shows the error; continue with a hint, or allow "
                "what it needs"
            )
        return (
            f"the model made the same {self.tool} call {self.times} times in a row with the same "
            "result, so the turn was ended. Continue with a hint"
        )


def current_loop(conversation: Conversation) -> Loop | None:
    """Return the loop that the latest reply completes, if there is one."""
    steps: list[Step] = []
    items = (item for item in reversed(conversation.history) if not _is_reminder(item))
    for item in islice(items, _LONGEST_CYCLE * MAX_REPEATS):
        if not (isinstance(item, Step) and item.results) or _was_waiting(item):
            break
        steps.append(item)
        if len(steps) == _LONGEST_CYCLE + 1 and not any(_same(steps[0], s) for s in steps[1:]):
            return None
    for length in range(1, _LONGEST_CYCLE + 1):
        pairs = zip(steps, steps[length:], strict=False)
        matched = next((n for n, pair in enumerate(pairs) if not _same(*pair)), len(steps) - length)
        if matched >= length and matched % length == 0:
            calls = zip(steps[0].calls, steps[0].results, strict=True)
            failed = [call.name for call, each in calls if each.finished.outcome in _FAILURES]
            name = (failed or [steps[0].calls[0].name])[0][:80]
            return Loop(matched // length + 1, name, bool(failed) and length == 1)
    return None


def _is_reminder(item: Item) -> bool:
    return isinstance(item, ContextAdded) and not item.wants_reply


def _was_waiting(step: Step) -> bool:
    """Return whether a step spent its time waiting, which may rightly be repeated."""
    last = step.results[-1].finished
    is_waiting = last.outcome == "running" or any("sleep " in c.arguments for c in step.calls)
    return is_waiting and last.ts - step.reply.ts >= _WAITED_MS


def _same(one: Step, other: Step) -> bool:
    calls = [[(call.name, call.arguments) for call in step.calls] for step in (one, other)]
    return calls[0] == calls[1] and [*map(_gist, one.results)] == [*map(_gist, other.results)]


def _gist(result: ToolResult) -> object:
    """Return what a result says, without the times that differ from one run to the next."""
    finished, text = result.finished, result.printed.head + result.printed.tail
    return finished.outcome, finished.exit_code, finished.images, _DURATION.sub("", text)


def repeats_itself(text: str, *, was_cut_off: bool = False) -> bool:
    """Return whether a reply ends with one passage, repeated for thousands of characters.

    A short unit may be data, so it counts only if it ran into the output limit.
    """
    end = text[-CHECKED_CHARS:]
    if len(end) < CHECKED_CHARS:
        return False
    period = end.find(end[:-_LONGEST_UNIT], 1)
    is_periodic = period > 0 and end[period:] == end[:-period]
    return is_periodic and (was_cut_off or period >= _SHORTEST_SENTENCE)
