"""What a session's commands share of the network: a loopback, a socket broker and a proxy."""

import fcntl
import os
import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from refold.sandbox.commands.kernel import call
from refold.sandbox.commands.policy import Launch

if TYPE_CHECKING:
    from refold.sandbox.commands.broker import Broker
    from refold.sandbox.commands.proxy import Proxy

OnConnection = Callable[[str, str, int, bool], None]  # Tag, host, port, and whether allowed.
GET_USER_NAMESPACE = 0xB701


class Network:
    def __init__(self, on_connection: OnConnection | None) -> None:
        self.loopback: str | None = None  # Names the sandbox's own, once there is one.
        self.brokered = False
        self._on_connection = on_connection
        self._namespace: int | None = None
        self._inner_socket: socket.socket | None = None  # In that namespace, for the proxy.
        self._broker: Broker | None = None
        self._proxy: Proxy | None = None
        self._ports: dict[bool, int] = {}

    def adopt(self, opened: Mapping[str, int], launch: Launch) -> None:
        """Take over what a new supervisor has opened."""
        if "network" in opened:
            self._namespace, self.loopback = opened["network"], "namespace"
            self._inner_socket = socket.socket(fileno=opened["socket"])
        if "calls" in opened:
            self.brokered = True
            self._the_broker().serve(opened["calls"], launch)

    def join(self) -> None:
        """Enter the sandbox's loopback. This runs in a child, between fork and exec."""
        assert self._namespace is not None
        with suppress(OSError):  # Root's bubblewrap makes no user namespace.
            call("setns", fcntl.ioctl(self._namespace, GET_USER_NAMESPACE), 0)
        call("setns", self._namespace, 0)

    async def proxy_port(self, *, inner: bool = False) -> int:
        """Where the proxy listens: on the host's loopback, or on the sandbox's own."""
        if inner not in self._ports:
            from refold.sandbox.commands.proxy import Proxy

            self._proxy = self._proxy or Proxy(self._on_connection)
            listener = self._inner_socket if inner else socket.socket()
            assert listener
            listener.bind(("127.0.0.1", 0))
            await self._proxy.serve(listener)
            self._the_broker().own(listener)
            self._ports[inner] = listener.getsockname()[1]
        return self._ports[inner]

    async def admit(
        self, launch: Launch, hosts: Collection[str], tag: str, refused: list[str]
    ) -> tuple[dict[str, str], Callable[[], object]]:
        """The variables that let one command use the proxy, and a way to end that."""
        port = await self.proxy_port(inner=launch.own_namespaces)
        assert self._proxy
        return self._proxy.admit(port, hosts, tag, refused)

    def close(self) -> None:
        for each in filter(None, (self._proxy, self._inner_socket)):
            each.close()
        if self._namespace is not None:
            os.close(self._namespace)

    def _the_broker(self) -> "Broker":
        from refold.sandbox.commands.broker import Broker

        self._broker = self._broker or Broker()
        return self._broker
