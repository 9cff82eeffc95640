"""An httpx transport for one HTTP/1.1 connection that goes through no proxy.

httpx's own transport parses each chunk of a response in Python, and a provider sends a chunk for
each token. This one parses in C, passes on whole reads, and takes 12 ms less to import.
"""

import selectors
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import httptools
import httpx
from anyio.abc import ByteStream, SocketAttribute

from refold.events.lazy_regex import lazy_regex

MAX_HEAD_BYTES = 100 * 2**10  # This also limits what may come between two pieces of a body.
_READ_BYTES = 2**16
_HEADER_NAME = lazy_regex(rb"[\w!#$%&'*+.^`|~-]+")
_CONTROL = lazy_regex(rb"[\0\n\r]")


class DirectTransport(httpx.AsyncBaseTransport):
    """Sends requests to one server, one at a time, and keeps the connection between them.

    The connection uses TLS if there is a `tls` context. A body needs a `Content-Length` header.
    """

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._socket: _Socket | None = None
        self._turn = anyio.Semaphore(1, fast_acquire=True)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        head, timeouts = _head_of(request), request.extensions.get("timeout", {})
        await self._turn.acquire()
        try:
            if self._socket and self._socket.is_readable:  # The server has closed it meanwhile.
                await self.aclose()
            if not self._socket:
                self._socket = await _Socket.open(request.url, self._tls, timeouts.get("connect"))
            socket = self._socket
            # A server that refuses a request may hang up before its end, and still say why.
            with suppress(httpx.WriteError):
                await socket.write(head, timeouts.get("write"))
                assert isinstance(request.stream, httpx.AsyncByteStream)
                async for block in request.stream:
                    await socket.write(block, timeouts.get("write"))
            reader = _ResponseReader(socket, request.method, timeouts.get("read"), self._end_turn)
            await reader.read_head()
        except BaseException:
            await self._end_turn(False)
            raise
        return httpx.Response(
            reader.status,
            headers=reader.headers,
            stream=reader,
            extensions={"network_stream": socket},
        )

    async def aclose(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            await socket.aclose()

    async def _end_turn(self, keep_connection: bool) -> None:
        try:
            if not keep_connection:
                await self.aclose()
        finally:
            self._turn.release()


class _Socket:
    """A connection whose failures and time-outs are raised as httpx's errors."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._raw = stream.extra(SocketAttribute.raw_socket)

    @classmethod
    async def open(
        cls, url: httpx.URL, tls: ssl.SSLContext | None, limit_s: float | None
    ) -> "_Socket":
        host, port = url.raw_host.decode(), url.port or (443 if tls else 80)
        with _guarded(limit_s, httpx.ConnectTimeout, httpx.ConnectError):
            if not tls:
                return cls(await anyio.connect_tcp(host, port))
            # HTTP marks the end of a response itself, so servers need not close TLS properly.
            return cls(
                await anyio.connect_tcp(host, port, ssl_context=tls, tls_standard_compatible=False)
            )

    @property
    def is_readable(self) -> bool:
        if self._raw.fileno() < 0:
            return True
        with selectors.DefaultSelector() as selector:
            selector.register(self._raw, selectors.EVENT_READ)
            return bool(selector.select(0))

    def get_extra_info(self, name: str) -> Any:
        """Return the socket, in the way that httpx's `network_stream` extension does."""
        return self._raw if name == "socket" else None

    async def read(self, limit_s: float | None) -> bytes:
        """Return the next bytes, or none if the server has closed the connection."""
        with _guarded(limit_s, httpx.ReadTimeout, httpx.ReadError), suppress(anyio.EndOfStream):
            return await self._stream.receive(_READ_BYTES)
        return b""

    async def write(self, data: bytes, limit_s: float | None) -> None:
        with _guarded(limit_s, httpx.WriteTimeout, httpx.WriteError):
            await self._stream.send(data)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.aclose_forcefully(self._stream)


class _ResponseReader(httpx.AsyncByteStream):
    """Reads one response. The parser calls the methods whose names start with `on_`."""

    def __init__(
        self,
        socket: _Socket,
        method: str,
        limit_s: float | None,
        release: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._socket, self._method, self._limit_s, self._release = socket, method, limit_s, release
        self.status = 0  # Set when the headers are complete.
        self.headers: list[tuple[bytes, bytes]] = []
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # This way, no Python code runs for each chunk.
        self._is_complete = self._is_reusable = False
        self._problem = ""
        self._bytes_without_body = 0
        self._parser = httptools.HttpResponseParser(self)
        # Accept the sloppy responses that httpx's own transport accepts.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    async def read_head(self) -> None:
        while not self.status:
            await self._read()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._pieces or not self._is_complete:
            if self._pieces:
                joined = b"".join(self._pieces)
                self._pieces.clear()
                yield joined
            else:
                await self._read()

    async def aclose(self) -> None:
        del self._parser  # It refers to this object.
        await self._release(self._is_reusable)

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ValueError("nothing asked for a second response")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Trailers are not needed.
            self.headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # Skip "100 Continue" and the like.
            self.status = status
            if self._method == "HEAD":  # The parser cannot know that no body will follow.
                self.on_message_complete()

    def on_message_complete(self) -> None:
        if self.status:
            self._is_complete, self._is_reusable = True, self._parser.should_keep_alive()

    async def _read(self) -> None:
        if self._problem:  # It is raised only now, so that the body before it is not lost.
            raise httpx.RemoteProtocolError(self._problem)
        if received := await self._socket.read(self._limit_s):
            self._parse(received)
        elif not self.status:
            self._problem = "the server hung up without a response"
        elif {b"content-length", b"transfer-encoding"} & {n.lower() for n, _ in self.headers}:
            self._problem = "the server hung up before the end of its response"
        else:
            self._is_complete = True

    def _parse(self, received: bytes) -> None:
        try:
            self._parser.feed_data(received)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._problem, self._is_reusable = f"the response is not valid HTTP ({error})", False
        self._bytes_without_body = 0 if self._pieces else self._bytes_without_body + len(received)
        if self._bytes_without_body > MAX_HEAD_BYTES:
            self._problem = f"the response has over {MAX_HEAD_BYTES >> 10} kB of headers"


def _head_of(request: httpx.Request) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
    for name, value in request.headers.raw:
        if not _HEADER_NAME.fullmatch(name) or _CONTROL.search(value):
            # The message leaves out the value, which may be a key.
            raise httpx.LocalProtocolError(f"the header {name.decode()!r} has an illegal character")
        lines.append(b"%b: %b" % (name, value))
    return b"\r\n".join([*lines, b"", b""])


@contextmanager
def _guarded(
    limit_s: float | None, too_slow: type[httpx.HTTPError], failed: type[httpx.HTTPError]
) -> Iterator[None]:
    try:
        with anyio.move_on_after(limit_s) as limit:
            yield
    except (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream) as e:
        raise failed(str(e) or str(e.__cause__ or "")) from e
    if limit.cancelled_caught:
        raise too_slow("")
