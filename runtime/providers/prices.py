"""What a request costs. An unknown price is None, never zero."""

import time
from collections.abc import Mapping

from refold.events.values import Model, Usage
from refold.runtime.providers.definitions import Prices, Provider, Tariff

_OFF_PEAK_SHARE = 0.5


def prices_at(
    rows: Mapping[str, Provider], model: Model, at_s: float, input_tokens: int = 0
) -> Prices | None:
    """The prices for a request of that many tokens, sent at that time. `rows` is the catalog."""
    row = rows.get(model.provider)
    tariff = row.listing(model.id).tariff if row else None
    if tariff is None:
        return None
    on_input = on_output = _OFF_PEAK_SHARE if _is_off_peak(tariff, time.gmtime(at_s)) else 1.0
    if tariff.long_prompt and input_tokens > tariff.long_prompt[0]:
        on_input *= tariff.long_prompt[1]
        on_output *= tariff.long_prompt[2]
    listed = tariff.prices
    return Prices(
        listed.input * on_input,
        listed.cache_read * on_input,
        listed.cache_write * on_input,
        listed.output * on_output,
    )


def _is_off_peak(tariff: Tariff, moment: time.struct_time) -> bool:
    is_day_off = moment.tm_wday >= 5 or time.strftime("%Y-%m-%d", moment) in tariff.holidays
    return bool(tariff.peak_hours) and (is_day_off or moment.tm_hour not in tariff.peak_hours)


def cost(prices: Prices, usage: Usage) -> float:
    """In US dollars. Each token is priced once."""
    per_million = (
        max(0, usage.input - usage.cache_read - usage.cache_write) * prices.input
        + usage.cache_read * prices.cache_read
        + usage.cache_write * prices.cache_write
        + usage.output * prices.output
    )
    return round(per_million / 1e6, 10)
