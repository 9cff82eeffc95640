"""Extract the definitions and references from one file."""

import pkgutil
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from io import BytesIO
from itertools import accumulate
from typing import NamedTuple

from tree_sitter import Language, Node, Parser, Query, QueryCursor

from refold.sandbox.outline.languages import BY_SUFFIX, Grammar, suffix_of

_NAME_CHARS = 200
_DEEPEST = 200  # Deeper in the syntax tree, a query's cost grows faster than the file.
_NAME = re.compile(r"[\w$#~-]+")
_TYPE_ARGUMENTS = re.compile(r"(?<=\w)\s*[<\[(].*?(?=::|$)", re.DOTALL)

# The start, the negated end and the index, by which matches sort; then the kind, name and owner.
_Match = tuple[int, int, int, str, list[Node] | None, list[Node] | None]


class Symbol(NamedTuple):
    kind: str  # "function" or "class" for a definition, "call" or "base" for a reference.
    name: str
    within: str  # The definitions around it, joined by dots.
    start: int  # Lines count from 1.
    end: int

    @property
    def full_name(self) -> str:
        return _dotted(self.within, self.name)


def symbols_in(path: str, lines: Sequence[str]) -> list[Symbol]:
    """Return a file's symbols in order. A syntax error loses only the symbols that it touches."""
    grammar = BY_SUFFIX.get(suffix_of(path))
    if not grammar:
        return []
    source = "\n".join((*lines, "")).encode()
    starts = [0, *accumulate(map(len, BytesIO(source)))]

    def names(start: int, stop: int) -> list[str]:
        """Split a qualified name: `a::B<T>::c` gives a, B and c."""
        text = source[start : min(stop, start + _NAME_CHARS)].decode(errors="replace")
        if not text.isidentifier():
            return _NAME.findall(_TYPE_ARGUMENTS.sub("", text))
        return [text] if text.isascii() else _NAME.findall(text)

    symbols = []
    around: list[tuple[int, str]] = []  # The end and full name of each enclosing definition.
    for start, negated_stop, _, kind, named, owner in _matches(grammar, source):
        stop = -negated_stop
        parts = (names(*named[0].byte_range) if named else names(start, stop)) or [""]
        name = parts.pop()
        while around and around[-1][0] <= start:
            around.pop()
        within = around[-1][1] if around else ""
        if owner:
            within = "".join(names(*owner[0].byte_range)[-1:])
        if named:
            within = _dotted(within, *parts)
            around.append((stop, _dotted(within, name)))
        if name and kind != "scope":
            first, last = bisect_right(starts, start), bisect_right(starts, stop - 1)
            symbols.append((kind, name, within, first, last))
    return list(map(Symbol._make, dict.fromkeys(symbols)))


def _matches(grammar: Grammar, source: bytes) -> list[_Match]:
    """Return the matches in the order of the source, each before those that are inside it."""
    parser, query = _compiled(grammar)
    cursor = QueryCursor(query)
    cursor.set_max_start_depth(_DEEPEST)
    found: list[_Match] = []
    for _, captured in cursor.matches(parser.parse(source).root_node):
        named, owner = captured.pop("name", None), captured.pop("owner", None)
        for kind, nodes in captured.items():
            start, stop = nodes[0].byte_range
            found.append((start, -stop, len(found), kind, named, owner))
    return sorted(found)


@cache
def _compiled(grammar: Grammar) -> tuple[Parser, Query]:
    language = Language(pkgutil.resolve_name(grammar.loader)())
    return Parser(language), Query(language, grammar.query)


def _dotted(*names: str) -> str:
    return ".".join(filter(None, names))[-_NAME_CHARS:]
