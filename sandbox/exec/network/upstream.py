"""Connects through the user's own proxy, which $HTTPS_PROXY and similar variables name."""

import asyncio
import base64
import ipaddress
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from msgspec import Struct

from refold.sandbox.exec.network.hosts import is_loopback_name
from refold.sandbox.exec.network.relay import Stream

CONNECT_LIMIT_S = 30


class UpstreamError(Exception):
    """Why the user's proxy gave no connection. The message has no password in it."""


class Upstream(Struct, frozen=True):
    variable: str
    value: str

    @property
    def login_headers(self) -> list[str]:
        url = self._url
        if url.username is None:
            return []
        login = unquote_to_bytes(f"{url.username}:{url.password or ''}")
        return [f"Proxy-Authorization: Basic {base64.b64encode(login).decode()}"]

    async def open(self, tunnel_to: str | None) -> Stream:
        """Connect to the proxy and, if `tunnel_to` is a host and port, on through it."""
        try:
            async with asyncio.timeout(CONNECT_LIMIT_S):
                return await self._open(tunnel_to)
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            reason = getattr(error, "verify_message", "") or type(error).__name__
            raise self._error(f"cannot be reached ({reason})") from error
        except ValueError as error:
            raise self._error("is not a valid address") from error

    async def _open(self, tunnel_to: str | None) -> Stream:
        url = self._url
        if url.scheme not in ("http", "https") or not url.hostname:
            raise self._error("is not an http:// or https:// address")
        is_tls = url.scheme == "https"
        port = url.port or (443 if is_tls else 80)
        reader, writer = await asyncio.open_connection(url.hostname, port, ssl=is_tls or None)
        if tunnel_to:
            with ExitStack() as on_failure:
                on_failure.callback(writer.close)
                head = [f"CONNECT {tunnel_to} HTTP/1.1", f"Host: {tunnel_to}", *self.login_headers]
                writer.write("\r\n".join([*head, "", ""]).encode())
                status = re.match(rb"HTTP/\S+ (\d{3})", await reader.readuntil(b"\r\n\r\n"))
                if not status or not status[1].startswith(b"2"):
                    raise self._error(f"answered {status[1].decode() if status else 'no HTTP'}")
                on_failure.pop_all()
        return reader, writer

    @property
    def _url(self) -> SplitResult:
        return urlsplit(self.value if "://" in self.value else f"http://{self.value}")

    def _error(self, problem: str) -> UpstreamError:
        return UpstreamError(f"the user's own proxy (${self.variable}) {problem}")


def upstream_for(
    environment: Mapping[str, str], host: str, port: int, *, is_tunnel: bool
) -> Upstream | None:
    """Return the proxy that the user's own programs would use for a host, if any."""
    exceptions = (environment.get("no_proxy") or environment.get("NO_PROXY") or "").lower()
    entries = exceptions.replace(",", " ").split()
    if is_loopback_name(host) or any(_is_exempt(host, port, entry) for entry in entries):
        return None
    for name in ("https_proxy" if is_tunnel else "http_proxy", "all_proxy"):
        for variable in (name, name.upper()):
            if value := environment.get(variable, "").strip():
                return Upstream(variable, value)
    return None


def _is_exempt(host: str, port: int, entry: str) -> bool:
    """Match one entry of $NO_PROXY: `*`, a range of addresses, or a domain with its subdomains."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    domain = entry.removesuffix(f":{port}").lstrip("*.")
    return entry == "*" or f".{host}".endswith(f".{domain}")
