"""`recall`: reading what the log has and the context does not."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from refold.events.errors import RefoldError
from refold.events.reader import LogReader
from refold.events.types import ToolFinished, ToolOutput, ToolStarted
from refold.events.values import ToolSpec
from refold.runtime.tools.tool import Bench, Call, Tool, schema

PAGE_CHARS = 20_000
_MOST_HITS = 40
_AROUND_CHARS = 150


class Arguments(Struct):
    seq: int
    offset: Annotated[int, Meta(ge=0)] = 0
    query: str = ""


async def _run(bench: Bench, call: Call, arguments: Arguments) -> None:
    bench.journal.append(ToolStarted(call_id=call.id, tool=RECALL.spec.name))
    text = _whole_output(bench, arguments.seq)
    if arguments.query:
        call.output = "\n".join(_hits(text, arguments.query, arguments.offset)) or "No match."
        return
    stop = arguments.offset + PAGE_CHARS
    call.output = text[arguments.offset : stop]
    call.note = (
        f"Characters {min(arguments.offset, len(text))} to {min(stop, len(text))} of {len(text)}:"
    )


def _whole_output(bench: Bench, seq: int) -> str:
    pieces: list[ToolOutput] = []
    for event in LogReader(bench.journal.path):
        if isinstance(event, ToolOutput):
            pieces.append(event)
        elif isinstance(event, ToolFinished):
            if event.seq == seq:
                blobs = bench.journal.blobs
                texts = (
                    p.text + (blobs[p.stored.blob].decode() if p.stored else "") for p in pieces
                )
                return "".join(texts) + event.output
            pieces.clear()
    raise RefoldError(f"seq {seq} is not a call's result. Use the seq that a result names.")


def _hits(text: str, query: str, offset: int) -> list[str]:
    hits: list[str] = []
    pattern = re.compile(re.escape(query[:_AROUND_CHARS]), re.IGNORECASE)
    while found := pattern.search(text, offset):
        if len(hits) == _MOST_HITS:
            return [*hits, f"[more matches from offset={offset}]"]
        start = max(0, found.start() - _AROUND_CHARS)
        start = max(start, text.rfind("\n", start, found.start()) + 1)
        rest = text[found.end() : found.end() + _AROUND_CHARS].partition("\n")[0]
        offset = found.end() + len(rest)
        hits.append(f"offset={start}: {text[start:offset]}")
    return hits


RECALL = Tool(
    ToolSpec(
        name="recall",
        description="Read output that was left out of a result: a page from offset, or the lines "
        "that contain query.",
        parameters=schema(
            ["seq"], seq={"type": "integer"}, offset={"type": "integer"}, query={"type": "string"}
        ),
    ),
    Arguments,
    _run,
)
