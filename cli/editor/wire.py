"""Sends and receives lines of JSON on stdout and stdin.

The `acp` package's framing has no line limit, crashes on deep nesting and ignores batches.
It also cannot send without awaiting, which a listener must do to keep events in order.
"""

import asyncio
import json
import os
from contextlib import suppress
from typing import Any, Self

import anyio
from acp import RequestError, stdio_streams
from pydantic import BaseModel

from refold.cli.output import STDERR, STDOUT
from refold.events.log.lines import MAX_VALUES, is_too_intricate

Json = dict[str, Any]

MAX_MESSAGE_BYTES = 40 * 2**20  # The largest prompt, with its images in base64.
_CLOSE_TIMEOUT_S = 2


def as_json(model: BaseModel) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)


class Wire:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._held: dict[str, list[Json]] = {}
        self._unanswered = 0
        self._is_skipping = False  # True while the rest of a too long line is discarded.

    @classmethod
    async def on_stdio(cls) -> Self:
        """Take over stdin and stdout. Other code then prints to stderr and reads an empty stdin."""
        wire = cls(*await stdio_streams(MAX_MESSAGE_BYTES))
        os.dup2(STDERR, STDOUT)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        return wire

    def hold(self, session: str) -> None:
        """Hold a session's updates until its id is sent, since a client would drop them."""
        self._held[session] = []

    def update(self, session: str, update: BaseModel) -> None:
        params = {"sessionId": session, "update": as_json(update)}
        message = {"jsonrpc": "2.0", "method": "session/update", "params": params}
        if session in self._held:
            self._held[session].append(message)
        else:
            self._write(message)

    async def send(self, message: Json) -> None:
        self._write(message)
        if "method" not in message:
            self._unanswered -= 1
        for held in self._held.pop((message.get("result") or {}).get("sessionId", ""), ()):
            self._write(held)

    async def receive(self) -> Json | None:
        while True:
            try:
                if not (line := await self._line()):
                    return None
                if line.strip():
                    message = _parsed(line)
                    if "method" in message and "id" in message:
                        self._unanswered += 1
                    return message
            except RequestError as error:
                self._write({"jsonrpc": "2.0", "id": None, "error": error.to_error_obj()})

    async def until_unread(self) -> None:
        """Wait until the client closes its end of stdout."""
        with suppress(OSError):
            await asyncio.shield(self._writer.wait_closed())

    async def close(self) -> None:
        """Close stdout, after waiting briefly for outstanding responses to be sent."""
        with anyio.move_on_after(_CLOSE_TIMEOUT_S):
            while self._unanswered:
                await anyio.sleep(0.01)
            self._writer.close()
            await self.until_unread()

    def _write(self, message: Json) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message, separators=(",", ":")).encode() + b"\n")

    async def _line(self) -> bytes:
        while True:
            try:
                line = await self._reader.readuntil()
            except asyncio.LimitOverrunError as overrun:
                await self._reader.readexactly(overrun.consumed)
                if self._is_skipping:
                    continue
                self._is_skipping = True
                raise RequestError(-32600, "the message is over 40 MB") from None
            except asyncio.IncompleteReadError as end:
                line = end.partial
            except OSError:
                return b""
            if not self._is_skipping:
                return line
            self._is_skipping = False


def _parsed(line: bytes) -> Json:
    if is_too_intricate(line.decode("latin-1")):
        raise RequestError(-32600, f"the message holds over {MAX_VALUES:,} values")
    try:
        message = json.loads(line)
    except RecursionError:
        raise RequestError(-32700, "the message is nested too deeply") from None
    except ValueError as error:
        raise RequestError(-32700, f"the message is not JSON: {error}") from None
    match message:
        case {"id": id} if not isinstance(id, str | int | None):
            raise RequestError(-32600, "an id is a string or a whole number")
        case {"method": str()}:
            return dict(message)
        case {"id": _, "result": _} | {"id": _, "error": dict()} if "method" not in message:
            return dict(message)
    raise RequestError(-32600, "a message is one object, with a method, a result or an error")
