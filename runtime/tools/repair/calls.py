"""Turns a call as the model sent it into the call that runs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from refold.events.values import ToolCall
from refold.runtime.tools.repair import foreign
from refold.runtime.tools.repair.values import Arguments, Unclear, conform, decode, plain_name
from refold.runtime.tools.tool import Tool

_WRAPPERS = ("arguments", "args", "parameters", "input")


class UnknownTool(Exception):
    """No available tool has the call's name, or does the job of another agent's that has."""


def understand(call: ToolCall, tools: Mapping[str, Tool]) -> ToolCall:
    """Return the call in its tool's own terms, or the same object if it already is.

    Raises Unclear if it has no single meaning. The result must still be validated.
    """
    name = _name_among(call.name, tools)
    tool = tools.get(name)
    if not (tool or foreign.is_known(name)):
        raise UnknownTool
    try:
        given = sent = _arguments_of(call)
        if not (tool and tool.is_external):  # An external tool's arguments are its own.
            name, given = foreign.translate(name, _unwrapped(sent))
        if (tool := tools.get(name)) is None or (tool.is_external and given is not sent):
            raise UnknownTool
        text = msgspec.json.encode(conform(given, tool.accepted, closed=not tool.is_external))
        is_same = (
            call.arguments == sent.get("input") if call.freeform else _is_object(call.arguments)
        )
        if is_same and name == call.name and text == msgspec.json.encode(sent):
            return call
        return replace(call, name=name, arguments=text.decode(), freeform=False)
    except (ValueError, RecursionError, OverflowError) as error:
        raise Unclear(f"they are not valid JSON, and may have been cut off: {error}") from None


def _is_object(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(msgspec.json.decode(text or "{}"), dict)
    return False


def _arguments_of(call: ToolCall) -> Arguments:
    text = call.arguments
    start = text.lstrip()[:5]
    if start.startswith(("***", "--- ", "diff ")) or (
        call.freeform and not start.startswith(("{", '"'))
    ):
        return {"input": text}
    value = decode(text)
    if isinstance(value, str):  # It was encoded twice, or is the text of a patch.
        value = decode(value) if value.lstrip().startswith("{") else {"input": value}
    if not isinstance(value, dict):
        raise Unclear("they must be a JSON object")
    return value


def _unwrapped(given: Arguments) -> Arguments:
    """Return the arguments inside a wrapper such as `{"arguments": {...}}`."""
    if len(given) != 1:
        return given
    inner: Any
    [(name, inner)] = given.items()
    if name in _WRAPPERS and isinstance(inner, str) and inner.lstrip().startswith("{"):
        with suppress(ValueError):
            inner = decode(inner)
    return inner if name in _WRAPPERS and isinstance(inner, dict) else given


def _name_among(name: str, tools: Mapping[str, Tool]) -> str:
    """Return the tool's own spelling of a name, if exactly one tool has it."""
    if name in tools:
        return name
    name = name.strip().removeprefix("functions.").removeprefix("default_api:")
    alike = [each for each in tools if plain_name(each) == plain_name(name)]
    return alike[0] if len(alike) == 1 else name
