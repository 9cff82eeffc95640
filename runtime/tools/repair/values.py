"""Reads a call's arguments, and converts values of the wrong JSON type."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from refold.events.errors import RefoldError

Arguments = dict[str, Any]

_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_NUMBER = re.compile(r"-?\d{1,15}(\.\d{1,15})?")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


class Unclear(RefoldError):
    """A call has no meaning, or more than one. The message tells the model which."""


def decode(text: str) -> Any:
    """Parse JSON that may have raw line breaks or stray backslashes in its strings.

    Raises ValueError for anything else. Text that was cut off is never completed.
    """
    try:
        return json.loads(text or "{}", strict=False, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        if not error.msg.startswith("Invalid \\"):
            raise
    escaped = _STRING.sub(_with_literal_backslashes, text)
    return json.loads(escaped, strict=False, object_pairs_hook=_without_conflicts)


def _with_literal_backslashes(string: re.Match[str]) -> str:
    """Double stray backslashes, unless an escape such as `\\b` beside them could be one too."""
    escapes = set(_ESCAPE.findall(string[0])) - {'"'}
    if any(len(escape) > 1 or escape in "\\/bfnrt" for escape in escapes):
        return string[0]
    return _ESCAPE.sub(lambda each: each[0] if each[1] == '"' else "\\" + each[0], string[0])


def _without_conflicts(pairs: list[tuple[str, Any]]) -> Arguments:
    found: Arguments = {}
    for name, value in pairs:
        put(found, name, value)
    return found


def put(arguments: Arguments, name: str, value: Any) -> None:
    """Set an argument, unless the call already gives it another value."""
    if arguments.setdefault(name, value) != value:
        raise Unclear(f"{name[:80]} is given twice, with different values")


def conform(value: Any, schema: Any, *, closed: bool) -> Any:
    """Convert a value to the type that a JSON schema asks for, where that loses nothing.

    Other values are left for validation to refuse. If `closed`, an unknown argument is an error.
    """
    kind = schema.get("type") if isinstance(schema, dict) else None
    if kind in ("object", "array") and isinstance(value, str):
        with suppress(ValueError):
            value = inner if isinstance(inner := decode(value or "null"), dict | list) else value
    match kind, value:
        case "object", dict():
            return _conform_object(value, schema, closed=closed)
        case "array", list():
            return [conform(item, schema.get("items"), closed=closed) for item in value]
        case "array", str() | dict() if closed:
            return [conform(value, schema.get("items"), closed=closed)]
        case "boolean", str() | int():
            return _BOOLEANS.get(str(value).strip().lower(), value)
        case "integer" | "number", str() if number := _NUMBER.fullmatch(value.strip()):
            return conform(float(value) if number[1] else int(value), schema, closed=closed)
        case "integer", float() if value.is_integer():
            return int(value)
        case "string", int() if not isinstance(value, bool):
            return str(value)
        case "string", str() if isinstance(choices := schema.get("enum"), list):
            alike = [each for each in choices if plain_name(str(each)) == plain_name(value)]
            return alike[0] if len(alike) == 1 else value
    return value


def _conform_object(given: Arguments, schema: Mapping[str, Any], *, closed: bool) -> Arguments:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        return given
    result: Arguments = {}
    for name, value in given.items():
        own = name
        if name not in properties and closed:
            own = next((each for each in properties if plain_name(each) == plain_name(name)), "")
            if not own and value is not None:
                listed = [each for each in properties if not properties[each].get("unlisted")]
                raise Unclear(f"there is no argument {name[:80]!r}. Use only: {', '.join(listed)}")
        wanted = properties.get(own)
        kind = wanted.get("type") if isinstance(wanted, dict) else None
        is_optional = not (isinstance(required, list) and own in required)
        is_unset = value is None or (value == "" and kind in ("integer", "number", "boolean"))
        if own and not (is_unset and is_optional and isinstance(kind, str) and kind != "null"):
            put(result, own, conform(value, wanted, closed=closed))
    return result


@lru_cache(maxsize=512)
def plain_name(name: str) -> str:
    """Return a name without its case and separators, so that `filePath` equals `file_path`."""
    return re.sub(r"(?<=.)[-_ ]", "", name).lower()
