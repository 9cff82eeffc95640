"""Make a single HTTP request with limits on size and time, and with readable errors."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx
from socksio import SOCKSError

from refold.events import VERSION
from refold.events.errors import RefoldError
from refold.runtime.providers.network import new_http_client, proxy_for

MAX_BYTES = 5 * 2**20
LIMIT_S = 30


class Unreachable(RefoldError):
    """The server could not be reached, or did not answer in time."""


@dataclass(frozen=True)
class HttpResponse:
    status: int
    headers: httpx.Headers
    charset: str | None
    body: bytes
    cut_short: bool


@contextmanager
def bounded(host: str) -> Iterator[None]:
    try:
        with anyio.fail_after(LIMIT_S):
            yield
    except TimeoutError:
        raise Unreachable(f"{host} took more than {LIMIT_S} s") from None
    except (
        httpx.HTTPError,
        httpx.InvalidURL,
        SOCKSError,
        OSError,
        ValueError,
        zlib.error,
    ) as error:
        reason = str(error)[:200] or type(error).__name__
        raise Unreachable(f"the request to {host} failed: {reason}") from None


@dataclass(frozen=True)
class HttpClient:
    environment: Mapping[str, str]  # For the proxy and the certificates.

    def proxy_for(self, url: httpx.URL) -> str | None:
        return proxy_for(str(url), self.environment)

    async def ask(self, method: str, address: str, **options: Any) -> HttpResponse:
        """Request a trusted address, which the user chose or which is built in."""
        with bounded(urlsplit(address).hostname or ""):
            url = httpx.URL(address)
            return await self.send(method, url, self.proxy_for(url), **options)

    async def send(
        self,
        method: str,
        url: httpx.URL,
        proxy: str | None,
        headers: Mapping[str, str] = {},
        **options: Any,
    ) -> HttpResponse:
        """Send one request. Redirects are not followed."""
        headers = {"User-Agent": f"refold/{VERSION}", "Accept-Encoding": "gzip", **headers}
        client = new_http_client(
            httpx, self.environment, proxy, tls=url.scheme == "https", timeout=None
        )
        async with client, client.stream(method, url, headers=headers, **options) as response:
            body = await _read(response)
        kept, cut_short = bytes(body[:MAX_BYTES]), len(body) > MAX_BYTES
        charset = response.charset_encoding
        return HttpResponse(response.status_code, response.headers, charset, kept, cut_short)


async def _read(response: httpx.Response) -> bytearray:
    # Decompress here with a limit. httpx would expand each piece fully, up to a thousandfold.
    packed = "gzip" in response.headers.get("content-encoding", "").lower()
    inflater, body = zlib.decompressobj(wbits=31), bytearray()
    async for piece in response.aiter_raw():
        body += inflater.decompress(piece, MAX_BYTES + 1) if packed else piece
        if len(body) > MAX_BYTES or inflater.eof:
            break
    return body
