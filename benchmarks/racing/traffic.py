"""Reading what an agent sent, on any wire."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from support.scripted_provider import Json, Request


def without_cache_marks(value: Any) -> Any:
    """Drop cache_control, and the one-text-block wrapper that clients add to carry it."""
    if isinstance(value, list):
        return [without_cache_marks(item) for item in value]
    if not isinstance(value, dict):
        return value
    plain = {k: without_cache_marks(v) for k, v in value.items() if k != "cache_control"}
    if isinstance(plain.get("content"), str):
        plain["content"] = [{"type": "text", "text": plain["content"]}]
    return plain


def prompt_of(request: Request) -> list[Any]:
    """All that a provider's prefix cache sees, in order."""
    body = request.json()
    history = body.get("messages") or body.get("input") or []
    parts = [body.get("tools"), body.get("system") or body.get("instructions"), *history]
    return [without_cache_marks(part) for part in parts]


def prefix_breaks(turns: Sequence[Request]) -> int:
    pairs = itertools.pairwise(map(prompt_of, turns))
    return sum(len(new) <= len(old) or new[: len(old)] != old for old, new in pairs)


def objects(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from objects(item)


def tool_traffic(request: Request) -> tuple[list[str], dict[str, str]]:
    """The ids of the tool calls in a request's history, and the results by id."""
    calls, results = [], {}
    for item in objects(prompt_of(request)[2:]):
        kind = str(item.get("type"))
        if kind in ("function_call", "custom_tool_call"):
            calls.append(item["call_id"])
        elif kind in ("tool_use", "function") and "id" in item:
            calls.append(item["id"])
        elif kind.endswith("call_output"):
            results[item["call_id"]] = json.dumps(item["output"])
        elif answered := item.get("tool_use_id") or item.get("tool_call_id"):
            results[answered] = json.dumps(item.get("content"))
    return calls, results
