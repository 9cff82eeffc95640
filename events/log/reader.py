"""Read a log. A reader never writes, so it can open a live or crashed session."""

import codecs
import gc
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from operator import attrgetter
from pathlib import Path

from refold.events.errors import IllegalEvent, RefoldError
from refold.events.log import lines
from refold.events.log.limits import StateLimits
from refold.events.reducer import reduce
from refold.events.state import State
from refold.events.store.disk import mapped
from refold.events.types import Event, ModelDelta

MAX_LINE_BYTES = 128 * 2**20
_BLOCK_BYTES = 2**18
_SEQ = attrgetter("seq")


class DamagedLog(RefoldError):
    def __init__(self, path: Path, line: int, fault: str) -> None:
        name = path.stem if path.parent.name == "sessions" else path
        super().__init__(
            f"{path} is damaged at line {line}: {fault}",
            f"`refold salvage {name}` copies what can be saved into a new session",
        )
        self.line, self.fault = line, fault


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector. Work on a log makes no cycles, and collecting slows it a lot."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class LogReader:
    """Reads a log once, in bounded memory. The attributes describe what has been read.

    Only the last hash of each block is checked, which misses an edit if the later hashes were
    recomputed. `every_line` checks them all. `fold` passes every event except the deltas to
    `on_event`.
    """

    def __init__(
        self,
        path: Path,
        *,
        every_line: bool = False,
        on_event: Callable[[Event], None] | None = None,
    ) -> None:
        self.path, self._every_line, self._on_event = path, every_line, on_event
        self.chain = lines.HashChain()
        self.state_limits = StateLimits()
        self.seq = 0
        self.size = 0  # The bytes that hold whole events.
        self.torn = b""  # The incomplete line that a crash left after them.

    def __iter__(self) -> Iterator[Event]:
        return chain.from_iterable(map(self._events, self._blocks()))

    def with_lines(self) -> Iterator[tuple[Event, bytes]]:
        """Yield each event with its line. This is slower, because it checks every hash."""
        return chain.from_iterable(self._line_by_line(*block) for block in self._blocks())

    def _blocks(self) -> Iterator[tuple[bytes, bool]]:
        try:
            with self.path.open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    if not block.endswith(b"\n"):
                        rest = file.readline(MAX_LINE_BYTES)
                        if len(rest) == MAX_LINE_BYTES:
                            line = self.seq + block.count(b"\n") + 1
                            raise DamagedLog(self.path, line, "it is longer than 128 MB")
                        block += rest
                    # Stop at an incomplete line, even if a live writer has since added more.
                    last = not block.endswith(b"\n") or not file.peek(1)
                    yield block, last
                    if last:
                        return
        except OSError as error:
            raise RefoldError(f"cannot read {self.path}: {error.strerror}") from error

    def _events(self, numbered: tuple[bytes, bool]) -> Iterator[Event]:
        block, last = numbered
        try:
            events = lines.decoder.decode_lines(block)
        except (ValueError, RecursionError):
            events = []
        if events and events[-1].seq == self.seq + len(events) and self._accept(block, events):
            self.seq += len(events)
            self.size += len(block)
            return iter(events)
        return (event for event, _ in self._line_by_line(block, last))

    def _accept(self, block: bytes, events: list[Event]) -> bool:
        if not self._every_line:
            return self.chain.accept(block)
        in_order = list(map(_SEQ, events)) == list(range(self.seq + 1, events[-1].seq + 1))
        return in_order and self.chain.accept_each(block, len(events))

    def _line_by_line(self, block: bytes, last: bool) -> Iterator[tuple[Event, bytes]]:
        rest = io.BytesIO(block)
        for saved in rest:
            if line := as_written(saved):
                event = lines.decode(line)
                if event is None and last and self._is_torn(saved, block[rest.tell() :]):
                    self.torn = saved + rest.read()
                    return
                yield self._checked(event, line), line
            self.size += len(saved)

    def _is_torn(self, line: bytes, after: bytes) -> bool:
        stub = line.strip(b"\0\r\n")[:9]
        return not after.strip(b"\0 \r\n") and (self.seq > 0 or b'{"type":"'.startswith(stub))

    def _checked(self, event: Event | None, line: bytes) -> Event:
        expected = self.seq + 1
        if event is None:
            fault = "it is not an event"
            if expected == 1:
                fault += ", so this may not be a session at all"
        elif event.seq != expected:
            what = "repeated or out of order" if event.seq < expected else "missing or out of order"
            fault = f"it holds event {event.seq}, so events are {what}"
        elif not self.chain.accept(line):
            fault = "its hash does not match, so it was changed"
        else:
            self.seq = expected
            return event
        raise DamagedLog(self.path, expected, fault)

    def state(self) -> State:
        if state := self.fold():
            return state
        raise RefoldError(f"{self.path} holds no whole event")

    @without_collection()
    def fold(self) -> State | None:
        """Return the state after the last complete event, or None if there is no event."""
        state = None
        for event in self:
            if state and type(event) is ModelDelta:
                continue  # Deltas make up most of a log, and do not change the state.
            try:
                state = reduce(state, event)
            except IllegalEvent as error:
                # After an unknown event, an event that seems illegal may be legal.
                if not (state and state.too_new):
                    raise DamagedLog(self.path, event.seq, str(error)) from error
            if state and (excess := self.state_limits.excess(state, event)):
                raise RefoldError(f"{self.path} is refused at line {event.seq}: {excess}")
            if self._on_event:
                self._on_event(event)
        return state


def as_written(saved: bytes) -> bytes:
    """Strip what editors and checkouts add to a line (a BOM, CR, spaces). A blank gives b""."""
    line = saved.removeprefix(codecs.BOM_UTF8).strip()
    return line and line + b"\n"


def events_from_last(path: Path, kind: str) -> list[Event]:
    """Return the last event of type `kind` and all later ones, without reading the earlier ones."""
    tail = b""
    with suppress(FileNotFoundError, ValueError), mapped(path) as log:  # It is deleted or empty.
        if (start := log.rfind(b'\n{"type":"%b"' % kind.encode())) >= 0:
            tail = log[start + 1 :]
    return list(filter(None, map(lines.decode, tail.split(b"\n")[:-1])))


def events_of_type(path: Path, types: str) -> Iterator[Event]:
    """Return the events whose type matches the regular expression `types`.

    The bytes are searched and not parsed, which is fast and also works in a damaged log.
    """
    found = []
    with suppress(FileNotFoundError, ValueError), mapped(path) as log:  # It is deleted or empty.
        found = re.findall(rb'\{"type":"(?:%b)".*' % types.encode(), log)
    return filter(None, map(lines.decode, found))
