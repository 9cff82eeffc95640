"""Performs `CallModel`: one request, its deltas, and its reply or failure."""

import time
from collections import defaultdict
from typing import TYPE_CHECKING

from refold.events import types as ev
from refold.events.journal import Journal
from refold.events.secrets import MaskedStream
from refold.events.values import Model, Usage
from refold.runtime.keys import Keys
from refold.runtime.providers import DIALECTS, catalog
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.prices import cost, prices_at
from refold.runtime.providers.stream import ReplyStream, check_summary, check_usable
from refold.runtime.providers.wire import Channel
from refold.runtime.pump import flushing
from refold.runtime.render import Renderer

if TYPE_CHECKING:
    import httpx

    from refold.runtime.providers.client import Client

DELTA_BATCH_S = 0.05


class ModelCaller:
    def __init__(
        self,
        journal: Journal,
        keys: Keys,
        stall_s: float,
        transport: "httpx.AsyncBaseTransport | None",
    ) -> None:
        self._journal, self._keys = journal, keys
        self._stall_s, self._transport = stall_s, transport
        self._client: Client | None = None
        self._renderer = Renderer()

    async def call(self) -> None:
        from refold.runtime.providers.client import Client  # Offline commands never load httpx.

        client = self._client = self._client or Client(self._stall_s, self._transport)
        journal, model = self._journal, self._journal.state.model
        key = self._keys.for_provider(model.provider)
        request = self._renderer.request(journal.state)
        journal.append(request.event)
        journal.sync()

        deltas = _Deltas(journal)
        assembler = DIALECTS[model.wire].assembler(deltas.add)
        stream = ReplyStream(assembler)
        sent_s = time.time()
        try:
            try:
                await flushing(
                    lambda: client.post(model, key, request.chunks, stream),
                    deltas.flush,
                    DELTA_BATCH_S,
                )
                parts = stream.finish()
            finally:
                deltas.flush(last=True)
            turn = journal.state.conversation.turn
            (check_summary if turn and turn.compaction else check_usable)(parts, assembler.stop)
        except Failure as failure:
            journal.append(
                ev.ModelFailed(
                    kind=failure.kind,
                    message=failure.message,
                    retryable=failure.retryable,
                    status=failure.status,
                    retry_after_s=failure.retry_after_s,
                    window=failure.window,
                    usage=assembler.usage,
                    cost=_cost(model, assembler.usage, sent_s),
                )
            )
        else:
            usage, stop = assembler.usage, assembler.stop or "end"
            cost = _cost(model, usage, sent_s)
            journal.append(ev.ModelReplied(parts=parts, stop=stop, usage=usage, cost=cost))

    async def aclose(self) -> None:
        if self._client:
            await self._client.aclose()


def _cost(model: Model, usage: Usage, at_s: float) -> float | None:
    prices = prices_at(catalog.providers(), model, at_s, usage.input)
    return cost(prices, usage) if prices else 0.0 if usage == Usage() else None


class _Deltas:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._streams: dict[Channel, MaskedStream] = defaultdict(
            lambda: MaskedStream(journal.secrets)
        )

    def add(self, channel: Channel, piece: str) -> None:
        self._streams[channel].add(piece)

    def flush(self, *, last: bool = False) -> None:
        ready = {
            channel: pieces
            for channel, stream in self._streams.items()
            if (pieces := stream.take(last=last))
        }
        if ready:
            calls = {index: ready[index] for index in ready if isinstance(index, int)}
            reasoning, text = ready.get("reasoning", ()), ready.get("text", ())
            self._journal.append(ev.ModelDelta(reasoning=reasoning, text=text, calls=calls))
