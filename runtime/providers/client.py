"""Send requests to a provider over one kept-alive connection for each address."""

import socket
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

import anyio
import httpx

from refold.events import VERSION
from refold.events.errors import UsageError
from refold.events.values import Model
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.authentication import Identity
from refold.runtime.providers.direct_transport import DirectTransport
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.network import certificates, is_loopback, new_http_client, proxy_for
from refold.runtime.providers.stream import ReplyStream

REFRESH_S = 45  # Load balancers commonly close a connection after 60 idle seconds.
# A reused connection counts as dead if what is sent on it is not acknowledged within this time.
UNACKNOWLEDGED_S = 3
_CONNECT_TIMEOUT_S = 15
_SIDE_REQUEST_S = 5
_DRAIN_S = 0.2  # A connection can be reused only if its response is read to the end.
_ERROR_BYTES = 2**16
_MODEL_LIST_BYTES = 16 * 2**20
_CHUNKS_PER_WRITE = 64
_HEADERS = {"Accept-Encoding": "gzip", "User-Agent": f"refold/{VERSION}"}
_BROKEN = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, ssl.SSLError)
# Keep-alive probes stop routers from forgetting an idle connection, and reveal one that has died.
_PROBE_OPTIONS = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


class ProviderClient:
    def __init__(
        self,
        stall_s: float,
        transport: httpx.AsyncBaseTransport | None,
        environment: Mapping[str, str],
    ) -> None:
        self._stall_s, self._transport, self._environment = stall_s, transport, environment
        self._connections: dict[str, _Connection] = {}

    async def post(
        self, model: Model, identity: Identity, body: Sequence[bytes], into: ReplyStream
    ) -> None:
        """Send a request and feed its response to `into`. Raise `Failure` for any problem."""
        base = model.base_url
        connection = self._connection(base)
        headers = {
            "Accept": "text/event-stream",
            "Content-Type": "application/json",
            "Content-Length": str(sum(map(len, body))),
            **identity.headers,
        }
        url = url_for(model, DIALECTS[model.wire].path)

        async def send() -> httpx.Response:
            content = _in_blocks(body, into)
            return await connection.send("POST", url, headers, identity.query, content)

        try:
            was_open = connection.is_open
            try:
                response = await send()
            except _BROKEN:
                if not was_open:
                    raise
                response = await send()  # It died while idle, which is not the provider's failure.
            try:
                await _read(response, into)
            finally:
                await connection.release(response)
        except httpx.ReadTimeout:
            if into.assembler.stop is None:
                raise Failure("network", f"{base} was silent for {self._stall_s:g} s") from None
        except _network_errors() as error:
            if into.assembler.stop is None:
                raise _unreachable(base, error) from None

    async def get(self, model: Model, url: str, identity: Identity) -> bytes:
        """Fetch a small document from the model's server. Raise `Failure` for any problem."""
        connection = self._connection(model.base_url)
        try:
            with anyio.fail_after(_SIDE_REQUEST_S):
                response = await connection.send("GET", url, identity.headers, identity.query)
                try:
                    content = await _content(response, _MODEL_LIST_BYTES)
                finally:
                    await connection.release(response)
        except _network_errors() as error:
            raise _unreachable(model.base_url, error) from None
        if response.status_code != 200:
            raise Failure.from_response(response.status_code, response.headers, content)
        return content

    def prepare(self, address: str) -> None:
        """Load what a request to this address needs, without connecting. This never fails."""
        with suppress(Failure):
            self._connection(address)

    async def warm_up(self, address: str) -> None:
        """Open or refresh the connection with a HEAD request, which carries no key.

        It does nothing if the connection was used recently, and it never fails.
        """
        if self._transport or (address.startswith("http:") and is_loopback(address)):
            return
        with suppress(Failure, *_network_errors()), anyio.move_on_after(_SIDE_REQUEST_S):
            connection = self._connection(address)
            if connection.used_at_s is None or time.time() - connection.used_at_s >= REFRESH_S:
                with suppress(*_BROKEN):
                    await connection.probe(address)
                    return
                if not connection.http.is_closed:
                    await connection.probe(address)  # The old connection was dead.

    async def aclose(self) -> None:
        for connection in self._connections.values():
            await connection.http.aclose()

    def _connection(self, address: str) -> "_Connection":
        if address not in self._connections:
            try:
                self._connections[address] = _Connection(self._http_client(address))
            except (UsageError, httpx.InvalidURL) as error:
                failure = Failure("network", str(error))
                failure.retryable = False
                raise failure from None
        return self._connections[address]

    def _http_client(self, address: str) -> httpx.AsyncClient:
        environment, tls = self._environment, address.lower().startswith("https:")
        timeout = httpx.Timeout(self._stall_s, connect=_CONNECT_TIMEOUT_S, pool=None)
        options: dict[str, Any] = {"headers": _HEADERS, "timeout": timeout}
        if not self._transport and (proxy := proxy_for(address, environment)):
            # A request waits for a warm-up that is under way, and reuses its handshake.
            options["limits"] = httpx.Limits(max_connections=1, keepalive_expiry=None)
            client = new_http_client(httpx, environment, proxy, tls=tls, **options)
            return cast(httpx.AsyncClient, client)
        transport = self._transport or DirectTransport(certificates(environment) if tls else None)
        return httpx.AsyncClient(transport=transport, trust_env=False, **options)


