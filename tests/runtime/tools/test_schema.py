from typing import Annotated, Literal

from msgspec import Meta, Struct

from refold.runtime.features.registry import builtin_tool
from refold.runtime.project.claude_rules import RULE_TOOLS
from refold.runtime.tools.schema import UNLISTED, json_schema


class Item(Struct):
    size: Literal["small", "large"]


class Arguments(Struct):
    items: tuple[Item, ...]
    count: Annotated[int, Meta(ge=1, description="How many.")] | None = None
    name: str | int = ""
    alias: Annotated[str, UNLISTED] = ""


def test_schema_has_only_names_types_and_descriptions():
    size = {"type": "string", "enum": ["small", "large"]}
    item = {"type": "object", "properties": {"size": size}, "required": ["size"]}
    assert json_schema(Arguments) == {
        "type": "object",
        "properties": {
            "items": {"type": "array", "items": item},
            "count": {"type": "integer", "description": "How many."},
            "name": {"type": "string"},
        },
        "required": ["items"],
    }


def test_permission_rules_and_hooks_agree_on_claude_code_names():
    for claude_name, name in RULE_TOOLS.items():
        assert claude_name in builtin_tool(name).claude_names
