"""The Chat Completions wire."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from refold.events.state import State
from refold.events.types import Stop
from refold.events.values import Model, Part, Reasoning, Text, ToolCall, Usage
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.wire import (
    Answered,
    Assembler,
    Dialect,
    Json,
    OnDelta,
    Picture,
    billed,
    count,
    joined,
    json_arguments,
    string,
)

_STOPS: dict[str, Stop] = {"length": "length", "content_filter": "refused", "sensitive": "refused"}
_USUAL_FIELD = "reasoning_content"
# By an entry's type: the fields for its text and for its signature.
_DETAIL_FIELDS = {
    "reasoning.text": ("text", "signature"),
    "reasoning.summary": ("summary", ""),
    "reasoning.encrypted": ("", "data"),
}
_FAILED = {
    "error",
    "insufficient_system_resource",
    "network_error",
    "model_context_window_exceeded",
}


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


@dataclass
class _Detail:
    """An entry of OpenRouter's `reasoning_details`, which arrives in fragments."""

    rest: Json
    text: list[str] = field(default_factory=list)
    signature: str = ""


class ChatAssembler(Assembler):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._details: list[_Detail] = []
        self._calls: list[_Call] = []
        self._position_by_index: dict[int, int] = {}

    def feed(self, frame: Json) -> None:
        choices = frame.get("choices") or ()
        if usage := frame.get("usage") or (choices and choices[0].get("usage")):  # Kimi's place.
            self.usage, self.cost = _usage(usage), billed(usage)
        if frame.get("error"):
            raise Failure.reported(frame)
        for choice in choices[:1]:
            delta = choice.get("delta") or {}
            if thought := delta.get(_USUAL_FIELD):
                self._gather(self._reasoning, "reasoning", thought)
            elif thought := delta.get("reasoning"):
                self._gather(self._reasoning, "reasoning", thought)
                self._reasoning_field = "reasoning"
            for fragment in delta.get("reasoning_details") or ():
                self._add_detail(fragment)
            self._gather(self._text, "text", delta.get("content") or delta.get("refusal"))
            for fragment in delta.get("tool_calls") or ():
                self._add_to_call(fragment)
            if reason := choice.get("finish_reason"):
                if reason in _FAILED:
                    raise Failure.reported({"message": f"the reply ended with {reason}"})
                self.stop = _STOPS.get(reason, "end")

    def _add_detail(self, fragment: Json) -> None:
        if (names := _DETAIL_FIELDS.get(string(fragment, "type"))) is None:
            return
        text, signature = (string(fragment, name) for name in names)
        rest: Json = {
            name: fragment[name] for name in ("type", "id", "format", "index") if name in fragment
        }
        last = self._details[-1] if self._details else None
        # A signature ends an entry, and so an encrypted one stays whole.
        if (
            not last
            or last.signature
            or any(last.rest.get(n) != rest.get(n) for n in ("type", "index"))
        ):
            self._hold_part(rest)
            self._details.append(last := _Detail(rest))
        self._hold(len(text) + len(signature))
        last.rest = rest | last.rest
        last.text.append(text)
        last.signature = signature

    def _add_to_call(self, fragment: Json) -> None:
        index, call_id = count(fragment, "index"), string(fragment, "id")
        function = fragment.get("function") or {}
        name = string(function, "name")
        position = self._position_by_index.get(index)
        # Some servers give every call the same index, or none: a new id and name tell them apart.
        if position is None or (name and call_id not in ("", self._calls[position].id)):
            position = self._position_by_index[index] = len(self._calls)
            self._hold_part((call_id, name))
            self._calls.append(_Call())
        call = self._calls[position]
        call.id, call.name = call.id or call_id, call.name or name
        self._gather(call.arguments, position, function.get("arguments"))

    def _parts(self) -> list[Part]:
        thought = [Reasoning(joined(d.text), d.signature, detail=d.rest) for d in self._details]
        if self._reasoning and not any(part.text for part in thought):  # Else it is a copy.
            thought.insert(0, Reasoning(joined(self._reasoning), field=self._reasoning_field))
        calls = [ToolCall(call.id, call.name, joined(call.arguments)) for call in self._calls]
        return [*thought, Text(joined(self._text)), *calls]


def _usage(usage: Json) -> Usage:
    prompt, completion = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    if count(usage, "total_tokens") > prompt + completion:  # xAI counts reasoning apart.
        completion += count(usage, "completion_tokens_details", "reasoning_tokens")
    return Usage(
        input=prompt,
        cache_read=count(usage, "prompt_tokens_details", "cached_tokens")
        or count(usage, "prompt_cache_hit_tokens")
        or count(usage, "cached_tokens"),
        cache_write=count(usage, "prompt_tokens_details", "cache_write_tokens"),
        output=completion,
    )


class Chat(Dialect):
    path = "/chat/completions"
    history_field = "messages"
    max_output_field = "max_tokens"
    assembler = ChatAssembler

    def opening(self, state: State) -> tuple[Json, list[Json]]:
        tools = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                },
            }
            for tool in state.tools
        ]
        fields = {"stream_options": {"include_usage": True}, "tools": tools}
        return fields, [{"role": "system", "content": state.instructions}]

    def illustrated(self, text: str, pictures: Sequence[Picture]) -> list[Json]:
        images = [{"type": "image_url", "image_url": {"url": each.url}} for each in pictures]
        return [*images, {"type": "text", "text": text}]

    def step(self, model: Model, parts: Sequence[Part], answered: Answered) -> list[Json]:
        text = "".join(part.text for part in parts if isinstance(part, Text))
        reply: Json = {"role": "assistant", "content": text}  # Never null: DeepSeek refuses it.
        thoughts = [part for part in parts if isinstance(part, Reasoning)]
        if details := [_detail(thought) for thought in thoughts if thought.detail]:
            reply["reasoning_details"] = details
        elif reasoning := "".join(thought.text for thought in thoughts):
            # In the field that it came in: some servers refuse the other.
            reply[thoughts[0].field or _USUAL_FIELD] = reasoning
        if answered:
            reply["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json_arguments(call)},
                }
                for call, _ in answered
            ]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": result.text}
            for call, result in answered
        ]
        return [reply, *results]


def _detail(thought: Reasoning) -> Json:
    text, signature = _DETAIL_FIELDS.get(string(thought.detail, "type"), ("", ""))
    entry = {**thought.detail, text: thought.text}
    if thought.signature:
        entry[signature] = thought.signature
    return {name: value for name, value in entry.items() if name}
