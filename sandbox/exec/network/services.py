"""Holds the network services that a session's commands share: loopback, broker and proxy."""

import os
import socket
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from refold.sandbox.exec.network.hosts import OnConnection
from refold.sandbox.exec.policy import LaunchSpec
from refold.sandbox.kernel import enter_namespace

if TYPE_CHECKING:
    from refold.sandbox.exec.network.broker import Broker
    from refold.sandbox.exec.network.proxy import Proxy


class Network:
    def __init__(self, on_connection: OnConnection | None, environment: Mapping[str, str]) -> None:
        self.loopback: str | None = None  # Names the sandbox's own loopback, once there is one.
        self.brokered = False
        self._on_connection, self._environment = on_connection, environment
        self._namespaces: list[int] = []
        # By loopback, where None is the host's.
        self._proxy_sockets: dict[str | None, socket.socket] = {}
        self._broker: Broker | None = None
        self._proxy: Proxy | None = None

    def take_sockets(self, opened: Mapping[str, int]) -> None:
        """Take over the sockets that a new supervisor has opened."""
        if "network" in opened:
            self._namespaces.append(opened["network"])
            self.loopback = str(opened["network"])
            self._proxy_sockets[self.loopback] = socket.socket(fileno=opened["socket"])
        self.brokered |= "calls" in opened

    def join(self) -> None:
        """Enter the sandbox's loopback. This runs in a child, between fork and exec."""
        enter_namespace(self._namespaces[-1])

    def proxy_port(self, loopback: str | None = None) -> int:
        """Return the proxy's port on that loopback, or else on the host's."""
        from refold.sandbox.exec.network.proxy import Proxy

        listener = self._proxy_sockets.get(loopback) or socket.socket()
        self._proxy_sockets[loopback] = listener
        if not listener.getsockname()[1]:
            listener.bind(("127.0.0.1", 0))
            self.broker.own(listener)
            self._proxy = self._proxy or Proxy(self._on_connection, self._environment)
            self._proxy.relay.serve(listener)
        return int(listener.getsockname()[1])

    def admit(
        self,
        launch: LaunchSpec,
        hosts: Collection[str],
        tag: str,
        refused: list[str],
        failures: list[str],
    ) -> tuple[dict[str, str], Callable[[], object]]:
        """Let one command use the proxy.

        Return its variables, and a function that revokes access.
        """
        port = self.proxy_port(launch.loopback)
        assert self._proxy
        return self._proxy.admit(port, hosts, tag, refused, failures)

    def close(self) -> None:
        if self._proxy:
            self._proxy.relay.close()
        for listener in self._proxy_sockets.values():
            listener.close()
        for namespace in self._namespaces:
            os.close(namespace)

    @property
    def broker(self) -> "Broker":
        from refold.sandbox.exec.network.broker import Broker

        self._broker = self._broker or Broker()
        return self._broker
