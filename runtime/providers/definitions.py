"""What a provider is: a row of data. `builtin.py` has ours, and `custom.py` the user's."""

from typing import Any

from msgspec import Struct

from refold.events.values import Effort, Wire

Fields = dict[str, Any]  # Of a request, at its top level.
Levels = dict[str, Fields]  # What each level of effort adds. One that is missing adds nothing.


class Prices(Struct, frozen=True):
    """US dollars for a million tokens."""

    input: float
    cache_read: float
    cache_write: float
    output: float


class Tariff(Struct, frozen=True):
    prices: Prices
    as_of: str = ""  # A date, unless the user set the prices or there is nothing to pay.
    # A prompt of more tokens than this multiplies the prices of input and of output.
    long_prompt: tuple[int, float, float] | None = None
    # Outside these UTC hours of Monday to Friday, and on these dates, everything costs half.
    peak_hours: tuple[int, ...] = ()
    holidays: frozenset[str] = frozenset()


class Listing(Struct, frozen=True):
    """What is known of a model."""

    window: int
    max_output: int
    tariff: Tariff | None = None
    vision: bool = True
    instead: dict[Effort, str] = {}  # The level to send for an effort that it lacks.
    levels: Levels | None = None  # In place of the endpoint's.
    options: Fields = {}
    bound_signatures: bool = False


class Endpoint(Struct, frozen=True):
    """A provider on one wire. `Model` explains the quirks."""

    address: str
    levels: Levels = {}
    options: Fields = {}
    max_output_field: str | None = None
    signed_reasoning: bool = False
    reasoning_filler: str | None = None
    freeform_tools: bool = False
    developer_prompt: bool = False
    cache_marks: bool = False
    cache_key: bool = False


class Provider(Struct, frozen=True, kw_only=True):
    name: str
    title: str
    aliases: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()  # The first that is set is used. Empty: it needs no key.
    sign_in: bool = False  # Takes an OAuth token in place of a key.
    endpoints: dict[Wire, Endpoint]  # The first is the default.
    models: dict[str, Listing] = {}  # The first is the default.
    families: dict[str, Listing] = {}  # For other ids, by the first prefix that fits,
    unlisted: Listing  # and for the rest.
    effort: Effort = "high"
    cheap_summaries: bool = False  # Lowering the effort keeps its cache.
    reports_cost: bool = False

    @property
    def needs_key(self) -> bool:
        return self.sign_in or bool(self.key_variables)

    def listing(self, model_id: str) -> Listing:
        related = (each for start, each in self.families.items() if model_id.startswith(start))
        return self.models.get(model_id) or next(related, self.unlisted)
