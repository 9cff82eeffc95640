"""Recognises a patch in shell text. What it cannot follow is not one."""

import re
import time
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

PATCH_COMMANDS = ("apply_patch", "applypatch")
PATCH_ALONE = (
    "apply_patch is not a program, so it cannot be part of a larger script. Call the apply_patch "
    "tool on its own, then run the other commands."
)

SEQUENCES = ("program", "list", "pipeline", "redirected_statement")
SEPARATORS = ("&&", "||", ";", "|", "comment")
HEREDOC = re.compile(r"""(?<!<)<<(-?)[ \t]*('[^'\n]+'|"[^"\n]+"|[^\s'"|&;<>]+)(.*)\n?""")
MAX_SCRIPT_CHARS = 2**20
_MOST_PIPES = 20_000  # The grammar takes 3 kB for each, all at once at the end.
_PARSE_CPU_S = 0.5
_PIECE_BYTES = 1024
UNKNOWN = "\0"  # Stands for what is only known at run time. No real word can hold it.


class ShellPatch(Struct, frozen=True):
    text: str
    folder: str | None = None  # From a leading `cd DIR &&`.


def patch_in(command: str) -> ShellPatch | None:
    """The patch, if the command does nothing but hand one to apply_patch."""
    if not any(name in command for name in PATCH_COMMANDS):
        return None
    script, body = _cut_heredoc(command.strip())
    root = parse(script)
    if root.has_error:
        return None
    try:
        words = list(_flatten(root))
    except (_NotPlain, RecursionError):
        return None
    folder: str | None = None
    if words and words[0][:-1] == ["cd"]:
        folder = words.pop(0)[-1]
        if words and words[0] in ("&&", ";"):
            del words[0]
    match words:
        case [[name]] | [["cat"], "|", [name]] if name in PATCH_COMMANDS and body is not None:
            return ShellPatch(body, folder)
        case [[name, text]] if name in PATCH_COMMANDS and body is None:
            return ShellPatch(text, folder)
    return None


def calls_apply_patch(command: str) -> bool:
    """Whether apply_patch is run anywhere in the command, rather than merely mentioned."""
    if not any(name in command for name in PATCH_COMMANDS):
        return False
    nodes = [parse(command)]
    for node in nodes:
        if node.type == "command_name" and text_of(node) in PATCH_COMMANDS:
            return True
        nodes += node.children
    return False


class _NotPlain(Exception):
    """The script does something that cannot be known by reading it."""


@cache
def _parser() -> "Parser":
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


def parse(script: str) -> "Node":
    """A script that would cost too much comes out as a syntax error, which nobody trusts."""
    source = script.encode(errors="replace")
    is_affordable = len(source) <= 4 * _PIECE_BYTES or (
        len(script) <= MAX_SCRIPT_CHARS
        and script.count("|") <= _MOST_PIPES
        and _parses_in_time(source)
    )
    return _parser().parse(source if is_affordable else b"(").root_node


def _parses_in_time(source: bytes) -> bool:
    """The grammar's cost can grow with the square of the text."""
    deadline = time.thread_time() + _PARSE_CPU_S

    def read(offset: int, _: object) -> bytes:
        return source[offset : offset + _PIECE_BYTES] if time.thread_time() < deadline else b""

    _parser().parse(read)
    return time.thread_time() < deadline


def text_of(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def _cut_heredoc(command: str) -> tuple[str, str | None]:
    """Split off a here-document that ends the command.

    The grammar would look for expansions in the body, and trims its first line. A patch is
    meant literally, whichever way its delimiter is quoted.
    """
    opening = HEREDOC.search(command)
    if opening is None or not opening[0].endswith("\n"):
        return command, None
    dash, quoted, rest_of_line = opening.groups()
    delimiter = quoted.strip("'\"\\")
    lines = command[opening.end() :].split("\n")
    if dash:
        lines = [line.lstrip("\t") for line in lines]
    *body, last = lines
    if last.strip() != delimiter or delimiter in body:
        return command, None
    script = command[: opening.start()] + rest_of_line.rstrip()
    return script, "".join(f"{line}\n" for line in body)


def _flatten(node: "Node") -> Iterator[list[str] | str]:
    """Each simple command as its words, and the operators between them."""
    if node.type == "command":
        yield [_word(child) for child in node.children]
    elif node.type in SEQUENCES:
        for child in node.children:
            yield from _flatten(child)
    elif node.type not in SEPARATORS:
        raise _NotPlain
    elif node.type != "comment":
        yield node.type


def _word(node: "Node") -> str:
    """What the shell makes of one word, short of expanding patterns."""
    text = text_of(node)
    match node.type:
        case "word" | "number" | "variable_name" | "=":
            return re.sub(r"\\(.)", r"\1", text)
        case "raw_string":
            return text[1:-1]
        case "command_name" | "concatenation" | "variable_assignment":
            return "".join(map(_word, node.children))
        case "string" if all(c.type == "string_content" for c in node.named_children):
            return re.sub(r'\\([$`"\\])|\\\n', r"\1", text[1:-1])
    raise _NotPlain
