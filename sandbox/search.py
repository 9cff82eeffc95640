"""Search files in a worker process, because nothing else can stop a slow regular expression."""

import re
import signal
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.secrets.redaction import MASK_OPENING
from refold.sandbox.browse import Bounds, Unreadable, open_text
from refold.sandbox.worker import WorkerDied, run_in_worker

LIMIT_S = 10
_AROUND_CHARS = 100


class Search(Struct, frozen=True):
    bounds: Bounds
    start: str
    pattern: str
    glob: str
    most: int
    keys: tuple[str, ...]  # A line is cut at a key, or searches could reveal it letter by letter.
    before: int = 0  # Lines of context.
    after: int = 0
    names_only: bool = False


async def run(search: Search) -> tuple[list[str], bool]:
    """Return the matching lines, and whether the search finished within its time limit."""
    hits: list[str] = []
    try:
        await run_in_worker(_hits_in_time, search, on_item=hits.append)
    except WorkerDied as error:
        if error.returncode != -signal.SIGALRM:
            raise RefoldError(f"The search failed: {error}") from error
        return hits, False
    return hits, True


def _hits_in_time(search: Search) -> Iterator[str]:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(LIMIT_S)  # The signal ends the process, even if refold has died.
    yield from islice(_hits(search), search.most)


def _hits(search: Search) -> Iterator[str]:
    pattern, bounds = re.compile(search.pattern), search.bounds
    for path in bounds.walk(Path(search.start), search.glob):
        with suppress(Unreadable), open_text(path) as text:
            name, partly, shown_until = bounds.name(path), False, 0
            earlier: deque[str] = deque(maxlen=search.before)
            for number, (line, passed) in enumerate(text, 1):
                partly |= bool(passed)
                for key in search.keys:
                    if key in line:
                        line = f"{line.partition(key)[0]}{MASK_OPENING}key]"
                found = pattern.search(line)
                if found and search.names_only:
                    yield name
                    break
                if not found and number <= shown_until:
                    yield f"{name}-{number}-{line[: 3 * _AROUND_CHARS]}"
                elif not found and search.before:
                    earlier.append(f"{name}-{number}-{line[: 3 * _AROUND_CHARS]}")
                elif found:
                    yield from earlier
                    earlier.clear()
                    shown_until = number + search.after
                    start = max(0, found.start() - _AROUND_CHARS)
                    shown = line[start : found.start() + 2 * _AROUND_CHARS]
                    before = "…" if start else ""
                    after = "…" if passed or start + len(shown) < len(line) else ""
                    yield f"{name}:{number}:{before}{shown}{after}"
            if partly or text.cut_short:
                yield f"{name}: [only partly searched: it, or a line of it, is too long]"
