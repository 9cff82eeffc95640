"""Renders streamed Markdown one line at a time.

A line that is complete is drawn once, and can go into the scrollback at once. So the cost is
linear in the answer's length, even if all of it is one list or one block of code. A parser of whole
documents could not promise that, since a later line may change the meaning of an earlier one.
"""

import re
from collections.abc import Iterator

from rich.text import Text

from refold.cli.terminal.styled_text import ACCENT, CONSOLE, safe, wrapped
from refold.cli.terminal.syntax import Highlighter

_LONGEST_LINE = 2000  # A longer one is drawn in pieces.
_MOST_HELD = 40  # The rows of a table that share their column widths.
_CODE_MARGIN = "    "

_FENCE = re.compile(r"( *)(`{3,}|~{3,}) *([\w+#.-]*)[^`]*")
_HEADING = re.compile(r" {0,3}(#{1,6}) +(.*)")
_ITEM = re.compile(r"( *)(?:[-*+]|(\d{1,9}[.)])) +(.*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_QUOTE = re.compile(r" {0,3}> ?(.*)")
_DIVIDER = re.compile(r":?-+:?")
# Unlike CommonMark, this leaves __init__ alone, and lets bold end on Chinese punctuation.
_INLINE = re.compile(
    r"(?P<ticks>`{1,3})(?P<code>.{1,500}?)(?P=ticks)"
    r"|\\(?P<escaped>[*_`|~\[\]])"
    r"|\*\*\*(?P<both>[^\s*].{0,500}?)(?<!\s)\*\*\*"
    r"|(?<![A-Za-z0-9/(])\*\*(?P<bold>[^\s*/].{0,500}?)(?<![\s/])\*\*"
    r"|(?<![\w*/])(?P<mark>[*_])(?P<italic>[^\s*_.][^*_`]{0,500}?)(?<![\s/])(?P=mark)(?![\w*.]\w)"
    r"|~~(?P<strike>\S.{0,500}?)~~"
    r"|(?<![\w\]])!?\[(?P<label>[^\[\]]{1,300})\]\((?P<address>[^\s()]{1,500})\)"
)
_EMPHASES = {"both": "bold italic", "bold": "bold", "italic": "italic", "strike": "strike"}


class MarkdownStream:
    """Its rows never begin or end with a blank one. Outside code, they never have two in a row."""

    def __init__(self) -> None:
        self._partial = ""
        self._fence = ""  # That of the code block which is open.
        self._code = Highlighter("")
        self._table: list[str] = []
        self._has_begun = self._needs_blank = False

    def feed(self, text: str, width: int) -> list[Text]:
        """Add text, and return the rows that it completes."""
        *whole, self._partial = (self._partial + text).split("\n")
        rows = [row for line in whole for row in self._line(line.removesuffix("\r"), width)]
        if len(self._partial) > _LONGEST_LINE:
            *pieces, self._partial = _pieces(self._partial)
            rows += [row for piece in pieces for row in self._line(piece, width)]
        return self._spaced(rows)

    def preview(self, width: int) -> list[Text]:
        """Return the rows that are not complete yet, with the blank row that goes before them."""
        line = safe(self._partial).plain
        if self._fence:
            rows = wrapped(Text(line), width, _CODE_MARGIN) if line.strip(" `~") else []
        else:
            rows = _table(self._table, width)
            rows += _block(line, width) if line.strip() and line.lstrip()[0] not in "|`" else []
        return [Text(), *rows] if rows and (self._needs_blank or not self._has_begun) else rows

    def finish(self, width: int) -> list[Text]:
        rows = self.feed("\n", width) if self._partial else []
        return rows + self._spaced(self._end_table(width))

    def _spaced(self, rows: list[Text]) -> list[Text]:
        spaced = []
        for row in rows:
            if row.plain.strip() or row.plain.startswith(_CODE_MARGIN):
                spaced += [Text(), row] if self._needs_blank else [row]
                self._has_begun, self._needs_blank = True, False
            else:
                self._needs_blank = self._has_begun
        return spaced

    def _line(self, line: str, width: int) -> list[Text]:
        if len(line) > _LONGEST_LINE:
            return [row for piece in _pieces(line) for row in self._line(piece, width)]
        line = safe(line).plain
        if self._fence:
            if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
                self._fence = ""
                return []
            # A line of code is never broken, so that it can be selected and copied as it is.
            return [Text.assemble(_CODE_MARGIN, self._code.line(line))]
        if line.lstrip().startswith("|"):
            self._table.append(line)
            return self._end_table(width) if len(self._table) >= _MOST_HELD else []
        rows = self._end_table(width)
        if fence := _FENCE.fullmatch(line):
            self._fence, self._code = fence[2], Highlighter(fence[3])
            return rows
        return rows + _block(line, width)

    def _end_table(self, width: int) -> list[Text]:
        lines = self._table
        self._table = []
        return _table(lines, width)


def markdown(text: str, width: int, *, is_whole: bool = True) -> Iterator[Text]:
    """Draw a text. Unless it `is_whole`, leave out the rows that more text could still change."""
    stream = MarkdownStream()
    for line in text.splitlines(keepends=True):
        yield from stream.feed(line, width)
    if is_whole:
        yield from stream.finish(width)


def _pieces(line: str) -> list[str]:
    pieces, start = [], 0
    while len(line) - start > _LONGEST_LINE:
        limit = start + _LONGEST_LINE
        end = line.rfind(" ", limit - 200, limit) + 1 or limit
        pieces.append(line[start:end])
        start = end
    return [*pieces, line[start:]]


def _block(line: str, width: int) -> list[Text]:
    if heading := _HEADING.fullmatch(line):
        style = f"bold {ACCENT}" if len(heading[1]) <= 2 else "bold"
        return wrapped(_inline(heading[2], style), width)
    if _RULE.fullmatch(line):
        return [Text("  " + "─" * min(width - 4, 40), "dim")]
    if item := _ITEM.fullmatch(line):
        mark = Text(f"  {item[1][: width // 3]}{item[2] or '•'} ", "dim")
        return wrapped(_inline(item[3]), width, mark)
    if quote := _QUOTE.fullmatch(line):
        bar = Text("  │ ", "dim")
        return wrapped(_inline(quote[1], "italic"), width, bar, bar)
    indent = min(len(line) - len(line.lstrip()), width // 3)
    return wrapped(_inline(line.strip()), width, " " * (2 + indent))


def _inline(source: str, style: str = "") -> Text:
    text, start = Text(style=style), 0
    for found in _INLINE.finditer(source):
        text.append(source[start : found.start()])
        start = found.end()
        if found["code"]:
            text.append(found["code"], ACCENT)
        elif found["escaped"]:
            text.append(found["escaped"])
        elif found["label"]:  # The address is always shown: a label can mislead.
            text.append(_inline(found["label"], "underline"))
            if found["address"] != found["label"]:
                text.append(f" ({found['address']})", "dim")
        else:
            kind = next(kind for kind in _EMPHASES if found[kind])
            text.append(_inline(found[kind], _EMPHASES[kind]))
    return text.append(source[start:])


def _table(lines: list[str], width: int) -> list[Text]:
    if not lines:
        return []
    from rich.box import SIMPLE_HEAD
    from rich.table import Table

    rows = [re.split(r"(?<!\\)\|", line.strip()[1:].removesuffix("|")) for line in lines]
    columns = max(map(len, rows))
    if columns * 6 > width:
        return [row for line in lines for row in wrapped(_inline(line), width)]
    has_head = len(rows) > 1 and all(_DIVIDER.fullmatch(cell.strip()) for cell in rows[1])
    table = Table(
        box=SIMPLE_HEAD, show_header=has_head, show_edge=False, pad_edge=False, border_style="dim"
    )
    cells = [[_inline(cell.strip()) for cell in row] for row in rows]
    body = cells[:1] + cells[2:] if has_head else cells
    widest = (
        max(row[at].cell_len for row in body if row[at:]) for at in range(max(map(len, body)))
    )
    table.show_lines = sum(each + 3 for each in widest) > width  # Space out rows that wrap.
    for index in range(columns):
        head = cells[0][index] if has_head and index < len(cells[0]) else ""
        to_right = has_head and "".join(rows[1][index : index + 1]).strip().endswith("-:")
        table.add_column(head, justify="right" if to_right else "left", overflow="fold")
    for row in cells[2:] if has_head else cells:
        table.add_row(*row)
    drawn = CONSOLE.render_lines(table, CONSOLE.options.update(width=width - 3), pad=False)
    texts = [Text.assemble("  ", *((s.text, s.style or "") for s in line)) for line in drawn]
    for text in texts:
        text.rstrip()
    return texts
