"""The providers that refold knows, as data, and the choice of a model among them."""

import time
from collections.abc import Callable
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from refold.events.errors import UsageError
from refold.events.values import Effort, Model, Usage, Wire
from refold.runtime.providers.wire import Json


class Prices(Struct, frozen=True):
    """US dollars for a million tokens."""

    input: float
    cache_read: float
    output: float


class Listing(Struct, frozen=True):
    window: int
    max_output: int
    prices: Prices | None = None


class Provider(Struct, frozen=True, kw_only=True):
    key_variable: str
    addresses: dict[Wire, str]  # The first is the default.
    models: dict[str, Listing]  # The first is the default.
    unlisted: Listing  # For a model id that is not among them.
    effort: Effort
    effort_fields: dict[Wire, dict[Effort, Json]]  # What each effort adds to a request.
    freeform_tools: bool = False
    reasoning_filler: str | None = None
    # Outside these UTC hours of Monday to Friday, prices are multiplied by `off_peak_factor`.
    peak_hours: tuple[int, ...] = ()
    off_peak_factor: float = 1.0


def _efforts(off: Json, at: Callable[[str], Json]) -> dict[Effort, Json]:
    return {"off": off, "low": at("low"), "high": at("high"), "max": at("max")}


_NO_THINKING = {"thinking": {"type": "disabled"}}

PROVIDERS = {
    "deepseek": Provider(
        key_variable="DEEPSEEK_API_KEY",
        addresses={
            "responses": "https://api.deepseek.com",
            "chat": "https://api.deepseek.com",
            "messages": "https://api.deepseek.com/anthropic",
        },
        models={  # Prices as of 2026-10-12.
            "deepseek-flash": Listing(1_000_000, 384_000, Prices(0.30, 0.006, 1.20)),
            "deepseek-v4-pro": Listing(1_000_000, 384_000, Prices(1.32, 0.044, 3.96)),
        },
        unlisted=Listing(1_000_000, 64_000),
        effort="max",
        effort_fields={
            "responses": _efforts(
                {"reasoning": {"effort": "none"}}, lambda level: {"reasoning": {"effort": level}}
            ),
            "chat": _efforts(_NO_THINKING, lambda level: {"reasoning_effort": level}),
            "messages": _efforts(_NO_THINKING, lambda level: {"output_config": {"effort": level}}),
        },
        freeform_tools=True,
        reasoning_filler="(no reasoning)",
        peak_hours=(1, 2, 3, 6, 7, 8, 9),
        off_peak_factor=0.5,
    ),
}


class ModelChoice(Struct, frozen=True, kw_only=True):
    """What the user asked for. None leaves a thing as it is."""

    model: str | None = None  # PROVIDER or PROVIDER/MODEL.
    base_url: str | None = None
    transport: Wire | None = None
    effort: Effort | None = None


def provider_named(name: str) -> Provider:
    if name not in PROVIDERS:
        raise UsageError(
            f"there is no provider {name!r}. Use --model PROVIDER or PROVIDER/MODEL, "
            f"with one of: {', '.join(PROVIDERS)}"
        )
    return PROVIDERS[name]


def choose(choice: ModelChoice, current: Model | None = None) -> Model:
    if current and choice == ModelChoice():
        return current
    name, _, model_id = (choice.model or "").strip().partition("/")
    name = name or (current.provider if current else next(iter(PROVIDERS)))
    provider = provider_named(name)
    # Address, transport and model id belong to their provider.
    kept = current if current and current.provider == name else None
    model_id = model_id or (kept.id if kept else next(iter(provider.models)))
    wire = choice.transport or (kept.wire if kept else next(iter(provider.addresses)))
    effort = choice.effort or (kept.effort if kept else provider.effort)
    address = provider.addresses[wire]
    if choice.base_url is not None:
        address = _checked_address(choice.base_url)
    elif kept and kept.base_url not in provider.addresses.values():
        address = kept.base_url
    listing = provider.models.get(model_id, provider.unlisted)
    return Model(
        provider=name,
        id=model_id,
        wire=wire,
        base_url=address,
        effort=effort,
        window=listing.window,
        max_output=listing.max_output,
        options=provider.effort_fields[wire][effort],
        # Turning thinking on or off would lose the provider's cache.
        summary_options=provider.effort_fields[wire]["off" if effort == "off" else "low"],
        freeform_tools=provider.freeform_tools,
        reasoning_filler=None if effort == "off" else provider.reasoning_filler,
    )


def at_usual_address(model: Model) -> Model:
    """For a model that someone else's log names: a key goes only where the user has chosen."""
    return replace(model, base_url=provider_named(model.provider).addresses[model.wire])


def _checked_address(text: str) -> str:
    address = text.strip().rstrip("/")
    try:
        parts = urlsplit(address)
        plain = not (parts.username or parts.password or parts.query or parts.fragment)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        plain = valid = False
    if not (valid and plain and address.isascii() and address.isprintable() and " " not in address):
        # The address goes into the log, so it may hold no secret; nor is it repeated here.
        raise UsageError(
            "--base-url takes an address such as http://localhost:8080/v1, "
            "without a password or a query"
        )
    return address


def cost(model: Model, usage: Usage, at_s: float) -> float | None:
    """What a request cost in US dollars; None if the price is unknown."""
    if usage == Usage():
        return 0.0
    provider = provider_named(model.provider)
    prices = provider.models.get(model.id, provider.unlisted).prices
    if prices is None:
        return None
    moment = time.gmtime(at_s)
    peak = moment.tm_wday < 5 and moment.tm_hour in provider.peak_hours
    per_million = (
        max(0, usage.input - usage.cache_read) * prices.input
        + usage.cache_read * prices.cache_read
        + usage.output * prices.output
    )
    return round(per_million / 1e6 * (1.0 if peak else provider.off_peak_factor), 10)
