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
    count,
    joined,
    json_arguments,
    string,
)

_STOPS: dict[str, Stop] = {"length": "length", "content_filter": "refused", "sensitive": "refused"}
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


class ChatAssembler(Assembler):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._position_by_index: dict[int, int] = {}

    def feed(self, frame: Json) -> None:
        if usage := frame.get("usage"):
            self.usage = _usage(usage)
        if frame.get("error"):
            raise Failure.reported(frame)
        for choice in (frame.get("choices") or ())[:1]:
            delta = choice.get("delta") or {}
            thought = delta.get("reasoning_content") or delta.get("reasoning")
            self._gather(self._reasoning, "reasoning", thought)
            self._gather(self._text, "text", delta.get("content") or delta.get("refusal"))
            for fragment in delta.get("tool_calls") or ():
                self._add_to_call(fragment)
            if reason := choice.get("finish_reason"):
                if reason in _FAILED:
                    raise Failure.reported({"message": f"the reply ended with {reason}"})
                self.stop = _STOPS.get(reason, "end")

    def _add_to_call(self, fragment: Json) -> None:
        index, call_id = count(fragment, "index"), string(fragment, "id")
        function = fragment.get("function") or {}
        name = string(function, "name")
        position = self._position_by_index.get(index)
        # Some servers give every call the same index, or none: a new id and name tell them apart.
        if position is None or (name and call_id not in ("", self._calls[position].id)):
            position = self._position_by_index[index] = len(self._calls)
            self._calls.append(_Call())
        call = self._calls[position]
        call.id, call.name = call.id or call_id, call.name or name
        self._gather(call.arguments, position, function.get("arguments"))

    def _parts(self) -> list[Part]:
        thought = [Reasoning(joined(self._reasoning))] if self._reasoning else []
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

    def step(self, model: Model, parts: Sequence[Part], answered: Answered) -> list[Json]:
        text = "".join(part.text for part in parts if isinstance(part, Text))
        reply: Json = {"role": "assistant", "content": text}  # Never null: DeepSeek refuses it.
        if thought := "".join(part.text for part in parts if isinstance(part, Reasoning)):
            reply["reasoning_content"] = thought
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
