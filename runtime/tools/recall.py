"""The `recall` tool, which reads text that is in the log but no longer in the context."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated

from msgspec import Meta, Struct

from refold.events.errors import RefoldError
from refold.events.history import Item, Step, Summary, texts_of, without
from refold.events.log.journal import Journal
from refold.events.views.outputs import WholeOutputs
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

PAGE_CHARS = 20_000
_MOST_HITS = 40
_AROUND_CHARS = 150


class RecallArguments(Struct):
    query: Annotated[str, Meta(max_length=_AROUND_CHARS)] = ""
    seq: int | None = None
    offset: Annotated[int, Meta(ge=0)] = 0


async def _run(context: ToolContext, call: ActiveCall, arguments: RecallArguments) -> None:
    seq, offset, query = arguments.seq, arguments.offset, arguments.query
    if seq is None and not query:
        raise RefoldError("Give a query, a seq, or both.")
    texts = _texts(context.journal, seq)
    if query:
        found = (hit for at, text in texts for hit in _hits(at, text, query, offset))
        hits = list(islice(found, _MOST_HITS + 1))
        if len(hits) > _MOST_HITS:
            hits[-1] = "[There are more. Narrow the query.]"
        call.output = "\n".join(hits) or "No match."
        return
    for _, text in texts:
        call.output = text[offset : offset + PAGE_CHARS]
        call.notes.append(f"{len(call.output)} of {len(text)} characters, from offset {offset}:")
        return
    raise RefoldError(f"Nothing in this conversation has seq {seq}. Use one that a result names.")


def _texts(journal: Journal, seq: int | None) -> Iterator[tuple[int, str]]:
    """Yield this branch's text at `seq`, or without `seq` all the text that the context lacks."""
    conversation = journal.state.conversation
    current = [*conversation.history, *([conversation.step] if conversation.step else [])]
    in_context = {item.seq for item in current}
    outputs = WholeOutputs(journal.path, journal.blobs)
    shortened = []
    for item in _with_replaced(current, conversation.excluded):
        results = item.results if isinstance(item, Step) else ()
        long = {result.finished.seq: result for result in results if result.printed.omitted}
        for at, text in texts_of(item):
            if at in long and seq in (None, at):
                shortened.append(long[at])
            elif at == seq or (seq is None and item.seq not in in_context):
                yield at, text
    for result in sorted(shortened, key=lambda result: result.finished.seq):
        yield result.finished.seq, outputs.of(result)


def _with_replaced(items: Iterable[Item], excluded: frozenset[int]) -> Iterator[Item]:
    pending = list(items)[::-1]
    while pending:
        if item := without(pending.pop(), excluded):
            yield item
            if isinstance(item, Summary):
                pending += item.replaced[::-1]


def _hits(seq: int, text: str, query: str, offset: int) -> Iterator[str]:
    pattern = re.compile(re.escape(query), re.IGNORECASE)
    while found := pattern.search(text, offset):
        start = max(0, found.start() - _AROUND_CHARS)
        start = max(start, text.rfind("\n", start, found.start()) + 1)
        offset = found.end() + len(text[found.end() : found.end() + _AROUND_CHARS].split("\n")[0])
        yield f"seq={seq} offset={start}: {text[start:offset]}"


RECALL = Tool(
    "recall",
    "Read text that is no longer in your context: history that a summary replaced, and the middle "
    "of long output. This is faster than running a command again. Give query to find the lines "
    "that contain it, or seq and offset to read a page of one result.",
    RecallArguments,
    _run,
    kind="read",
    title=lambda arguments: f"Recall {arguments.query or f'event {arguments.seq}'}",
    read_only=True,
)
