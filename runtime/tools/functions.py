"""Turns a Python function with type annotations into a tool."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

import anyio
import msgspec
from docstring_parser import parse

from refold.events.errors import UsageError
from refold.events.values import ToolSpec
from refold.runtime.tools.external import Piece, Returned, external_tool
from refold.runtime.tools.tool import Tool

_NAME = re.compile(r"(?!mcp__)[A-Za-z0-9_-]{1,64}")
_WHY_ASK = "the program that added this tool asks before each call"


def function_tool(
    function: Callable[..., Any], *, name: str | None, ask: bool, read_only: bool
) -> Tool:
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"a tool must be a function, not {function!r:.80}")
    plain = function.func if isinstance(function, partial) else function
    name = name or getattr(plain, "__name__", "")
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} is not a valid tool name. Pass a `name` of up to 64 letters, digits, "
            "_ and - that does not start with mcp__"
        )
    docs = parse(inspect.getdoc(plain) or "")
    try:
        arguments = _arguments_of(function, plain, name)
        parameters = _schema_of(arguments)
    except (TypeError, NameError, ValueError) as error:
        raise UsageError(f"{name} cannot be a tool: {error}") from None
    for documented in docs.params:
        if documented.description and documented.arg_name in parameters["properties"]:
            parameters["properties"][documented.arg_name]["description"] = documented.description
    description = "\n\n".join(filter(None, (docs.short_description, docs.long_description)))
    spec = ToolSpec(name=name, description=description or name, parameters=parameters)
    perform = partial(_perform, function)
    return external_tool(
        spec, arguments, perform, asks=_WHY_ASK if ask else "", read_only=read_only
    )


def _arguments_of(function: Callable[..., Any], plain: Callable[..., Any], name: str) -> type:
    """Return a Struct of the function's parameters, without those that a `partial` has set."""
    annotated = plain if inspect.isroutine(plain) else type(plain).__call__
    hints, fields = get_type_hints(annotated, include_extras=True), list[Any]()
    for each in inspect.signature(function).parameters.values():
        if each.name in getattr(function, "keywords", ()):
            continue
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"`{each}` cannot be passed by name")
        if each.name not in hints:
            raise TypeError(f"`{each.name}` has no type annotation")
        default = each.default
        if default is each.empty:
            default = msgspec.NODEFAULT
        elif default.__hash__ is None:  # msgspec rejects mutable defaults.
            default = msgspec.field(default_factory=partial(lambda value: value, default))
        fields.append((each.name, hints[each.name], default))
    return msgspec.defstruct(f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _schema_of(arguments: type) -> dict[str, Any]:
    def unsupported(kind: type) -> dict[str, Any]:
        raise TypeError(f"{kind.__name__} has no JSON form. Use a type such as str or a dataclass")

    definitions = msgspec.json.schema(arguments, schema_hook=unsupported)["$defs"]
    schema: dict[str, Any] = definitions.pop(re.sub(r"[^\w.-]", "_", arguments.__name__))
    del schema["title"]
    return schema | ({"$defs": definitions} if definitions else {})


async def _perform(function: Callable[..., Any], arguments: msgspec.Struct) -> Returned:
    call = partial(function, **msgspec.structs.asdict(arguments))
    try:
        # An interrupt waits for the thread, so that its writes are in this call's checkpoint.
        is_async = inspect.iscoroutinefunction(function)
        value = call() if is_async else await anyio.to_thread.run_sync(call)
        return Returned([_piece(await value if inspect.isawaitable(value) else value)])
    except (Exception, SystemExit) as error:
        return Returned([f"{type(error).__name__}: {error}"], failed=True)


def _piece(value: object) -> Piece:
    if value is None or isinstance(value, str | bytes):
        return value or ""
    return msgspec.json.encode(value, enc_hook=str).decode()