class _Connection:
    """An HTTP client with at most one connection, and the socket that it last used."""

    def __init__(self, http: httpx.AsyncClient) -> None:
        self.http = http
        self.used_at_s: float | None = None  # Wall time, which also passes while a laptop sleeps.
        self._socket: Any = None

    @property
    def is_open(self) -> bool:
        return self._socket is not None and self._socket.fileno() >= 0

    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        query: Mapping[str, str],
        content: AsyncIterator[bytes] | None = None,
    ) -> httpx.Response:
        """Return the response as soon as its headers arrive. Pass it to `release` afterwards."""
        self.used_at_s = time.time()
        request = self.http.build_request(
            method, _parsed(url), headers=headers, params=query or None, content=content
        )
        self._set_option("TCP_USER_TIMEOUT", int(UNACKNOWLEDGED_S * 1000))
        response = await self.http.send(request, stream=True)
        stream = response.extensions.get("network_stream")
        used = stream and stream.get_extra_info("socket")
        if used is not self._socket:
            self._socket = used
            self._set_option("SO_KEEPALIVE", 1, socket.SOL_SOCKET)
            for name, value in _PROBE_OPTIONS.items():
                self._set_option(name, value)
        self._set_option("TCP_USER_TIMEOUT", 0)  # A reply should survive a short network outage.
        return response

    async def release(self, response: httpx.Response) -> None:
        self.used_at_s = time.time()
        await response.aclose()

    async def probe(self, address: str) -> None:
        response = await self.send("HEAD", address, {}, {})
        try:
            await response.aread()
        finally:
            await self.release(response)

    def _set_option(self, name: str, value: int, level: int = socket.IPPROTO_TCP) -> None:
        """Set a socket option, if this system has it."""
        if self.is_open and hasattr(socket, name):
            with suppress(OSError):
                self._socket.setsockopt(level, getattr(socket, name), value)


def url_for(model: Model, path: str) -> str:
    """Join the model's address and an API path, without repeating `/v1`."""
    base = model.base_url
    return (base.removesuffix("/v1") if path.startswith("/v1/") else base) + path


@lru_cache(maxsize=16)
def _parsed(url: str) -> httpx.URL:
    return httpx.URL(url)  # This takes 0.1 ms, and every step would repeat it.


def _network_errors() -> tuple[type[Exception], ...]:
    from socksio import SOCKSError  # Imported here, so that a request that succeeds is spared it.

    return httpx.HTTPError, OSError, SOCKSError


def _unreachable(address: str, error: Exception) -> Failure:
    reason = str(error) or type(error).__name__
    failure = Failure("network", f"the connection to {address} failed: {reason}")
    failure.retryable = "certificate" not in reason.lower()
    return failure


async def _in_blocks(body: Sequence[bytes], stream: ReplyStream) -> AsyncIterator[bytes]:
    # Given plain bytes, httpx keeps each old body alive in a reference cycle.
    for start in range(0, len(body), _CHUNKS_PER_WRITE):
        yield b"".join(body[start : start + _CHUNKS_PER_WRITE])
    stream.request_sent = True


def _decoded(response: httpx.Response) -> AsyncIterator[bytes]:
    # One read of gzip expands to at most 64 MB. Other or repeated encodings have no such limit.
    encoding = response.headers.get("content-encoding", "").strip().lower()
    if "," in encoding or encoding in ("br", "zstd"):
        raise Failure("bad_request", f"the reply has an unwanted encoding: {encoding[:40]}")
    return response.aiter_bytes()


async def _content(response: httpx.Response, limit: int) -> bytes:
    content = bytearray()
    async for received in _decoded(response):
        content += received[: limit + 1]
        if len(content) > limit:
            break
    return bytes(content)


def _not_a_reply(response: httpx.Response) -> Failure:
    address = response.url.copy_with(query=None)  # The query may hold a key.
    message = f"{address} did not answer with an event stream"
    return Failure("bad_request", message, response.status_code)


async def _read(response: httpx.Response, into: ReplyStream) -> None:
    status, content_type = response.status_code, response.headers.get("content-type", "")
    if status >= 400:
        raise Failure.from_response(
            status, response.headers, await _content(response, _ERROR_BYTES)
        )
    if status != 200 or "html" in content_type:
        raise _not_a_reply(response)
    with anyio.CancelScope() as scope:
        async for received in _decoded(response):
            into.feed(received)
            if into.assembler.closed:
                scope.deadline = min(scope.deadline, anyio.current_time() + _DRAIN_S)
    if "json" in content_type and not into.end_of_input():
        raise _not_a_reply(response)
