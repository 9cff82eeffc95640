"""The OpenAI Chat Completions format, with the variations that other servers add."""

from collections.abc import Sequence

from msgspec import Struct

from refold.events.state import State
from refold.events.values import Model, Part, Reasoning, Text, ToolCall, Usage
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.think_tags import IN_TAGS
from refold.runtime.providers.wire import (
    Answered,
    Assembler,
    Dialect,
    Json,
    OnDelta,
    Picture,
    arguments_text,
    billed,
    count,
    joined,
    json_arguments,
    string,
    unreadable,
)

_USUAL_FIELD = "reasoning_content"
_REASONING_FIELDS = (_USUAL_FIELD, "reasoning", "reasoning_text")
_IN_CONTENT = "content"  # Mistral sends reasoning as `thinking` parts of the content.
# For each type of `reasoning_details` entry: the fields that hold its text and its signature.
_DETAIL_FIELDS = {
    "reasoning.text": ("text", "signature"),
    "reasoning.summary": ("summary", ""),
    "reasoning.encrypted": ("", "data"),
}
_MEDIA_FIELDS = ("images", "audio")


class _Call(Struct):
    id: str = ""
    name: str = ""
    arguments: list[str] = []
    extra: Json = {}


class _Detail(Struct):
    """An entry of OpenRouter's `reasoning_details`, which arrives in fragments."""

    rest: Json
    text: list[str] = []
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
        groq = frame.get("x_groq") or {}
        # Kimi and Groq each have their own place for the usage.
        if (
            usage := frame.get("usage")
            or groq.get("usage")
            or (choices and choices[0].get("usage"))
        ):
            self.usage, self.cost = _usage(usage), billed(usage)
        if frame.get("error") or frame.get("object") == "error":
            raise Failure.reported(frame)
        if groq.get("error"):
            raise Failure.reported(groq)
        for choice in choices:
            if choice.get("error"):
                raise Failure.reported(choice)
            if choice.get("index") and len(choices) > 1:
                raise unreadable("a second choice")
            if delta := choice.get("delta"):
                self._add(delta)
            elif not (self._text or self._calls):  # After deltas, `message` only repeats them.
                self._add(choice.get("message") or {"content": choice.get("text")})
            if reason := choice.get("finish_reason"):
                self._stop_for(reason)

    def _add(self, delta: Json) -> None:
        content = delta.get("content")
        if len(delta) == 1 and type(content) is str:  # The usual case, kept short for speed.
            self._gather(self._text, "text", content)
            return
        for name in _REASONING_FIELDS:
            if thought := delta.get(name):  # Where several are set, they hold the same text.
                self._add_reasoning(thought, name)
                break
        for fragment in delta.get("reasoning_details") or ():
            self._add_detail(fragment)
        self._add_content(content)
        self._gather(self._text, "text", delta.get("refusal"))
        for fragment in delta.get("tool_calls") or ():
            self._add_to_call(fragment)
        if function := delta.get("function_call"):  # The older form of a single call.
            self._add_to_call({"function": function})
        for name in _MEDIA_FIELDS:
            if delta.get(name):
                raise unreadable(name)

    def _add_reasoning(self, thought: object, field_name: str) -> None:
        self._gather(self._reasoning, "reasoning", thought)
        self._reasoning_field = "" if field_name == _USUAL_FIELD else field_name

    def _add_content(self, content: object) -> None:
        for part in content if isinstance(content, list) else [content]:
            match part:
                case None | str():
                    self._gather(self._text, "text", part)
                case {"type": "text" | "output_text", "text": text} | {"refusal": text}:
                    self._gather(self._text, "text", text)
                case {"type": "thinking", "thinking": list(thoughts)}:
                    for thought in thoughts:
                        self._add_reasoning(thought.get("text"), _IN_CONTENT)
                case {"type": "thinking", "thinking": text} | {"type": "reasoning", "text": text}:
                    self._add_reasoning(text, _USUAL_FIELD)
                case {"type": kind}:
                    raise unreadable(kind)
                case _:
                    raise TypeError("the content is neither text nor a list of parts")

    def _add_detail(self, fragment: Json) -> None:
        if (names := _DETAIL_FIELDS.get(string(fragment, "type"))) is None:
            raise unreadable(fragment.get("type"))
        text, signature = (string(fragment, name) for name in names)
        rest: Json = {
            name: fragment[name] for name in ("type", "id", "format", "index") if name in fragment
        }
        last = self._details[-1] if self._details else None
        # A signature ends an entry, so encrypted entries are never merged.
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
        if fragment.get("type") not in (None, "", "function"):
            raise unreadable(fragment["type"])
        function = fragment.get("function") or {}
        name = string(function, "name")
        position = self._position_by_index.get(index)
        if position is None or (name and _starts_another(self._calls[position], call_id)):
            position = self._position_by_index[index] = len(self._calls)
            self._hold_part(call_id)
            self._calls.append(_Call())
        call = self._calls[position]
        call.id = call.id or call_id
        if name and name != call.name:  # Servers may repeat the name, or send it in pieces.
            self._hold(len(name))
            call.name = name if name.startswith(call.name) else call.name + name
        if isinstance(extra := fragment.get("extra_content"), dict):
            self._hold_part(extra)
            call.extra |= extra
        self._gather(call.arguments, position, arguments_text(function.get("arguments")))

    def _parts(self) -> list[Part]:
        thought = [Reasoning(joined(d.text), d.signature, detail=d.rest) for d in self._details]
        # If the details have text, the plain reasoning is a copy of it.
        if self._reasoning and not any(part.text for part in thought):
            thought.insert(0, Reasoning(joined(self._reasoning), field=self._reasoning_field))
        calls = [ToolCall(c.id, c.name, joined(c.arguments), extra=c.extra) for c in self._calls]
        return [*thought, Text(joined(self._text)), *calls]


