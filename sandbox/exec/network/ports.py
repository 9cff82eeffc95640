"""Lets the user's browser reach a job's servers, through ports on the host's loopback."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from refold.sandbox.exec.network.relay import Relay, Stream, splice

LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
PORTS_TRIED = 10

NewSocket = Callable[[int], Awaitable[socket.socket]]  # Makes one of a family, in the sandbox.


class PortForwarder:
    """Passes connections from a port of the host on to a port of the sandbox's own loopback.

    `host_port` is the same number as `port` if that is free.
    """

    def __init__(self, port: int, new_socket: NewSocket) -> None:
        self._port, self._new_socket = port, new_socket
        self._relay = Relay(self._forward)
        nearby = range(port, min(port + PORTS_TRIED, 1 << 16))
        listeners = next(filter(None, map(_listen, (*nearby, 0))), None)
        if not listeners:
            raise OSError(errno.EADDRINUSE, "no port is free")
        self.host_port: int = listeners[0].getsockname()[1]
        for listener in listeners:
            self._relay.serve(listener)

    def close(self) -> None:
        self._relay.close()

    async def _forward(self, client: Stream) -> None:
        for family, address in LOOPBACKS.items():  # A server for "localhost" may have either.
            with ExitStack() as stack, suppress(OSError):
                inner = stack.enter_context(await self._new_socket(family))
                inner.setblocking(False)
                await asyncio.get_running_loop().sock_connect(inner, (address, self._port))
                server = await asyncio.open_connection(sock=inner)
                stack.pop_all()
                await splice(client, server)
                return


def _listen(port: int) -> list[socket.socket]:
    """Listen on both loopback addresses or on neither, so that "localhost" has one meaning."""
    listeners: list[socket.socket] = []
    for family, address in LOOPBACKS.items():
        try:
            listeners.append(socket.create_server((address, port), family=family))
        except OSError as error:
            if listeners and error.errno == errno.EADDRINUSE:
                listeners.pop().close()
            break  # Otherwise the first address is taken, or this machine has no IPv6.
        port = listeners[0].getsockname()[1]
    return listeners
