"""One HTTP request, bounded in size and time, whose failures are errors that can be shown."""

import urllib.request
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import anyio
import httpx

from refold.events import VERSION
from refold.events.errors import RefoldError

MAX_BYTES = 5 * 2**20
LIMIT_S = 30
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Unreachable(RefoldError):
    """No answer came."""


@dataclass(frozen=True)
class Answer:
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
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, zlib.error) as error:
        reason = str(error)[:200] or type(error).__name__
        raise Unreachable(f"the request to {host} failed: {reason}") from None


def proxy_for(url: httpx.URL) -> str | None:
    if url.host in LOOPBACK or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


async def ask(method: str, address: str, **options: Any) -> Answer:
    """For an address that the user chose or that is built in."""
    with bounded(address):
        url = httpx.URL(address)
        return await send(method, url, proxy_for(url), **options)


async def send(
    method: str,
    url: httpx.URL,
    proxy: str | None,
    headers: Mapping[str, str] = {},
    **options: Any,
) -> Answer:
    """Follows no redirect."""
    headers = {"User-Agent": f"refold/{VERSION}", "Accept-Encoding": "gzip", **headers}
    verify = url.scheme == "https" and httpx.create_ssl_context()
    async with (
        httpx.AsyncClient(proxy=proxy, verify=verify, trust_env=False, timeout=None) as client,
        client.stream(method, url, headers=headers, **options) as response,
    ):
        # httpx would inflate a whole piece at once, which may be a thousand times larger.
        packed = "gzip" in response.headers.get("content-encoding", "").lower()
        inflater, body = zlib.decompressobj(wbits=31), bytearray()
        async for piece in response.aiter_raw():
            body += inflater.decompress(piece, MAX_BYTES + 1) if packed else piece
            if len(body) > MAX_BYTES or inflater.eof:
                break
    kept, cut_short = bytes(body[:MAX_BYTES]), len(body) > MAX_BYTES
    return Answer(
        response.status_code, response.headers, response.charset_encoding, kept, cut_short
    )
