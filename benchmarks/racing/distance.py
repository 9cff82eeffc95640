"""Makes a server on loopback look like a distant one that speaks TLS.

A client's bytes pass through two relays. The first delays them, and the second ends TLS, so a
handshake pays for its round trips. Bandwidth is unlimited, and TCP's slow start is not imitated.
"""

import asyncio
import ssl
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

ROUND_TRIP_S = 0.15
HOST = "127.0.0.1"


def make_certificates(folder: Path) -> ssl.SSLContext:
    """Write an authority to `folder`/ca.pem, and return a server's context that it has signed."""
    new = "openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for rest in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        f"-addext subjectAltName=IP:{HOST} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {rest}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return context


@contextmanager
def distant(port: int, target: int, tls: ssl.SSLContext) -> Iterator[list[object]]:
    """Serve `target` at `port`. The list gets an entry for each connection that is opened."""
    connections: list[object] = []
    ready, done = threading.Event(), threading.Event()

    async def serve() -> None:
        inner = await asyncio.start_server(partial(_relay, target, 0), HOST, 0, ssl=tls)

        async def delay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            connections.append(writer.get_extra_info("peername"))
            await asyncio.sleep(ROUND_TRIP_S)  # TCP's own handshake.
            await _relay(inner.sockets[0].getsockname()[1], ROUND_TRIP_S / 2, reader, writer)

        outer = await asyncio.start_server(delay, HOST, port)
        ready.set()
        await asyncio.to_thread(done.wait)
        outer.close()
        inner.close()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    try:
        if not ready.wait(10):
            raise RuntimeError("the relay did not start")
        yield connections
    finally:
        done.set()
        thread.join()


async def _relay(
    port: int, delay_s: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with suppress(OSError, asyncio.CancelledError):
        far_reader, far_writer = await asyncio.open_connection(HOST, port)
        await asyncio.gather(_copy(reader, far_writer, delay_s), _copy(far_reader, writer, delay_s))


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay_s: float) -> None:
    """Deliver each piece `delay_s` after it was read, while the next ones are being read."""
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await source.read(2**20):
            loop.call_later(delay_s, sink.write, data)
    await asyncio.sleep(delay_s)
    sink.close()
