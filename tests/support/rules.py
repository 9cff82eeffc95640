"""Check a request against the rules of the strictest provider."""

import json
import re

WIRES = ("responses", "chat", "messages")
_INSIST_ON_REASONING = ("deepseek", "kimi", "k3")


def check_request(body, *, reasoning_required=True):
    """Assert that a body is valid. Returns its history as (kind, id, text) entries."""
    request = json.loads(body.decode())
    json.dumps(request, ensure_ascii=False).encode()  # No lone surrogates.
    reasoning_required &= request.get("model", "").startswith(_INSIST_ON_REASONING)
    if "input" in request:
        entries = list(_responses(request["input"]))
    elif "system" in request:
        assert request["max_tokens"] > 0
        entries = list(_messages(request["messages"]))
    else:
        assert request["messages"][0]["role"] == "system"
        entries = list(_chat(request["messages"][1:]))

    seen, waiting, previous = set(), [], None
    for kind, call_id, text in entries:
        if kind == "result":
            assert waiting and waiting.pop(0) == call_id, f"a result without its call: {call_id}"
            assert text, "an empty result"
        elif kind == "call":
            assert previous != "result" or not waiting, "a call among results"
            assert call_id and call_id not in seen, f"a missing or repeated id: {call_id}"
            seen.add(call_id)
            waiting.append(call_id)
        else:
            assert not waiting, f"no result for {waiting}"
            assert text.strip() or kind == "reasoning", f"an empty {kind}"
        if reasoning_required and kind in ("call", "assistant"):
            assert previous in ("reasoning", "assistant", "call"), "reasoning must be passed back"
        previous = kind
    assert previous in ("user", "result") and not waiting
    return entries


def texts(body, kind):
    return [text for found, _, text in check_request(body) if found == kind]


def _function(name, arguments):
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
    assert isinstance(json.loads(arguments), dict)
    return arguments


def _prompt(content):
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        match part:
            case {"type": "text" | "input_text", "text": text}:
                yield "user", None, text
            case {"image_url": {"url": url}} | {"image_url": url}:
                assert re.match(r"data:image/\w+;base64,", url)
                yield "image", None, url.partition(",")[2]
            case _:
                raise AssertionError(f"not valid content: {part}")


def _responses(items):
    kinds = {}
    for item in items:
        match item:
            case {"type": "additional_tools", "role": "developer"} if item is items[0]:
                items = items[1:]
            case {"role": "developer"} if item is items[0]:
                pass
            case {"role": "user", "content": content}:
                yield from _prompt(content)
            case {"role": "assistant", "content": str(text)}:
                yield "assistant", None, text
            case {"role": "assistant", "content": [{"type": "output_text", "text": text}]}:
                yield "assistant", None, text
            case {"type": "reasoning", "summary": [], "content": [{"text": text}]} if text:
                yield "reasoning", None, text
            case {"type": "reasoning", "summary": list(), "encrypted_content": str()}:
                yield "reasoning", None, "".join(part["text"] for part in item["summary"])
            case {"type": "function_call", "call_id": call_id}:
                kinds[call_id] = "function_call_output"
                yield "call", call_id, _function(item["name"], item["arguments"])
            case {"type": "custom_tool_call", "call_id": call_id, "input": text}:
                kinds[call_id] = "custom_tool_call_output"
                yield "call", call_id, text
            case {"type": kind, "call_id": call_id, "output": text} if kinds.get(call_id) == kind:
                yield "result", call_id, text
            case _:
                raise AssertionError(f"not a valid item: {item}")


def _chat(messages):
    for message in messages:
        if message["role"] == "user":
            yield from _prompt(message["content"])
            continue
        if message["role"] == "tool":
            yield "result", message["tool_call_id"], message["content"]
            continue
        assert message["role"] == "assistant"
        match message["content"]:
            case [{"type": "thinking", "thinking": [{"text": thought}]}, *rest]:  # Mistral's form.
                yield "reasoning", None, thought
                message = message | {"content": "".join(part["text"] for part in rest)}
        assert isinstance(message["content"], str)
        assert message["content"] or message["tool_calls"]
        for name in {"reasoning_content", "reasoning"} & message.keys():
            yield "reasoning", None, message[name]
        for detail in message.get("reasoning_details", ()):
            yield "reasoning", None, detail.get("text", "")
        if message["content"]:
            yield "assistant", None, message["content"]
        for call in message.get("tool_calls", ()):
            yield "call", call["id"], _function(**call["function"])


def _messages(messages):
    calls = []
    for message in messages:
        blocks = message["content"]
        assert blocks
        if isinstance(blocks, str):
            blocks = [{"type": "text", "text": blocks}]
        opening = [block.get("tool_use_id") for block in blocks[: len(calls)]]
        assert opening == calls, "the next message must open with every result"
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for block in blocks:
            match block["type"]:
                case "text":
                    yield message["role"], None, block["text"]
                case "image":
                    yield "image", None, block["source"]["data"]
                case "thinking" | "redacted_thinking":
                    yield "reasoning", None, block.get("thinking", "")
                case "tool_use":
                    yield "call", block["id"], _function(block["name"], json.dumps(block["input"]))
                case "tool_result":
                    yield "result", block["tool_use_id"], block["content"]
