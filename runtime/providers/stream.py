"""Parse a response's bytes into one reply, however they are split. No I/O."""

import codecs
import json
from contextlib import suppress
from typing import Any

import msgspec

from refold.events.lazy_regex import lazy_regex
from refold.events.values import Part
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.wire import Assembler

MAX_FRAME_CHARS = 16 * 2**20
MAX_STREAM_BYTES = 512 * 2**20
MAX_STREAM_LINES = 4_000_000  # One token can take up to three lines.

# `str.splitlines` would also split at U+2028, which JSON strings may contain.
_LINE_END = lazy_regex(r"\r\n|\r|\n")
_decode = msgspec.json.Decoder().decode


class ReplyStream:
    """Parses server-sent events and feeds them to an assembler. Raises `Failure` for bad ones."""

    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        self.request_sent = False  # The client sets this when it has sent the whole request.
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._line: list[str] = []  # The pieces of a line that has not ended.
        self._data: list[str] = []
        self._is_error = self._is_plain = False
        self._after_cr = False
        self._frame_chars = self._stream_bytes = self._stream_lines = 0

    @property
    def has_begun(self) -> bool:
        return self._stream_bytes > 0

    def feed(self, received: bytes) -> None:
        self._stream_bytes += len(received)
        self._stream_lines += max(received.count(b"\n"), received.count(b"\r"))
        if self._stream_lines > MAX_STREAM_LINES:
            raise Failure("bad_request", f"the reply is over {MAX_STREAM_LINES:,} lines")
        text = self._decoder.decode(received)
        self._frame_chars += len(text)
        if text:
            if self._after_cr:  # A CRLF may have been cut in two.
                text = text.removeprefix("\n")
            self._after_cr = text.endswith("\r")
            *lines, rest = _LINE_END.split(text) if "\r" in text else text.split("\n")
            if lines:
                lines[0] = "".join([*self._line, lines[0]])
                self._line.clear()
            self._line.append(rest)
            for line in lines:
                self._take(line)
        if self._frame_chars > MAX_FRAME_CHARS or self._stream_bytes > MAX_STREAM_BYTES:
            raise Failure("bad_request", "the reply is over 16 MB in one frame, or 512 MB in all")

    def end_of_input(self) -> bool:
        """Handle a last frame that lacks its line endings. Return whether the reply is complete."""
        if rest := "".join(self._line):
            self._line.clear()
            self._take(rest)
        if _is_readable("\n".join(self._data).strip()):  # Otherwise it was cut off.
            self._take("")
        return self.assembler.stop is not None

    def finish(self) -> tuple[Part, ...]:
        """Return the reply. Call this when no more bytes will come."""
        assembler = self.assembler
        if not self.end_of_input():
            raise Failure("network", "the stream ended before the reply was complete")
        if assembler.stop == "refused":
            # Nothing in a refused reply may run or go back to the model.
            raise Failure("refused", f"the provider refused to answer ({assembler.stop_detail})")
        return assembler.parts()

    def _take(self, line: str) -> None:
        if line.startswith("data:"):
            self._data.append(line[5:])
        elif not line:
            data = "\n".join(self._data).strip()
            self._data.clear()
            self._frame_chars = 0
            if data:
                self._dispatch(data)
            self._is_error = self._is_plain = False
        elif line.startswith("event:"):
            self._is_error = line[6:].strip() == "error"
        elif line.startswith("error:"):  # Older versions of llama.cpp.
            self._is_error = True
            self._data.append(line[6:])
        elif self._is_plain or line.lstrip().startswith(("{", "[")):
            # Some servers send a plain JSON reply, or break off the stream with a plain error.
            self._is_plain = True
            self._data.append(line)

    def _dispatch(self, data: str) -> None:
        assembler = self.assembler
        if assembler.closed:
            return
        try:
            frame = _parsed(data)
        except (ValueError, RecursionError):
            if "\n" in data and _is_readable(data):  # Some servers omit the blank lines.
                for line in data.split("\n"):
                    self._dispatch(line.strip())
                return
            frame = None
        try:
            if type(frame) is dict and not self._is_error:
                assembler.feed(frame)
            elif frame == "[DONE]":
                assembler.close()
            elif frame and (self._is_error or isinstance(frame, list)):
                raise Failure.reported(frame)
            else:
                raise ValueError("the frame is not a JSON object")
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            what = "" if self._is_error else "the stream has a frame that refold cannot read: "
            raise Failure("server", what + data[:300]) from None


def _is_readable(data: str) -> bool:
    """Return whether an event's data is one frame, or has one frame on each line."""
    for frames in ([data], data.split("\n")):
        with suppress(ValueError, RecursionError):
            for frame in frames:
                _parsed(frame.strip())
            return True
    return False


def _parsed(data: str) -> Any:
    try:
        return _decode(data)
    except msgspec.DecodeError:
        # `json` is slower, but it accepts half of a surrogate pair, which models do send.
        return data if data == "[DONE]" else json.loads(data)