def _starts_another(call: _Call, call_id: str) -> bool:
    """Return whether a fragment with a name begins a new call at the same index.

    Some servers give every call the same index or none, and some also send no id.
    """
    if call_id and call.id:
        return call_id != call.id
    if not (call.arguments and call.arguments[-1].rstrip().endswith("}")):
        return False
    return bool(ToolCall("", "", joined(call.arguments)).given) or call.arguments == ["{}"]


def _usage(usage: Json) -> Usage:
    prompt, completion = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    if prompt:  # xAI and Gemini count reasoning only in the total, but bill it as output.
        completion = max(completion, count(usage, "total_tokens") - prompt)
    return Usage(
        input=prompt,
        cache_read=count(usage, "prompt_tokens_details", "cached_tokens")
        or count(usage, "prompt_cache_hit_tokens")
        or count(usage, "cached_tokens")
        or count(usage, "num_cached_tokens"),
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
        fields = {"stream_options": {"include_usage": True}} if state.model.stream_options else {}
        return {**fields, "tools": tools}, [{"role": "system", "content": state.instructions}]

    def illustrated(self, text: str, pictures: Sequence[Picture]) -> list[Json]:
        images = [{"type": "image_url", "image_url": {"url": each.url}} for each in pictures]
        return [*images, {"type": "text", "text": text}]

    def step(self, model: Model, parts: Sequence[Part], answered: Answered) -> list[Json]:
        text = "".join(part.text for part in parts if isinstance(part, Text))
        reply: Json = {"role": "assistant", "content": text}  # DeepSeek rejects null here.
        thoughts = [part for part in parts if isinstance(part, Reasoning)]
        if details := [_detail(thought) for thought in thoughts if thought.detail]:
            reply["reasoning_details"] = details
        elif reasoning := "".join(thought.text for thought in thoughts):
            reply |= _with_reasoning(text, reasoning, thoughts[0].field)
        if answered:
            calls = reply["tool_calls"] = [_call(call) for call, _ in answered]
            if model.call_extra_filler:  # Gemini checks the signature of a step's first call.
                calls[0].setdefault("extra_content", model.call_extra_filler)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": result.text}
            for call, result in answered
        ]
        return [reply, *results]


def _with_reasoning(text: str, reasoning: str, field_name: str) -> Json:
    """Put reasoning back where it came from, because servers may reject any other place."""
    if field_name == IN_TAGS:
        return {"content": f"<think>\n{reasoning}\n</think>\n\n{text}"}
    if field_name == _IN_CONTENT:
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}
        return {"content": [thinking, {"type": "text", "text": text}] if text else [thinking]}
    return {field_name or _USUAL_FIELD: reasoning}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json_arguments(call)}
    entry = {"id": call.id, "type": "function", "function": function}
    return entry | {"extra_content": call.extra} if call.extra else entry


def _detail(thought: Reasoning) -> Json:
    text, signature = _DETAIL_FIELDS.get(string(thought.detail, "type"), ("", ""))
    entry = {**thought.detail, text: thought.text}
    if thought.signature:
        entry[signature] = thought.signature
    return {name: value for name, value in entry.items() if name}
