"""Prints output, status lines and questions. Control characters in any text are escaped."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from refold.events.lazy_regex import lazy_regex
from refold.events.log.lines import inert

Line = tuple[str, str | None]  # A text, and its style.

STDOUT, STDERR = 1, 2
_STATUS_DELAY_S = 1
_COLOURS = {"dim": "2", "bold": "1", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
# Control characters other than tab and newline, and the marks that reverse text.
_ACTIVE = lazy_regex("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOUR_OR_ERASE = lazy_regex(r"\x1b\[[0-9;]{0,40}[mK]")


class _Written:
    """The state of the output, which the status line needs so that it overwrites nothing."""

    lock = threading.RLock()
    at = 0.0
    is_mid_line = False  # For example, after a question.
    has_status = False


def plain(text: str) -> str:
    """Replace control characters with visible escapes, so that a terminal cannot obey them."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def without_colours(output: str) -> str:
    return _COLOUR_OR_ERASE.sub("", output)


def one_line(text: str, width: int = 100) -> str:
    text = " ".join(text[: width * 8].split())
    return text if len(text) <= width else text[: width - 1] + "…"


def is_terminal(descriptor: int) -> bool:
    return os.isatty(descriptor) and os.environ.get("TERM") != "dumb"


def write(content: bytes, descriptor: int = STDOUT) -> None:
    """Write without buffering, so that a closed pipe raises an error now and not at exit."""
    with _Written.lock:
        show_status("")
        _write(content, descriptor)  # A pager can block this. The lock holds back the status.
        _Written.at = time.monotonic()
        _Written.is_mid_line = not content.endswith(b"\n")


def show_status(text: str) -> None:
    """Show text on the terminal's last line until the next output. Empty text clears it."""
    with _Written.lock, suppress(OSError):
        if _Written.has_status or (text and not _Written.is_mid_line):
            _Written.has_status = bool(text)
            _write(f"\r\x1b[K{text}".encode(), STDERR)


def _quiet_s() -> float:
    with _Written.lock:
        return time.monotonic() - _Written.at


def _write(content: bytes, descriptor: int) -> None:
    rest = memoryview(content)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # A parent process can leave us a non-blocking pipe.
            import select

            select.select([], [descriptor], [])


def say(text: str = "", style: str | None = None, descriptor: int = STDOUT) -> None:
    text = plain(text)
    if style and is_terminal(descriptor) and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{_COLOURS[style]}m{text}\x1b[0m"
    write(f"{text}\n".encode(sys.getfilesystemencoding(), "replace"), descriptor)


def say_lines(lines: Iterable[Line]) -> None:
    for text, style in lines:
        say(text, style)


def tell(text: str = "", style: str | None = None) -> None:
    """Print progress or an error to stderr. A failure to write it is ignored."""
    try:
        say(text, style, STDERR)
    except OSError:
        return


def say_json(value: Any) -> None:
    write(inert(msgspec.json.encode(value)) + b"\n")


def can_ask() -> bool:
    return os.isatty(0) and os.isatty(STDOUT)


def agrees(question: str) -> bool:
    write(f"{plain(question)} [y/N] ".encode(errors="replace"))
    answer = os.read(0, 1024)
    _Written.is_mid_line = False
    return answer.strip().lower() in (b"y", b"yes")


def choose_number(question: str, most: int) -> int | None:
    """Ask until the answer is a number from 1 to `most`. An empty answer returns None."""
    while True:
        write(f"{plain(question)} [1-{most}] ".encode(errors="replace"))
        if not (answer := os.read(0, 1024).strip()):
            return None
        if answer.isdigit() and 1 <= int(answer) <= most:
            return int(answer)


@contextmanager
def waiting(activity: str, *, in_place: bool = True) -> Iterator[None]:
    """Show `activity` on stderr whenever the block has printed nothing for a second.

    With `in_place`, a terminal shows one line that is updated. This also works as a decorator.
    """
    began = time.monotonic()
    done = threading.Event()
    live = in_place and is_terminal(STDERR)

    def report() -> None:
        pause_s: float = _STATUS_DELAY_S
        while not done.wait(pause_s):
            pause_s = 0.5
            if _quiet_s() >= _STATUS_DELAY_S:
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
