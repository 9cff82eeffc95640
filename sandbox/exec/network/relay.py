"""Accepts TCP connections and copies bytes between them, for the proxy and forwarded ports."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

MOST_CONNECTIONS = 256
CHUNK = 1 << 16

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Relay:
    """Calls `handle` in a task for each connection, and closes the connection afterwards."""

    def __init__(self, handle: Callable[[Stream], Awaitable[None]]) -> None:
        self._handle = handle
        self._loop = asyncio.get_running_loop()
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen()
        self._listeners.append(listener)
        self._loop.add_reader(listener, self._accept, listener)

    def close(self) -> None:
        """Free the ports at once, and end every connection."""
        while self._listeners:
            self._loop.remove_reader(listener := self._listeners.pop())
            listener.close()
        for task in self._tasks:
            task.cancel()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection, _ = listener.accept()
            if len(self._tasks) >= MOST_CONNECTIONS:
                connection.close()
                return
            task = self._loop.create_task(self._run(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            await self._handle((reader, writer))
        finally:
            writer.close()


async def splice(client: Stream, server: Stream) -> None:
    """Copy in both directions until the server has no more to send. Then close the server's end."""
    sending = asyncio.create_task(_copy(client[0], server[1]))
    try:
        await _copy(server[0], client[1])
    finally:
        sending.cancel()
        server[1].close()


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    try:
        while chunk := await source.read(CHUNK):
            target.write(chunk)
            await target.drain()
        if target.can_write_eof():  # TLS, to the user's proxy, cannot close one direction.
            target.write_eof()
    except OSError:
        target.close()
