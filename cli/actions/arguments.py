"""Reads an action's Struct of arguments from a slash command's text, or from click options."""

import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import click
import msgspec
from msgspec import Struct

from refold.cli.options import together
from refold.events.errors import UsageError

A = TypeVar("A", bound=Struct)

# Takes the rest of the line exactly as it was typed, so options must come before it.
Text = Annotated[str, "rest of the line"]

_WORD = re.compile(r"""(?:"([^"]*)"|'([^']*)'|(\S+))(?:\s+|$)""")


class Flag(NamedTuple):
    """Marks a field as an option: `Annotated[bool, Flag("...")]`. Other fields are positional."""

    help: str
    metavar: str = ""  # If set, the option takes a value. A tuple field takes it repeatedly.
    opposite: str = ""  # The name of the option that sets the field to False.
    name: str = ""  # The option's name, if it differs from the field's.


class _Option(NamedTuple):
    field: str
    name: str
    flag: Flag
    value_type: Any

    @property
    def is_repeated(self) -> bool:
        return get_origin(self.value_type) is tuple


def _options(kind: type[Struct]) -> list[_Option]:
    return [
        _Option(field, f"--{flag.name or field.replace('_', '-')}", flag, hint.__origin__)
        for field, hint in get_type_hints(kind, include_extras=True).items()
        for flag in getattr(hint, "__metadata__", ())
        if isinstance(flag, Flag)
    ]


def click_options(kind: type[Struct]) -> Callable[[Any], Any]:
    """Return a decorator that adds a click option for each `Flag` field of `kind`."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(kind)}
    return together(
        *(
            click.option(
                f"{name}/--{flag.opposite}" if flag.opposite else name,
                field,
                default=defaults[field],
                is_flag=not flag.metavar,
                type=int if int in get_args(value_type) else None,
                multiple=get_origin(value_type) is tuple,
                metavar=flag.metavar or None,
                help=flag.help,
            )
            for field, name, flag, value_type in _options(kind)
        )
    )


def parse(kind: type[A], text: str, command: str, usage: str) -> A:
    """Read the text that follows `command`, or raise a UsageError that shows `usage`.

    If `kind` has no positional fields, an option may be written without its dashes.
    """
    options = _options(kind)
    named = {option.name: option for option in options}
    named |= {f"--{option.flag.opposite}": option for option in options if option.flag.opposite}
    hints = get_type_hints(kind, include_extras=True)
    positional = [field for field in hints if all(field != option.field for option in options)]
    unfilled = list(positional)
    values: dict[str, Any] = {}
    fix = f"Write {command} {usage}".rstrip()
    text, at = text.strip(), 0
    while word := _WORD.match(text, at):
        name = word[3] or ""  # A quoted word is never an option.
        if name and not positional:
            name = f"--{name.removeprefix('--')}"
        if option := named.get(name):
            value: Any = name == option.name
            if option.flag.metavar:
                if not (word := _WORD.match(text, word.end())):
                    raise UsageError(f"{name} needs a {option.flag.metavar}", fix)
                value = _unquoted(word)
            earlier = values.get(option.field, ())
            values[option.field] = (*earlier, value) if option.is_repeated else value
        elif named and re.fullmatch(r"--[\w-]+", name):
            raise UsageError(f"{command} has no flag {name[:40]}", f"It has {', '.join(named)}")
        elif not unfilled:
            raise UsageError(f"{command} does not take {_unquoted(word)[:40]!r}", fix)
        elif hints[field := unfilled.pop(0)] == Text:
            values[field] = text[at:]
            break
        else:
            values[field] = _unquoted(word)
        at = word.end()
    encoded = {field.name: field.encode_name for field in msgspec.structs.fields(kind)}
    try:
        return msgspec.convert({encoded[k]: v for k, v in values.items()}, kind, strict=False)
    except msgspec.ValidationError:
        raise UsageError(f"an argument of {command} is missing or not valid", fix) from None


def _unquoted(word: re.Match[str]) -> str:
    return word[1] or word[2] or word[3] or ""


def as_keywords(arguments: Struct, kind: type[Struct]) -> dict[str, Any]:
    """Return the fields that `kind` declares, without any that a subclass adds."""
    return {name: getattr(arguments, name) for name in kind.__struct_fields__}
