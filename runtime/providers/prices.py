"""Work out what a request costs. An unknown price is None, never zero."""

import time
from collections.abc import Mapping

from msgspec.structs import astuple

from refold.events.values import Model, Usage
from refold.runtime.providers.definitions import PeakHours, Prices, Provider

_OFF_PEAK_SHARE = 0.5


def prices_at(
    rows: Mapping[str, Provider], model: Model, at_s: float, input_tokens: int = 0
) -> Prices | None:
    """Return the prices for a request with that many input tokens, sent at that time."""
    row = rows.get(model.provider)
    if row is None or (tariff := row.listing(model.id).tariff) is None:
        return None
    tiers = (prices for above, prices in reversed(tariff.long_prompts) if input_tokens > above)
    prices = next(tiers, tariff.prices)
    # Prices that the user set have no date, and apply at every hour.
    if row.peak_hours and tariff.as_of and _is_off_peak(row.peak_hours, time.gmtime(at_s)):
        return Prices(*(price * _OFF_PEAK_SHARE for price in astuple(prices)))
    return prices


def _is_off_peak(peak: PeakHours, moment: time.struct_time) -> bool:
    is_day_off = moment.tm_wday >= 5 or time.strftime("%Y-%m-%d", moment) in peak.holidays
    return is_day_off or moment.tm_hour not in peak.hours


def cost(prices: Prices, usage: Usage) -> float:
    """Return the cost in US dollars. Each token is priced once."""
    per_million = (
        max(0, usage.input - usage.cache_read - usage.cache_write) * prices.input
        + usage.cache_read * prices.cache_read
        + usage.cache_write * prices.cache_write
        + usage.output * prices.output
    )
    return round(per_million / 1e6, 10)
