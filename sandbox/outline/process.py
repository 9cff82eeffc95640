"""Parsing in a process of its own: some files crash a grammar, and others keep it for minutes."""

import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from refold.events.errors import RefoldError, last_line
from refold.sandbox.outline.languages import suffix_of
from refold.sandbox.outline.symbols import Symbol, symbols_in

LIMIT_S = 5  # Of processor time, for one file.
# With -P, no file of the user's can pass for a module.
_COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import serve; serve()")


class Outliner:
    """The process starts on first use, and ends with `close` or with refold."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._in_use = threading.Lock()

    def symbols_in(self, path: str, lines: Sequence[str]) -> list[Symbol]:
        """A file that defeats its grammar has none, and is searched as plain text."""
        if not (suffix := suffix_of(path)):
            return []
        with self._in_use:
            if not self._process or self._process.poll() is not None:
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    _COMMAND, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", start_new_session=True
                )
                self._finalize = weakref.finalize(self, _end, self._process)
            process = self._process
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(msgspec.json.encode((suffix, lines)) + b"\n")
                    process.stdin.flush()
                answer = process.stdout.readline()
            except BaseException:
                self._finalize()  # Or the next file would get this one's answer.
                raise
            if answer.endswith(b"\n"):
                return msgspec.json.decode(answer, type=list[Symbol])
            if process.wait() > 0:
                said = (self._finalize() or b"").decode(errors="replace")
                problem = last_line(said)
                raise RefoldError(f"the parser failed: {problem}")
            self._finalize()
            return []

    def close(self) -> None:
        with self._in_use:
            if self._process:
                self._finalize()


def _end(process: "subprocess.Popen[bytes]") -> bytes:
    process.kill()
    return process.communicate()[1]


def serve() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for request in sys.stdin.buffer:
        suffix, lines = msgspec.json.decode(request)
        signal.setitimer(signal.ITIMER_PROF, LIMIT_S)  # It ends the process.
        sys.stdout.buffer.write(msgspec.json.encode(symbols_in(f"file{suffix}", lines)) + b"\n")
        sys.stdout.buffer.flush()
