"""Looking through an event by its types, so that a new event or field needs no code here."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from msgspec import Struct
from msgspec.structs import fields, replace

from refold.events import values
from refold.events.files import Covered, FileChange, FileState
from refold.events.types import Event

Kinds = type | tuple[type, ...]

# The values that keep something other than a workspace's file in the store.
ATTACHMENTS = tuple(
    kind for kind in vars(values).values() if "blob" in getattr(kind, "__struct_fields__", ())
)

# What refold computes or chooses from a list. No secret is in them, and a mask would break them.
_NOT_TEXT = {"blob", "manifest", "sha256", "source_sha256", "old_head", "parent_head", "provider"}


def values_in(value: Any, kind: Kinds) -> Iterator[Any]:
    """Every value of a kind, at any depth."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, Struct):
        for name in _open_fields(type(value)):
            yield from values_in(getattr(value, name), kind)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from values_in(item, kind)


def mapped(value: Any, kind: Kinds, change: Callable[[Any, str], Any], field: str = "") -> Any:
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
    for record in values_in(event, (FileChange, Covered)):
        if isinstance(record, FileChange):
            yield from ((record.path, record.before), (record.path, record.after))
        else:
            yield record.path, record.state


def may_name_blobs(event: Event) -> bool:
    """Known from its type alone, so most events need no walk."""
    return _can_hold_blob(type(event))


@cache
def _can_hold_blob(kind: Any) -> bool:
    if isinstance(kind, type) and issubclass(kind, Struct):
        return any(f.name in ("blob", "manifest") or _can_hold_blob(f.type) for f in fields(kind))
    return any(map(_can_hold_blob, get_args(kind)))


@cache
def _open_fields(kind: type[Struct]) -> tuple[str, ...]:
    return tuple(
        field.name
        for field in fields(kind)
        if field.type not in (int, bool, float)
        and get_origin(field.type) is not Literal
        and field.name not in _NOT_TEXT
    )
