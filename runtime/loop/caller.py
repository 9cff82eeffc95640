"""Perform the `CallModel` effect: log one request, its deltas, and its reply or failure."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.history import estimate_tokens, images_of
from refold.events.log.journal import Journal
from refold.events.secrets.masking import MaskedStream
from refold.events.values import Model, Part, Usage
from refold.events.views.usage import hit_rate
from refold.runtime.concurrency import flushing
from refold.runtime.loop.render import Renderer
from refold.runtime.project.keys import Keys
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.definitions import Provider
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.prices import cost, prices_at
from refold.runtime.providers.reply_checks import check_summary, check_usable
from refold.runtime.providers.reply_filter import bound
from refold.runtime.providers.stream import ReplyStream
from refold.runtime.providers.wire import Assembler, Channel

if TYPE_CHECKING:
    import httpx

    from refold.runtime.providers.client import ProviderClient

DELTA_BATCH_S = 0.05


class ModelCaller:
    def __init__(
        self,
        journal: Journal,
        keys: Keys,
        providers: Mapping[str, Provider],
        environment: Mapping[str, str],
        stall_s: float,
        transport: "httpx.AsyncBaseTransport | None",
    ) -> None:
        self._journal, self._keys, self._providers = journal, keys, providers
        self._stall_s, self._transport, self._environment = stall_s, transport, environment
        self._client: ProviderClient | None = None
        self._renderer = Renderer(journal.blobs)
        self._calling = False
        self._next_model: Model | None = None

    @property
    def model(self) -> Model:
        """The model that the next request goes to."""
        return self._next_model or self._journal.state.model

    def switch_to(self, model: Model) -> None:
        """Log a switch of model. During a request, the switch is logged after the reply."""
        self._next_model = model if self._calling else None
        if not self._calling and model != self._journal.state.model:
            self._journal.append(ev.ModelSwitched(model=model))

    async def call(self) -> None:
        self._calling = True
        try:
            self._journal.append(await self._outcome(self._journal.state.model))
        finally:
            self._calling = False
            self.switch_to(self.model)

    async def aclose(self) -> None:
        if self._client:
            await self._client.aclose()

    async def _outcome(self, model: Model) -> ev.ModelReplied | ev.ModelFailed:
        deltas = _Deltas(self._journal)
        assembler = DIALECTS[model.wire].assembler(deltas.add)
        sent_s = time.time()
        try:
            parts = await self._ask(model, assembler, deltas)
        except anyio.get_cancelled_exc_class():
            if deltas.pieces or assembler.usage != Usage():
                cut = ev.ModelFailed(kind="interrupted", message="cut off", retryable=False)
                self._journal.append(self._billed(cut, model, assembler, deltas, sent_s))
            raise
        except Failure as failure:
            if failure.blames_an_image and self._sent_images(model):
                # Stop sending images, or every later request would fail too.
                self._next_model = self._next_model or replace(model, vision=False)
                failure.retryable = True
                failure.message += " (images are left out from here on)"
            failed = ev.ModelFailed(
                kind=failure.kind,
                message=failure.message,
                retryable=failure.retryable,
                status=failure.status,
                retry_after_s=failure.retry_after_s,
                window=failure.window,
            )
            return self._billed(failed, model, assembler, deltas, sent_s)
        return ev.ModelReplied(
            parts=parts,
            stop=assembler.stop or "end",
            usage=assembler.usage,
            cost=self._cost(model, assembler, sent_s),
        )

    async def _ask(self, model: Model, assembler: Assembler, deltas: "_Deltas") -> tuple[Part, ...]:
        from refold.runtime.providers.client import (
            ProviderClient,  # Offline commands never load httpx.
        )

        if self._client is None:
            self._client = ProviderClient(self._stall_s, self._transport, self._environment)
        client, journal = self._client, self._journal
        key = await self._credential(model)
        request = self._renderer.request(journal.state)
        stream = ReplyStream(assembler)
        journal.append(request.event)
        journal.sync()
        try:
            await flushing(
                lambda: client.post(model, key, request.chunks, stream), deltas.flush, DELTA_BATCH_S
            )
            parts = stream.finish()
        finally:
            deltas.flush(last=True)
        turn = journal.state.conversation.turn
        if turn and turn.compaction:
            check_summary(parts, assembler.stop, journal.state.tools)
        else:
            check_usable(parts, assembler.stop, journal.state.tools)
        return bound(parts, request.history) if model.bound_signatures else parts

    async def _credential(self, model: Model) -> str:
        try:
            return await self._keys.credential(model.provider)
        except RefoldError as error:
            from refold.runtime.providers.http_client import Unreachable

            kind: ev.FailureKind = "network" if isinstance(error, Unreachable) else "auth"
            raise Failure(kind, str(error)) from None

    def _sent_images(self, model: Model) -> bool:
        return model.vision and any(map(images_of, self._journal.state.conversation.context))

    def _billed(
        self,
        failed: ev.ModelFailed,
        model: Model,
        reply: Assembler,
        deltas: "_Deltas",
        sent_s: float,
    ) -> ev.ModelFailed:
        """Add the usage and cost to a failure.

        Providers also charge for a reply that is cut off.
        """
        usage, state = reply.usage, self._journal.state
        is_final = usage != Usage() and (reply.stop or reply.closed)
        if deltas.pieces and not is_final:
            if not usage.input:
                tokens = state.conversation.tokens
                usage = Usage(tokens, int(tokens * (hit_rate(state.spent.usage) or 0)))
            output = max(reply.usage.output, estimate_tokens("".join(deltas.pieces)))
            reply.usage = replace(usage, output=output)
            failed = replace(failed, estimated=True)
        if reply.usage == Usage():
            return failed
        return replace(failed, usage=reply.usage, cost=self._cost(model, reply, sent_s))

    def _cost(self, model: Model, reply: Assembler, sent_s: float) -> float | None:
        if reply.cost is not None and self._providers[model.provider].reports_cost:
            return reply.cost
        prices = prices_at(self._providers, model, sent_s, reply.usage.input)
        if prices is None or (reply.usage == Usage() and (prices.input or prices.output)):
            return None  # Some servers report no usage, which does not make a reply free.
        return cost(prices, reply.usage)


class _Deltas:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.pieces: list[str] = []
        self._streams: dict[Channel, MaskedStream] = defaultdict(
            lambda: MaskedStream(journal.secrets)
        )

    def add(self, channel: Channel, piece: str) -> None:
        self.pieces.append(piece)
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
