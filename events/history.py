"""Defines the items that make up the model's context."""

from collections.abc import Iterable, Iterator, Set

from msgspec import Struct
from msgspec.structs import replace

from refold.events.types import ContextAdded, ModelReplied, ToolFinished, UserMessage
from refold.events.values import Image, Model, ToolCall

HEAD_CHARS = 10_000
TAIL_CHARS = 20_000  # The end gets more room, because results and errors come last.
IMAGE_TOKENS = 1600  # Providers scale a large image down to about this.


class Printed(Struct, frozen=True):
    """The start and the end of a call's output. The middle is in the log and the blob store."""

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

    def clipped(self, limit: int) -> "Printed":
        """Return at most `limit` characters, half from each end."""
        size = len(self.head) + self.omitted + len(self.tail)
        if size <= limit:
            return self
        end = self.tail if self.omitted else self.head + self.tail
        head, tail = self.head[: limit // 2], end[-limit // 2 :]
        return Printed(head, size - len(head) - len(tail), tail)


class ToolResult(Struct, frozen=True):
    finished: ToolFinished
    printed: Printed

    @property
    def text(self) -> str:
        """The text of the result, as the model reads it."""
        finished, printed = self.finished, self.printed
        gap = ""
        if printed.omitted and not finished.can_recall:
            gap = f"\n[{printed.omitted} characters left out. Narrow it with grep or sed.]\n"
        elif printed.omitted:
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

    @property
    def tokens(self) -> int:
        return estimate_tokens(self.text) + IMAGE_TOKENS * len(self.finished.images)


class Step(Struct, frozen=True):
    """A reply together with the results of its calls, in order.

    A step enters the history only when it has all of its results. So no request can contain a call
    without its result, or anything between the two. Every provider rejects both.
    """

    reply: ModelReplied
    model: Model
    results: tuple[ToolResult, ...] = ()
    understood: tuple[ToolCall, ...] = ()  # All of the calls, once any of them was repaired.

    @property
    def seq(self) -> int:
        return self.reply.seq

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The calls as they run. Requests use those of `reply`, as the model sent them."""
        return self.understood or self.reply.calls

    @property
    def open_calls(self) -> tuple[ToolCall, ...]:
        return self.calls[len(self.results) :]


class Summary(Struct, frozen=True):
    seq: int
    text: str
    replaced: "tuple[Item, ...]"  # These have left the context, but `recall` can read them.


Item = UserMessage | ContextAdded | Step | Summary
REMOVED = "[Removed by the user.]"


def without(item: Item, excluded: Set[int]) -> Item | None:
    """Return an item without the parts that the user has excluded.

    An excluded result or prompt is replaced by a placeholder.
    """
    if not isinstance(item, Step):
        if item.seq not in excluded:
            return item
        if isinstance(item, UserMessage):
            return replace(item, text=REMOVED, images=())
        return replace(item, text=REMOVED)
    if item.seq in excluded:
        return None
    if not excluded or not any(result.finished.seq in excluded for result in item.results):
        return item
    results = (
        ToolResult(replace(result.finished, note=REMOVED, images=()), Printed())
        if result.finished.seq in excluded
        else result
        for result in item.results
    )
    return replace(item, results=tuple(results))


def uncompacted(items: Iterable[Item]) -> list[Item]:
    """Return the items and all the items that their summaries replaced, in log order."""
    found = list(items)
    for item in found:  # The loop also visits the items that it appends.
        if isinstance(item, Summary):
            found += item.replaced
    return sorted(found, key=lambda item: item.seq)


def texts_of(item: Item) -> Iterator[tuple[int, str]]:
    """Yield each text of an item, with the seq of the event that it belongs to."""
    if not isinstance(item, Step):
        yield item.seq, item.text
        return
    parts = item.reply.parts
    yield item.seq, "\n".join(p.arguments if isinstance(p, ToolCall) else p.text for p in parts)
    for result in item.results:
        yield result.finished.seq, result.text


def image_holders(item: Item) -> list[UserMessage | ToolFinished]:
    if isinstance(item, Step):
        return [result.finished for result in item.results]
    return [item] if isinstance(item, UserMessage) else []


def images_of(item: Item) -> list[Image]:
    return [image for holder in image_holders(item) for image in holder.images]


def weight(item: Item) -> int:
    of_text = sum(estimate_tokens(text) for _, text in texts_of(item))
    return of_text + IMAGE_TOKENS * len(images_of(item))


def estimate_tokens(text: str) -> int:
    """Estimate the tokens in a text, at three bytes each.

    This is a little high for English and code, and about right for Chinese.
    """
    return (len(text) if text.isascii() else len(text.encode())) // 3 + 4
