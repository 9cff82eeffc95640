"""Looking through an event by its types, so that a new event or field needs no code here."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, TypeVar, get_origin

from msgspec import Struct
from msgspec.structs import fields, replace

from refold.events.files import Covered, FileChange, FileState
from refold.events.types import Event
from refold.events.values import Stored

T = TypeVar("T")

# What refold computes or chooses from a list. No secret is in them, and a mask would break them.
_NOT_TEXT = {"blob", "manifest", "sha256", "source_sha256", "old_head", "parent_head", "provider"}


def values_in(value: Any, kind: type[T] | tuple[type[T], ...]) -> Iterator[T]:
    """Every value of a kind, at any depth."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, Struct):
        for name in _open_fields(type(value)):
            yield from values_in(getattr(value, name), kind)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from values_in(item, kind)


def mapped(value: Any, kind: type[T], change: Callable[[T, str], T], field: str = "") -> Any:
    """A copy in which `change` has had each value of a kind, with the name of its field."""
    if isinstance(value, kind):
        return change(value, field)
    if isinstance(value, Struct):
        names = _open_fields(type(value))
        return replace(value, **{n: mapped(getattr(value, n), kind, change, n) for n in names})
    if isinstance(value, tuple | list):
        return type(value)(mapped(item, kind, change, field) for item in value)
    if isinstance(value, dict):
        return {
            mapped(key, kind, change, field): mapped(item, kind, change, field)
            for key, item in value.items()
        }
    return value


def states_in(event: Event) -> Iterator[tuple[str, FileState | None]]:
    """Each state of a file that an event records, with its path."""
    for record in _records(event):
        if isinstance(record, FileChange):
            yield from ((record.path, record.before), (record.path, record.after))
        else:
            yield record.path, record.state


def _records(event: Event) -> Iterator[FileChange | Covered]:
    kinds: tuple[type[FileChange | Covered], ...] = (FileChange, Covered)
    return values_in(event, kinds)


def blobs_in(event: Event) -> Iterator[tuple[str, str | None]]:
    """The blobs that an event names, other than a manifest, each with its file's path if any."""
    yield from ((state.blob, path) for path, state in states_in(event) if state and state.blob)
    yield from ((stored.blob, None) for stored in values_in(event, Stored))


@cache
def _open_fields(kind: type[Struct]) -> tuple[str, ...]:
    return tuple(
        field.name
        for field in fields(kind)
        if field.type not in (int, bool, float)
        and get_origin(field.type) is not Literal
        and field.name not in _NOT_TEXT
    )
