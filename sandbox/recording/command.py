"""What the rest of refold needs to know of a recorded command, without loading the recorder."""

import shlex
import threading
from collections import Counter
from collections.abc import Callable
from textwrap import shorten
from typing import NamedTuple

from msgspec import Struct, field

from refold.events.files import encode_path, shown_path
from refold.events.types import Cause
from refold.events.values import Program, Trace

_MAX_LISTED, _MAX_EXAMPLES, _MAX_EXAMPLE_CHARS = 100, 3, 300
_SEPARATOR = "\0"  # No argument contains it.


class Author(NamedTuple):
    """Who made a change, as a checkpoint names them."""

    cause: Cause
    call_id: str | None = None
    job: int | None = None


USER = Author("outside")


class CannotSave(Exception):
    """The content at `path` would be lost for good."""

    def __init__(self, path: str, reason: str) -> None:
        self.path, self.reason = path, reason


class RecordedCommand(Struct):
    owner: int  # The number of the event that started it.
    may_lose: bool | None = None  # Whether it may destroy what cannot be saved, once decided.
    ask: Callable[[CannotSave], bool] | None = None  # Decides that. It is called in a thread.
    refused: list[CannotSave] = field(default_factory=list)
    # Under Landlock, the folders that it can write, each with a final slash. Otherwise mounts say.
    writable: tuple[str, ...] | None = None
    is_read_only: bool = False
    has_begun: bool = False  # Its own shell has started.
    is_partial: bool = False
    denied: dict[str, bool] = field(default_factory=dict)  # Refused writes, and if each is logged.
    reads: set[str] | None = None
    _connections: dict[str, None] = field(default_factory=dict)
    _programs: Counter[str] = field(default_factory=Counter)
    _examples: dict[str, dict[str, None]] = field(default_factory=dict)
    _asking: threading.Lock = field(default_factory=threading.Lock)
    _tracing: threading.Lock = field(default_factory=threading.Lock)

    def started(self, program: str, arguments: Callable[[], list[str]]) -> None:
        """Count the start of a program. Its arguments are only read for the first few."""
        with self._tracing:
            is_listed = program in self._programs or len(self._programs) < _MAX_LISTED
            self._programs[program if is_listed else ""] += 1
            examples = self._examples.setdefault(program if is_listed else "", {})
            if is_listed and len(examples) < _MAX_EXAMPLES and self._programs[program] < 100:
                examples[_SEPARATOR.join(arguments())] = None

    def deny(self, path: str) -> None:
        if len(self.denied) < _MAX_LISTED:
            self.denied.setdefault(path, False)

    def deny_connection(self, address: str) -> None:
        with self._tracing:
            if len(self._connections) < _MAX_LISTED:
                self._connections[address] = None

    def take_trace(self, mask: Callable[[str], str]) -> Trace | None:
        """Return what has been noted since the last call, or None if that is nothing."""
        with self._tracing:
            counts, self._programs = self._programs, Counter()
            examples, self._examples = self._examples, {}
            connections, self._connections = self._connections, {}
            read, self.reads = self.reads, None if self.reads is None else set()
        denied = [path for path, is_logged in self.denied.copy().items() if not is_logged]
        self.denied.update(dict.fromkeys(denied, True))
        unlisted = counts.pop("", 0)
        by_folder: dict[str, list[str]] = {}
        for path in sorted(map(encode_path, read.copy() if read else ())):
            by_folder.setdefault(path.rpartition("/")[0], []).append(path.rpartition("/")[2])

        def shown(line: str) -> str:
            # Masking comes first, because it would not recognise a quoted or shortened secret.
            words = (mask(shown_path(encode_path(word))) for word in line.split(_SEPARATOR))
            return shorten(mask(shlex.join(words)), _MAX_EXAMPLE_CHARS, break_on_hyphens=False)

        trace = Trace(
            tuple(
                Program(encode_path(path), count, tuple(map(shown, examples[path])))
                for path, count in counts.items()
            ),
            unlisted,
            tuple(map(encode_path, denied)),
            tuple(map(encode_path, connections)),
            None if read is None else {folder: tuple(each) for folder, each in by_folder.items()},
            self.is_partial,
        )
        return None if trace == Trace() else trace

    def allows(self, loss: CannotSave) -> bool:
        """Say whether a write may go ahead without a backup. The user is asked at most once."""
        with self._asking:
            if self.may_lose is None and (ask := self.ask):
                self.may_lose = ask(loss)
        if not self.may_lose:
            self.refused.append(loss)
        return bool(self.may_lose)
