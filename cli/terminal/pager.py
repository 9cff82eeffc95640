"""Scrolls, folds and searches a list of entries. Only what is on the screen is ever drawn."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from rich.text import Text

from refold.cli.terminal.blocks import FOLD_HINT
from refold.cli.terminal.entries import Entry
from refold.cli.terminal.scrollback import Pacer
from refold.cli.terminal.styled_text import ACCENT, wrapped

_MOST_CACHED = 500


class Position(NamedTuple):
    entry: int
    part: int  # A folded entry has one part.
    row: int


_START = Position(0, 0, 0)


class Pager:
    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries  # This list grows while a turn runs.
        self.width, self.height = 80, 24
        self._top: Position | None = None  # None follows the end.
        self._selected: int | None = None
        self._toggled: set[int] = set()
        self._is_all_open = False
        self._opened: dict[int, list[Entry]] = {}
        self._drawn: dict[Entry, tuple[str | None, list[Text]]] = {}  # With the source drawn.
        self._pattern: re.Pattern[str] | None = None
        self._match: Position | None = None

    def page(self, width: int, height: int) -> list[Text]:
        if width != self.width or len(self._drawn) > _MOST_CACHED:
            self._drawn.clear()
        self.width, self.height = width, height
        selected, rows = self.selected, []
        for position in self._visible():
            row = self._row(position).copy()
            if self._pattern:
                style = "bold reverse yellow" if position == self._match else "reverse"
                row.highlight_regex(self._pattern, f"not dim {style}")
            is_marked = position.entry == selected and not self._is_gap(position)
            rows.append(Text.assemble(("▌" if is_marked else " ", ACCENT), row))
        return rows

    @property
    def turn(self) -> tuple[int, int]:
        """The number of the turn that has the selected entry, and the number of turns."""
        starts = [entry.starts_turn for entry in self._entries]
        return max(sum(starts[: self.selected + 1]), int(any(starts))), sum(starts)

    @property
    def selected(self) -> int:
        """The selected entry. If that is off the screen, the nearest one that can be opened."""
        visible = list(dict.fromkeys(position.entry for position in self._visible()))
        if self._selected is not None and self._selected in visible:
            return self._selected
        choices = [index for index in visible if self._entries[index].open] or visible or [0]
        is_above = self._selected is not None and self._selected < choices[0]
        return choices[0 if is_above else -1]

    @property
    def selected_text(self) -> str:
        if not self._entries:
            return ""
        if (entry := self._entries[self.selected]).source is not None:
            return entry.source
        return "\n".join(part.text for part in self._open_parts(self.selected)).strip("\n")

    def scroll(self, rows: int) -> None:
        if visible := self._visible():
            *_, top = islice(self._walk(visible[0], 1 if rows > 0 else -1), abs(rows) + 1)
            self._move_to(top)

    def go_to_start(self) -> None:
        self._selected = 0
        self._move_to(_START)

    def go_to_end(self) -> None:
        self._top = self._selected = None

    def go_to_prompt(self, step: int) -> None:
        for index in self._indexes(self.selected + step, step):
            if self._entries[index].starts_turn:
                self._selected = index
                self._move_to(Position(index, 0, 0))
                return

    def select(self, step: int) -> None:
        if 0 <= (index := self.selected + step) < len(self._entries):
            self._selected = index
            self._reveal(Position(index, 0, 1))

    def toggle(self) -> None:
        """Open or fold the selected entry. Its first row stays where it is, if that is in view."""
        if visible := self._visible():
            self._selected = index = self.selected
            self._toggled ^= {index}
            self._move_to(min(visible[0], Position(index, 0, 0)))

    def toggle_all(self) -> None:
        self._selected = self.selected
        self._is_all_open, self._toggled = not self._is_all_open, set()
        self._match = None
        self._move_to(Position(self._selected, 0, 0))

    def set_query(self, query: str) -> None:
        """Set what `find` looks for. Case is ignored unless the query has a capital letter."""
        flags = re.IGNORECASE if query == query.lower() else 0
        self._pattern = re.compile(re.escape(query), flags) if query else None
        self._match = None

    async def find(self, step: int) -> str:
        """Go to the next match, also in folded text, and return a message for the user.

        A `step` of -1 searches towards older entries. The search wraps around at the ends.
        """
        if not self._pattern or not (visible := self._visible()):
            return "Press / to search" * (not self._pattern)
        last = visible[-1]
        start = last._replace(row=last.row + 1) if step < 0 else visible[0]
        start = self._match if self._match and self._match in visible else start
        pacer, count = Pacer(), len(self._entries)
        for distance in range(count + 1):
            index = (start.entry + distance * step) % count
            for found in self._matches(index, step, start if distance == 0 else None):
                self._match, self._selected = found, index
                self._reveal(found)
                has_wrapped = index != start.entry + distance * step
                return f"Continued from the {'start' if step > 0 else 'end'}" * has_wrapped
            await pacer.pause()
        return "No match"

    def _matches(self, index: int, step: int, after: Position | None) -> Iterator[Position]:
        """Yield the rows of an entry that match. It is opened if it has any."""
        pattern, parts = self._pattern, self._open_parts(index)
        assert pattern
        for number in range(len(parts))[::step]:
            is_passed = after and self._is_open(index) and (number - after.part) * step < 0
            if is_passed or not pattern.search(parts[number].text):
                continue
            if not self._is_open(index):
                after = None  # It was a position in the folded entry.
                self._top = min(self._visible()[0], Position(index, 0, 0))
                self._toggled ^= {index}
            rows = self._rows(index, number)
            hits = [at for at, row in enumerate(rows) if pattern.search(row.plain)]
            if not hits:  # The match is split over two rows, or is in markup that is not drawn.
                word = re.compile(pattern.pattern.split("\\ ")[0], pattern.flags)
                hits = [at for at, row in enumerate(rows) if word.search(row.plain)][:1] or [0]
            for found in (Position(index, number, row) for row in hits[::step]):
                if after is None or (found > after if step > 0 else found < after):
                    yield found

    def _reveal(self, position: Position) -> None:
        """Scroll, if needed, so that a row is a third of the way down the screen."""
        if position not in self._visible()[: max(self.height - 2, 1)]:
            above = list(islice(self._walk(position, -1), self.height // 3 + 1))
            self._move_to(above[-1] if above else _START)

    def _move_to(self, top: Position) -> None:
        has_more = len(list(islice(self._walk(top, 1), self.height + 1))) > self.height
        self._top = top if has_more else None

    def _visible(self) -> list[Position]:
        if self._top:
            return list(islice(self._walk(self._top, 1), self.height))
        end = Position(len(self._entries), 0, 0)
        return list(islice(self._walk(end, -1), self.height))[::-1]

    def _walk(self, start: Position, step: int) -> Iterator[Position]:
        """Yield the positions from `start` on, downwards or upwards. `start` need not exist."""
        for index in self._indexes(min(start.entry, len(self._entries) - 1), step):
            for part in range(len(self._parts(index)))[::step]:
                if index == start.entry and (part - start.part) * step < 0:
                    continue
                for row in range(len(self._rows(index, part)))[::step]:
                    position = Position(index, part, row)
                    if position >= start if step > 0 else position <= start:
                        yield position

    def _indexes(self, start: int, step: int) -> range:
        return (
            range(start, len(self._entries) if step > 0 else -1, step) if start >= 0 else range(0)
        )

    def _is_open(self, index: int) -> bool:
        return not self._entries[index].open or self._is_all_open != (index in self._toggled)

    def _open_parts(self, index: int) -> list[Entry]:
        if index not in self._opened:
            entry = self._entries[index]
            self._opened[index] = entry.open() if entry.open else [entry]
        return self._opened[index]

    def _parts(self, index: int) -> list[Entry]:
        return self._open_parts(index) if self._is_open(index) else [self._entries[index]]

    def _is_gap(self, position: Position) -> bool:
        return position.part == position.row == 0

    def _row(self, position: Position) -> Text:
        return self._rows(position.entry, position.part)[position.row]

    def _rows(self, index: int, number: int) -> list[Text]:
        """Return the rows of a part. An entry's first part begins with a blank row."""
        part, width = self._parts(index)[number], self.width - 1
        if part not in self._drawn or self._drawn[part][0] is not part.source:
            rows = [Text()] * (number == 0)
            for row in part.draw(width):
                if part.open and row.plain.endswith(f" {FOLD_HINT}"):  # Here, another key opens it.
                    row = row[: -len(FOLD_HINT)] + Text("(Enter)", "dim")
                # Code is drawn unwrapped, for the terminal to wrap.
                rows += wrapped(row, width, "", "    ") if row.cell_len > width else [row]
            self._drawn[part] = part.source, rows
        return self._drawn[part][1]
