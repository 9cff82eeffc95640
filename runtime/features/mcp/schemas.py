"""Rewrite a tool's JSON Schema into the plain subset that every provider accepts.

One schema that a provider rejects would fail every request. The result may allow more than the
original, which is safe because the MCP server still validates what it receives.
"""

import re
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, SchemaError

Json = dict[str, Any]

MAX_SCHEMA_BYTES = 2**15
_MAX_NODES = 4000
# How many references deep to inline. A smaller depth is tried when the result is too large.
_DEPTHS = (16, 4, 2, 1, 0)
_PROPERTY = re.compile(r"[\w.-]{1,64}", re.ASCII)
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated")
# The keywords that are kept, by the type that each implies. All others are dropped.
_KEYWORDS = {
    "object": ("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
    "array": ("items", "minItems", "maxItems", "uniqueItems"),
    "string": ("minLength", "maxLength", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_KEPT = {"type", "enum", "anyOf", *_ANNOTATIONS}.union(*_KEYWORDS.values())
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
_ANY_VALUE = [
    *({"type": name} for name in ("string", "number", "boolean", "object", "null")),
    {"type": "array", "items": {}},
]


class _TooLarge(Exception):
    pass


def portable_schema(given: object) -> Json:
    """Return the rewritten schema. Raise ValueError, with the reason, if that is impossible."""
    root = {} if given is None else given
    if not isinstance(root, dict) or root.get("type", "object") != "object":
        raise ValueError("its arguments are not an object")
    if len(msgspec.json.encode(root)) > MAX_SCHEMA_BYTES:
        raise ValueError("its schema is over 32 KB")
    try:
        schema = _largest_that_fits(root)
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"its schema is not valid: {error.message[:200]}") from None
    except (TypeError, AttributeError):
        raise ValueError("its schema is not valid: a keyword has the wrong kind of value") from None
    except RecursionError:
        raise ValueError("its schema is nested too deeply") from None
    if odd := [name for name in schema["properties"] if not _PROPERTY.fullmatch(name)]:
        raise ValueError(f"providers refuse an argument named {odd[0][:80]!r}")
    return schema


def _largest_that_fits(root: Json) -> Json:
    for depth in _DEPTHS:
        try:
            schema = _Rewriter(root, depth).top_level()
        except _TooLarge:
            continue
        if len(msgspec.json.encode(schema)) <= MAX_SCHEMA_BYTES:
            return schema
    raise ValueError("its schema is over 32 KB")


class _Rewriter:
    def __init__(self, root: Json, max_depth: int) -> None:
        self._root, self._max_depth, self._nodes = root, max_depth, 0

    def top_level(self) -> Json:
        """Providers allow no alternatives at the top level, so the branches' properties merge."""
        schema, path = self._expanded(self._root, ())
        properties = self._properties(schema, path)
        for branch in schema.pop("anyOf", ()):
            properties = properties | self._properties(*self._expanded(branch, path)) | properties
        schema = {**schema, "type": "object", "properties": {}}
        schema.pop("enum", None)
        return self._rewritten(schema, path) | {"properties": properties}

    def _rewritten(self, node: Any, path: tuple[str, ...]) -> Json:
        """`path` lists the references that lead to this node."""
        schema, path = self._expanded(node, path)
        if branches := schema.pop("anyOf", None):
            # Moonshot rejects a type beside anyOf, so each branch gets the shared keywords.
            notes = {word: schema.pop(word) for word in _ANNOTATIONS if word in schema}
            merged = (self._expanded(branch, path) for branch in branches)
            return notes | {"anyOf": [self._rewritten(_merged(schema, b), p) for b, p in merged]}
        if pattern := schema.get("pattern"):  # DeepSeek rejects some common regex syntax.
            schema["description"] = f"{schema.get('description', '')} Pattern: {pattern}".strip()
            schema.setdefault("type", "string")
        if "const" in schema:
            schema["enum"] = [schema["const"]]
        if schema.get("patternProperties"):
            schema["additionalProperties"] = {"anyOf": list(schema["patternProperties"].values())}
        if "properties" in schema:
            schema["properties"] = self._properties(schema, path)
        self._rewrite_children(schema, path)
        return _typed({word: value for word, value in schema.items() if word in _KEPT})

    def _rewrite_children(self, schema: Json, path: tuple[str, ...]) -> None:
        if isinstance(positions := schema.get("prefixItems") or schema.get("items"), list):
            rest = [schema["items"]] if isinstance(schema.get("items"), dict) else []
            schema["items"] = {"anyOf": [*positions, *rest]} if positions else {}
        for word in ("items", "additionalProperties"):
            if isinstance(schema.get(word), dict) and schema[word]:
                schema[word] = self._rewritten(schema[word], path)
        if isinstance(required := schema.pop("required", None), list):
            # Some servers vary the order, which would break the cache.
            schema["required"] = sorted(set(required))
        for word in ("exclusiveMinimum", "exclusiveMaximum"):  # Draft 4 made these flags.
            if isinstance(schema.get(word), bool):
                del schema[word]

    def _properties(self, schema: Json, path: tuple[str, ...]) -> Json:
        listed = schema.get("properties", {}).items()
        return {name: self._rewritten(each, path) for name, each in listed if each is not False}

    def _expanded(self, node: Any, path: tuple[str, ...]) -> tuple[Json, tuple[str, ...]]:
        """Return a copy of a node with `$ref` and `allOf` merged in, and `oneOf` as `anyOf`."""
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise _TooLarge
        schema: Json = {} if isinstance(node, bool) else {**node}
        inner_path = path
        if reference := schema.pop("$ref", None):
            target = self._target(reference)
            if reference in path or len(path) >= self._max_depth:
                target = _outline(target, reference)
            target, inner_path = self._expanded(target, (*path, reference))
            schema = _merged(target, schema)
        for part in schema.pop("allOf", ()):
            expanded, part_path = self._expanded(part, path)
            schema, inner_path = _merged(expanded, schema), (*inner_path, *part_path[len(path) :])
        if "oneOf" in schema:
            schema["anyOf"] = [*schema.get("anyOf", ()), *schema.pop("oneOf")]
        return schema, inner_path

    def _target(self, reference: str) -> Json:
        first, *steps = reference.split("/")
        found: Any = self._root if first == "#" else None
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            found = None
        if not isinstance(found, dict):
            raise ValueError(f"its schema refers to {reference[:80]!r}, which it does not hold")
        return found


def _outline(target: Json, reference: str) -> Json:
    """Return a short stand-in for a definition that is recursive or too deep to inline."""
    fields = ", ".join(target.get("properties", ()))
    name = "value" if reference == "#" else reference.rpartition("/")[2]
    outline = {word: target[word] for word in ("type", "enum") if word in target}
    return outline | {"description": f"A nested {name}" + (f", with {fields}" if fields else "")}


def _merged(base: Json, over: Json) -> Json:
    merged = base | over
    if "properties" in base and "properties" in over:
        merged["properties"] = base["properties"] | over["properties"]
    if isinstance(base.get("required"), list) and isinstance(over.get("required"), list):
        merged["required"] = base["required"] + over["required"]
    return merged


def _typed(schema: Json) -> Json:
    """Give a schema a type, which Moonshot requires, and an array its items, as OpenAI does."""
    if "type" not in schema:
        of_values = {_TYPE_NAMES.get(type(value)) for value in schema.get("enum", ())}
        implied = {name for name, words in _KEYWORDS.items() if schema.keys() & set(words)}
        kinds = of_values or implied
        if not kinds or None in kinds:
            return schema | {"anyOf": _ANY_VALUE}
        schema["type"] = next(iter(kinds)) if len(kinds) == 1 else sorted(map(str, kinds))
    kinds = schema["type"]
    if "array" in (kinds if isinstance(kinds, list) else [kinds]):
        schema["items"] = schema["items"] if isinstance(schema.get("items"), dict) else {}
    return schema
