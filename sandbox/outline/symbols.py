"""Extract the definitions and references from one file."""

import pkgutil
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from tree_sitter import Language, Node, Parser, Query, QueryCursor

from refold.sandbox.outline.languages import BY_SUFFIX, Grammar, suffix_of

_NAME_CHARS = 200
_DEEPEST = 200  # Deeper in the syntax tree, a query's cost grows faster than the file.
_NAME = re.compile(r"[\w$#~-]+")
_TYPE_ARGUMENTS = re.compile(r"(?<=\w)\s*[<\[(].*?(?=::|$)", re.DOTALL)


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
    encoded = [f"{line}\n".encode() for line in lines]
    source, starts = b"".join(encoded), [0, *accumulate(map(len, encoded))]

    def names(node: Node) -> list[str]:
        """Split a qualified name: `a::B<T>::c` gives a, B and c."""
        text = source[node.start_byte : node.end_byte][:_NAME_CHARS].decode(errors="replace")
        return _NAME.findall(text if text.isidentifier() else _TYPE_ARGUMENTS.sub("", text))

    symbols = []
    around: list[tuple[int, str]] = []  # The end and full name of each enclosing definition.
    for kind, node, captured in _matches(grammar, source):
        *path_to, name = names(captured.get("name", [node])[0]) or [""]
        while around and around[-1][0] <= node.start_byte:
            around.pop()
        within = around[-1][1] if around else ""
        if "owner" in captured:
            within = "".join(names(captured["owner"][0])[-1:])
        if "name" in captured:
            within = _dotted(within, *path_to)
            around.append((node.end_byte, _dotted(within, name)))
        if name and kind != "scope":
            first, last = node.start_byte, node.end_byte - 1
            symbols.append(
                Symbol(kind, name, within, bisect_right(starts, first), bisect_right(starts, last))
            )
    return list(dict.fromkeys(symbols))


def _matches(grammar: Grammar, source: bytes) -> list[tuple[str, Node, dict[str, list[Node]]]]:
    language, query = _compiled(grammar)
    cursor = QueryCursor(query)
    cursor.set_max_start_depth(_DEEPEST)
    found = [
        (kind, nodes[0], captured)
        for _, captured in cursor.matches(Parser(language).parse(source).root_node)
        for kind, nodes in captured.items()
        if kind not in ("name", "owner")
    ]
    return sorted(found, key=lambda match: (match[1].start_byte, -match[1].end_byte))


@cache
def _compiled(grammar: Grammar) -> tuple[Language, Query]:
    language = Language(pkgutil.resolve_name(grammar.loader)())
    return language, Query(language, grammar.query)


def _dotted(*names: str) -> str:
    return ".".join(filter(None, names))[-_NAME_CHARS:]
