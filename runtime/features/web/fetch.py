"""Fetch a page for the model, from a public address only."""

import re
import socket
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from ipaddress import IPv4Address, ip_address, ip_network

import anyio
import httpx

from refold.events.errors import RefoldError
from refold.runtime.features.web.main_text import main_text
from refold.runtime.providers import http_client
from refold.sandbox.exec.network.hosts import allows
from refold.sandbox.worker import WorkerDied, run_in_worker

MAX_REDIRECTS = 5
_CONNECT_S = 8
_ACCEPT = "text/markdown, text/html;q=0.9, text/*;q=0.8, */*;q=0.5"
_TEXT = re.compile(r"^$|^text/|json$|xml$|yaml$|toml$|javascript$")

Resolver = Callable[[str], Awaitable[list[str]]]
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Azure's host agent has an address that looks public. Older Pythons treat the others as public.
_NEVER = tuple(map(ip_network, ("168.63.129.16/32", "192.0.0.0/24", "2001::/23", "3fff::/20")))


@dataclass(frozen=True)
class Page:
    text: str
    redirected_to: str | None
    cut_short: bool


async def _look_up(host: str) -> list[str]:
    found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


async def fetch(
    client: http_client.HttpClient,
    address: str,
    allow_hosts: Collection[str],
    resolve: Resolver = _look_up,
) -> Page:
    """Fetch a page. A private host is only allowed if `allow_hosts` has its full name."""
    with http_client.bounded(address[:200]):
        url = httpx.URL(address.strip())
        for redirects in range(MAX_REDIRECTS + 1):
            answer = await _get(client, url, await _checked_addresses(url, allow_hosts, resolve))
            if answer.status not in (301, 302, 303, 307, 308) or "location" not in answer.headers:
                text = await _text(answer, url)
                return Page(text, str(url) if redirects else None, answer.cut_short)
            url = url.join(answer.headers["location"])
    raise RefoldError(f"The page redirects more than {MAX_REDIRECTS} times.")


async def _checked_addresses(
    url: httpx.URL, allow_hosts: Collection[str], resolve: Resolver
) -> list[str]:
    port = url.port or (443 if url.scheme == "https" else 80)
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or not 0 < port < 2**16:
        raise RefoldError("Only http:// and https:// addresses without a password can be fetched.")
    host = url.raw_host.decode()
    addresses = await resolve(host)
    named = allows((entry for entry in allow_hosts if "*" not in entry), host, port)
    if not named and not all(map(is_public, addresses)):
        raise RefoldError(
            f"{host} is a private address, so it was not fetched. "
            f"The user can allow it with --allow-host {host}"
        )
    return addresses


async def _get(
    client: http_client.HttpClient, url: httpx.URL, addresses: list[str]
) -> http_client.HttpResponse:
    """Send one request to the address that was checked. A second DNS lookup could differ."""
    headers = {"Host": url.netloc.decode(), "Accept": _ACCEPT}
    proxy = client.proxy_for(url)
    if proxy and url.scheme == "https":
        # A proxy tunnel needs the host name. The server must then have a certificate for that name.
        return await client.send("GET", url, proxy, headers)

    async def get_from(address: str) -> http_client.HttpResponse:
        return await client.send(
            "GET",
            url.copy_with(host=address),
            proxy,
            headers,
            extensions={"sni_hostname": url.raw_host.decode()},
            timeout=httpx.Timeout(None, connect=_CONNECT_S),
        )

    for address in addresses[:-1]:
        try:
            return await get_from(address)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    return await get_from(addresses[-1])


async def _text(answer: http_client.HttpResponse, url: httpx.URL) -> str:
    if answer.status >= 300:
        raise RefoldError(f"{url.host} answered with status {answer.status}.")
    kind = answer.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not _TEXT.search(kind):
        raise RefoldError(f"That is {kind[:60]}, and only text can be fetched.")
    try:
        text = answer.body.decode(answer.charset or "utf-8-sig", "replace")
    except LookupError:
        raise RefoldError("The page names a character set that does not exist.") from None
    if "html" not in kind:
        return text
    # Without a charset in the headers, the page itself may name one.
    page = text.encode(errors="replace") if answer.charset else answer.body
    # A process, unlike a thread, can be stopped when a page takes too long to parse.
    try:
        return await run_in_worker(main_text, page, str(url))
    except WorkerDied:
        raise RefoldError("The page's text could not be extracted.") from None


def is_public(text: str) -> bool:
    address = ip_address(text)
    if address.version == 6:
        inner = IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        if inner := inner or address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address not in _GLOBAL_UNICAST:
            return False
    listed = any(address in network for network in _NEVER)
    return address.is_global and not address.is_multicast and not listed
