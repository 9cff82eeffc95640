"""The Anthropic Messages format."""

import json
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from refold.events.state import State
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
    unreadable,
)

_MIN_THINKING_BUDGET = 1024
_COUNTS = (
    "input_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
    "output_tokens",
)
# For each kind of delta: the type of the block that it belongs to.
_DELTAS = {
    "text_delta": "text",
    "citations_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "tool_use",
}
_BLOCKS = {*_DELTAS.values(), "redacted_thinking"}
# The provider runs these tools itself, and their outcome is in the text.
_SERVER_TOOL_ENDINGS = ("_tool_use", "_tool_result")


class _Block(Struct):
    start: Json
    pieces: list[str] = []
    signature: list[str] = []


class MessagesAssembler(Assembler):
    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._blocks: list[_Block] = []
        self._latest: dict[int, _Block] = {}  # By index, which some gateways use more than once.
        self._counts = dict.fromkeys(_COUNTS, 0)

    def feed(self, frame: Json) -> None:
        kind, index = frame.get("type"), frame.get("index")
        index = index if type(index) is int and 0 <= index < 2**40 else 0
        if kind == "content_block_delta":
            self._add_delta(index, frame["delta"])
        elif kind == "content_block_start":
            self._start(index, frame["content_block"])
        elif kind == "message_start":
            self._add_message(frame["message"])
        elif kind == "message_delta":
            self._count(frame.get("usage"))
            self._add_stop(frame["delta"])
        elif kind == "message_stop":
            self.close()
        elif kind == "message":
            self._add_message(frame)
            self._add_stop(frame)
        elif kind == "error" or frame.get("error"):
            raise Failure.reported(frame)

    def _add_message(self, message: Json) -> None:
        self._count(message.get("usage"))
        for index, start in enumerate(message.get("content") or ()):
            self._start(index, start)

    def _add_stop(self, fields: Json) -> None:
        if reason := fields.get("stop_reason"):
            self._stop_for(reason)
            details = fields.get("stop_details") or {}
            said = [text for name in ("category", "explanation") if (text := string(details, name))]
            self.stop_detail = ": ".join(said)[:1000] or reason

    def _start(self, index: int, start: Json) -> _Block:
        if start["type"] not in _BLOCKS and not start["type"].endswith(_SERVER_TOOL_ENDINGS):
            raise unreadable(start["type"])
        self._hold_part(start)
        self._blocks.append(block := _Block(start))
        self._latest[index] = block
        self._add(index, block, start)
        return block

    def _add_delta(self, index: int, delta: Json) -> None:
        block = self._latest.get(index)
        if block and delta.get("type") == "text_delta" and block.start["type"] == "text":
            self._gather(block.pieces, "text", delta.get("text"))  # The usual case, kept short.
            return
        block_type = (
            block.start["type"] if block and "type" not in delta else _DELTAS.get(delta["type"])
        )
        if block_type is None:
            raise unreadable(delta["type"])
        if block_type == "tool_use":
            if block is None or not block.start["type"].endswith("tool_use"):
                raise ValueError("arguments arrived without their call")
        elif block is None or block.start["type"] != block_type:
            block = self._start(index, {"type": block_type})  # Some gateways skip the start.
        self._add(index, block, delta)

    def _add(self, index: int, block: _Block, delta: Json) -> None:
        match block.start["type"]:
            case "text":
                self._gather(block.pieces, "text", delta.get("text"))
            case "thinking":
                self._gather(block.pieces, "reasoning", delta.get("thinking"))
                if signature := string(delta, "signature"):
                    self._hold(len(signature))
                    block.signature.append(signature)
            case "tool_use":
                self._gather(block.pieces, index, delta.get("partial_json"))

    def _count(self, usage: Json | None) -> None:
        # Later numbers replace earlier ones, and `input_tokens` leaves out the cache.
        for name in self._counts:
            if (usage or {}).get(name) is not None:
                self._counts[name] = count(usage, name)
        fresh, read, written, output = self._counts.values()
        self.usage = Usage(fresh + read + written, read, written, output)

    def _parts(self) -> list[Part]:
        return [part for block in self._blocks if (part := _part(block))]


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
    key_header = "x-api-key"
    headers = (("anthropic-version", "2023-06-01"),)
    assembler = MessagesAssembler

    def opening(self, state: State) -> tuple[Json, list[Json]]:
        # Without this, Claude sends nothing until an argument is complete, which can take minutes.
        eager = {"eager_input_streaming": True} if state.model.eager_tool_input else {}
        tools = [
            {"name": t.name, "description": t.description, "input_schema": t.parameters, **eager}
            for t in state.tools
        ]
        # The model's options have a cache marker for the end of the history. This second marker
        # keeps the tools and the prompt cached after a compaction, and for the next session.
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
                fits = max_output // 2 >= _MIN_THINKING_BUDGET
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
