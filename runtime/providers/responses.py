"""The OpenAI Responses format."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from refold.events.state import State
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
    arguments_text,
    billed,
    calls_last,
    count,
    joined,
    json_arguments,
    string,
    unreadable,
)

# For each kind of delta: the type of the item that it belongs to.
_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
    "response.custom_tool_call_input.delta": "custom_tool_call",
}
_CHANNELS: dict[str, Channel] = {"message": "text", "reasoning": "reasoning"}
_ENDINGS = {"response.completed", "response.done", "response.incomplete", "response.failed"}
# The provider runs these tools itself, and their outcome is in the text.
_SERVER_TOOLS = {"web_search_call", "file_search_call", "x_search_call", "code_interpreter_call"}


class _Item(Struct):
    """One item of the output: its latest full form, and the deltas that were streamed for it."""

    fields: Json
    pieces: list[str] = []
    is_done: bool = False


class ResponsesAssembler(Assembler):
    """Builds the reply from three sources, because servers fill in different ones.

    An item's `done` event is preferred, then the final `output`, then the deltas.
    """

    def __init__(self, on_delta: OnDelta) -> None:
        super().__init__(on_delta)
        self._items: list[_Item] = []
        self._latest: dict[tuple[str, object], _Item] = {}  # By type, and id, index or None.

    def feed(self, frame: Json) -> None:
        kind = frame.get("type", "")
        if item_type := _DELTAS.get(kind):
            item = self._latest.get((item_type, frame.get("item_id", "")))
            if item is None or item.is_done:
                item = self._item(item_type, frame.get("item_id"), frame.get("output_index"))
            channel = _CHANNELS.get(item_type) or count(frame, "output_index")
            self._gather(item.pieces, channel, frame.get("delta"))
        elif kind in ("response.output_item.added", "response.output_item.done"):
            fields, is_done = frame["item"], kind.endswith("done")
            place = fields["type"], fields.get("id"), frame.get("output_index")
            item = self._item(*place) if is_done else self._new_item(*place)
            # The encrypted reasoning in an `added` event may be incomplete.
            self._update(item, fields if is_done else fields | {"encrypted_content": ""})
            item.is_done = is_done
        elif kind in _ENDINGS:
            self._end(kind.removeprefix("response."), frame.get("response") or {})
        elif kind == "error" or frame.get("error"):
            raise Failure.reported(frame)
        elif frame.get("object") == "response":
            self._end(string(frame, "status"), frame)

    def _item(self, item_type: str, item_id: object, index: object) -> _Item:
        """Return the unfinished item that an event belongs to. Servers may omit its id or index."""
        # Only calls are streamed side by side, so other events belong to the latest item.
        fallback = index if item_type.endswith("_call") else None
        for key in (item_id or index, index, fallback):
            if (item := self._latest.get((item_type, key))) and not item.is_done:
                return item
        return self._new_item(item_type, item_id, index)

    def _new_item(self, item_type: str, item_id: object, index: object) -> _Item:
        self._hold_part((item_type, item_id, index))
        self._items.append(item := _Item({"type": item_type}))
        self._latest |= {(item_type, key): item for key in (item_id or None, index, None)}
        return item

    def _update(self, item: _Item, fields: Json) -> None:
        _part(fields)  # Fail now if it cannot be read.
        self._hold_part(fields)
        item.fields = item.fields | fields

    def _end(self, status: str, response: Json) -> None:
        usage = response.get("usage")
        self.usage = Usage(
            input=count(usage, "input_tokens"),
            cache_read=count(usage, "input_tokens_details", "cached_tokens"),
            cache_write=count(usage, "input_tokens_details", "cache_write_tokens"),
            output=count(usage, "output_tokens"),
        )
        self.cost = billed(usage)
        statuses = status, response.get("status")
        if "failed" in statuses or "cancelled" in statuses:
            raise Failure.reported(response.get("error") or "the provider gave up on the reply")
        self._complete_from(response.get("output") or [])
        if "incomplete" in statuses:
            self._stop_for((response.get("incomplete_details") or {}).get("reason") or "length")
        self.close()

    def _complete_from(self, output: list[Json]) -> None:
        """Match the final output to the streamed items by type and order, and fill the gaps."""
        streamed: dict[str, list[_Item]] = {}
        for item in reversed(self._items):
            streamed.setdefault(item.fields["type"], []).append(item)
        for fields in output:
            if waiting := streamed.get(fields["type"]):
                item = waiting.pop()
            else:
                self._items.append(item := _Item({}))
            if not item.is_done:
                self._update(item, fields)

    def _parts(self) -> list[Part]:
        parts: list[Part] = []
        is_tied = False  # An item's id is needed only after encrypted reasoning.
        for item in self._items:
            part = _part(item.fields, joined(item.pieces))
            if isinstance(part, Reasoning):
                is_tied = is_tied or bool(part.signature)
            elif part and is_tied:
                part = replace(part, item_id=string(item.fields, "id"))
            if part:
                parts.append(part)
        return parts


def _part(item: Json, streamed: str = "") -> Part | None:
    call_id, name = string(item, "call_id"), string(item, "name")
    match kind := item.get("type"):
        case "message":
            return Text(_text_of(item.get("content")) or streamed, phase=string(item, "phase"))
        case "reasoning":
            text = _text_of(item.get("content")) or _text_of(item.get("summary"))
            signature = string(item, "encrypted_content")
            # Encrypted reasoning must go back exactly as the final item has it.
            return Reasoning(text if signature else text or streamed, signature, string(item, "id"))
        case "function_call":
            return ToolCall(call_id, name, arguments_text(item.get("arguments")) or streamed)
        case "custom_tool_call":
            return ToolCall(call_id, name, string(item, "input") or streamed, freeform=True)
    if kind in _SERVER_TOOLS:
        return None
    raise unreadable(kind)


def _text_of(blocks: list[Json] | str | None) -> str:
    if isinstance(blocks, str):
        return joined([blocks])
    for block in blocks or ():
        if not block.keys() & {"text", "refusal"}:
            raise unreadable(block.get("type"))
    return joined([string(block, "text") or string(block, "refusal") for block in blocks or ()])


class Responses(Dialect):
    path = "/responses"
    history_field = "input"
    max_output_field = "max_output_tokens"
    assembler = ResponsesAssembler

    def opening(self, state: State) -> tuple[Json, list[Json]]:
        tools = [_tool(state.model, tool) for tool in state.tools]
        prompt = {"role": "developer", "content": state.instructions}
        if state.model.tools_in_input and tools:
            return {}, [{"type": "additional_tools", "role": "developer", "tools": tools}, prompt]
        if state.model.developer_prompt:
            return {"tools": tools}, [prompt]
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
    # Without `strict: false`, the server may tighten the schema.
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
    if part.phase and model.developer_prompt:  # Only OpenAI knows either.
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
