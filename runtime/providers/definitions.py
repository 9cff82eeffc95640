"""The data that describes a provider. `builtin.py` has refold's, and `custom.py` the user's."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from refold.events.values import Effort, Wire
from refold.runtime.providers import model_data

Fields = dict[str, Any]
Levels = dict[str, Fields]  # The top-level request fields that each level of effort adds.
# A model id, or a prefix that ends in `*`, and the fields of `Listing` to change for it.
Override = tuple[str, Fields]

ALL_EFFORTS = ("off", "low", "high", "xhigh", "max")


class Prices(Struct, frozen=True):
    """US dollars per million tokens."""

    input: float
    cache_read: float
    cache_write: float
    output: float


class Tariff(Struct, frozen=True):
    prices: Prices
    as_of: str = ""  # The catalogue's date. Empty for the user's prices and for free models.
    # Prices for all of a request whose prompt has more than so many tokens, in rising order.
    long_prompts: tuple[tuple[int, Prices], ...] = ()


class PeakHours(Struct, frozen=True):
    """Outside these UTC hours of Monday to Friday, and on these dates, everything costs half."""

    hours: tuple[int, ...]
    holidays: frozenset[str]


class Listing(Struct, frozen=True):
    """What is known about a model."""

    window: int
    max_output: int
    tariff: Tariff | None = None
    vision: bool = True
    efforts: tuple[str, ...] = ALL_EFFORTS  # Empty if the model does not reason.
    levels: Levels | None = None  # Replaces the endpoint's.
    options: Fields = {}
    bound_signatures: bool = False
    strict_mistral_rules: bool = False  # For Mistral's models on another provider.
    reasons_on_chat: bool = True  # False if Chat Completions rejects tools with reasoning.
    limits_assumed: bool = True


class Endpoint(Struct, frozen=True):
    """A provider on one wire. Fields that share a name with one of `Model` are explained there."""

    address: str
    levels: Levels = {}
    options: Fields = {}
    session_header: str = ""  # A header that sends a session's requests to the same cache.
    max_output_field: str | None = None
    summary_max_output: int | None = None
    signed_reasoning: bool = False
    reasoning_filler: str | None = None
    call_extra_filler: Fields = {}
    freeform_tools: bool = False
    developer_prompt: bool = False
    tools_in_input: bool = False
    eager_tool_input: bool = False
    alternating_roles: bool = False
    short_call_ids: bool = False
    stream_options: bool = True
    cache_marks: bool = False
    cache_key: bool = False


class Provider(Struct, frozen=True, kw_only=True):
    name: str
    title: str
    aliases: tuple[str, ...] = ()
    endpoints: dict[Wire, Endpoint]  # The first is the default.
    address_variable: str = ""  # The variable in which the provider's own SDK takes an address.
    root_path: str = ""  # Appended to an address that has no path.

    key_variables: tuple[str, ...] = ()  # The first that is set is used.
    token_variable: str = ""  # Holds a Bearer token for the gateway in `address_variable`.
    key_command: tuple[str, ...] = ()  # Prints the key.
    key_header: str = ""  # If it is not the wire's usual one.
    sign_in: bool = False  # Takes an OAuth token instead of a key.
    headers: dict[str, str] = {}  # These two may hold secrets, so they are never logged.
    query: dict[str, str] = {}

    models: tuple[str, ...] = ()  # The ones that menus offer. The first is the default.
    catalogue: str = ""  # The section of the model catalogue that describes its models.
    unlisted: Listing  # For a model that the catalogue lacks.
    overrides: tuple[Override, ...] = ()  # Applied in order.
    limits_path: str = ""  # Where a local server reports its context window, if not in /models.
    effort: Effort = "high"
    peak_hours: PeakHours | None = None
    reports_cost: bool = False

    @property
    def needs_key(self) -> bool:
        return self.sign_in or bool(self.key_variables or self.key_command)

    def listing(self, model_id: str) -> Listing:
        listing = self._from_catalogue(model_id)
        for pattern, fields in self.overrides:
            if model_id == pattern or (pattern[-1:] == "*" and model_id.startswith(pattern[:-1])):
                options = listing.options | fields.get("options", {})
                listing = replace(listing, **fields | {"options": options})
        return listing

    def knows(self, model_id: str) -> bool:
        return model_id in self.models or not self.listing(model_id).limits_assumed

    def _from_catalogue(self, model_id: str) -> Listing:
        if (row := model_data.find(self.catalogue, model_id)) is None:
            return self.unlisted
        if self.catalogue == model_data.ANY_MAKER:
            # Another server may have other prices and limits, so this is only a better guess.
            return replace(self.unlisted, window=row.window)
        tiers = tuple((above, Prices(*prices)) for above, *prices in row.tiers)
        return replace(
            self.unlisted,
            window=row.window,
            max_output=row.max_output,
            tariff=Tariff(tiers[0][1], model_data.as_of(), tiers[1:]) if tiers else None,
            vision=row.vision,
            efforts=tuple(row.efforts.split()),
            limits_assumed=False,
        )
