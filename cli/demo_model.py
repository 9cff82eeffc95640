"""The demo's stand-in for a model: fixed replies, streamed on the Chat wire without a network."""

import json
import re
from collections.abc import Iterable

import httpx

Reply = tuple[str, str, dict[str, object]]  # What it says, the tool that it calls, the arguments.


def scripted(replies: Iterable[Reply]) -> httpx.AsyncBaseTransport:
    remaining = enumerate(replies)

    def answer(request: httpx.Request) -> httpx.Response:
        number, (text, tool, arguments) = next(remaining)
        deltas: list[object] = [{"content": word} for word in re.findall(r"\S+\s*", text)]
        if tool:
            function = {"name": tool, "arguments": json.dumps(arguments)}
            deltas.append({"tool_calls": [{"id": f"call_{number}", "function": function}]})
        choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
        frames = (f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
        return httpx.Response(200, content="".join(frames).encode())

    return httpx.MockTransport(answer)
