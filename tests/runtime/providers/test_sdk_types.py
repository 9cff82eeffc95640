"""Our request bodies against the request types of the official SDKs."""

from collections.abc import Iterable
from functools import cache
from types import UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin

import pytest
from typing_extensions import get_type_hints, is_typeddict

from support.scripted_provider import Patch, Reply, ToolCall
from support.strict_hosts import PNG, give_keys
from support.user import DONE

PLAN = ToolCall("update_plan", {"plan": []})
STEPS = [
    Reply(reasoning="Hm.", text="So.", calls=[PLAN, Patch("no patch")]),
    Reply(text="And.", calls=[PLAN]),
    Reply(reasoning="Well.", text="Done."),
]


@cache
def hints(kind):
    return get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Stricter than pydantic, which lets unknown fields pass and checks an Iterable lazily."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        return fits(value, inner[0])
    if origin in (Union, UnionType):
        return any(fits(value, option) for option in inner)
    if origin is Literal:
        return value in inner
    if is_typeddict(kind):
        fields = hints(kind)
        required = {name for name, hint in fields.items() if get_origin(hint) is Required}
        complete = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return complete and all(fits(item, fields[name]) for name, item in value.items())
    if origin is dict:
        return isinstance(value, dict)
    if origin and issubclass(origin, Iterable):
        return isinstance(value, list) and all(fits(item, inner[0]) for item in value)
    return isinstance(kind, type) and isinstance(value, kind)


def request_type(wire):
    module, name = {
        "responses": ("openai.types.responses.response_create_params", "Response"),
        "chat": ("openai.types.chat.completion_create_params", "Completion"),
        "messages": ("anthropic.types.message_create_params", "Message"),
    }[wire]
    return getattr(pytest.importorskip(module), f"{name}CreateParamsStreaming")


@pytest.mark.parametrize("effort", ["off", "low", "max"])
@pytest.mark.parametrize(
    ("model", "wire"),
    [
        ("openai/gpt-6-luna", "responses"),
        ("openai/gpt-5.2", "chat"),
        ("chatgpt", "responses"),
        ("xai", "responses"),
        ("anthropic/claude-haiku-5-5", "messages"),
        ("anthropic/claude-haiku-4-5", "messages"),
    ],
)
def test_a_request_is_what_the_sdk_would_take(user, model, wire, effort):
    give_keys(user)
    user.write("a.png", PNG)
    user.work("Another provider's turn, with @a.png", STEPS)

    _, requests = user.work("Go.", STEPS, resume="last", model=model, transport=wire, effort=effort)

    kind, body = request_type(wire), requests[-1].json()
    assert [name for name in body if not fits(body[name], hints(kind)[name])] == []
    assert fits(body, kind)


def test_the_check_refuses_what_is_unknown_or_missing(user):
    give_keys(user)
    body = user.work("Go.", [DONE], model="anthropic")[1][0].json()
    kind = request_type("messages")

    assert fits(body, kind)
    assert not fits(body | {"thinking": {"type": "adaptive", "depth": 1}}, kind)
    assert not fits(body | {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, kind)
