"""Builds a built-in tool's JSON schema from the Struct of its arguments.

The schema is sent with every request, so it has only names, types and descriptions.
`msgspec.json.schema` would add references, defaults and limits, and reorder the values of an enum.
"""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import Meta
from msgspec.structs import fields

UNLISTED = Meta(extra={"unlisted": True})  # Marks an argument that is accepted but not advertised.
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def json_schema(annotation: Any, *, whole: bool = False) -> dict[str, Any]:
    """Return the schema of a type. For a union, only its first member is advertised.

    The `whole` schema is what the tool accepts. It has the unlisted arguments too.
    """
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        schema = json_schema(members[0], whole=whole)
        for meta in members[1:]:
            schema |= {"description": meta.description} if meta.description else {}
            schema |= meta.extra_json_schema or {}
            schema |= meta.extra or {}
        return schema
    if origin in (Union, UnionType):
        if whole and len(set(members) - {NoneType}) > 1:
            return {}  # Any of them is right, so nothing is converted.
        return json_schema(members[0], whole=whole)
    if origin is Literal:
        return {"type": _TYPES[type(members[0])], "enum": list(members)}
    if origin in (list, tuple):
        return {"type": "array", "items": json_schema(members[0], whole=whole)}
    if annotation in _TYPES:
        return {"type": _TYPES[annotation]}
    listed = [
        field for field in fields(annotation) if whole or UNLISTED not in get_args(field.type)
    ]
    return {
        "type": "object",
        "properties": {field.encode_name: json_schema(field.type, whole=whole) for field in listed},
        "required": [field.encode_name for field in listed if field.required],
    }
