"""Read the `[providers.NAME]` tables of the settings, which add or change providers."""

import json
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from refold.events.errors import UsageError
from refold.events.values import Wire
from refold.runtime.config.settings import Settings
from refold.runtime.providers.addresses import checked_address
from refold.runtime.providers.builtin import ADDED_AFTER_0_1, COMPATIBLE, KNOWN
from refold.runtime.providers.definitions import Fields, Listing, Prices, Provider, Tariff
from refold.runtime.providers.model_data import ANY_MAKER

T = TypeVar("T", bound=Struct)
Tokens = Annotated[int, Meta(ge=256, le=10**9)]
Price = Annotated[float, Meta(ge=0, le=10**6)]

_OUR_FIELDS = {"model", "stream", "tools", "messages", "input", "system", "instructions"}
_OUR_HEADERS = {"content-length", "content-type", "accept", "transfer-encoding", "accept-encoding"}
_HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,200}"
_BUILT_IN = {name: row for row in KNOWN for name in (row.name, *row.aliases)}


class _Prices(Struct, frozen=True):
    input: Price
    output: Price
    cache_read: Price | None = None
    cache_write: Price | None = None


class _Model(Struct, frozen=True, kw_only=True):
    window: Tokens | None = None
    max_output: Tokens | None = None
    vision: bool | None = None
    prices: dict[str, Any] | None = None
    options: dict[str, Any] = {}


class _Provider(_Model, frozen=True, kw_only=True):
    """A provider's table. Its model settings apply to all of its models."""

    base_url: str | None = None
    transport: Wire | None = None
    key_variable: str | None = None
    key_command: str | tuple[str, ...] | None = None
    key_header: str | None = None
    headers: dict[str, str] = {}
    query: dict[str, str | int] = {}
    model: Annotated[str, Meta(min_length=1)] | None = None
    like: str | None = None
    models: dict[str, dict[str, Any]] = {}


class _Place:
    """A table in the settings file."""

    def __init__(self, settings: Settings, *path: str) -> None:
        self._settings, self._path = settings, path

    def __truediv__(self, name: str) -> "_Place":
        return _Place(self._settings, *self._path, name)

    def __str__(self) -> str:
        return f"{self._settings.place_of(*self._path)}: {'.'.join(self._path)}"

    def read(self, table: dict[str, Any], kind: type[T]) -> T:
        # This is an error, because a misspelled base_url would send the key somewhere else.
        for name in table.keys() - kind.__struct_fields__:
            known = ", ".join(sorted(kind.__struct_fields__))
            raise UsageError(f"{self / name} is not a setting. Use one of: {known}")
        try:
            return msgspec.convert(table, kind)
        except msgspec.ValidationError as error:
            problem, _, where = str(error).partition(" - at `$.")
            name = re.split(r"\W", where)[0]
            fix = f". Use one of: {', '.join(COMPATIBLE)}" if name == "transport" else ""
            raise UsageError(f"{self / name if name else self}: {problem}{fix}") from None


def rows_in(settings: Settings) -> dict[str, Provider]:
    rows: dict[str, Provider] = {}
    for name, table in settings.values.providers.items():
        place = _Place(settings, "providers", name)
        row = _row(name, place.read(table, _Provider), place)
        if rows.setdefault(row.name, row) is not row:
            raise UsageError(f"{place} is a second table for {row.name}. Keep one")
    return rows


def _row(name: str, given: _Provider, place: _Place) -> Provider:
    built_in = None if _is_users_own(name, given) else _BUILT_IN.get(name)
    if built_in and given.like:
        raise UsageError(f"{place / 'like'} is only for a provider that is not built in")
    row = _with_authentication(built_in or _new(name, given, place), given, place)
    wire = given.transport or next(iter(row.endpoints))
    if wire not in row.endpoints:
        raise UsageError(f"{place / 'transport'} can be {' or '.join(row.endpoints)}")
    endpoints = {wire: row.endpoints[wire], **row.endpoints}
    if given.base_url is not None:
        address = checked_address(given.base_url, row, str(place / "base_url"))
        endpoints = {wire: replace(each, address=address) for wire, each in endpoints.items()}
        row = replace(row, address_variable="")
    overrides = [*row.overrides, ("*", _changes(given, place))]
    for model_id, table in given.models.items():
        inner = place / "models" / model_id
        overrides.append((model_id, _changes(inner.read(table, _Model), inner)))
    models = dict.fromkeys(filter(None, (given.model, *row.models, *given.models)))
    return replace(row, endpoints=endpoints, models=tuple(models), overrides=tuple(overrides))


