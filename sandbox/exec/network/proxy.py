"""The HTTP proxy that is a command's only way to the hosts that the user allowed.

Each command has a password of its own, which says what it may reach and whose connection it is.
"""

import asyncio
import base64
import ipaddress
import re
import secrets
import socket
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from http import HTTPStatus

import anyio
from msgspec import Struct

from refold.sandbox.exec.network.hosts import AUTHORITY, OnConnection, allows, is_local_name

HEAD_LIMIT_S = CONNECT_LIMIT_S = 30
MOST_CONNECTIONS = 256
CHUNK = 1 << 16
TUNNEL = re.compile(rf"(?P<method>CONNECT) {AUTHORITY} HTTP/1\.[01]")
FETCH = re.compile(
    rf"(?P<method>[A-Z]+) http://{AUTHORITY}(?P<path>/\S*)? (?P<version>HTTP/1\.[01])"
)
OURS_TO_SET = ("host", "connection", "keep-alive", "proxy-authorization", "proxy-connection")
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Pass(Struct, frozen=True):
    hosts: Collection[str]
    tag: str
    refused: list[str]


class Refusal(Exception):
    """Its arguments are the status and the reason."""


class Proxy:
    def __init__(self, on_connection: OnConnection | None) -> None:
        self._on_connection = on_connection
        self._passes: dict[str, Pass] = {}
        self._servers: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, listener: socket.socket) -> None:
        """A port that is bound must be served, so this cannot be cancelled."""
        with anyio.CancelScope(shield=True):
            self._servers.append(await asyncio.start_server(self._accept, sock=listener))

    def admit(
        self, port: int, hosts: Collection[str], tag: str, refused: list[str]
    ) -> tuple[dict[str, str], Callable[[], object]]:
        """Hosts that the command asks for in vain are added to `refused`."""
        login = f"refold:{secrets.token_hex(12)}"
        credential = base64.b64encode(login.encode()).decode()
        self._passes[credential] = Pass(hosts, tag, refused)
        address = f"http://{login}@127.0.0.1:{port}"
        # These are the sandbox's own servers, unless the user allowed the host's by name.
        direct = [name for name in LOCAL_NAMES if not allows(hosts, name, None)]
        variables = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), address)
        variables["no_proxy"] = ",".join(direct)
        variables |= {name.upper(): value for name, value in variables.items()}
        variables["NODE_USE_ENV_PROXY"] = "1"
        return variables, lambda: self._passes.pop(credential, None)

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for task in self._tasks:
            task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._tasks) >= MOST_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(self._handle((reader, writer)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _handle(self, client: Stream) -> None:
        reader, writer = client
        with ExitStack() as stack, suppress(OSError, EOFError, asyncio.LimitOverrunError):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), HEAD_LIMIT_S)
            first, *headers = head.decode("latin-1").removesuffix("\r\n\r\n").split("\r\n")
            try:
                request = TUNNEL.fullmatch(first) or FETCH.fullmatch(first)
                if not request:
                    raise Refusal(HTTPStatus.BAD_REQUEST, "only CONNECT and http:// are proxied")
                server = await self._open(request, self._pass_in(headers))
            except Refusal as refusal:
                writer.write(_error(*refusal.args))
                return
            stack.callback(server[1].close)
            if request["method"] == "CONNECT":
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                server[1].write(_for_the_server(request, headers))
            sending = asyncio.create_task(_copy(reader, server[1]))
            stack.callback(sending.cancel)
            await _copy(server[0], writer)

    def _pass_in(self, headers: list[str]) -> Pass:
        for header in headers:
            is_login = header.lower().startswith("proxy-authorization:")
            if is_login and (found := self._passes.get(header.split()[-1])):
                return found
        raise Refusal(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, "use the login in $HTTPS_PROXY")

    async def _open(self, request: re.Match[str], holder: Pass) -> Stream:
        host = request["host"].strip("[]").lower().removesuffix(".")
        port = int(request["port"] or (443 if request["method"] == "CONNECT" else 80))
        allowed = port < 1 << 16 and allows(holder.hosts, host, port)
        addresses = await _resolve(host, port) if allowed else []
        if not is_local_name(host):
            # Whoever controls an allowed name must not be able to point it at this machine.
            allowed = allowed and not any(map(_is_this_machine, addresses))
        if self._on_connection:
            self._on_connection(holder.tag, host, port, allowed)
        if not allowed:
            holder.refused.append(host)
            raise Refusal(HTTPStatus.FORBIDDEN, f"{host}:{port} is not an allowed host")
        for address in addresses:
            with suppress(OSError):
                return await asyncio.wait_for(
                    asyncio.open_connection(address, port), CONNECT_LIMIT_S
                )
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


def _for_the_server(request: re.Match[str], headers: list[str]) -> bytes:
    """One request a connection, since the next could be meant for another host."""
    kept = [each for each in headers if each.partition(":")[0].lower() not in OURS_TO_SET]
    first = f"{request['method']} {request['path'] or '/'} {request['version']}"
    lines = [first, f"Host: {request['authority']}", "Connection: close", *kept]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def _error(status: HTTPStatus, reason: str) -> bytes:
    body = f"refold's sandbox: {reason}\n"
    head = [f"HTTP/1.1 {status.value} {status.phrase}", 'Proxy-Authenticate: Basic realm="refold"']
    head += ["Content-Type: text/plain", f"Content-Length: {len(body)}", "Connection: close"]
    return "\r\n".join([*head, "", body]).encode()


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    try:
        while chunk := await source.read(CHUNK):
            target.write(chunk)
            await target.drain()
        target.write_eof()
    except OSError:
        target.close()
