"""Prints entries into the terminal's own scrollback, and the last ones again at a new width."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from functools import partial

from rich.text import Text

from refold.cli.present import formatting
from refold.cli.present.call_text import Lookup
from refold.cli.terminal import blocks
from refold.cli.terminal.entries import Entry
from refold.cli.terminal.screen import REDRAWN_ROWS, Screen
from refold.cli.terminal.styled_text import painted, paragraphs

MAX_ROWS = 10_000  # For a resume or a report. The viewer has what is older.
_SLICE_S = 0.004


class Pacer:
    """Splits long work into slices, so that keys are handled in between."""

    def __init__(self) -> None:
        self._until = time.monotonic() + _SLICE_S

    async def pause(self) -> None:
        if time.monotonic() > self._until:
            await asyncio.sleep(0)
            self._until = time.monotonic() + _SLICE_S


class Scrollback:
    """Everything that has been printed. A run of reads is held back, and printed as one summary."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._entries: list[Entry] = []
        self._lines: dict[Entry, tuple[int, list[str]]] = {}  # With the width that they are for.
        self._reads: list[list[Lookup]] = []  # For each call of the current run.
        self._redrawing: asyncio.Task[None] | None = None

    def add(self, entry: Entry) -> None:
        for ready in self._accept(entry):
            self._entries.append(ready)
            self._screen.print(self._drawn(ready, self._screen.width))

    def flush(self) -> None:
        """End the current run of reads."""
        if summary := self._take_reads():
            self.add(summary)

    def extend(self, entry: Entry, rows: Iterable[Text]) -> None:
        """Print more rows of an answer that is streaming. Its `draw` must now include them."""
        self.flush()
        self._lines.pop(entry, None)
        if lines := painted(rows):
            if not self._entries or self._entries[-1] is not entry:
                lines.insert(0, "")
                if entry in self._entries:  # A notice came in between. A redraw puts it first.
                    self._entries.remove(entry)
                self._entries.append(entry)
            self._screen.print(lines)

    def live(self, width: int) -> list[Text]:
        return [Text(), *_summary(self._reads, width, "dim")] if self._reads else []

    async def add_many(self, entries: Sequence[Entry]) -> None:
        """Print entries in slices. If they have more than `MAX_ROWS` rows, print only the last."""
        self.flush()
        pacer, added = Pacer(), []
        for entry in entries:
            added += self._accept(entry)
            await pacer.pause()
        added += self._accept(Entry(lambda width: ()))  # This ends a run of reads.
        await self._prepare(added, MAX_ROWS)
        self._entries += added
        self._screen.print(self._last_lines(added, MAX_ROWS))

    def redraw(self) -> None:
        """Start drawing the screen again, because the width has changed."""
        if self._redrawing:
            self._redrawing.cancel()
        self._redrawing = asyncio.create_task(self._redraw())

    async def _redraw(self) -> None:
        await self._prepare(list(self._entries), REDRAWN_ROWS)
        self._screen.replace(self._last_lines(self._entries, REDRAWN_ROWS))

    def _accept(self, entry: Entry) -> list[Entry]:
        """Return the entries that can be printed now. A read is held back."""
        if entry.is_for_viewer:
            return []
        if lookups := entry.lookups():
            self._reads.append(lookups)
            return []
        return list(filter(None, (self._take_reads(), entry)))

    def _take_reads(self) -> Entry | None:
        reads, self._reads = self._reads, []
        return Entry(partial(_summary, reads)) if reads else None

    async def _prepare(self, entries: Sequence[Entry], most_rows: int) -> None:
        """Draw the entries that `_last_lines` will need, without keeping the keyboard waiting."""
        pacer, width, count = Pacer(), self._screen.width, 0
        for entry in reversed(entries):
            if self._lines.get(entry, (0,))[0] != width:
                source, lines = entry.source, [""]
                for row in entry.draw(width):
                    lines += painted([row])
                    await pacer.pause()
                if entry.source is source:  # An answer may have grown in the meantime.
                    self._lines[entry] = width, lines if len(lines) > 1 else []
            if (count := count + len(self._drawn(entry, width))) > most_rows:
                return

    def _last_lines(self, entries: Sequence[Entry], most_rows: int) -> list[str]:
        width, first, count = self._screen.width, len(entries), 0
        while first and count <= most_rows:
            first -= 1
            count += len(self._drawn(entries[first], width))
        lines = [line for entry in entries[first:] for line in self._drawn(entry, width)]
        if not first:
            return lines
        total = sum(entry.starts_turn for entry in entries)
        shown = sum(entry.starts_turn for entry in entries[first:])
        part = f"last {shown:,} of" if 0 < shown < total else "end of"
        whole = formatting.counted(total, "turn") if total else "this output"
        note = f"Showing the {part} {whole}. Ctrl-O shows everything."
        return ["", *painted(paragraphs(note, width, "dim")), *lines]

    def _drawn(self, entry: Entry, width: int) -> list[str]:
        """Return an entry's lines, with a blank line before them."""
        if self._lines.get(entry, (0,))[0] != width:
            lines = painted(entry.draw(width))
            self._lines[entry] = width, ["", *lines] if lines else []
        return self._lines[entry][1]


def _summary(reads: Sequence[list[Lookup]], width: int, colour: str = "green") -> list[Text]:
    return blocks.explored(
        (lookup for lookups in reads for lookup in lookups), len(reads), width, colour
    )
