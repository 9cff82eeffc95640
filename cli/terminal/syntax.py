"""Highlights source code one line at a time, in the terminal's own colours."""

import os
from functools import lru_cache
from typing import TYPE_CHECKING

from rich.text import Span, Text

from refold.cli.terminal.styled_text import safe

if TYPE_CHECKING:
    from pygments.lexer import Lexer

_LONGEST_LINE = 500  # A longer line is not highlighted.
_MOST_OPEN_LINES = 40
_STYLES = {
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


class Highlighter:
    """Highlights consecutive lines, and follows a string or a comment that spans several."""

    def __init__(self, language: str) -> None:
        self._language = language.lower()
        self._open: list[str] = []  # The lines of a string or a comment that has not ended.

    def line(self, text: str) -> Text:
        """Highlight the next line, which must already be escaped."""
        spans, is_open = _lexed(self._language, "".join(self._open), text)
        is_kept = is_open and len(self._open) < _MOST_OPEN_LINES
        self._open = [*self._open, f"{text}\n"] if is_kept else []
        return Text(text, spans=list(spans))


def highlighted(code: str, language: str) -> list[Text]:
    highlighter = Highlighter(language)
    return [highlighter.line(safe(line).plain) for line in code.strip("\n").split("\n")]


def language_of(path: str) -> str:
    """Return the language of a file, or an empty string if its name does not tell."""
    name, languages = os.path.basename(path), _languages()
    return languages.get(name) or languages.get(f"*{os.path.splitext(name)[1]}", "")


@lru_cache(maxsize=1)
def _languages() -> dict[str, str]:
    """Map file name patterns to languages. Pygments' own lookup scans every installed package."""
    from pygments.lexers import get_all_lexers

    languages = {"*.h": "c"}
    for _, aliases, patterns, _ in get_all_lexers(plugins=False):
        for pattern in patterns if aliases else ():
            if pattern not in languages or pattern[2:] in aliases:
                languages[pattern] = aliases[0]
    return languages


@lru_cache(maxsize=20_000)  # A redraw highlights the same lines again.
def _lexed(language: str, before: str, line: str) -> tuple[tuple[Span, ...], bool]:
    """Return the styles of a line, and whether it ends inside a string or a comment."""
    if len(line) > _LONGEST_LINE or (lexer := _lexer(language)) is None:
        return (), False
    spans, name, end = [], "", -len(before)
    for kind, token in lexer.get_tokens(f"{before}{line}\n"):
        start, end, name = max(end, 0), end + len(token), str(kind)
        if start < min(end, len(line)) and (style := _style(name)):
            spans.append(Span(start, min(end, len(line)), style))
    return tuple(spans), name.startswith(("Token.Literal.String", "Token.Comment.Multiline"))


@lru_cache(maxsize=256)
def _style(kind: str) -> str:
    return next((s for name, s in _STYLES.items() if kind.startswith(f"Token.{name}")), "")


@lru_cache(maxsize=32)
def _lexer(language: str) -> "Lexer | None":
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None
