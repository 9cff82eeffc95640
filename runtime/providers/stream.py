"""From a response's bytes, however they are split, to one reply. No I/O."""

import codecs
import json
import re
from typing import Any

import msgspec

from refold.events.values import Part, Text, ToolCall
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.wire import Assembler

MAX_FRAME_CHARS = 16 * 2**20
MAX_STREAM_BYTES = 512 * 2**20
MAX_STREAM_LINES = 4_000_000  # A token takes up to three.

# Not `splitlines`, which also splits at U+2028.
_LINE_END = re.compile(r"\r\n|\r|\n")
_LEAKED_CALL = re.compile(r"<[｜|]+DSML[｜|]+(function_calls|tool_calls|invoke)")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)


class ReplyStream:
    """Server-sent events, fed to a wire's assembler. Raises `Failure` for any kind of bad one."""

    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        self._line: list[str] = []  # The pieces of a line that has not ended.
        self._data: list[str] = []
        self._is_error = False
        self._after_cr = False
        self._frame_chars = self._stream_bytes = self._stream_lines = 0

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

    def finish(self) -> tuple[Part, ...]:
        """The reply, now that no more bytes will come."""
        if self.assembler.stop is None and not "".join(self._line):
            self._take("")  # The last frame may lack its blank line.
        if self.assembler.stop is None:
            raise Failure("network", "the stream ended before the reply did")
        return self.assembler.parts()

    def _take(self, line: str) -> None:
        if line.startswith("data:"):
            self._data.append(line[5:])
        elif line.startswith("event:"):
            self._is_error = line[6:].strip() == "error"
        elif not line:
            data = "\n".join(self._data).strip()
            self._data.clear()
            self._frame_chars = 0
            if data and not self.assembler.closed:
                self._dispatch(data)
            self._is_error = False

    def _dispatch(self, data: str) -> None:
        if data == "[DONE]":
            self.assembler.closed = True
            return
        try:
            frame = _parsed(data)
            if self._is_error:
                raise Failure.reported(frame)
            self.assembler.feed(frame)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            what = "" if self._is_error else "the stream holds a frame that makes no sense: "
            raise Failure("server", what + data[:300]) from None


def _parsed(data: str) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)  # Slower, but it reads half a surrogate pair, which models send.


def check_usable(parts: tuple[Part, ...], stop: str | None) -> None:
    """A reply with nothing to show or run is not a finished task."""
    if any(isinstance(part, ToolCall) for part in parts):
        return
    text = "".join(part.text for part in parts if isinstance(part, Text))
    if _LEAKED_CALL.search(text) and _LEAKED_CALL.search(_CODE.sub("", text)):
        raise Failure("empty", "the model wrote a tool call as text")
    if text.strip():
        return
    if stop == "refused":
        raise Failure("bad_request", "the provider's content filter refused the reply")
    if stop == "length":
        raise Failure("bad_request", "the model reached its output limit before it answered")
    raise Failure("empty", "the model gave no answer" + (", only reasoning" if parts else ""))


def check_summary(parts: tuple[Part, ...], stop: str | None) -> None:
    """Only a whole one will do, since it is about to stand for the history."""
    if stop != "end" or any(isinstance(part, ToolCall) for part in parts):
        raise Failure("empty", "the model did not write a whole summary")
    check_usable(parts, stop)
