"""All the providers that a user has, and the choice of a model among them."""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import Command, UsageError
from refold.events.values import Effort, Model, Wire
from refold.runtime.config.settings import Settings
from refold.runtime.providers.addresses import checked_address
from refold.runtime.providers.builtin import KNOWN
from refold.runtime.providers.definitions import Provider as Provider

_MAX_ID_CHARS = 256


class ModelChoice(Struct, frozen=True, kw_only=True):
    """What the user asked for. None leaves a thing as it is."""

    model: str | None = None  # PROVIDER or PROVIDER/MODEL.
    base_url: str | None = None
    transport: Wire | None = None
    effort: Effort | None = None


class _Catalog(Mapping[str, Provider]):
    """Lists each provider once, and finds it by its aliases too."""

    def __init__(self, rows: dict[str, Provider]) -> None:
        self._rows = rows
        self._by_any_name = {n: row for row in rows.values() for n in (row.name, *row.aliases)}

    def __getitem__(self, name: str) -> Provider:
        return self._by_any_name[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def providers(settings: Settings | None = None) -> Mapping[str, Provider]:
    """The built-in rows, then the user's. Raises `UsageError` for a fault in the settings."""
    rows = {row.name: row for row in KNOWN}
    if settings and settings.values.providers:
        from refold.runtime.providers.custom import rows_in

        rows |= rows_in(settings)
    return _Catalog(rows)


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
    """What a new session uses when no model is named: PROVIDER or PROVIDER/MODEL."""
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
    if current and choice == ModelChoice():
        return current
    name, model_id = _split(choice.model)
    provider = provider_named(name or (current.provider if current else KNOWN[0].name), settings)
    # Address, transport and model id belong to their provider.
    kept = current if current and current.provider == provider.name else None
    model_id = _checked_id(model_id or (kept.id if kept else _usual_id(provider, settings)))
    wire = choice.transport or next(iter(provider.endpoints))
    if kept and not choice.transport and kept.wire in provider.endpoints:
        wire = kept.wire
    if wire not in provider.endpoints:
        raise UsageError(f"{provider.name} takes --transport {' or '.join(provider.endpoints)}")
    saved_effort = settings.values.effort if settings else None
    effort = choice.effort or (kept.effort if kept else saved_effort or provider.effort)
    model = _profile(provider, model_id, wire, effort)
    if choice.base_url is not None:
        address = checked_address(choice.base_url, provider, "--base-url")
    elif kept and any(kept.usual_url == each.address for each in provider.endpoints.values()):
        address = kept.base_url
    else:
        return model
    if address == model.base_url:
        return model
    return replace(model, base_url=address, usual_url=model.base_url)


def at_usual_address(model: Model) -> Model:
    """For a model that someone else's log names: a key goes only where the user has chosen.

    One that is not built in gets its address from the user's settings when it is next used.
    """
    row = providers().get(model.provider)
    endpoint = row.endpoints.get(model.wire) if row else None
    return replace(model, base_url=endpoint.address if endpoint else "", usual_url=None)


def _split(named: str | None) -> tuple[str, str]:
    provider, _, model_id = (named or "").partition("/")
    return provider.strip(), model_id.strip()


def _usual_id(provider: Provider, settings: Settings | None) -> str:
    name, saved_id = _split(settings.values.model if settings else None)
    if saved_id and name.lower() in (provider.name, *provider.aliases):
        return saved_id
    if not provider.models:
        raise UsageError(f"{provider.name} has no default model. Name one: {provider.name}/MODEL")
    return next(iter(provider.models))


def _checked_id(model_id: str) -> str:
    if len(model_id) > _MAX_ID_CHARS or not model_id.isprintable():
        raise UsageError(f"a model's id is at most {_MAX_ID_CHARS} printable characters")
    return model_id


def _profile(provider: Provider, model_id: str, wire: Wire, effort: Effort) -> Model:
    endpoint, listing = provider.endpoints[wire], provider.listing(model_id)
    levels = endpoint.levels if listing.levels is None else listing.levels
    level = listing.instead.get(effort, effort)
    # Turning thinking on or off would lose any provider's cache.
    summary_level = "low" if provider.cheap_summaries and level != "off" else level
    return Model(
        provider=provider.name,
        id=model_id,
        wire=wire,
        base_url=endpoint.address,
        effort=effort,
        window=listing.window,
        max_output=listing.max_output,
        options=levels.get(level, {}) | endpoint.options | listing.options,
        summary_options=levels.get(summary_level, {}) | endpoint.options | listing.options,
        freeform_tools=endpoint.freeform_tools,
        reasoning_filler=None if level == "off" else endpoint.reasoning_filler,
        signed_reasoning=endpoint.signed_reasoning,
        bound_signatures=listing.bound_signatures,
        vision=listing.vision,
        max_output_field=endpoint.max_output_field,
        developer_prompt=endpoint.developer_prompt,
        cache_marks=endpoint.cache_marks,
        cache_key=endpoint.cache_key,
    )
