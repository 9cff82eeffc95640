"""Work out how much the provider's prompt cache has saved."""

from collections.abc import Sequence

from refold.events.values import Usage
from refold.events.views.usage import Bill, CacheUse, hit_rate, total
from refold.runtime.config.settings import Settings
from refold.runtime.providers.catalog import providers
from refold.runtime.providers.prices import cost, prices_at


def cache_use(bills: Sequence[Bill], settings: Settings) -> CacheUse:
    latest = next((bill.usage for bill in reversed(bills) if bill.usage.input), Usage())
    return CacheUse(hit_rate(latest), hit_rate(total(bills).usage), _saving(bills, settings))


def _saving(bills: Sequence[Bill], settings: Settings) -> float | None:
    """Return the cost of the requests without a cache, minus their cost with it.

    The result is negative until paid cache writes are earned back, and None if a price is unknown.
    """
    rows, saved = providers(settings), 0.0
    for bill in bills:
        uncached = Usage(input=bill.usage.input, output=bill.usage.output)
        if uncached != bill.usage:
            prices = prices_at(rows, bill.model, bill.at_s, bill.usage.input)
            if prices is None:
                return None
            saved += cost(prices, uncached) - cost(prices, bill.usage)
    return round(saved, 10)
