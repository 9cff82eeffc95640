"""Finds and replaces values inside events by their types, so a new event needs no code here."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, cast, get_args, get_origin

from msgspec import Struct
from msgspec.structs import fields, replace

from refold.events import values
from refold.events.files import Covered, FileChange, FileState
from refold.events.types import Checkpoint, Event

Kinds = type | tuple[type, ...]
_SEQUENCES = (tuple, list)

# The value types that refer to a blob which is not a workspace's file.
ATTACHMENTS = tuple(
    kind for kind in vars(values).values() if "blob" in getattr(kind, "__struct_fields__", ())
)

# Fields that refold computes or picks from a list. They hold no secret, and masking would break
# them.
_NOT_TEXT = {
    *("blob", "manifest", "sha256", "source_sha256", "provider"),
    *("head", "old_head", "parent_head"),
}


def values_in(value: Any, kind: Kinds) -> list[Any]:
    """Return every value of the given types inside `value`, at any depth."""
    found, pending = [], [value]
    for item in pending:  # The loop also visits the items that it appends.
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _SEQUENCES):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        else:
            holder: type = type(item)
            for name in _fields_holding(holder, kind):
                pending.append(getattr(item, name))
    return found


def mapped(value: Any, kind: Kinds, change: Callable[[Any, str], Any], field: str = "") -> Any:
    """Return a copy with each value of the given types replaced by `change(value, field)`."""
    if isinstance(value, kind):
        return change(value, field)
    if isinstance(value, Struct):
        names = _open_fields(type(value))
        return replace(value, **{n: mapped(getattr(value, n), kind, change, n) for n in names})
    if isinstance(value, _SEQUENCES):
        return type(value)(mapped(item, kind, change, field) for item in value)
    if isinstance(value, dict):
        return {
            mapped(key, kind, change, field): mapped(item, kind, change, field)
            for key, item in value.items()
        }
    return value


def states_in(event: Event) -> Iterator[tuple[str, FileState | None]]:
    """Yield each file state that an event records, with its path."""
    for record in values_in(event, (FileChange, Covered)):
        if isinstance(record, FileChange):
            yield from ((record.path, record.before), (record.path, record.after))
        else:
            yield record.path, record.state


def may_name_blobs(event: Event) -> bool:
    """Quickly return whether an event may refer to blobs, so that most need not be searched."""
    for name in _blob_fields(type(event)):
        if getattr(event, name):
            return True
    return type(event) is Checkpoint


@cache
def _blob_fields(holder: type) -> tuple[str, ...]:
    return _fields_holding(holder, (FileState, *ATTACHMENTS))


@cache
def _fields_holding(holder: type, kind: Kinds) -> tuple[str, ...]:
    if not issubclass(holder, Struct):
        return ()
    return tuple(field.name for field in fields(holder) if _can_hold(field.type, kind))


def _can_hold(annotation: Any, kind: Kinds) -> bool:
    if arguments := get_args(annotation):
        return any(_can_hold(argument, kind) for argument in arguments)
    return isinstance(annotation, type) and (
        issubclass(annotation, kind) or bool(_fields_holding(cast(type, annotation), kind))
    )


@cache
def _open_fields(kind: type[Struct]) -> tuple[str, ...]:
    return tuple(
        field.name
        for field in fields(kind)
        if field.type not in (int, bool, float)
        and get_origin(field.type) is not Literal
        and field.name not in _NOT_TEXT
    )
