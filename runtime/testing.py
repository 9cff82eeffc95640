"""A scripted model, for testing tools and prompts without a key or network.

Its replies are streamed in the Chat Completions format through the real client.
"""

import json
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import httpx

from refold.runtime.api import Session
from refold.runtime.providers.catalog import ModelChoice, choose, provider_named
from refold.runtime.providers.wire import Json
from refold.runtime.session.turns import Answer

__all__ = ["Call", "HttpError", "Reply", "ScriptedModel", "patch", "shell"]

_CHOICE = ModelChoice(model="/scripted", transport="chat", base_url="http://scripted.invalid")


@dataclass(frozen=True)
class Call:
    tool: str
    arguments: Mapping[str, Any] | str  # A string is sent as it is, so it may be malformed.


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: Sequence[Call] = ()


@dataclass(frozen=True)
class HttpError:
    status: int
    message: str = "scripted error"


def shell(command: str) -> Call:
    """Return a call that runs a shell command."""
    return Call("exec_command", {"cmd": command})


def patch(text: str) -> Call:
    """Return a call that applies a patch."""
    return Call("apply_patch", {"input": text})


Step = Reply | Call | HttpError | str  # A lone call or string is a reply with only that.


class ScriptedModel(httpx.AsyncBaseTransport):
    """Answers each request with the next step. With `home`, the user's settings are not used."""

    def __init__(self, *steps: Step, home: Path | None = None) -> None:
        self.remaining = deque(steps)
        self.requests: list[Json] = []  # The request bodies received.
        self._home = home

    def add(self, *steps: Step) -> None:
        self.remaining += steps

    @property
    def results(self) -> list[str]:
        """The results of the tool calls in the latest request."""
        messages = self.requests[-1]["messages"] if self.requests else ()
        return [message["content"] for message in messages if message["role"] == "tool"]

    def session(
        self,
        workspace: Path | str,
        *,
        environment: Mapping[str, str] = os.environ,
        **options: Any,
    ) -> Session:
        """Return a real session that uses this model. `options` go to `Session`."""
        key = provider_named(choose(_CHOICE).provider).key_variables[0]
        environment = {**environment, key: environment.get(key) or "none"}
        if self._home:
            # Without HOME, none of the developer's own servers, hooks or skills is found.
            environment.pop("HOME", None)
            environment["REFOLD_HOME"] = str(self._home)
        return Session(
            workspace, choice=_CHOICE, environment=environment, transport=self, **options
        )

    def run(self, prompt: str, workspace: Path | str, **options: Any) -> Answer:
        """Run one turn from a test that is not async."""

        async def turn() -> Answer:
            async with self.session(workspace, **options) as session:
                return await session.run(prompt)

        return anyio.run(turn)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self.requests.append(json.loads(await request.aread()))
        spent = HttpError(400, f"the script has no reply for request {len(self.requests)}")
        step = self.remaining.popleft() if self.remaining else spent
        if isinstance(step, HttpError):
            error = {"error": {"message": step.message}}
            return httpx.Response(step.status, headers={"Retry-After": "0"}, json=error)
        if not isinstance(step, Reply):
            step = Reply(step) if isinstance(step, str) else Reply(calls=[step])
        return httpx.Response(200, content=_stream(step, len(self.requests)))


def _stream(reply: Reply, number: int) -> bytes:
    deltas: list[Json] = [{"content": word} for word in re.findall(r"\S+\s*|\s+", reply.text)]
    for index, call in enumerate(reply.calls):
        given = call.arguments
        arguments = given if isinstance(given, str) else json.dumps(dict(given))
        function = {"name": call.tool, "arguments": arguments}
        fragment = {"index": index, "id": f"call_{number}_{index}", "function": function}
        deltas.append({"tool_calls": [fragment]})
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": "stop"}]
    return "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices).encode()
