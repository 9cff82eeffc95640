"""Perform `CallModel`: send one request, and log its deltas and its reply or failure."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log.journal import Journal
from refold.events.secrets.masking import MaskedStream
from refold.events.values import Model, Part
from refold.runtime.concurrency import flushing
from refold.runtime.loop.billing import Meter
from refold.runtime.loop.render import Renderer
from refold.runtime.loop.repetition import CHECKED_CHARS, repeats_itself
from refold.runtime.project.keys import Keys
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.authentication import Identity
from refold.runtime.providers.definitions import Provider
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.rejections import without_rejected
from refold.runtime.providers.reply_checks import check_summary, check_usable
from refold.runtime.providers.reply_filter import bound
from refold.runtime.providers.stream import ReplyStream
from refold.runtime.providers.wire import Channel

if TYPE_CHECKING:
    import httpx

    from refold.runtime.providers.client import ProviderClient

DELTA_BATCH_S = 0.05
_REPEATS = "the model kept repeating the same text, so its reply was discarded"
_KEEP_WARM_S = 15 * 60  # After this long without a request, the connection may close.
_CHECK_EVERY_S = 5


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
        self._started_client: ProviderClient | None = None
        self._renderer = Renderer(journal.blobs)
        self._calling = self._is_closed = False
        self._answered_s = 0.0  # When the latest request ended.
        self._next_model: Model | None = None
        self._asked_for_limits: set[tuple[str, str]] = set()

    @property
    def model(self) -> Model:
        """The model that the next request goes to."""
        return self._next_model or self._journal.state.model

    def switch_to(self, model: Model) -> None:
        """Log a switch. During a request it waits, because the reply belongs to the old model."""
        self._next_model = model if self._calling else None
        if not self._calling and model != self._journal.state.model:
            self._journal.append(ev.ModelSwitched(model=model))

    async def call(self) -> None:
        self._calling, model = True, self._journal.state.model
        try:
            outcome = await self._outcome(model)
            self._journal.append(outcome)
            if model.limits_assumed and isinstance(outcome, ev.ModelReplied):
                await self._learn_limits(model)
        finally:
            self._calling, self._answered_s = False, time.time()
            self.switch_to(self.model)

    async def get_ready(self) -> None:
        """Do the slow parts of the first request now, while something else is being waited for."""
        client = self._client
        await anyio.sleep(0.001)  # Both halves are slow, so let the other task take its next step.
        client.prepare(self.model.base_url)
        self._journal.masker.refresh()
        self._renderer.catch_up(self._journal.state)

    async def warm_up(self, model: Model) -> None:
        """Open the connection to a model's server ahead of a request. This never fails."""
        if not (self._calling or self._is_closed):
            await self._client.warm_up(model.base_url)

    async def keep_warm(self) -> None:
        """Keep the connection from going idle until this is cancelled, as during a slow command."""
        while True:
            await anyio.sleep(_CHECK_EVERY_S)
            if self._answered_s and time.time() - self._answered_s < _KEEP_WARM_S:
                await self.warm_up(self.model)

    async def aclose(self) -> None:
        self._is_closed = True
        if self._started_client:
            await self._started_client.aclose()

    @property
    def _client(self) -> "ProviderClient":
        if self._started_client is None:
            # Imported here, so that offline commands never load httpx.
            from refold.runtime.providers.client import ProviderClient

            self._started_client = ProviderClient(self._stall_s, self._transport, self._environment)
        return self._started_client

    async def _outcome(self, model: Model) -> ev.ModelReplied | ev.ModelFailed:
        deltas = _Deltas(self._journal)
        reply = DIALECTS[model.wire].assembler(deltas.add)
        stream = ReplyStream(reply)
        meter = Meter(self._providers, self._journal.state, time.time())
        try:
            parts = await self._ask(model, stream, deltas, meter)
        except anyio.get_cancelled_exc_class():
            if stream.request_sent:
                cut = ev.ModelFailed(kind="interrupted", message="cut off", retryable=False)
                self._journal.append(meter.billed(cut, reply, "".join(deltas.pieces), True))
            raise
        except Failure as failure:
            self._adapt_to(failure, model)
            failed = ev.ModelFailed(
                kind=failure.kind,
                message=failure.message,
                retryable=failure.retryable,
                status=failure.status,
                retry_after_s=failure.retry_after_s,
                window=failure.window,
            )
            was_dropped = failure.kind == "network" and stream.has_begun
            return meter.billed(failed, reply, "".join(deltas.pieces), was_dropped)
        cost = meter.cost_of(reply.usage, reply.cost)
        return ev.ModelReplied(parts=parts, stop=reply.stop or "end", usage=reply.usage, cost=cost)

    async def _ask(
        self, model: Model, stream: ReplyStream, deltas: "_Deltas", meter: Meter
    ) -> tuple[Part, ...]:
        client, journal = self._client, self._journal
        identity = await self._identity(model)
        request = self._renderer.request(journal.state)
        journal.append(replace(request.event, estimate=meter.estimate()))
        journal.sync()
        try:
            await flushing(
                lambda: client.post(model, identity, request.chunks, stream),
                deltas.flush,
                DELTA_BATCH_S,
            )
            parts = stream.finish()
        finally:
            deltas.flush(last=True)
        if stream.assembler.stop == "length":
            deltas.check_cut_off()
        turn = journal.state.conversation.turn
        check = check_summary if turn and turn.compaction else check_usable
        check(parts, stream.assembler.stop, journal.state.tools)
        return bound(parts, request.history) if model.bound_signatures else parts

    async def _identity(self, model: Model) -> Identity:
        try:
            identity = await self._keys.identity(model.provider, model.wire)
        except RefoldError as error:
            from refold.runtime.providers.http_client import Unreachable

            kind: ev.FailureKind = "network" if isinstance(error, Unreachable) else "auth"
            raise Failure(kind, str(error)) from None
        endpoint = self._providers[model.provider].endpoints.get(model.wire)
        if endpoint and endpoint.session_header:
            identity.headers[endpoint.session_header] = self._journal.state.session
        return identity

    def _adapt_to(self, failure: Failure, model: Model) -> None:
        """Remove the cause of a failure where that is possible, and make it retryable."""
        if failure.kind == "auth" and failure.status:
            failure.retryable |= self._keys.forget_expired(model.provider)
        elif found := without_rejected(self._journal.state, failure):
            changed, note = found
            self._next_model = self._next_model or changed
            failure.retryable, failure.retry_after_s = True, 0.0
            failure.message += f" ({note})"

    async def _learn_limits(self, model: Model) -> None:
        """Ask the server for a model's real limits, once.

        This follows the first reply, so it does not delay the start, and because Ollama only knows
        a model's window once it has loaded it.
        """
        if self._transport or (model.base_url, model.id) in self._asked_for_limits:
            return
        from refold.runtime.providers.model_list import with_served_limits

        self._asked_for_limits.add((model.base_url, model.id))
        try:
            identity = await self._identity(model)
        except Failure:
            return
        row = self._providers[model.provider]
        learned = await with_served_limits(self._client, row, model, identity)
        self._next_model = self._next_model or learned


class _Deltas:
    """Collects streamed pieces, masks the keys in them and logs them in batches."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.pieces: list[str] = []
        self._endings: dict[Channel, str] = defaultdict(str)
        self._streams: dict[Channel, MaskedStream] = defaultdict(
            lambda: MaskedStream(journal.secrets)
        )

    def add(self, channel: Channel, piece: str) -> None:
        self.pieces.append(piece)
        self._streams[channel].add(piece)
        self._endings[channel] += piece
        if len(self._endings[channel]) > CHECKED_CHARS * 5 // 4:
            self._endings[channel] = self._endings[channel][-CHECKED_CHARS:]
            # Stop paying for a loop at once. A call may hold a file that really is repetitive.
            if isinstance(channel, str) and repeats_itself(self._endings[channel]):
                raise Failure("empty", _REPEATS)

    def check_cut_off(self) -> None:
        """Raise `Failure` if the reply reached its output limit by repeating itself."""
        if any(repeats_itself(each, was_cut_off=True) for each in self._endings.values()):
            raise Failure("empty", _REPEATS)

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
