"""The Anthropic Messages wire."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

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
    calls_last,
    count,
    joined,
    json_arguments,
    string,
)

_LEAST_BUDGET = 1024
_COUNTS = (
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "output_tokens",
)
_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refused",
}


@dataclass
class _Block:
    start: Json
    pieces: list[str] = field(default_factory=list)
    signature: list[str] = field(default_factory=list)


class MessagesAssembler(Assembler):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._blocks: dict[int, _Block] = {}
        self._counts = dict.fromkeys(_COUNTS, 0)

    def feed(self, frame: Json) -> None:
        kind, index = frame.get("type"), count(frame, "index")
        if kind == "content_block_delta":
            self._add(index, self._blocks[index], frame["delta"])
        elif kind == "content_block_start":
            block = self._blocks[index] = _Block(frame["content_block"])
            self._hold_part(block.start)
            self._add(index, block, block.start)
        elif kind == "message_start":
            self._count(frame["message"].get("usage"))
        elif kind == "message_delta":
            self._count(frame.get("usage"))
            if reason := frame["delta"].get("stop_reason"):
                self.stop = _STOPS.get(reason, "end")
        elif kind == "message_stop":
            self.closed = True
        elif kind == "error" or frame.get("error"):
            raise Failure.reported(frame)

    def _add(self, index: int, block: _Block, delta: Json) -> None:
        match block.start.get("type"):
            case "text":
                self._gather(block.pieces, "text", delta.get("text"))
            case "thinking":
                self._gather(block.pieces, "reasoning", delta.get("thinking"))
                if signature := string(delta, "signature"):
                    self._hold(len(signature))
                    block.signature.append(signature)
            case "tool_use":  # Not `server_tool_use`, which the provider runs itself.
                self._gather(block.pieces, index, delta.get("partial_json"))

    def _count(self, usage: Json | None) -> None:
        # Later numbers replace earlier ones, and `input_tokens` leaves out the cache.
        for name in self._counts:
            if (usage or {}).get(name) is not None:
                self._counts[name] = count(usage, name)
        fresh, read, written, output = self._counts.values()
        self.usage = Usage(fresh + read + written, read, written, output)

    def _parts(self) -> list[Part]:
        return [part for block in self._blocks.values() if (part := _part(block))]


def _part(block: _Block) -> Part | None:
    start, text = block.start, joined(block.pieces)
    match start.get("type"):
        case "text":
            return Text(text)
        case "thinking":
            return Reasoning(text, "".join(block.signature))
        case "redacted_thinking":
            return Reasoning("", string(start, "data"), redacted=True)
        case "tool_use":
            arguments = text or json.dumps(start.get("input") or {}, ensure_ascii=False)
            return ToolCall(string(start, "id"), string(start, "name"), arguments)
    return None


class Messages(Dialect):
    path = "/v1/messages"
    history_field = "messages"
    max_output_field = "max_tokens"
    assembler = MessagesAssembler

    def headers(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})

    def opening(self, state: State) -> tuple[Json, list[Json]]:
        tools = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in state.tools
        ]
        # The mark that moves along with the history is among the model's options. This one keeps
        # the tools and the prompt cached through a compaction, and for the next session.
        marked = {
            "type": "text",
            "text": state.instructions,
            "cache_control": {"type": "ephemeral"},
        }
        system = [marked] if state.model.cache_marks else state.instructions
        return {"tools": tools, "system": system}, []

    def closing(self, model: Model, options: Json, max_output: int) -> Json:
        match options:
            case {"thinking": {"budget_tokens": int(budget)}} if budget > max_output // 2:
                # The budget must be under the limit, and leave room for an answer.
                less = {"type": "enabled", "budget_tokens": max_output // 2}
                fits = max_output // 2 >= _LEAST_BUDGET
                options = options | {"thinking": less if fits else {"type": "disabled"}}
        return super().closing(model, options, max_output)

    def illustrated(self, text: str, pictures: Sequence[Picture]) -> list[Json]:
        sources = ({"type": "base64", "media_type": kind, "data": data} for kind, data in pictures)
        images = [{"type": "image", "source": source} for source in sources]
        return [*images, {"type": "text", "text": text}]

    def step(self, model: Model, parts: Sequence[Part], answered: Answered) -> list[Json]:
        reply = {"role": "assistant", "content": list(map(_block, calls_last(model, parts)))}
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": result.text}
            for call, result in answered
        ]
        return [reply, {"role": "user", "content": results}] if results else [reply]


def _block(part: Part) -> Json:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case Reasoning(redacted=True):
            return {"type": "redacted_thinking", "data": part.signature}
        case Reasoning():
            return {"type": "thinking", "thinking": part.text, "signature": part.signature}
        case ToolCall():
            arguments = msgspec.Raw(json_arguments(part))
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
