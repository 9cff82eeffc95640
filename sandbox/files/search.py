"""Searching files, in a process of its own: nothing else can stop a regular expression."""

import json  # Unlike msgspec, it can carry a path that is not UTF-8.
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import anyio
import msgspec
from msgspec import Struct

from refold.events.errors import RefoldError, last_line
from refold.events.secrets.known_keys import MASK_OPENING
from refold.sandbox.files.browse import Bounds, Unreadable, open_text

LIMIT_S = 10
_AROUND_CHARS = 100


class Search(Struct, frozen=True):
    bounds: Bounds
    start: str
    pattern: str
    glob: str
    most: int
    keys: tuple[str, ...]  # A line ends where one starts, or hits would spell it out by letters.


async def run(search: Search) -> tuple[list[str], bool]:
    """The lines found, and whether the search got to its end in time."""
    printed = bytearray()
    # With -P, no file of the user's can pass for a module.
    command = [sys.executable, "-P", "-m", __name__]
    async with await anyio.open_process(command, cwd="/", start_new_session=True) as process:
        assert process.stdin and process.stdout and process.stderr
        try:
            await process.stdin.send(json.dumps(msgspec.to_builtins(search)).encode())
            await process.stdin.aclose()
            async for chunk in process.stdout:
                printed += chunk
            code = await process.wait()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        if code not in (0, -signal.SIGALRM):
            said = b"".join([chunk async for chunk in process.stderr]).decode(errors="replace")
            problem = last_line(said)
            raise RefoldError(f"The search failed: {problem}")
    return printed.decode(errors="replace").split("\n")[:-1], code == 0


def _hits(search: Search) -> Iterator[str]:
    pattern, bounds = re.compile(search.pattern), search.bounds
    for path in bounds.walk(Path(search.start), search.glob):
        with suppress(Unreadable), open_text(path) as text:
            name, partly = bounds.name(path), False
            for number, (line, passed) in enumerate(text, 1):
                partly |= bool(passed)
                for key in search.keys:
                    if key in line:
                        line = f"{line.partition(key)[0]}{MASK_OPENING}key]"
                if found := pattern.search(line):
                    start = max(0, found.start() - _AROUND_CHARS)
                    shown = line[start : found.start() + 2 * _AROUND_CHARS]
                    before = "…" if start else ""
                    after = "…" if passed or start + len(shown) < len(line) else ""
                    yield f"{name}:{number}:{before}{shown}{after}"
            if partly or text.cut_short:
                yield f"{name}: [only partly searched: it, or a line of it, is too long]"


def _main() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(LIMIT_S)  # It ends the process, even if refold has died.
    search = msgspec.convert(json.load(sys.stdin), Search)
    for hit in islice(_hits(search), search.most):
        sys.stdout.buffer.write(f"{hit}\n".encode())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _main()
