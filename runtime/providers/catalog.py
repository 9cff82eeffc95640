"""List the user's providers, and turn a choice of model into a `Model`."""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import Command, UsageError
from refold.events.values import Effort, Model, Wire
from refold.runtime.config.settings import Settings
from refold.runtime.providers.addresses import checked_address, valid_address
from refold.runtime.providers.builtin import KNOWN
from refold.runtime.providers.definitions import Endpoint, Listing
from refold.runtime.providers.definitions import Provider as Provider

_MAX_ID_CHARS = 256
# For each effort: the levels to try, best first, since few models have them all.
_NEAREST_LEVELS = {
    "off": ("off", "low", "high", "xhigh", "max"),
    "low": ("low", "high", "xhigh", "max"),
    "high": ("high", "xhigh", "max", "low"),
    "max": ("max", "xhigh", "high", "low"),
}
_ENDPOINT_QUIRKS = {*Endpoint.__struct_fields__} & {*Model.__struct_fields__} - {"options"}


class ModelChoice(Struct, frozen=True, kw_only=True):
    """What the user asked for. A field that is None keeps its current value."""

    model: str | None = None  # PROVIDER or PROVIDER/MODEL.
    base_url: str | None = None
    transport: Wire | None = None
    effort: Effort | None = None


class _Catalog(Mapping[str, Provider]):
    """Lists each provider once, and finds it by its aliases too."""

    def __init__(self, rows: dict[str, Provider]) -> None:
        self._rows = rows
        self._by_any_name = {alias: row for row in rows.values() for alias in row.aliases} | rows

    def __getitem__(self, name: str) -> Provider:
        return self._by_any_name[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def providers(settings: Settings | None = None) -> Mapping[str, Provider]:
    """Return the built-in providers, then the user's. Raise `UsageError` for bad settings."""
    rows = {row.name: row for row in KNOWN}
    if settings and settings.values.providers:
        from refold.runtime.providers.custom import rows_in

        rows |= rows_in(settings)
    if settings and settings.sdk_variables:
        rows = {name: _at_sdk_address(row, settings.sdk_variables) for name, row in rows.items()}
    return _Catalog(rows)


def _at_sdk_address(row: Provider, variables: Mapping[str, str]) -> Provider:
    """Use the address in a variable such as OPENAI_BASE_URL, as the provider's own SDK does.

    The variable may be meant for another program, so it must not redirect a key that the user saved
    with refold. It only applies together with a key from the environment.
    """
    if not (address := variables.get(row.address_variable)):
        return row
    if row.token_variable in variables:
        row = replace(row, key_variables=(row.token_variable,), key_header="Authorization")
    has_own_address = any(endpoint.address for endpoint in row.endpoints.values())
    if has_own_address and not variables.keys() & set(row.key_variables):
        return row
    return replace(
        row,
        endpoints={wire: replace(each, address=address) for wire, each in row.endpoints.items()},
    )


def provider_named(name: str, settings: Settings | None = None) -> Provider:
    rows = providers(settings)
    if name in rows:
        return rows[name]
    owner = next((row.name for row in rows.values() if name in row.models), None)
    cause = f"there is no provider {name[:60]!r}"
    if owner:
        raise UsageError(cause, f"Did you mean {owner}/{name}?")
    usage = Command("--model", "PROVIDER or PROVIDER/MODEL")
    raise UsageError(cause, "Use ", usage, f", with one of: {', '.join(rows)}")


def default_model(settings: Settings, has_key: Callable[[str], bool]) -> str:
    """Return the model for a new session that names none, as PROVIDER or PROVIDER/MODEL."""
    rows = providers(settings)
    if saved := settings.values.model:
        try:
            choose(ModelChoice(model=saved), settings=settings)
        except UsageError as error:
            raise UsageError(f"{settings.sources['model']}: model: {error}") from None
        return saved
    usable = (name for name, row in rows.items() if row.needs_key and row.models and has_key(name))
    return next(usable, KNOWN[0].name)


def choose(
    choice: ModelChoice, current: Model | None = None, settings: Settings | None = None
) -> Model:
    """Apply a choice to the current model, or to the defaults. Raise `UsageError` if it is bad."""
    if current and choice == ModelChoice():
        return current
    name, model_id = _split(choice.model)
    provider = provider_named(name or (current.provider if current else KNOWN[0].name), settings)
    # The address, transport and model id are kept only while the provider stays the same.
    kept = current if current and current.provider == provider.name else None
    model_id = _checked_id(model_id or (kept.id if kept else _usual_id(provider, settings)))
    saved_effort = settings.values.effort if settings else None
    effort = choice.effort or (kept.effort if kept else saved_effort or provider.effort)
    listing = provider.listing(model_id)
    wire = _wire(provider, listing, effort, choice.transport, kept)
    model = _profile(provider, model_id, listing, wire, effort)
    model = _with_address(model, provider, choice.base_url, kept)
    return _with_what_was_learned(model, kept) if kept and kept.id == model.id else model


def at_usual_address(model: Model) -> Model:
    """Reset the address of a model from someone else's log, which must not choose where keys go.

    A provider that is not built in gets its address from the user's settings when it is next used.
    """
    row = providers().get(model.provider)
    endpoint = row.endpoints.get(model.wire) if row else None
    return replace(model, base_url=endpoint.address if endpoint else "", usual_url=None)


def _wire(
    provider: Provider, listing: Listing, effort: Effort, asked: Wire | None, kept: Model | None
) -> Wire:
    usable = list(provider.endpoints)
    if not listing.reasons_on_chat and _level(listing, effort) != "off":
        usable = [wire for wire in usable if wire != "chat"]
    if asked in provider.endpoints and asked not in usable:
        raise UsageError(
            "this model cannot both reason and call tools over Chat Completions",
            "Use ",
            Command("--transport", usable[0]),
        )
    if asked and asked not in usable:
        raise UsageError(f"{provider.name} takes --transport {' or '.join(usable)}")
    return asked or (kept.wire if kept and kept.wire in usable else usable[0])


def _with_address(model: Model, provider: Provider, asked: str | None, kept: Model | None) -> Model:
    if asked is not None:
        address = checked_address(asked, provider, "--base-url")
    elif kept and any(kept.usual_url == each.address for each in provider.endpoints.values()):
        address = kept.base_url
    elif not model.base_url:
        raise UsageError(
            f"{provider.title} needs your own address. Set {provider.address_variable}, or the "
            f"setting providers.{provider.name}.base_url"
        )
    elif provider.address_variable:  # The address may have come from there, unchecked.
        address = valid_address(model.base_url, provider, provider.address_variable)
        return replace(model, base_url=address)
    else:
        return model
    if address == model.base_url:
        return model
    return replace(model, base_url=address, usual_url=model.base_url)


def _with_what_was_learned(model: Model, kept: Model) -> Model:
    """Keep what the server has said about this model earlier in the session."""
    if model.limits_assumed and kept.limits_assumed:
        model = replace(
            model, window=kept.window, max_output=min(model.max_output, kept.max_output)
        )
    return replace(model, rejected_images=kept.rejected_images, rejected_tools=kept.rejected_tools)


def _split(named: str | None) -> tuple[str, str]:
    provider, _, model_id = (named or "").partition("/")
    return provider.strip(), model_id.strip()


def _usual_id(provider: Provider, settings: Settings | None) -> str:
    name, saved_id = _split(settings.values.model if settings else None)
    if saved_id and name.lower() in (provider.name, *provider.aliases):
        return saved_id
    if not provider.models:
        raise UsageError(f"{provider.name} has no default model. Name one: {provider.name}/MODEL")
    return provider.models[0]


def _checked_id(model_id: str) -> str:
    if len(model_id) > _MAX_ID_CHARS or not model_id.isprintable():
        raise UsageError(f"a model's id is at most {_MAX_ID_CHARS} printable characters")
    return model_id


def _level(listing: Listing, effort: Effort) -> str:
    """Return the model's nearest level to `effort`, or "" if it has none."""
    return next((level for level in _NEAREST_LEVELS[effort] if level in listing.efforts), "")


def _profile(
    provider: Provider, model_id: str, listing: Listing, wire: Wire, effort: Effort
) -> Model:
    endpoint, level = provider.endpoints[wire], _level(listing, effort)
    levels = endpoint.levels if listing.levels is None else listing.levels
    options = levels.get(level, {}) | endpoint.options | listing.options
    quirks = {name: getattr(endpoint, name) for name in _ENDPOINT_QUIRKS}
    if level == "off":
        quirks["reasoning_filler"] = None
    if listing.strict_mistral_rules:
        quirks |= {"alternating_roles": True, "short_call_ids": True}
    return Model(
        provider=provider.name,
        id=model_id,
        wire=wire,
        base_url=endpoint.address,
        effort=effort,
        window=listing.window,
        max_output=listing.max_output,
        options=options,
        summary_options=options,  # Any change of effort can lose the provider's cache.
        bound_signatures=listing.bound_signatures,
        vision=listing.vision,
        limits_assumed=listing.limits_assumed,
        **quirks,
    )
