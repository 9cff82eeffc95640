"""Proxies and certificates. Every proxy here leads only to the test's own provider."""

import socket
import socketserver
import ssl
import sys
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import anyio
import pytest

from refold.runtime.providers import network
from refold.runtime.providers.network import certificates, proxy_for
from support.scripted_provider import ScriptedProvider
from support.user import DONE

ELSEWHERE = "model.invalid"


@contextmanager
def relay(provider, greet):
    """Yields a port whose connections are greeted, then joined to the provider."""

    def pour(source, target):
        with suppress(OSError):
            while received := source.recv(65536):
                target.sendall(received)
            target.shutdown(socket.SHUT_RDWR)

    def serve(connection, *_):
        address = "127.0.0.1", int(provider.url.rpartition(":")[2])
        with suppress(OSError), greet(connection) as near, socket.create_connection(address) as far:
            threading.Thread(target=pour, args=(far, near), daemon=True).start()
            pour(near, far)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), serve) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def socks(connection):
    connection.recv(99)
    connection.sendall(b"\5\0")
    assert ELSEWHERE.encode() in connection.recv(99)  # The proxy looks the name up, not we.
    connection.sendall(b"\5\0\0\1" + bytes(6))
    return connection


def tunnel(connection):
    assert connection.recv(999).startswith(f"CONNECT {ELSEWHERE}:443".encode())
    connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    return connection


@pytest.fixture
def tls(user):
    authority = pytest.importorskip("trustme").CA()
    authority.cert_pem.write_to_path(user.root / "ca.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(ELSEWHERE, "127.0.0.1").configure_cert(context)
    return lambda connection: context.wrap_socket(connection, server_side=True)


def ask(user, url):
    async def work():
        async with user.session(SimpleNamespace(url=url)) as session:
            return await session.run("Go.")

    return anyio.run(work)


@pytest.mark.parametrize(
    ("variable", "scheme", "greet"),
    [
        ("HTTPS_PROXY", "http://", tunnel),
        ("https_proxy", "", tunnel),
        ("ALL_PROXY", "socks://", socks),
        ("all_proxy", "socks5h://", socks),
    ],
)
def test_a_request_goes_through_the_proxy(user, tls, variable, scheme, greet):
    with ScriptedProvider([DONE]) as provider, relay(provider, lambda c: tls(greet(c))) as port:
        user.env[variable] = f"{scheme}127.0.0.1:{port}"
        user.env["SSL_CERT_FILE"] = str(user.root / "ca.pem")
        assert ask(user, f"https://{ELSEWHERE}").text == "Done."


def test_a_certificate_is_trusted_only_once_its_authority_is_named(user, tls):
    with ScriptedProvider([DONE]) as provider, relay(provider, tls) as port:
        url = f"https://127.0.0.1:{port}"
        assert "CERTIFICATE_VERIFY_FAILED" in ask(user, url).message
        assert provider.requests == [] and len(user.events("model_failed")) == 1

        user.env["REQUESTS_CA_BUNDLE"] = str(user.root / "none.pem")
        assert "REQUESTS_CA_BUNDLE names no usable certificates" in ask(user, url).message

        user.env["REQUESTS_CA_BUNDLE"] = str(user.root / "ca.pem")
        assert ask(user, url).text == "Done."


def test_the_certificates_are_loaded_once():
    assert certificates({}) is certificates({"LANG": "C"})


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(user):
    user.env["ALL_PROXY"] = "socks4://me:hunter2@proxy.invalid:1"
    message = ask(user, f"http://{ELSEWHERE}").message

    assert "ALL_PROXY must be like" in message and b"hunter2" not in user.stored()
    assert user.work("A local server needs no proxy.")[0].text == "Done."


@pytest.mark.parametrize(
    ("exempt", "proxied"), [("*", False), ("a, *.invalid", False), ("del.invalid", True)]
)
def test_no_proxy_exempts_hosts(exempt, proxied):
    environment = {"HTTPS_PROXY": "http://proxy.invalid:1", "NO_PROXY": exempt}
    assert bool(proxy_for(f"https://{ELSEWHERE}/v1", environment)) == proxied


@pytest.mark.parametrize(
    ("host", "proxied"), [("192.168.1.5:8000", False), ("[fd00::1]", False), ("192.169.1.5", True)]
)
def test_no_proxy_takes_address_ranges(host, proxied):
    environment = {"ALL_PROXY": "http://proxy.invalid:1", "NO_PROXY": "a, 192.168.0.0/16,fd00::/8"}
    assert bool(proxy_for(f"http://{host}/v1", environment)) == proxied


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no bundle file")
def test_an_authority_in_the_systems_store_is_trusted(user, tls, monkeypatch):
    monkeypatch.setattr(network, "_SYSTEM_BUNDLES", (str(user.root / "ca.pem"),))
    network._system_certificates.cache_clear()
    try:
        with ScriptedProvider([DONE]) as provider, relay(provider, tls) as port:
            assert ask(user, f"https://127.0.0.1:{port}").text == "Done."
    finally:
        network._system_certificates.cache_clear()
