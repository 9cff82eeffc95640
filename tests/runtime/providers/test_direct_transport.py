"""The transport for connections without a proxy. Most cases also run on httpx's own transport."""

import gzip
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import anyio
import httpx
import pytest

from refold.runtime.providers.direct_transport import DirectTransport

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"
HI = OK + b"Content-Length: 2\r\n\r\nhi"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
PACKED = gzip.compress(b"hi", mtime=0)
HANG_UP = object()


@pytest.fixture(params=["direct", "httpx"])
async def client(request):
    own = httpx.AsyncHTTPTransport(verify=False, limits=httpx.Limits(max_connections=1))
    transport = DirectTransport(None) if request.param == "direct" else own
    async with httpx.AsyncClient(transport=transport, timeout=20) as client:
        yield client


@contextmanager
def serving(*answers):
    """Answer each request with the next list of pieces, as soon as its headers have come."""
    script, server = list(answers), SimpleNamespace(connections=0, hung_up=threading.Event())

    def serve(connection, *_):
        server.connections += 1
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), connection.makefile("rb") as lines:
            for line in lines:
                for piece in script.pop(0) if line == b"\r\n" else ():
                    if piece is HANG_UP:
                        connection.shutdown(socket.SHUT_WR)
                        server.hung_up.set()
                        return
                    connection.sendall(piece)
                    time.sleep(0.0005)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), serve) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=(0.002,), daemon=True).start()
        server.url = f"http://127.0.0.1:{listener.server_address[1]}"
        try:
            yield server
        finally:
            listener.shutdown()


@pytest.mark.parametrize(
    ("response", "is_kept"),
    [
        (HI, True),
        (CHUNKED + b"1\r\nh\r\n1;a=b\r\ni\r\n0\r\nTrailer: x\r\n\r\n", True),
        (CHUNKED + b"2 \r\nhi\r\n0\r\n\r\n", True),
        (b"HTTP/1.1 103 Early Hints\r\nContent-Encoding: gzip\r\n\r\n" + HI, True),
        (b"HTTP/1.1 200\nA: one\n two\nEmpty:\nContent-Length: 2 \n\nhi", True),
        (OK + b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n", True),
        (OK + b"Content-Encoding: gzip\r\nContent-Length: 22\r\n\r\n" + PACKED, True),
        (OK + b"Connection: close\r\nContent-Length: 2\r\n\r\nhi", False),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nhi", False),
    ],
)
async def test_a_response_is_read_however_it_is_split(client, response, is_kept):
    with serving([response], [bytes([byte]) for byte in response]) as server:
        assert [(await client.get(server.url)).text for _ in range(2)] == ["hi", "hi"]
    assert server.connections == (1 if is_kept else 2)


async def test_a_body_without_a_length_ends_with_the_connection(client):
    with serving([OK + b"\r\nh", b"i", HANG_UP]) as server:
        assert (await client.get(server.url)).text == "hi"


@pytest.mark.parametrize(
    ("method", "response"),
    [("HEAD", HI[:-2]), ("HEAD", CHUNKED), ("GET", b"HTTP/1.1 204 No Content\r\n\r\n")],
)
async def test_a_response_without_a_body_keeps_the_connection(client, method, response):
    with serving([response], [HI]) as server:
        assert (await client.request(method, server.url)).text == ""
        assert (await client.get(server.url)).text == "hi"
    assert server.connections == 1


@pytest.mark.parametrize(
    ("pieces", "body", "error"),
    [
        ([HANG_UP], b"", httpx.RemoteProtocolError),
        ([b"SSH-2.0-OpenSSH\r\n\r\n"], b"", httpx.RemoteProtocolError),
        ([OK, b"A: " + b"a" * 2**18], b"", httpx.RemoteProtocolError),
        ([HI[:-1], HANG_UP], b"h", httpx.RemoteProtocolError),
        ([CHUNKED + b"2\r\nhi\r\n", HANG_UP], b"hi", httpx.RemoteProtocolError),
        ([CHUNKED + b"2\r\nhi\r\nzz\r\n"], b"hi", httpx.RemoteProtocolError),
        ([CHUNKED + b"2\r\nhi\r\n0\r\nA: " + b"a" * 2**18], b"hi", httpx.RemoteProtocolError),
        ([], b"", httpx.ReadTimeout),
    ],
    ids=["empty", "not HTTP", "headers", "short", "no end", "bad chunk", "trailers", "silent"],
)
async def test_a_broken_response_fails_after_its_good_part(client, pieces, body, error):
    received, timeout = b"", httpx.Timeout(20, read=20 if pieces else 0.05)
    with serving(pieces, [HI]) as server:
        with pytest.raises(error):
            async with client.stream("GET", server.url, timeout=timeout) as response:
                async for piece in response.aiter_bytes():
                    received += piece
        assert (received, (await client.get(server.url)).text) == (body, "hi")
    assert server.connections == 2


async def test_a_connection_that_the_server_closed_is_not_used_again(client):
    with serving([HI, HANG_UP], [HI]) as server:
        await client.get(server.url)
        assert server.hung_up.wait(20)
        assert (await client.get(server.url)).text == "hi"


async def test_a_cancelled_response_never_reaches_the_next_request(client):
    with serving([CHUNKED + b"3\r\nold\r\n"], [HI]) as server:
        with anyio.CancelScope() as scope:
            async with client.stream("GET", server.url) as response:
                async for _ in response.aiter_bytes():
                    scope.cancel()
        assert (await client.get(server.url)).text == "hi"
    assert server.connections == 2


async def test_requests_take_turns_on_the_connection(client):
    with serving(*[[HI[:-1], b"i"]] * 3) as server:
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(client.get, server.url)
    assert server.connections == 1


async def test_a_closed_port_is_an_error_of_connecting(client):
    with socket.socket() as unused, pytest.raises(httpx.ConnectError):
        unused.bind(("127.0.0.1", 0))
        await client.get(f"http://127.0.0.1:{unused.getsockname()[1]}")


async def test_a_second_response_is_never_taken_for_the_next_answer():
    async with httpx.AsyncClient(transport=DirectTransport(None)) as client:
        with serving([HI + HI.replace(b"hi", b"no")], [HI]) as server:
            assert [(await client.get(server.url)).text for _ in range(2)] == ["hi", "hi"]


@pytest.mark.parametrize("header", [{"Key": "secret\r\nOther: a"}, {"Bad name": "secret"}])
async def test_a_header_cannot_break_out_of_its_line(header):
    async with httpx.AsyncClient(transport=DirectTransport(None)) as client:
        with serving() as server, pytest.raises(httpx.LocalProtocolError) as refused:
            await client.get(server.url, headers=header)
    assert "secret" not in str(refused.value) and server.connections == 0
