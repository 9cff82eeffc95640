"""Renders streamed Markdown one line at a time.

A line that is complete is drawn once, and can go into the scrollback at once. So the cost is
linear in the answer's length, even if all of it is one list or one block of code. A parser of whole
documents could not promise that, since a later line may change the meaning of an earlier one.
"""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

from rich.text import Text

from refold.cli.terminal.styled_text import ACCENT, CONSOLE, safe, wrapped

if TYPE_CHECKING:
    from pygments.lexer import Lexer

_LONGEST_LINE = 2000  # A longer one is drawn in pieces.
_MOST_HELD = 40  # Rows of a table that share their columns, and lines of code that are lexed again.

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
    def __init__(self) -> None:
        self._partial = ""
        self._code: _Code | None = None
        self._table: list[str] = []

    def feed(self, text: str, width: int) -> list[Text]:
        """Add text, and return the rows that it completes."""
        *whole, self._partial = (self._partial + text).split("\n")
        rows = [row for line in whole for row in self._line(line.removesuffix("\r"), width)]
        if len(self._partial) > _LONGEST_LINE:
            *pieces, self._partial = _pieces(self._partial)
            rows += [row for piece in pieces for row in self._line(piece, width)]
        return rows

    def preview(self, width: int) -> list[Text]:
        """Return the rows that are not complete yet."""
        line = safe(self._partial).plain
        if self._code:
            return wrapped(Text(line), width, "    ") if line.strip(" `~") else []
        rows = _table(self._table, width)
        return rows + _block(line, width) if line.strip() and line.lstrip()[0] not in "|`" else rows

    def finish(self, width: int) -> list[Text]:
        return (self.feed("\n", width) if self._partial else []) + self._end_table(width)

    def _line(self, line: str, width: int) -> list[Text]:
        if len(line) > _LONGEST_LINE:
            return [row for piece in _pieces(line) for row in self._line(piece, width)]
        line = safe(line).plain
        if self._code:
            if not self._code.is_closed_by(line):
                return [self._code.row(line)]
            self._code = None
            return []
        if line.lstrip().startswith("|"):
            self._table.append(line)
            return self._end_table(width) if len(self._table) >= _MOST_HELD else []
        rows = self._end_table(width)
        if fence := _FENCE.fullmatch(line):
            self._code = _Code(fence[2], fence[3])
            return rows
        return rows + _block(line, width)

    def _end_table(self, width: int) -> list[Text]:
        lines = self._table
        self._table = []
        return _table(lines, width)


def markdown(text: str, width: int) -> list[Text]:
    stream = MarkdownStream()
    return stream.feed(text.strip("\n"), width) + stream.finish(width)


def highlighted(code: str, language: str) -> list[Text]:
    block = _Code("", language)
    return [block.row(safe(line).plain, margin="") for line in code.strip("\n").split("\n")]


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
    for index in range(columns):
        head = cells[0][index] if has_head and index < len(cells[0]) else ""
        to_right = has_head and "".join(rows[1][index : index + 1]).strip().endswith("-:")
        table.add_column(head, justify="right" if to_right else "left", overflow="fold")
    for row in cells[2:] if has_head else cells:
        table.add_row(*row)
    drawn = CONSOLE.render_lines(table, CONSOLE.options.update(width=width - 3), pad=False)
    return [Text.assemble("  ", *((s.text, s.style or "") for s in line)) for line in drawn]


class _Code:
    """A fenced block. Its lines are never broken, so that they can be copied as they are."""

    def __init__(self, fence: str, language: str) -> None:
        self._fence = fence
        self._lexer = _lexer(language.lower())
        self._open: list[str] = []  # The lines of a string or a comment that has not ended.

    def is_closed_by(self, line: str) -> bool:
        return line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0])

    def row(self, line: str, margin: str = "    ") -> Text:
        if self._lexer is None or len(line) > _LONGEST_LINE // 4:
            return Text(margin + line)
        row, is_open = Text(margin), False
        start = len(before := "".join(self._open))
        position = 0
        for kind, token in self._lexer.get_tokens(f"{before}{line}\n"):
            style = _code_style(str(kind))
            row.append(token[max(start - position, 0) :].removesuffix("\n"), style)
            position += len(token)
            is_open = str(kind).startswith(("Token.Literal.String", "Token.Comment.Multiline"))
        self._open = [*self._open, f"{line}\n"] if is_open and len(self._open) < _MOST_HELD else []
        return row if row.plain == margin + line else Text(margin + line)


# Only the terminal's own colours, which suit its background, light or dark.
_CODE_STYLES = {
    "Comment": "dim",
    "Keyword": "magenta",
    "Operator.Word": "magenta",
    "Literal.String": "green",
    "Literal.Number": "yellow",
    "Name.Function": "blue",
    "Name.Class": "blue",
    "Name.Tag": "blue",
    "Name.Builtin": "cyan",
    "Name.Decorator": "cyan",
    "Generic.Inserted": "green",
    "Generic.Deleted": "red",
    "Generic.Subheading": "cyan",
    "Generic.Heading": "bold",
}


@lru_cache(maxsize=256)
def _code_style(kind: str) -> str:
    return next((s for name, s in _CODE_STYLES.items() if kind.startswith(f"Token.{name}")), "")


@lru_cache(maxsize=32)
def _lexer(language: str) -> "Lexer | None":
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None
