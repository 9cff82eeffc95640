"""Sending one request over HTTP and feeding its response to a stream."""

from collections.abc import AsyncIterator, Mapping, Sequence

import anyio
import httpx
from socksio import SOCKSError

from refold.events import VERSION
from refold.events.errors import UsageError
from refold.events.values import Model
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.network import new_http_client, proxy_for
from refold.runtime.providers.stream import ReplyStream

_CONNECT_TIMEOUT_S = 15
_DRAIN_S = 0.2  # A connection can be used again only if its response is read to the end.
_ERROR_BYTES = 2**16
_CHUNKS_PER_WRITE = 64


class ProviderClient:
    def __init__(
        self,
        stall_s: float,
        transport: httpx.AsyncBaseTransport | None,
        environment: Mapping[str, str],
    ) -> None:
        self._stall_s, self._transport, self._environment = stall_s, transport, environment
        self._by_address: dict[str, httpx.AsyncClient] = {}

    async def post(self, model: Model, key: str, body: Sequence[bytes], into: ReplyStream) -> None:
        """Raises `Failure` for all that can go wrong."""
        dialect = DIALECTS[model.wire]
        base = model.base_url
        url = (base.removesuffix("/v1") if dialect.path.startswith("/v1/") else base) + dialect.path
        if key and dialect.key_header == "Authorization":
            key = f"Bearer {key}"
        headers = {
            **dict(dialect.headers),
            **({dialect.key_header: key} if key else {}),
            "Content-Type": "application/json",
            "Content-Length": str(sum(map(len, body))),
            "Accept": "text/event-stream",
            "Accept-Encoding": "gzip",
            "User-Agent": f"refold/{VERSION}",
        }
        try:
            async with self._http(base).stream(
                "POST", url, headers=headers, content=_in_blocks(body)
            ) as response:
                await _read(response, into)
        except httpx.ReadTimeout:
            if into.assembler.stop is None:
                raise Failure("network", f"{base} was silent for {self._stall_s:g} s") from None
        except (httpx.HTTPError, OSError, SOCKSError) as error:
            if into.assembler.stop is None:
                reason = str(error) or type(error).__name__
                failure = Failure("network", f"the connection to {base} failed: {reason}")
                failure.retryable = "CERTIFICATE_VERIFY_FAILED" not in reason
                raise failure from None

    async def aclose(self) -> None:
        for http in self._by_address.values():
            await http.aclose()

    def _http(self, address: str) -> httpx.AsyncClient:
        if address not in self._by_address:
            try:
                self._by_address[address] = self._connect(address)
            except (UsageError, httpx.InvalidURL) as error:
                failure = Failure("network", str(error))
                failure.retryable = False
                raise failure from None
        return self._by_address[address]

    def _connect(self, address: str) -> httpx.AsyncClient:
        proxy = None if self._transport else proxy_for(address, self._environment)
        client: httpx.AsyncClient = new_http_client(
            httpx,
            self._environment,
            proxy,
            tls=address.lower().startswith("https:"),
            transport=self._transport,
            timeout=httpx.Timeout(self._stall_s, connect=_CONNECT_TIMEOUT_S),
        )
        return client


async def _in_blocks(body: Sequence[bytes]) -> AsyncIterator[bytes]:
    # Given plain bytes, httpx keeps each old body alive in a reference cycle.
    for start in range(0, len(body), _CHUNKS_PER_WRITE):
        yield b"".join(body[start : start + _CHUNKS_PER_WRITE])


async def _read(response: httpx.Response, into: ReplyStream) -> None:
    # One read of gzip unpacks to 64 MB at most. Packed twice, or otherwise, it has no such bound.
    packing = response.headers.get("content-encoding", "").strip().lower()
    if "," in packing or packing in ("br", "zstd"):
        raise Failure("bad_request", f"the reply has an unwanted encoding: {packing[:40]}")
    content_type = response.headers.get("content-type", "")
    if response.status_code != 200 or "json" in content_type or "html" in content_type:
        content = b""
        async for received in response.aiter_bytes():
            content += received[: _ERROR_BYTES + 1]
            if len(content) > _ERROR_BYTES:
                break
        failure = Failure.from_response(response.status_code, response.headers, content)
        if response.status_code < 400 and b'"error"' not in content:
            failure = Failure("bad_request", f"{response.url} did not answer with an event stream")
            failure.status = response.status_code
        raise failure
    with anyio.CancelScope() as scope:
        async for received in response.aiter_bytes():
            into.feed(received)
            if into.assembler.closed:
                scope.deadline = min(scope.deadline, anyio.current_time() + _DRAIN_S)
