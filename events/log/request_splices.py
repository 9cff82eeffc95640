"""Log a request without copying its text, and rebuild its exact bytes later.

A splice is literal JSON mixed with quotes, which refer to text that is already in the log.
Rebuilding needs only the log and its images and not the renderer, so it works after any upgrade.
"""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from refold.events.errors import BlobError, RefoldError
from refold.events.history import Item, Step, Summary, image_holders
from refold.events.store.blobs import digest_of
from refold.events.types import Event, ModelRequested, ToolFinished, ToolOutput, ToolStarted
from refold.events.values import Quote, Reasoning, ToolCall

Quotable = tuple[Quote, str]
MAX_REQUEST_BYTES = 256 * 2**20  # Quotes could expand a short line to any size.
_SHORTEST_QUOTE = 40  # Below this, a quote is no smaller than the text.


class Blobs(Protocol):
    def __getitem__(self, digest: str, /) -> bytes: ...


def in_base64(blobs: Blobs | None, digest: str) -> str:
    """Return a blob in base64, or "" if it is missing."""
    try:
        return "" if blobs is None else b64encode(blobs[digest]).decode()
    except (BlobError, KeyError):
        return ""


def quotable(item: Item, blobs: Blobs | None = None) -> Iterator[Quotable]:
    """Yield the logged texts that a rendering of `item` is likely to contain."""
    for holder in image_holders(item):
        for index, image in enumerate(holder.images):
            quote = Quote(holder.seq, f"images.{index}.blob", raw=True, base64=True)
            yield quote, in_base64(blobs, image.blob)
    if not isinstance(item, Step):
        yield _start_of(item.seq, "summary" if isinstance(item, Summary) else "text", item.text)
        return
    for index, part in enumerate(item.reply.parts):
        if isinstance(part, ToolCall):
            quote, text = _start_of(item.seq, f"parts.{index}.arguments", part.arguments)
            yield from ((quote, text), (replace(quote, raw=True), text))
            continue
        yield _start_of(item.seq, f"parts.{index}.text", part.text)
        if isinstance(part, Reasoning):
            yield Quote(item.seq, f"parts.{index}.signature"), part.signature
    for result in item.results:
        seq, head, tail = result.finished.seq, result.printed.head, result.printed.tail
        yield Quote(seq, "printed", -len(tail)), tail
        yield _start_of(seq, "printed", head)
        yield Quote(seq, "note"), result.finished.note


def _start_of(seq: int, field: str, text: str) -> Quotable:
    # The length is given, because a request for a summary may have only the start of a text.
    return Quote(seq, field, 0, len(text)), text


def splice(rendered: bytes, texts: Iterable[Quotable]) -> list[str | Quote]:
    """Split rendered JSON into literal parts and quotes of the given texts."""
    parts: list[bytes | Quote] = [rendered]
    for quote, text in texts:
        if len(text) < _SHORTEST_QUOTE:
            continue
        encoded = _encode(quote, text)
        for index, part in enumerate(parts):
            if isinstance(part, bytes) and encoded in part:
                before, _, after = part.partition(encoded)
                parts[index : index + 1] = before, quote, after
                break
    return [part.decode() if isinstance(part, bytes) else part for part in parts if part != b""]


def rebuild(events: Sequence[Event], request: ModelRequested, blobs: Blobs | None = None) -> bytes:
    """Return the request body that was sent. `events` is the log from its first line."""
    lineage = [request]
    while (seq := lineage[-1].base) and 0 < seq < lineage[-1].seq:
        base = events[seq - 1]
        if not isinstance(base, ModelRequested):
            break
        lineage.append(base)
    pieces, size = [], 0
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        for part in (part for logged in reversed(lineage) for part in logged.parts):
            pieces.append(bytes_of(events, part, blobs))
            if (size := size + len(pieces[-1])) > MAX_REQUEST_BYTES:
                raise RefoldError(f"request {request.seq} expands to over 256 MB")
    body = b"".join([*pieces, request.tail.encode()])
    if digest_of(body) != request.sha256:
        raise RefoldError(
            f"request {request.seq} cannot be rebuilt: an image or text that it quotes is gone"
        )
    return body


def bytes_of(events: Sequence[Event], part: str | Quote, blobs: Blobs | None = None) -> bytes:
    return part.encode() if isinstance(part, str) else _encode(part, _quoted(events, part, blobs))


def output_events(events: Sequence[Event], seq: int) -> list[ToolOutput]:
    """Return the `tool_output` events of the call that finished at `seq`."""
    found = []
    for index in range(seq - 2, -1, -1):
        event = events[index]
        if isinstance(event, ToolStarted | ToolFinished):
            break
        if isinstance(event, ToolOutput):
            found.append(event)
    return found[::-1]


def _encode(quote: Quote, text: str) -> bytes:
    return text.encode() if quote.raw else msgspec.json.encode(text)[1:-1]


def _quoted(events: Sequence[Event], quote: Quote, blobs: Blobs | None) -> str:
    value: Any = events[quote.seq - 1]
    if quote.field == "printed":
        value = "".join(event.text for event in output_events(events, quote.seq)) + value.output
    else:
        value = msgspec.to_builtins(value)
        for name in quote.field.split("."):
            value = value[int(name) if name.isdigit() else name]
    return in_base64(blobs, value) if quote.base64 else str(value[quote.start : quote.stop])
