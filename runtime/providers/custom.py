"""The `[providers.NAME]` tables of the settings: new rows, and changes to built-in ones."""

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
from refold.runtime.providers.builtin import COMPATIBLE, KNOWN, with_listings
from refold.runtime.providers.definitions import Listing, Prices, Provider, Tariff

T = TypeVar("T", bound=Struct)
Tokens = Annotated[int, Meta(ge=256, le=10**9)]
Price = Annotated[float, Meta(ge=0, le=10**6)]

_OUR_FIELDS = {"model", "stream", "tools", "messages", "input", "system", "instructions"}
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
    """What it says of a model holds for all of its models."""

    base_url: str | None = None
    transport: Wire | None = None
    key_variable: str | None = None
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
        # Not a warning: a misspelled base_url would send the key somewhere else.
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
    if name in _BUILT_IN and given.like:
        raise UsageError(f"{place / 'like'} is only for a provider that is not built in")
    row = _BUILT_IN.get(name) or _new(name, given, place)
    if given.key_variable is not None:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", given.key_variable):
            raise UsageError(
                f"{place / 'key_variable'} takes a variable's name, such as MY_API_KEY, not the key"
            )
        row = replace(row, key_variables=(given.key_variable,), sign_in=False)
    wire = given.transport or next(iter(row.endpoints))
    if wire not in row.endpoints:
        raise UsageError(f"{place / 'transport'} can be {' or '.join(row.endpoints)}")
    endpoints = {wire: row.endpoints[wire], **row.endpoints}
    if given.base_url is not None:
        address = checked_address(given.base_url, row, str(place / "base_url"))
        endpoints = {wire: replace(each, address=address) for wire, each in endpoints.items()}
    row = with_listings(row, lambda listing: _changed(listing, given, place))
    models = (
        {given.model: row.listing(given.model), **row.models} if given.model else {**row.models}
    )
    for model_id, table in given.models.items():
        inner = place / "models" / model_id
        models[model_id] = _changed(row.listing(model_id), inner.read(table, _Model), inner)
    return replace(row, endpoints=endpoints, models=models)


def _new(name: str, given: _Provider, place: _Place) -> Provider:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise UsageError(f"{place}: a provider's name is lower-case letters, digits, - and _")
    if given.base_url is None:
        raise UsageError(f"{place} is not built in, so it needs a base_url")
    plain = Provider(name=name, title=name, endpoints=COMPATIBLE, unlisted=Listing(128_000, 16_384))
    if given.like is None:
        return plain
    if given.like not in _BUILT_IN:
        raise UsageError(f"{place / 'like'} takes one of: {', '.join(row.name for row in KNOWN)}")
    # Its quirks and models, but neither its key nor its prices.
    like = with_listings(_BUILT_IN[given.like], lambda listing: replace(listing, tariff=None))
    return replace(like, name=name, title=name, aliases=(), key_variables=(), sign_in=False)


def _changed(listing: Listing, given: _Model, place: _Place) -> Listing:
    for name in _OUR_FIELDS & given.options.keys():
        raise UsageError(f"{place / 'options' / name} is a field that refold fills in")
    try:
        json.dumps(given.options, allow_nan=False)
    except (TypeError, ValueError):
        raise UsageError(f"{place / 'options'} holds a date or a number that JSON lacks") from None
    return replace(
        listing,
        window=given.window or listing.window,
        max_output=given.max_output or listing.max_output,
        vision=listing.vision if given.vision is None else given.vision,
        tariff=listing.tariff if given.prices is None else _tariff(given.prices, place / "prices"),
        options=listing.options | given.options,
    )


def _tariff(table: dict[str, Any], place: _Place) -> Tariff:
    given = place.read(table, _Prices)
    read, write = (given.input if p is None else p for p in (given.cache_read, given.cache_write))
    return Tariff(Prices(given.input, read, write, given.output))
