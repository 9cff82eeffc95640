"""Asking a server for its models and their limits."""

import json

import pytest

from support.scripted_provider import Reply, ScriptedProvider, Usage
from support.user import DONE

OPENROUTER = {"context_length": 9, "top_provider": {"context_length": 131072}}


async def ask(user, server, model, **options):
    async with user.session(server, model=model, **options) as session:
        await session.run("Go.")
        await session.run("Again.")
        return session.state


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("model", "path", "document", "window"),
    [
        (
            "vllm/m",
            "/models",
            {"data": [{"id": "x"}, {"id": "m", "max_model_len": 131072}]},
            131072,
        ),
        ("ollama/m", "/api/ps", {"models": [{"name": "m:latest", "context_length": 16384}]}, 16384),
        ("llamacpp", "/props", {"default_generation_settings": {"n_ctx": 65536}}, 65536),
        ("openrouter/m", "/models", {"data": [{"id": "m", **OPENROUTER}]}, 131072),
        (
            "anthropic/m",
            "/v1/models?limit=1000",
            {"data": [{"id": "m", "max_input_tokens": 500000}]},
            500000,
        ),
        ("vllm/m", "/models", {"data": [7, {"id": "m", "max_model_len": -1}]}, 32768),
        ("vllm/m", "/models", "nonsense", 32768),
        ("vllm/m", "/elsewhere", {}, 32768),
    ],
)
async def test_the_window_of_an_unknown_model_is_asked_for_once(
    user, model, path, document, window
):
    user.env |= {"OPENROUTER_API_KEY": "key-0123456789", "ANTHROPIC_API_KEY": "key-9876543210"}
    with ScriptedProvider([DONE, DONE], documents={path: document}) as server:
        state = await ask(user, server, model)

    assert state.window == window
    assert [request.method for request in server.requests] == ["POST", "GET", "POST"]


@pytest.mark.anyio
@pytest.mark.parametrize("model", ["deepseek", "vllm/m"])
async def test_a_window_from_the_catalogue_or_the_user_is_not_asked_for(user, model):
    user.configure("[providers.vllm]\nwindow = 50000\n")
    with ScriptedProvider([DONE, DONE]) as server:
        await ask(user, server, model)
    assert server.requests == server.turns


@pytest.mark.anyio
async def test_a_resumed_session_keeps_the_window_that_it_learned(user):
    long = Reply(text="Done.", usage=Usage(60_000))
    listed = {"/models": {"data": [{"id": "m", "max_model_len": 131072}]}}
    with ScriptedProvider([long] * 4, documents=listed) as server:
        await ask(user, server, "vllm/m")
        await ask(user, server, None, resume="last")
    assert user.events("compaction_started") == []


def test_models_list_shows_what_the_server_has(user):
    listed = {"data": [{"id": "deepseek-flash"}, {"id": "new\x1b[2J", "context_length": 4096}]}
    with ScriptedProvider([], documents={"/models": listed}) as server:
        user.configure(f'[providers.deepseek]\nbase_url = "{server.url}"\n')
        entries = json.loads(user.run("models", "list", "deepseek", "--json").expect().out)
        table = user.run("models", "list", "deepseek").expect().out

    assert [(each["window"], bool(each["prices"])) for each in entries] == [(10**6, True)]
    assert "deepseek/deepseek-flash" in table and "\x1b" not in table
    assert server.requests[0].headers["authorization"]
    assert "connection to" in user.run("models", "list", "deepseek").expect(1).err
