"""What the provider's cache has saved."""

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
    """What the requests would have cost with no cache, less what they cost with it.

    Below zero while paid cache writes have not been earned back. None if a price is unknown.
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
