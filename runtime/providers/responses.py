"""The Responses wire."""

from collections.abc import Sequence

from refold.events.state import State
from refold.events.types import Stop
from refold.events.values import Model, Part, Reasoning, Text, ToolCall, ToolSpec, Usage
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.wire import (
    Answered,
    Assembler,
    Channel,
    Dialect,
    Json,
    OnDelta,
    Picture,
    billed,
    calls_last,
    count,
    joined,
    json_arguments,
    string,
)

_TEXT_DELTAS: dict[str, Channel] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
_CALL_DELTAS = {"response.function_call_arguments.delta", "response.custom_tool_call_input.delta"}
_ENDINGS = {"response.completed", "response.done", "response.incomplete", "response.failed"}


class ResponsesAssembler(Assembler):
    """Builds the reply from `output_item.done`: some servers leave the final output empty."""

    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._done: list[Part] = []
        self._text: list[str] = []  # Of an item that is not done, and never is if it is cut off.
        self._other: list[str] = []
        self._tied = False  # An item's id matters only after encrypted reasoning.

    def feed(self, frame: Json) -> None:
        kind = string(frame, "type")
        if channel := _TEXT_DELTAS.get(kind):
            pieces = self._text if channel == "text" else self._other
            self._gather(pieces, channel, frame.get("delta"))
        elif kind in _CALL_DELTAS:
            self._gather(self._other, count(frame, "output_index"), frame.get("delta"))
        elif kind == "response.output_item.done":
            if part := _part(frame["item"], tied=self._tied):
                self._hold_part(part)
                self._done.append(part)
            if isinstance(part, Text):
                self._text.clear()
            elif isinstance(part, Reasoning) and part.signature:
                self._tied = True
        elif kind in _ENDINGS:
            self._end(kind, frame.get("response") or {})
        elif kind == "error" or frame.get("error"):
            raise Failure.reported(frame)

    def _end(self, kind: str, response: Json) -> None:
        usage = response.get("usage")
        self.usage = Usage(
            input=count(usage, "input_tokens"),
            cache_read=count(usage, "input_tokens_details", "cached_tokens"),
            cache_write=count(usage, "input_tokens_details", "cache_write_tokens"),
            output=count(usage, "output_tokens"),
        )
        self.cost = billed(usage)
        if kind == "response.failed":
            raise Failure.reported(response)
        stop: Stop = "end"
        if kind == "response.incomplete" or response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            stop = "refused" if reason == "content_filter" else "length"
        self.stop, self.closed = stop, True

    def _parts(self) -> list[Part]:
        return [*self._done, Text(joined(self._text))]


def _part(item: Json, *, tied: bool) -> Part | None:
    call_id, name = string(item, "call_id"), string(item, "name")
    item_id = string(item, "id") if tied else ""
    match item.get("type"):
        case "message":
            return Text(_text_of(item.get("content")), item_id, string(item, "phase"))
        case "reasoning":
            text = _text_of(item.get("content")) or _text_of(item.get("summary"))
            return Reasoning(text, string(item, "encrypted_content"), string(item, "id"))
        case "function_call":
            return ToolCall(call_id, name, string(item, "arguments"), item_id=item_id)
        case "custom_tool_call":
            return ToolCall(call_id, name, string(item, "input"), freeform=True, item_id=item_id)
    return None


def _text_of(blocks: list[Json] | None) -> str:
    return joined([string(block, "text") or string(block, "refusal") for block in blocks or ()])


class Responses(Dialect):
    path = "/responses"
    history_field = "input"
    max_output_field = "max_output_tokens"
    assembler = ResponsesAssembler

    def opening(self, state: State) -> tuple[Json, list[Json]]:
        tools = [_tool(state.model, tool) for tool in state.tools]
        if state.model.developer_prompt:
            return {"tools": tools}, [{"role": "developer", "content": state.instructions}]
        return {"tools": tools, "instructions": state.instructions}, []

    def illustrated(self, text: str, pictures: Sequence[Picture]) -> list[Json]:
        images = [{"type": "input_image", "image_url": p.url, "detail": "auto"} for p in pictures]
        return [*images, {"type": "input_text", "text": text}]

    def step(self, model: Model, parts: Sequence[Part], answered: Answered) -> list[Json]:
        outputs = [
            {"type": f"{_kind(model, call)}_output", "call_id": call.id, "output": result.text}
            for call, result in answered
        ]
        return [_item(model, part) for part in calls_last(model, parts)] + outputs


def _tool(model: Model, tool: ToolSpec) -> Json:
    named = {"name": tool.name, "description": tool.description}
    if tool.freeform and model.freeform_tools:
        return {"type": "custom", **named}
    # Left out, `strict` may count as true, and the schema would be tightened.
    return {"type": "function", **named, "parameters": tool.parameters, "strict": False}


def _kind(model: Model, call: ToolCall) -> str:
    return "custom_tool_call" if call.freeform and model.freeform_tools else "function_call"


def _item(model: Model, part: Part) -> Json:
    match part:
        case Reasoning():
            return _reasoning(model, part)
        case Text():
            return _message(model, part)
        case ToolCall():
            return _call(model, part)


def _reasoning(model: Model, part: Reasoning) -> Json:
    if not model.signed_reasoning:
        content = [{"type": "reasoning_text", "text": part.text}]
        return {"type": "reasoning", "summary": [], "content": content}
    summary = [{"type": "summary_text", "text": part.text}] if part.text else []
    sealed = {"id": part.id, "summary": summary, "encrypted_content": part.signature}
    return {"type": "reasoning", **sealed}


def _message(model: Model, part: Text) -> Json:
    message: Json = {"type": "message", "role": "assistant"}
    block = {"type": "output_text", "text": part.text}
    if not model.signed_reasoning:
        return message | {"content": [block]}
    if part.phase and model.developer_prompt:  # Both are OpenAI's alone.
        message["phase"] = part.phase
    if not part.item_id:
        return message | {"content": part.text}
    content = [{**block, "annotations": []}]
    return message | {"id": part.item_id, "status": "completed", "content": content}


def _call(model: Model, call: ToolCall) -> Json:
    item: Json = {"type": _kind(model, call), "call_id": call.id, "name": call.name}
    is_tied = model.signed_reasoning and call.item_id
    if item["type"] == "custom_tool_call":
        item["input"] = call.arguments
        return item | {"id": call.item_id} if is_tied else item
    item["arguments"] = json_arguments(call)
    return item | {"id": call.item_id, "status": "completed"} if is_tied else item
