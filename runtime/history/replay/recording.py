"""A log held in memory, so that any of its requests can be rebuilt."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import IllegalEvent, RefoldError
from refold.events.log.reader import DamagedLog, LogReader
from refold.events.reducer import reduce
from refold.events.state import State
from refold.events.store.blobs import BlobStore

_ANY_DELTA = ev.ModelDelta()  # Deltas fill most of a log, and a replay does not need them.

Reason = Literal["converted", "damaged"]


class Gap(Struct, frozen=True):
    """A range of events that refold's loop did not write, or that were damaged."""

    first: int
    last: int
    reason: Reason


class Recording:
    def __init__(self, path: Path, blobs: BlobStore) -> None:
        self.path, self.blobs = path, blobs
        self.events = [_ANY_DELTA if isinstance(e, ev.ModelDelta) else e for e in LogReader(path)]
        if not self.events:
            raise RefoldError(f"{path} holds no whole event")
        self.requests = [event for event in self.events if isinstance(event, ev.ModelRequested)]
        self.gaps = list(self._gaps())

    def steps(self) -> Iterator[tuple[State, ev.Event, State]]:
        """Yield each event but the first and the deltas, with the states before and after it."""
        before = None
        for event in self.events:
            if event is _ANY_DELTA:
                continue
            try:
                after = reduce(before, event)
            except IllegalEvent as error:
                raise DamagedLog(self.path, event.seq, str(error)) from error
            if after.too_new:
                raise RefoldError(
                    f"this refold cannot replay the session: {after.too_new}. Upgrade it"
                )
            if before:
                yield before, event, after
            before = after

    def last_state(self) -> State:
        state = None
        for _, _, after in self.steps():
            state = after
        return state or reduce(None, self.events[0])

    def in_gap(self, seq: int) -> bool:
        return any(gap.first <= seq <= gap.last for gap in self.gaps)

    def _gaps(self) -> Iterator[Gap]:
        # A fork can end before the event that explains a gap, so detect the symptoms too.
        first, asked = 0, False
        reason: Reason | None = None
        for event in self.events:
            match event:
                case ev.ModelRequested():
                    asked = True
                case ev.ModelReplied() if not (asked or reason):
                    first, reason = 1, "converted"
                case ev.EventLost() if not reason:
                    first, reason = event.seq, "damaged"
                case ev.Imported() if event.origin != "refold":
                    yield Gap(1, event.seq, "converted")
                    reason = None
                case ev.Salvaged():
                    since = min(first, event.damaged_line) if reason else event.damaged_line
                    yield Gap(since, event.seq, "damaged")
                    reason = None
                case ev.Forked() if reason:
                    yield Gap(first, event.seq, reason)
                    reason = None
        if reason:
            yield Gap(first, len(self.events), reason)
