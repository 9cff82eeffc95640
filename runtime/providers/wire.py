"""The interface that each wire format implements, and the helpers that they share.

A `Dialect` turns the history into JSON. An `Assembler` turns a stream's frames into a reply.
Neither does any I/O.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from refold.events.history import ToolResult
from refold.events.log.limits import MAX_CALLS_IN_A_REPLY
from refold.events.log.lines import well_formed
from refold.events.state import State
from refold.events.types import Stop
from refold.events.values import Model, Part, Reasoning, Text, ToolCall, Usage
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.think_tags import ThinkTagRouter, split_think_tags

MAX_REPLY_CHARS = 32 * 2**20
_CHARS_PER_PART = 300  # The memory that even an empty part takes.

Json = dict[str, Any]
Channel = Literal["text", "reasoning"] | int  # A number is a tool call's index.
OnDelta = Callable[[Channel, str], None]
Answered = Sequence[tuple[ToolCall, ToolResult]]
_decode_object = msgspec.json.Decoder(dict).decode

# Gateways pass on the stop reasons of the service behind them, so all wires share one table.
_STOP_REASONS: dict[Stop, str] = {
    "end": "stop end end_turn stop_sequence eos eos_token complete completed"
    " tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length",
    "refused": "refusal content_filter content_filtered sensitive safety recitation"
    " prohibited_content blocklist spii guardrail_intervened",
}
_STOPS = {reason: stop for stop, reasons in _STOP_REASONS.items() for reason in reasons.split()}


class Picture(NamedTuple):
    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


class Assembler(ABC):
    """Builds one reply from a stream's frames.

    Unknown kinds of frame are skipped, because providers add progress events all the time.
    Unknown kinds of content are an error, because skipping them would lose part of the reply.
    """

    def __init__(self, on_delta: OnDelta) -> None:
        self._on_delta = on_delta
        self._text_router = ThinkTagRouter(on_delta)
        self.usage = Usage()
        self.cost: float | None = None  # In US dollars, if the provider reports it.
        self.stop: Stop | None = None  # Set when the reply is complete.
        self.stop_detail = ""  # The provider's own words for why it stopped.
        self.closed = False  # Set when nothing more will follow, not even usage.
        self._held_chars = 0

    @abstractmethod
    def feed(self, frame: Json) -> None:
        """Add one frame, or a whole unstreamed reply. Raise `Failure` if it reports an error."""

    @abstractmethod
    def _parts(self) -> list[Part]: ...

    def close(self) -> None:
        """Handle the stream's end marker. Some servers send it without a stop reason."""
        self.stop, self.closed = self.stop or "end", True

    def parts(self) -> tuple[Part, ...]:
        """Return the reply so far, with a unique id for each call."""
        self._text_router.flush()
        parts: list[Part] = []
        ids = {""}
        for part in split_think_tags(self._parts()):
            if isinstance(part, ToolCall):
                # Some local servers omit or repeat ids.
                while part.id in ids:
                    part = replace(part, id=f"{part.id or 'call'}_{len(parts)}")
                ids.add(part.id)
            if part != Text(""):
                parts.append(part)
        if len(ids) - 1 > MAX_CALLS_IN_A_REPLY:
            raise Failure("bad_request", f"the reply makes over {MAX_CALLS_IN_A_REPLY:,} calls")
        return tuple(parts)

    def _stop_for(self, reason: str) -> None:
        """Record the stop reason. Any reason that is not known to be normal is a failure."""
        # Gemini adds a detail, as in "content_filter: OTHER".
        self.stop = _STOPS.get(reason.partition(":")[0].lower())
        self.stop_detail = reason
        if self.stop is None:
            raise Failure.reported({"message": f"the reply ended with {reason}"})

    def _gather(self, pieces: list[str], channel: Channel, piece: object) -> None:
        """Keep a piece of the reply and report it as a delta."""
        if not piece:
            return
        if not isinstance(piece, str):
            raise TypeError("a piece of the reply is not a string")
        self._hold(len(piece))
        pieces.append(piece)
        if channel == "text" and self._text_router.is_active:
            self._text_router.add(piece)
        else:
            self._on_delta(channel, piece)

    def _hold_part(self, fields: object) -> None:
        self._hold(_CHARS_PER_PART + len(repr(fields)))

    def _hold(self, chars: int) -> None:
        """Count what is kept, so that an endless stream cannot fill the memory."""
        self._held_chars += chars
        if self._held_chars > MAX_REPLY_CHARS:
            raise Failure("bad_request", f"the reply is over {MAX_REPLY_CHARS >> 20} MB")


