"""Work out what a request cost, and estimate it when the provider never said."""

from collections.abc import Mapping

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.history import estimate_tokens
from refold.events.state import State
from refold.events.values import Estimate, Model, Usage
from refold.events.views.usage import hit_rate
from refold.runtime.providers.definitions import Provider
from refold.runtime.providers.prices import cost, prices_at
from refold.runtime.providers.wire import Assembler


class Meter:
    """Prices one request. `state` is the session's state when the request is sent."""

    def __init__(self, providers: Mapping[str, Provider], state: State, sent_s: float) -> None:
        self._providers, self._sent_s = providers, sent_s
        self._model: Model = state.model
        tokens = state.conversation.tokens
        self._likely_input = Usage(tokens, int(tokens * (hit_rate(state.spent.usage) or 0)))

    def estimate(self) -> Estimate:
        """Return what to log with the request, in case refold is killed before the reply."""
        usage = self._likely_input
        prices = prices_at(self._providers, self._model, self._sent_s, usage.input)
        if prices is None:
            return Estimate(usage.input, usage.cache_read, None, 0)
        return Estimate(usage.input, usage.cache_read, round(cost(prices, usage), 6), prices.output)

    def cost_of(self, usage: Usage, reported: float | None = None) -> float | None:
        if reported is not None and self._providers[self._model.provider].reports_cost:
            return reported
        prices = prices_at(self._providers, self._model, self._sent_s, usage.input)
        if prices is None or (usage == Usage() and (prices.input or prices.output)):
            return None  # Some servers report no usage, which does not make a reply free.
        return cost(prices, usage)

    def billed(
        self, failed: ev.ModelFailed, reply: Assembler, streamed: str, was_accepted: bool
    ) -> ev.ModelFailed:
        """Add the usage and cost to a failure. Providers charge for work that was cut short."""
        usage = reply.usage
        is_final = usage != Usage() and (reply.stop or reply.closed)
        if (streamed or was_accepted) and not is_final:
            output = max(usage.output, estimate_tokens(streamed) if streamed else 0)
            usage = replace(usage if usage.input else self._likely_input, output=output)
            failed = replace(failed, estimated=True)
        if usage == Usage():
            return failed
        return replace(failed, usage=usage, cost=self.cost_of(usage, reply.cost))
