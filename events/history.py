"""What the model's context is made of."""

from msgspec import Struct

from refold.events.types import ContextAdded, ModelReplied, ToolFinished, UserMessage
from refold.events.values import Model, ToolCall

HEAD_CHARS = 10_000
TAIL_CHARS = 20_000  # Verdicts and errors come last.


class Printed(Struct, frozen=True):
    """The two ends of a call's output. The log and the store have the middle."""

    head: str = ""
    omitted: int = 0
    tail: str = ""

    def then(self, text: str) -> "Printed":
        room = 0 if self.omitted else HEAD_CHARS - len(self.head)
        tail = self.tail + text[room:]
        excess = max(0, len(tail) - TAIL_CHARS)
        return Printed(self.head + text[:room], self.omitted + excess, tail[excess:])

    def skipping(self, count: int) -> "Printed":
        return Printed(self.head, self.omitted + len(self.tail) + count, "")


class Result(Struct, frozen=True):
    finished: ToolFinished
    printed: Printed

    @property
    def text(self) -> str:
        """The result as the model reads it."""
        finished, printed = self.finished, self.printed
        gap = ""
        if printed.omitted:
            gap = (
                f"\n[{printed.omitted} characters left out. To read them, call recall with "
                f"seq={finished.seq} and offset={len(printed.head)}, or with a query.]\n"
            )
        lines = (
            "" if finished.exit_code is None else f"Exit code: {finished.exit_code}",
            finished.note,
            printed.head + gap + printed.tail,
        )
        # Some providers refuse an empty result.
        return "\n".join(filter(None, lines)) or "(no output)"


class Step(Struct, frozen=True):
    """A reply with the results of its calls, in order.

    Only a step that has them all enters the history. So no request can hold a call without its
    result, or anything between the two: every provider rejects both.
    """

    reply: ModelReplied
    model: Model
    results: tuple[Result, ...] = ()

    @property
    def seq(self) -> int:
        return self.reply.seq

    @property
    def open_calls(self) -> tuple[ToolCall, ...]:
        return self.reply.calls[len(self.results) :]


Item = UserMessage | ContextAdded | Step


def estimate_tokens(text: str) -> int:
    """Three bytes a token: a little high for English and code, about right for Chinese."""
    return len(text.encode()) // 3 + 4
