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

    def feed(self, frame: Json) -> None:
        kind = string(frame, "type")
        if channel := _TEXT_DELTAS.get(kind):
            pieces = self._text if channel == "text" else self._other
            self._gather(pieces, channel, frame.get("delta"))
        elif kind in _CALL_DELTAS:
            self._gather(self._other, count(frame, "output_index"), frame.get("delta"))
        elif kind == "response.output_item.done":
            if part := _part(frame["item"]):
                self._done.append(part)
            if isinstance(part, Text):
                self._text.clear()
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
        if kind == "response.failed":
            raise Failure.reported(response)
        stop: Stop = "end"
        if kind == "response.incomplete" or response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            stop = "refused" if reason == "content_filter" else "length"
        self.stop, self.closed = stop, True

    def _parts(self) -> list[Part]:
        return [*self._done, Text(joined(self._text))]


def _part(item: Json) -> Part | None:
    call_id, name = string(item, "call_id"), string(item, "name")
    match item.get("type"):
        case "message":
            return Text(_text_of(item.get("content")))
        case "reasoning":
            text = _text_of(item.get("content")) or _text_of(item.get("summary"))
            return Reasoning(text, string(item, "encrypted_content"), string(item, "id"))
        case "function_call":
            return ToolCall(call_id, name, string(item, "arguments"))
        case "custom_tool_call":
            return ToolCall(call_id, name, string(item, "input"), freeform=True)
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
        return {"tools": tools, "instructions": state.instructions}, []

    def step(self, model: Model, parts: Sequence[Part], answered: Answered) -> list[Json]:
        # Reasoning, message, all calls, all outputs: a message between two calls is a 400.
        items = [_reasoning(part) for part in parts if isinstance(part, Reasoning)]
        items += [_message(part) for part in parts if isinstance(part, Text)]
        outputs = []
        for call, result in answered:
            if call.freeform and model.freeform_tools:
                kind, content = "custom_tool_call", {"input": call.arguments}
            else:
                kind, content = "function_call", {"arguments": json_arguments(call)}
            items.append({"type": kind, "call_id": call.id, "name": call.name, **content})
            outputs.append({"type": f"{kind}_output", "call_id": call.id, "output": result.text})
        return items + outputs


def _tool(model: Model, tool: ToolSpec) -> Json:
    named = {"name": tool.name, "description": tool.description}
    if tool.freeform and model.freeform_tools:
        return {"type": "custom", **named}
    # Left out, `strict` may count as true, and the schema would be tightened.
    return {"type": "function", **named, "parameters": tool.parameters, "strict": False}


def _reasoning(part: Reasoning) -> Json:
    content = [{"type": "reasoning_text", "text": part.text}]
    return {"type": "reasoning", "summary": [], "content": content}


def _message(part: Text) -> Json:
    content = [{"type": "output_text", "text": part.text}]
    return {"type": "message", "role": "assistant", "content": content}
