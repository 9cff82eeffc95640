import asyncio
import json
from contextlib import asynccontextmanager

import acp
import pytest
from acp import schema

from support.rules import check_request
from support.scripted_provider import ScriptedProvider
from support.user import PROGRAM


class Editor:
    """The official client, on the real program. It picks each of `answers` in turn."""

    def __init__(self, user, answers):
        self.user, self.answers = user, list(answers)
        self.received, self.questions = [], []

    async def session_update(self, **_):
        pass

    async def request_permission(self, tool_call, options, **_):
        self.questions.append((tool_call, options))
        answer = self.answers.pop(0)
        answer = await answer() if callable(answer) else answer
        outcome = (
            {"outcome": "selected", "optionId": answer} if answer else {"outcome": "cancelled"}
        )
        return schema.RequestPermissionResponse(outcome=outcome)

    def observe(self, event):
        if event.direction == "incoming":
            self.received.append(event.message)

    async def new(self, **params):
        self.opened = await self.agent.new_session(
            **{"cwd": str(self.user.project), "mcp_servers": [], **params}
        )
        self.id = self.opened.session_id
        return self.id

    async def load(self, session):
        self.id = session
        return await self.agent.load_session(str(self.user.project), session, [])

    async def say(self, *blocks):
        blocks = [schema.TextContentBlock(text=b) if isinstance(b, str) else b for b in blocks]
        return (await self.agent.prompt(self.id, blocks)).stop_reason

    async def call(self, method, **params):
        return await self.agent.ext_method(f"refold/{method}", {"sessionId": self.id, **params})

    def updates(self, kind=None):
        sent = [m["params"] for m in self.received if m.get("method") == "session/update"]
        for params in sent:
            schema.SessionNotification.model_validate(params)
        return [p["update"] for p in sent if kind in (None, p["update"]["sessionUpdate"])]

    def text(self, kind="agent_message_chunk"):
        return "".join(update["content"].get("text", "") for update in self.updates(kind))

    @property
    def calls(self):
        """Each tool call, as its updates have left it."""
        calls = {}
        for update in self.updates():
            if update["sessionUpdate"] == "tool_call":
                assert calls.setdefault(update["toolCallId"], {**update}) == update
            elif update["sessionUpdate"] == "tool_call_update":
                calls[update["toolCallId"]].update(update)
        return list(calls.values())

    async def sees(self, text):
        async with asyncio.timeout(30):
            while text not in json.dumps(self.received):
                await asyncio.sleep(0.01)


@pytest.fixture
def editor(user):
    @asynccontextmanager
    async def connected(script=(), *flags, answers=(), **capabilities):
        client = Editor(user, answers)
        with ScriptedProvider(script) as provider:
            client.url, client.provider = provider.url, provider
            async with acp.spawn_agent_process(
                client,
                *PROGRAM,
                *("acp", "--base-url", provider.url, *flags),
                env=user.env,
                cwd=user.root,
                observers=[client.observe],
                transport_kwargs={"limit": 2**26, "stderr": asyncio.subprocess.PIPE},
            ) as (client.agent, client.process):
                client.hello = await client.agent.initialize(
                    acp.PROTOCOL_VERSION, schema.ClientCapabilities(**capabilities)
                )
                yield client
            assert b"Traceback" not in await client.process.stderr.read()
        for request in provider.turns:
            check_request(request.body, reasoning_required=False)

    return connected
