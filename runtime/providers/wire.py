"""What each wire supplies: a pure way from history to JSON, and one from a stream to a reply."""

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

MAX_REPLY_CHARS = 32 * 2**20
_CHARS_PER_PART = 300  # What holding one costs, however empty it is.

Json = dict[str, Any]
Channel = Literal["text", "reasoning"] | int  # A number is a tool call's index.
OnDelta = Callable[[Channel, str], None]
Answered = Sequence[tuple[ToolCall, ToolResult]]
_decode_object = msgspec.json.Decoder(dict).decode


class Picture(NamedTuple):
    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


class Assembler(ABC):
    """Builds one reply from a stream's frames. Frames that it does not know are skipped."""

    def __init__(self, on_delta: OnDelta) -> None:
        self._on_delta = on_delta
        self.usage = Usage()
        self.cost: float | None = None  # In US dollars, if the provider names it.
        self.stop: Stop | None = None  # Set once the reply is whole.
        self.closed = False  # Set once nothing more, not even usage, will follow.
        self._held_chars = 0

    @abstractmethod
    def feed(self, frame: Json) -> None:
        """Take one frame. Raises `Failure` if it reports an error."""

    @abstractmethod
    def _parts(self) -> list[Part]: ...

    def parts(self) -> tuple[Part, ...]:
        parts: list[Part] = []
        ids = {""}
        for part in self._parts():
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

    def _gather(self, pieces: list[str], channel: Channel, piece: object) -> None:
        if piece and isinstance(piece, str):
            self._hold(len(piece))
            pieces.append(piece)
            self._on_delta(channel, piece)

    def _hold_part(self, fields: object) -> None:
        self._hold(_CHARS_PER_PART + len(repr(fields)))

    def _hold(self, chars: int) -> None:
        """Call for all that is kept, so that a stream without end cannot fill the memory."""
        self._held_chars += chars
        if self._held_chars > MAX_REPLY_CHARS:
            raise Failure("bad_request", f"the reply is over {MAX_REPLY_CHARS >> 20} MB")


class Dialect(ABC):
    path: str  # Appended to the provider's address.
    history_field: str
    max_output_field: str
    assembler: Callable[[OnDelta], Assembler]

    def headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def opening(self, state: State) -> tuple[Json, list[Json]]:
        """The fields that come before the history, and the history's fixed first entries."""

    def closing(self, model: Model, options: Json, max_output: int) -> Json:
        """The fields that come after the history."""
        name = self.max_output_field if model.max_output_field is None else model.max_output_field
        return {name: max_output, **options} if name else options

    def user(self, text: str, pictures: Sequence[Picture] = ()) -> Json:
        return {"role": "user", "content": self.illustrated(text, pictures) if pictures else text}

    @abstractmethod
    def illustrated(self, text: str, pictures: Sequence[Picture]) -> list[Json]:
        """The content of a user's message that has images."""

    @abstractmethod
    def step(self, model: Model, parts: Sequence[Part], answered: Answered) -> list[Json]:
        """A reply and its results. `parts` holds only what `model` may be sent."""


def calls_last(model: Model, parts: Sequence[Part]) -> Sequence[Part]:
    """To DeepSeek, a message between two calls is a 400. Signed reasoning fixes the order."""
    if model.signed_reasoning and any(isinstance(part, Reasoning) for part in parts):
        return parts
    return sorted(parts, key=lambda part: (Reasoning, Text, ToolCall).index(type(part)))


def joined(pieces: list[str]) -> str:
    return well_formed("".join(pieces))


def string(holder: Json, name: str) -> str:
    """A field that may be missing or null."""
    value = holder.get(name)
    return value if isinstance(value, str) else ""


def count(holder: Any, *path: str) -> int:
    """A token count that may be missing or null at any level."""
    for name in path:
        holder = holder.get(name) if isinstance(holder, dict) else None
    return holder if type(holder) is int and 0 <= holder < 2**40 else 0


def billed(usage: Any) -> float | None:
    """The cost in a usage report of xAI's or OpenRouter's."""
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
    """A call's arguments as a JSON object. Servers reject a history that holds anything else."""
    if call.freeform:
        return msgspec.json.encode({"input": call.arguments}).decode()
    try:
        _decode_object(call.arguments)
    except (ValueError, RecursionError):
        return "{}"
    return call.arguments
