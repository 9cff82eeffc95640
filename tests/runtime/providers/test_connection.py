"""The connection to the provider: reusing it, opening it early and replacing a dead one."""

import socket
import socketserver
import sys
import threading
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest

from refold.runtime.loop import caller
from refold.runtime.providers import client
from support.scripted_provider import Reply, ScriptedProvider
from support.terminal import ENTER, Terminal
from support.user import DONE, shell, wait_until

pytestmark = pytest.mark.anyio


class Network:
    """An HTTP proxy that leads to the provider, and can break the connections that it has."""

    def __init__(self, provider):
        self.address = "127.0.0.1", int(provider.url.rpartition(":")[2])
        self.connections = []
        self.fate = {}  # For a connection: what happens when the client next sends on it.
        self.closing = threading.Event()

    def serve(self, near, *_):
        self.connections.append(near)
        with suppress(OSError), socket.create_connection(self.address) as far:
            threading.Thread(target=self._pour, args=(far, near), daemon=True).start()
            self._pour(near, far)

    def _pour(self, source, target):
        with suppress(OSError):
            while received := source.recv(65536):
                if self.fate.get(source) == "silent":
                    self.closing.wait()
                if source in self.fate:
                    return
                target.sendall(received)


@contextmanager
def remote(user, script):
    """Yield a provider that looks remote, and the network in front of it."""
    with ScriptedProvider(script) as provider:
        network = Network(provider)
        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), network.serve) as proxy:
            proxy.daemon_threads = True
            proxy.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
            user.env["HTTP_PROXY"] = f"127.0.0.1:{proxy.server_address[1]}"
            try:
                yield provider, network
            finally:
                network.closing.set()
                proxy.shutdown()


def session_of(user):
    return user.session(SimpleNamespace(url="http://model.invalid"))


async def test_a_connection_opened_while_the_user_types_carries_every_request(user):
    with remote(user, [shell("true"), DONE, DONE]) as (provider, network):
        async with session_of(user) as session:
            await session.warm_up()
            await session.warm_up()
            await session.run("Go.")
            await session.run("Again.")

    assert [request.method for request in provider.requests] == ["HEAD", "POST", "POST", "POST"]
    assert len(network.connections) == 1 and "authorization" not in provider.requests[0].headers


async def test_the_connection_is_kept_busy_during_a_slow_command(user, monkeypatch):
    monkeypatch.setattr(client, "REFRESH_S", 0)
    monkeypatch.setattr(caller, "_CHECK_EVERY_S", 0.05)
    with remote(user, [shell("sleep 0.5"), DONE]) as (provider, network):
        async with session_of(user) as session:
            assert (await session.run("Go.")).text == "Done."

    assert "HEAD" in [request.method for request in provider.requests[1:-1]]
    assert len(network.connections) == 1


@pytest.mark.parametrize(
    "fate",
    [
        "closed",
        pytest.param(
            "silent", marks=pytest.mark.skipif(sys.platform != "linux", reason="Linux only")
        ),
    ],
)
@pytest.mark.parametrize("route", ["proxy", "direct"])
async def test_a_dead_connection_is_replaced_and_is_no_failure(user, monkeypatch, fate, route):
    monkeypatch.setattr(client, "UNACKNOWLEDGED_S", 0.3)
    with remote(user, [DONE, Reply(text="Again.")]) as (provider, network):
        direct = SimpleNamespace(url=f"http://{user.env['HTTP_PROXY']}")  # It only relays bytes.
        async with session_of(user) if route == "proxy" else user.session(direct) as session:
            await session.run("Go.")
            network.fate[network.connections[0]] = fate
            with anyio.fail_after(30):
                assert (await session.run("More words. " * 30_000)).text == "Again."

    assert (len(network.connections), len(provider.turns)) == (2, 2)
    assert user.events("model_failed") == [] and len(user.events("model_requested")) == 2


async def test_only_a_real_request_reports_a_problem_with_the_connection(user):
    user.env["HTTP_PROXY"] = "socks4://unusable"
    async with session_of(user) as session:
        await session.warm_up()
        assert "HTTP_PROXY must be like" in (await session.run("Go.")).message


def test_the_terminal_opens_the_connection_while_a_prompt_is_typed(user):
    with (
        remote(user, [DONE]) as (provider, network),
        closing(Terminal(user, "--base-url", "http://model.invalid")) as terminal,
    ):
        terminal.idle()
        terminal.type("Go.")
        wait_until(lambda: provider.requests)
        terminal.press(ENTER)
        terminal.see("Done.")

    assert [request.method for request in provider.requests] == ["HEAD", "POST"]
    assert len(network.connections) == 1
