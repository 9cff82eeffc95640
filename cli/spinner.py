"""Progress for work that blocks."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from refold.cli.output import STDERR, is_terminal, quiet_s, show_status, tell

_PATIENCE_S = 1


@contextmanager
def waiting(activity: str, *, in_place: bool = True) -> Iterator[None]:
    """Say on stderr what is taking time, once nothing has been said for a second.

    With `in_place`, a terminal has one line that counts the seconds. It can decorate a command.
    """
    began = time.monotonic()
    done = threading.Event()
    live = in_place and is_terminal(STDERR)

    def report() -> None:
        pause_s: float = _PATIENCE_S
        while not done.wait(pause_s):
            pause_s = 0.5
            if quiet_s() >= _PATIENCE_S:
                status = f"{activity}… {time.monotonic() - began:.0f} s"
                if live:
                    show_status(status)
                else:
                    tell(status)
                pause_s = 0.5 if live else 5

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
        show_status("")
