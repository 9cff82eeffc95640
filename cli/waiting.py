"""Progress for work that blocks."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from refold.cli.terminal import tell


@contextmanager
def waiting(activity: str) -> Iterator[None]:
    """Say on stderr what is taking time: after a second, and then now and again."""
    began, done = time.monotonic(), threading.Event()

    def report() -> None:
        pause_s = 1
        while not done.wait(pause_s):
            tell(f"{activity}… {time.monotonic() - began:.0f} s", "dim")
            pause_s = 5

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
