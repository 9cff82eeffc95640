"""Parse bash with tree-sitter, at a bounded cost."""

import re
import time
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

MAX_SCRIPT_CHARS = 2**20
_MOST_PIPES = 20_000  # The grammar allocates 3 kB for each, all at the end of the parse.
_PARSE_CPU_S = 0.5
_PIECE_BYTES = 1024
WORD_GROUPS = ("command_name", "concatenation", "variable_assignment")  # Nodes that join pieces.
UNKNOWN = "\0"  # Marks what is only known at run time. No real word can contain it.


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def parse(script: str) -> "Node":
    """Return the syntax tree. A script that is too costly to parse gives a syntax error."""
    source = script.encode(errors="replace")
    is_affordable = len(source) <= 4 * _PIECE_BYTES or (
        len(script) <= MAX_SCRIPT_CHARS
        and script.count("|") <= _MOST_PIPES
        and _parses_in_time(source)
    )
    return _parser().parse(source if is_affordable else b"(").root_node


def _parses_in_time(source: bytes) -> bool:
    """Try a parse with a deadline, because its cost can grow with the square of the size."""
    deadline = time.thread_time() + _PARSE_CPU_S

    def read(offset: int, _: object) -> bytes:
        return source[offset : offset + _PIECE_BYTES] if time.thread_time() < deadline else b""

    _parser().parse(read)
    return time.thread_time() < deadline


def text_of(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def unquoted(node: "Node") -> str | None:
    """Return the value of a bare or quoted piece of a word, or None if it has expansions."""
    text = text_of(node)
    match node.type:
        case "word" | "number" | "variable_name" | "=":
            return re.sub(r"\\(.)", r"\1", text)
        case "raw_string":
            return text[1:-1]
        case "string" if all(child.type == "string_content" for child in node.named_children):
            return re.sub(r'\\([$`"\\])|\\\n', r"\1", text[1:-1])
    return None
