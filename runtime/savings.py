"""What the provider's cache has saved."""

from collections.abc import Iterable

from refold.events.usage import Bill
from refold.events.values import Usage
from refold.runtime.providers.catalog import providers
from refold.runtime.providers.prices import cost, prices_at
from refold.runtime.settings import Settings


def cache_saving(bills: Iterable[Bill], settings: Settings) -> float | None:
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
