"""Tool schemas that providers reject as MCP servers write them."""

import json

import pytest
from jsonschema import validate
from mcp import types

from refold.runtime.features.mcp.content import of_result
from refold.runtime.features.mcp.schemas import MAX_SCHEMA_BYTES, portable_schema

STRING = {"type": "string"}
NODE = {"type": "object", "properties": {"name": STRING, "next": {"$ref": "#/$defs/Node"}}}
# Each schema of an argument, and a value that it allows.
CASES = [
    ({"type": "string", "pattern": r"^[\w-.]+$"}, "a-b"),
    ({"pattern": r"^[^\0]*$"}, "a"),
    ({"patternProperties": {r"^[\w-.]+$": STRING}, "additionalProperties": False}, {"a": "b"}),
    ({"type": "object", "propertyNames": {"pattern": "[\\ud800-\\udfff]"}, "$id": "x y"}, {}),
    ({"description": "Anything."}, [1, {"a": None}]),
    (True, 7),
    ({"enum": ["a", 1]}, 1),
    ({"const": "a"}, "a"),
    ({"type": "object", "properties": {"a": STRING}, "anyOf": [{"required": ["a"]}]}, {"a": "b"}),
    ({"type": ["string", "array"], "oneOf": [STRING, {"type": "array"}]}, []),
    ({"$ref": "#/$defs/Node", "description": "A list."}, {"next": {"next": {"name": "a"}}}),
    ({"allOf": [{"$ref": "#/$defs/Node"}, {"required": ["name"]}]}, {"name": "a"}),
    ({"$ref": "#"}, {"value": {}}),
    ({"type": "array", "items": [STRING, {"type": "number"}]}, ["a", 1]),
    ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True}, 1),
]


def check_moonshots_rules(schema):
    assert ("type" in schema) != ("anyOf" in schema) and "$ref" not in schema
    children = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    for child in filter(None, [*children, schema.get("items")]):
        check_moonshots_rules(child)


@pytest.mark.parametrize(("argument", "value"), CASES)
def test_a_schema_is_accepted_by_deepseek_and_moonshot_and_allows_what_it_did(argument, value):
    schema = portable_schema({"properties": {"value": argument}, "$defs": {"Node": NODE}})

    validate({"value": value}, schema)
    check_moonshots_rules(schema)
    recipe = pytest.importorskip("deepseek_recipe")
    request = {
        "model": "DeepSeek-V4.1-Flash",
        "messages": [{"role": "user", "content": "Go."}],
        "tools": [{"type": "function", "function": {"name": "tool", "parameters": schema}}],
    }
    recipe.ChatCompletionRequest(request).convert(recipe.ConversionOptions())


def test_the_model_still_learns_of_patterns_and_referenced_fields():
    properties = {"id": STRING | {"pattern": "^a+$", "description": "An id."}}
    given = {"properties": properties, "anyOf": [{"$ref": "#/$defs/Node"}], "$defs": {"Node": NODE}}

    assert portable_schema(given)["properties"] == {
        "id": STRING | {"description": "An id. Pattern: ^a+$"},
        "name": STRING,
        "next": {"type": "object", "description": "A nested Node, with name, next"},
    }


def test_references_that_multiply_are_inlined_only_as_far_as_they_fit():
    levels = {
        f"L{n}": {"properties": {f"p{i}": {"$ref": f"#/$defs/L{n + 1}"} for i in range(9)}}
        for n in range(30)
    }
    schema = portable_schema({"$ref": "#/$defs/L0", "$defs": levels | {"L30": STRING}})
    assert len(schema["properties"]) == 9 and len(json.dumps(schema)) < MAX_SCHEMA_BYTES


@pytest.mark.parametrize(
    ("texts", "data", "is_added"),
    [
        (["Found 2 rows."], {"rows": [1, 2]}, True),
        ([], {"result": []}, True),
        (['{\n "rows": [1, 2]\n}'], {"rows": [1, 2]}, False),
        (["7"], {"result": "7"}, False),
        (["a", "b"], {"result": ["a", "b"]}, False),
    ],
)
def test_structured_content_is_dropped_only_if_the_text_repeats_it(texts, data, is_added):
    blocks = [types.TextContent(type="text", text=text) for text in texts]
    pieces = list(of_result(types.CallToolResult(content=blocks, structured_content=data)))
    assert pieces == texts + [json.dumps(data, separators=(",", ":"))] * is_added
