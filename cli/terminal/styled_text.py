"""Escapes, wraps and renders styled text for the terminal."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style, StyleType
from rich.text import Text

from refold.cli.output import STDOUT, is_terminal, one_line, plain, without_colours

ACCENT = "cyan"
CONSOLE = Console(color_system="standard", force_terminal=True, legacy_windows=False)

_WIDE = "\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef"
# Chinese has no spaces: a line may break after any character, but not before closing punctuation.
_WORD = re.compile(rf"(?:[{_WIDE}]|[^\s{_WIDE}]+)[，。、；：！？）》」』”]{{0,3}}\s*|\s+")


def safe(text: str, style: str = "") -> Text:
    """Escape text as one line. All text from models, tools, files and users must pass here."""
    return Text(plain(text).replace("\n", "\\n").expandtabs(4), style)


def label(text: str) -> str:
    """Shorten and escape text for a menu."""
    return plain(one_line(text, 300))


def lines_of(text: str, style: str = "") -> list[Text]:
    return [safe(line, style) for line in text.replace("\r\n", "\n").strip("\n").split("\n")]


def printed(output: str) -> list[str]:
    """Split a command's output into lines, without colours or overwritten progress bars."""
    lines = without_colours(output).rstrip().split("\n")
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines] if output.strip() else []


def wrapped(text: Text, width: int, first: Text | str = "  ", rest: Text | str = "") -> list[Text]:
    """Break between words. `first` goes before the first line, and `rest` before the others."""
    margin = cell_len(str(first))
    room, used, breaks = max(width - max(margin, cell_len(str(rest))) - 1, 4), 0, []
    for word in _WORD.finditer(text.plain) if text.cell_len > room else ():
        cells = cell_len(word[0].rstrip())
        if used and used + cells > room:
            breaks.append(word.start())
            used = 0
        if cells <= room:
            used += cell_len(word[0])
            continue
        for offset, character in enumerate(word[0], word.start()):
            if (used := used + cell_len(character)) > room and not character.isspace():
                breaks.append(offset)
                used = cell_len(character)
    rows = list(text.divide(breaks)) if breaks else [text]
    for row in rows:
        row.rstrip()
    margins = [first, *[rest or " " * margin] * (len(rows) - 1)]
    return [Text.assemble(*pair) for pair in zip(margins, rows, strict=True)]


def paragraphs(text: str, width: int, style: str = "", first: Text | str = "  ") -> list[Text]:
    rows: list[Text] = []
    for line in lines_of(text, style):
        rows += wrapped(line, width, " " * cell_len(str(first)) if rows else first)
    return rows


def cropped(text: Text, width: int) -> Text:
    text.truncate(max(width - 1, 1), overflow="ellipsis")
    return text


def tinted(rows: list[Text], tint: str, width: int) -> list[Text]:
    """Give rows a background that reaches the right edge. An empty `tint` changes nothing."""
    for row in rows if tint and _has_colour() else ():
        row.pad_right(width - 1 - row.cell_len)
        row.style = tint
    return rows


def painted(lines: Iterable[Text]) -> list[str]:
    if not _has_colour():
        return [line.plain.rstrip() for line in lines]
    return [_painted(line) for line in lines]


def _painted(line: Text) -> str:
    """Add the escape sequences. This is several times faster than rich's own rendering."""
    text, spans = line.plain, line.spans
    cuts = sorted({0, len(text), *(min(at, len(text)) for span in spans for at in span[:2])})
    stacks: list[tuple[StyleType, ...]] = [(line.style,)] * (len(cuts) - 1)
    for start, end, style in spans:
        for index in range(bisect_left(cuts, start), min(bisect_left(cuts, end), len(stacks))):
            stacks[index] += (style,)
    pieces = zip(stacks, cuts, cuts[1:], strict=False)
    return "".join([_template(stack).format(text[start:end]) for stack, start, end in pieces])


@lru_cache(maxsize=1024)
def _template(stack: tuple[StyleType, ...]) -> str:
    style = Style.combine(CONSOLE.get_style(each or "none") for each in stack)
    return style.render("{}", color_system=ColorSystem.TRUECOLOR)


@lru_cache
def _has_colour() -> bool:
    is_capable = is_terminal(STDOUT) and os.environ.get("TERM", "unknown") != "unknown"
    return is_capable and not os.environ.get("NO_COLOR")