class Dialect(ABC):
    """Writes requests in one wire format."""

    path: str  # Appended to the provider's address.
    history_field: str
    max_output_field: str
    key_header = "Authorization"
    headers: tuple[tuple[str, str], ...] = ()
    assembler: Callable[[OnDelta], Assembler]

    @abstractmethod
    def opening(self, state: State) -> tuple[Json, list[Json]]:
        """Return the fields that come before the history, and the history's first entries."""

    def closing(self, model: Model, options: Json, max_output: int) -> Json:
        """Return the fields that come after the history."""
        name = self.max_output_field if model.max_output_field is None else model.max_output_field
        return {name: max_output, **options} if name else options

    def user(self, text: str, pictures: Sequence[Picture] = ()) -> Json:
        return {"role": "user", "content": self.illustrated(text, pictures) if pictures else text}

    @abstractmethod
    def illustrated(self, text: str, pictures: Sequence[Picture]) -> list[Json]:
        """Return the content of a user message that has images."""

    @abstractmethod
    def step(self, model: Model, parts: Sequence[Part], answered: Answered) -> list[Json]:
        """Return the entries for a reply and its results. `parts` is already filtered."""


def unreadable(kind: object) -> Failure:
    """Return the error for a part of a reply that refold cannot use and must not drop."""
    return Failure(
        "bad_request", f"the reply has a part that refold cannot read: {str(kind)[:80]!r}"
    )


def calls_last(model: Model, parts: Sequence[Part]) -> Sequence[Part]:
    """Move calls to the end, because DeepSeek rejects a message between two calls.

    A reply with signed reasoning must keep its order.
    """
    if model.signed_reasoning and any(isinstance(part, Reasoning) for part in parts):
        return parts
    return sorted(parts, key=lambda part: (Reasoning, Text, ToolCall).index(type(part)))


def joined(pieces: list[str]) -> str:
    return well_formed("".join(pieces))


def string(holder: Json, name: str) -> str:
    """Return a string field, or "" if it is missing or null."""
    value = holder.get(name)
    return value if isinstance(value, str) else ""


def count(holder: Any, *path: str) -> int:
    """Return a nested count, or 0 if it is missing or null at any level."""
    for name in path:
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder if type(holder) is int and 0 <= holder < 2**40 else 0


def arguments_text(arguments: object) -> str:
    """Return a call's arguments as text. Some servers send an object instead of a JSON string."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return msgspec.json.encode(arguments).decode()


def billed(usage: Any) -> float | None:
    """Return the cost that xAI or OpenRouter reports with the usage, if any."""
    if ticks := count(usage, "cost_in_usd_ticks"):
        return ticks / 1e10
    if not isinstance(usage, dict):
        return None
    amounts: list[Any] = [usage.get("cost")]
    if usage.get("is_byok"):  # With the user's own key, `cost` is only OpenRouter's fee.
        amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    known = all(type(amount) in (int, float) and 0 <= amount < 10**6 for amount in amounts)
    return float(sum(amounts)) if known else None


def json_arguments(call: ToolCall) -> str:
    """Return a call's arguments as a JSON object, the only form that servers accept back."""
    if call.freeform:
        return msgspec.json.encode({"input": call.arguments}).decode()
    try:
        _decode_object(call.arguments)
    except (ValueError, RecursionError):
        return "{}"
    return call.arguments
