"""Make a server's tools valid for every provider. One invalid tool would fail every request."""

import hashlib
import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, FormatChecker, SchemaError

Json = dict[str, Any]

MAX_NAME_CHARS = 64
MAX_DESCRIPTION_CHARS = 2048
MAX_SCHEMA_BYTES = 2**15
_PROPERTY = re.compile(r"[\w.-]{1,64}", re.ASCII)
_COMBINERS = ("allOf", "anyOf", "oneOf")
_HOLD_ONE = ("items", "additionalProperties", "not", "if", "then", "else", "contains")
_HOLD_A_LIST = (*_COMBINERS, "prefixItems")
_HOLD_A_TABLE = ("properties", "patternProperties", "$defs", "definitions")


def offered_names(prefix: str, names: Collection[str]) -> dict[str, str]:
    """Return the name under which the model sees each tool, whatever the order of `names`."""
    offered: dict[str, str] = {}
    plain = {name: re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names}
    taken: set[str] = set()
    for name in sorted(names, key=lambda name: (plain[name] != name, name)):
        whole = prefix + plain[name]
        if len(whole) > MAX_NAME_CHARS or whole in taken:
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            whole = f"{whole[: MAX_NAME_CHARS - 9]}_{digest}"
        if whole not in taken:
            offered[name] = whole
            taken.add(whole)
    return offered


def capped(text: str) -> str:
    return text if len(text) <= MAX_DESCRIPTION_CHARS else text[: MAX_DESCRIPTION_CHARS - 1] + "…"


def portable_schema(given: object) -> Json:
    """Repair a schema in place. Raise ValueError if it cannot be repaired."""
    schema = {} if given is None else given
    if not isinstance(schema, dict) or schema.setdefault("type", "object") != "object":
        raise ValueError("its arguments are not an object")
    if len(msgspec.json.encode(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError("its schema is over 32 KB")
    schema.pop("$schema", None)
    parts = list(_within(schema))
    for part in parts:
        _repair(part)
    try:
        # Its patterns use another regex syntax.
        Draft202012Validator.check_schema(schema, FormatChecker(()))
    except SchemaError as error:
        raise ValueError(f"its schema is not valid: {error.message[:200]}") from None
    except RecursionError:
        raise ValueError("its schema is nested too deeply") from None
    # Providers refuse these at the top level. The server still validates what it receives.
    properties = schema.setdefault("properties", {})
    for branch in (branch for word in _COMBINERS for branch in schema.pop(word, ())):
        if isinstance(branch, dict):
            for name, value in _followed(schema, branch).get("properties", {}).items():
                properties.setdefault(name, value)
    for word in ("enum", "not"):
        schema.pop(word, None)
    for part in _within(schema):
        _followed(schema, part)  # This raises for a broken reference.
    if odd := [name for name in properties if not _PROPERTY.fullmatch(name)]:
        raise ValueError(f"providers refuse an argument named {odd[0][:80]!r}")
    return schema


def _within(schema: Json) -> Iterator[Json]:
    pending: list[Any] = [schema]
    for part in pending:  # The list grows during the loop.
        if isinstance(part, dict):
            yield part
            for word, value in part.items():
                if isinstance(value, dict) and word in _HOLD_A_TABLE:
                    pending += value.values()
                elif word in _HOLD_ONE or word in _HOLD_A_LIST:
                    pending += value if isinstance(value, list) else [value]


def _repair(part: Json) -> None:
    if isinstance(part.get("items"), list):  # How older drafts wrote a tuple.
        part["prefixItems"] = part.pop("items")
    kinds = part.get("type")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]):
        part.setdefault("items", {})  # OpenAI requires this.
    if isinstance(required := part.get("required"), list):
        required.sort(key=str)  # Some servers vary the order, which would break the cache.
    else:
        part.pop("required", None)


def _followed(schema: Json, part: Json) -> Json:
    """Resolve a `$ref`."""
    if (reference := part.get("$ref")) is None:
        return part
    first, *steps = reference.split("/")
    found: Any = schema if first == "#" else None
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        found = None
    if not isinstance(found, dict):
        raise ValueError(f"its schema refers to {reference[:80]!r}, which it does not hold")
    return found
