"""A local HTTP server that receives the browser's redirect after a sign-in."""

from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.abc import Listener, SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

_MAX_HEAD_BYTES = 2**16
_PAGE = b"HTTP/1.1 %b\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n%b\n"
_LOST = (
    anyio.BrokenResourceError,
    anyio.DelimiterNotFound,
    anyio.IncompleteRead,
    TimeoutError,
)


async def listen(port: int) -> tuple[Listener[SocketStream], int]:
    """Listen on `port`, or on any free port if it is taken. Return the listener and its port."""
    try:
        listener = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port)
    except OSError:
        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    return listener, listener.extra(SocketAttribute.local_port)


async def serve(
    listener: Listener[SocketStream],
    is_wanted: Callable[[str], bool],
    deliver: Callable[[str], None],
) -> None:
    """Deliver the expected redirect. Other requests are ignored, since any page can send one."""

    async def answer(stream: SocketStream) -> None:
        async with stream:
            with suppress(*_LOST), anyio.fail_after(10):
                reader = BufferedByteReceiveStream(stream)
                head = await reader.receive_until(b"\r\n\r\n", _MAX_HEAD_BYTES)
                target = head.decode(errors="replace").partition(" ")[2].partition(" ")[0]
                if not is_wanted(target):
                    await stream.send(
                        _PAGE % (b"400 Bad Request", b"This request is not part of the sign-in.")
                    )
                    return
                try:
                    await stream.send(_PAGE % (b"200 OK", b"You can go back to refold now."))
                finally:
                    deliver(target)

    await listener.serve(answer)
