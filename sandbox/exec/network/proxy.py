"""The HTTP proxy that is a command's only way to the hosts that the user allowed.

Each command has a password of its own, which says what it may reach and whose connection it is.
If the user has a proxy of their own, allowed connections go on through that one.
"""

import asyncio
import base64
import ipaddress
import re
import secrets
import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from http import HTTPStatus

from msgspec import Struct

from refold.sandbox.exec.network.hosts import AUTHORITY, OnConnection, allows, is_local_name
from refold.sandbox.exec.network.relay import Relay, Stream, splice
from refold.sandbox.exec.network.upstream import Upstream, UpstreamError, upstream_for

HEAD_LIMIT_S = CONNECT_LIMIT_S = 30
TUNNEL = re.compile(rf"(?P<method>CONNECT) {AUTHORITY} HTTP/1\.[01]")
FETCH = re.compile(
    rf"(?P<method>[A-Z]+) http://{AUTHORITY}(?P<path>/\S*)? (?P<version>HTTP/1\.[01])"
)
OURS_TO_SET = ("host", "connection", "keep-alive", "proxy-authorization", "proxy-connection")
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")


class Pass(Struct, frozen=True):
    hosts: Collection[str]
    tag: str
    refused: list[str]
    failures: list[str]


class Refusal(Exception):
    """The proxy refuses a request. The arguments are the HTTP status and the reason."""


class Proxy:
    def __init__(self, on_connection: OnConnection | None, environment: Mapping[str, str]) -> None:
        self._on_connection, self._environment = on_connection, environment
        self._passes: dict[str, Pass] = {}
        self.relay = Relay(self._handle)

    def admit(
        self, port: int, hosts: Collection[str], tag: str, refused: list[str], failures: list[str]
    ) -> tuple[dict[str, str], Callable[[], object]]:
        """Return a command's proxy variables, and a function that ends its access.

        Hosts that are not allowed are added to `refused`, and errors of the user's own proxy to
        `failures`.
        """
        login = f"refold:{secrets.token_hex(12)}"
        credential = base64.b64encode(login.encode()).decode()
        self._passes[credential] = Pass(hosts, tag, refused, failures)
        address = f"http://{login}@127.0.0.1:{port}"
        # These are the sandbox's own servers, unless the user allowed the host's by name.
        direct = [name for name in LOCAL_NAMES if not allows(hosts, name, None)]
        variables = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), address)
        variables["no_proxy"] = ",".join(direct)
        variables |= {name.upper(): value for name, value in variables.items()}
        variables["NODE_USE_ENV_PROXY"] = "1"
        return variables, lambda: self._passes.pop(credential, None)

    async def _handle(self, client: Stream) -> None:
        reader, writer = client
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), HEAD_LIMIT_S)
            first, *headers = head.decode("latin-1").removesuffix("\r\n\r\n").split("\r\n")
            try:
                request = TUNNEL.fullmatch(first) or FETCH.fullmatch(first)
                if not request:
                    raise Refusal(HTTPStatus.BAD_REQUEST, "only CONNECT and http:// are proxied")
                server, upstream = await self._open(request, self._pass_in(headers))
            except Refusal as refusal:
                writer.write(_error(*refusal.args))
                return
            if request["method"] == "CONNECT":
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                server[1].write(_for_the_server(request, headers, upstream))
            await splice(client, server)

    def _pass_in(self, headers: list[str]) -> Pass:
        for header in headers:
            is_login = header.lower().startswith("proxy-authorization:")
            if is_login and (found := self._passes.get(header.split()[-1])):
                return found
        raise Refusal(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, "use the login in $HTTPS_PROXY")

    async def _open(self, request: re.Match[str], holder: Pass) -> tuple[Stream, Upstream | None]:
        """Connect to the host, or to the user's proxy, which is then returned too."""
        host = request["host"].strip("[]").lower().removesuffix(".")
        port = int(request["port"] or (443 if request["method"] == "CONNECT" else 80))
        allowed = port < 1 << 16 and allows(holder.hosts, host, port)
        is_tunnel = request["method"] == "CONNECT"
        upstream = upstream_for(self._environment, host, port, is_tunnel=is_tunnel)
        # Behind a proxy, only that proxy can look up outside names.
        addresses = await _resolve(host, port) if allowed and not upstream else []
        if not is_local_name(host):
            # Whoever controls an allowed name must not be able to point it at this machine.
            allowed = allowed and not any(map(_is_this_machine, addresses))
        if self._on_connection:
            self._on_connection(holder.tag, host, port, allowed)
        if not allowed:
            holder.refused.append(host)
            raise Refusal(HTTPStatus.FORBIDDEN, f"{host}:{port} is not an allowed host")
        if upstream:
            try:
                return await upstream.open(
                    f"{request['host']}:{port}" if is_tunnel else None
                ), upstream
            except UpstreamError as error:
                holder.failures.append(f"{host}:{port} is allowed, but {error}")
                raise Refusal(HTTPStatus.BAD_GATEWAY, holder.failures[-1]) from error
        for address in addresses:
            with suppress(OSError):
                connecting = asyncio.open_connection(address, port)
                return await asyncio.wait_for(connecting, CONNECT_LIMIT_S), None
        raise Refusal(HTTPStatus.BAD_GATEWAY, f"{host}:{port} is allowed, but does not answer")


async def _resolve(host: str, port: int) -> list[str]:
    if host.rpartition(".")[2] == "localhost":
        return ["127.0.0.1", "::1"]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in found]


def _is_this_machine(text: str) -> bool:
    address = ipaddress.ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_link_local or address.is_unspecified


def _for_the_server(request: re.Match[str], headers: list[str], upstream: Upstream | None) -> bytes:
    """Rewrite a request's head for the server.

    It allows one request for each connection, since the next could be meant for another host.
    """
    kept = [each for each in headers if each.partition(":")[0].lower() not in OURS_TO_SET]
    target = request["path"] or "/"
    if upstream:
        target = f"http://{request['authority']}{target}"
        kept += upstream.login_headers
    first = f"{request['method']} {target} {request['version']}"
    lines = [first, f"Host: {request['authority']}", "Connection: close", *kept]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def _error(status: HTTPStatus, reason: str) -> bytes:
    body = f"refold's sandbox: {reason}\n"
    head = [f"HTTP/1.1 {status.value} {status.phrase}", 'Proxy-Authenticate: Basic realm="refold"']
    head += ["Content-Type: text/plain", f"Content-Length: {len(body)}", "Connection: close"]
    return "\r\n".join([*head, "", body]).encode()