def _is_users_own(name: str, given: _Provider) -> bool:
    """Return whether a table defines a provider whose name refold has since started to use.

    A table for the user's own "qwen" server must not start to send it Alibaba's key.
    """
    if name not in ADDED_AFTER_0_1 or given.base_url is None:
        return False
    row = _BUILT_IN[name]
    addresses = (each.address for each in row.endpoints.values())
    is_elsewhere = name != "azure" and given.base_url.strip().rstrip("/") not in addresses
    return bool(given.like or (is_elsewhere and given.model and not row.knows(given.model)))


def _with_authentication(row: Provider, given: _Provider, place: _Place) -> Provider:
    if given.key_variable is not None:
        if given.key_command is not None:
            raise UsageError(f"{place / 'key_command'} cannot be used with key_variable. Keep one")
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", given.key_variable):
            raise UsageError(
                f"{place / 'key_variable'} takes a variable's name, such as MY_API_KEY, not the key"
            )
        row = replace(row, key_variables=(given.key_variable,), token_variable="", sign_in=False)
    if (command := given.key_command) is not None:
        if not "".join(command).strip():
            raise UsageError(f"{place / 'key_command'} is empty")
        words = ("/bin/sh", "-c", command) if isinstance(command, str) else command
        row = replace(row, key_command=words, key_variables=(), token_variable="", sign_in=False)
    if given.key_header is not None:
        _check_header_name(given.key_header, place / "key_header")
        row = replace(row, key_header=given.key_header)
    for name, value in given.headers.items():
        _check_header_name(name, place / "headers")
        if not (
            value.isascii() and value.isprintable()
        ):  # The value may be secret: do not show it.
            raise UsageError(f"{place / 'headers' / name} must be one line of ASCII text")
    return replace(row, headers=given.headers, query={k: str(v) for k, v in given.query.items()})


def _check_header_name(name: str, place: _Place) -> None:
    if not re.fullmatch(_HEADER_NAME, name):
        raise UsageError(f"{place} needs a header's name, such as X-Api-Key")
    if name.lower() in _OUR_HEADERS:
        raise UsageError(f"{place} cannot set {name}, which refold fills in")


def _new(name: str, given: _Provider, place: _Place) -> Provider:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise UsageError(f"{place}: a provider's name is lower-case letters, digits, - and _")
    if given.base_url is None:
        raise UsageError(f"{place} is not built in, so it needs a base_url")
    if given.like is None:
        unlisted = Listing(128_000, 16_384)
        return Provider(
            name=name, title=name, endpoints=COMPATIBLE, catalogue=ANY_MAKER, unlisted=unlisted
        )
    if (like := _BUILT_IN.get(given.like)) is None:
        raise UsageError(f"{place / 'like'} takes one of: {', '.join(row.name for row in KNOWN)}")
    # Copy the quirks and the models, but not the key or the prices.
    return replace(
        like,
        name=name,
        title=name,
        aliases=(),
        key_variables=(),
        token_variable="",
        sign_in=False,
        overrides=(*like.overrides, ("*", {"tariff": None, "reasons_on_chat": True})),
        endpoints={w: replace(e, eager_tool_input=False) for w, e in like.endpoints.items()},
    )


def _changes(given: _Model, place: _Place) -> Fields:
    """Return the fields of `Listing` that a table sets."""
    for name in _OUR_FIELDS & given.options.keys():
        raise UsageError(f"{place / 'options' / name} is a field that refold fills in")
    try:
        json.dumps(given.options, allow_nan=False)
    except (TypeError, ValueError):
        raise UsageError(f"{place / 'options'} holds a date or a number that JSON lacks") from None
    changes = {
        "window": given.window,
        "limits_assumed": False if given.window else None,
        "max_output": given.max_output,
        "vision": given.vision,
        "tariff": None if given.prices is None else _tariff(given.prices, place / "prices"),
        "options": given.options,
    }
    return {name: value for name, value in changes.items() if value is not None}


def _tariff(table: dict[str, Any], place: _Place) -> Tariff:
    given = place.read(table, _Prices)
    read, write = (given.input if p is None else p for p in (given.cache_read, given.cache_write))
    return Tariff(Prices(given.input, read, write, given.output))
