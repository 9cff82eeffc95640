"""Connect to an MCP server, as a child process or over HTTP."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from refold.events.errors import RefoldError
from refold.events.secrets.masking import Secrets
from refold.runtime.concurrency import background_tasks
from refold.runtime.config.settings import McpServer
from refold.runtime.features.mcp.oauth import ServerLogin
from refold.runtime.features.mcp.watchdog import MAX_MESSAGE_BYTES
from refold.runtime.providers.network import new_http_client, proxy_for

_WATCHDOG = str(Path(__file__).with_name("watchdog.py"))
_CONNECT_S = 30


@asynccontextmanager
async def process(
    server: McpServer,
    workspace: Path,
    environment: Mapping[str, str],
    log: Callable[[bytes], None],
    on_exit: Callable[[], None],
) -> AsyncIterator[Any]:
    folder = workspace / os.path.expanduser(server.cwd)
    if not os.path.isdir(folder):
        raise RefoldError(f"there is no folder {folder}")
    parameters = StdioServerParameters(
        command=sys.executable,
        args=["-I", "-S", _WATCHDOG, os.path.expanduser(server.command), *server.args],
        env={**environment, "PWD": str(folder), **server.env},
        cwd=folder,
    )
    reading, writing = os.pipe()
    os.set_blocking(reading, False)

    def read() -> bool:
        """Read the next output. Return False at the end of the stream."""
        with suppress(BlockingIOError):
            log(printed := os.read(reading, 2**16))
            return bool(printed)
        return True

    async def follow() -> None:
        while read():
            await anyio.wait_readable(reading)
        on_exit()

    try:
        with open(writing, "w") as stderr:
            async with background_tasks(follow), stdio_client(parameters, stderr) as streams:
                stderr.close()
                yield streams
    finally:
        read()
        os.close(reading)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, body: Any) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self._body:
            if (size := size + len(piece)) > MAX_MESSAGE_BYTES:
                raise RefoldError(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MB")
            yield piece

    async def aclose(self) -> None:
        await self._body.aclose()


@asynccontextmanager
async def http(
    server: McpServer,
    environment: Mapping[str, str],
    log: Callable[[bytes], None],
    login: ServerLogin | None,
    secrets: Secrets,
) -> AsyncIterator[Any]:
    async def notice(response: httpx2.Response) -> None:
        """Record the HTTP status, which the package's own errors omit."""
        if response.is_error and response.request.method == "POST":
            hint = ". Check the token in `headers`" if response.status_code == 401 else ""
            hint = "" if login else hint
            log(f"HTTP {response.status_code} {response.reason_phrase}{hint}\n".encode())

    async def remember(request: httpx2.Request) -> None:
        """Mask the access token from now on, in case a server repeats it in a result."""
        if login:
            secrets.add("MCP token", request.headers.get("authorization", "").split()[1:])

    async def bound(response: httpx2.Response) -> None:
        """Limit the size of a response. The package only limits the events of a stream."""
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            raise RefoldError("it compresses its answers, though asked not to")
        is_stream = "text/event-stream" in response.headers.get("content-type", "").lower()
        if not (is_stream and response.is_success):
            response.stream = _Bounded(response.stream)

    client = new_http_client(
        httpx2,
        environment,
        proxy_for(server.url, environment),
        tls=True,  # An http address may redirect to https.
        headers={**server.headers, "Accept-Encoding": "identity"},
        timeout=httpx2.Timeout(_CONNECT_S, read=None),  # Each request has its own time limit.
        auth=await login.auth() if login else None,
        event_hooks={"request": [remember], "response": [notice, bound]},
    )
    options: dict[str, Any] = {"max_sse_event_size": MAX_MESSAGE_BYTES, "http_client": client}
    async with client, streamable_http_client(server.url, **options) as streams:
        yield streams
