"""Recognise a shell command that only calls `apply_patch`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from refold.events.lazy_regex import lazy_regex
from refold.sandbox.shell.parser import WORD_GROUPS, parse, text_of, unquoted

if TYPE_CHECKING:
    from tree_sitter import Node

PATCH_COMMANDS = ("apply_patch", "applypatch")
PATCH_ALONE = (
    "apply_patch is not a program, so it cannot be part of a larger script. Call the apply_patch "
    "tool on its own, then run the other commands."
)

_SEQUENCES = ("program", "list", "pipeline", "redirected_statement")
_SEPARATORS = ("&&", "||", ";", "|", "comment")
_HEREDOC = lazy_regex(r"""(?<!<)<<(-?)[ \t]*('[^'\n]+'|"[^"\n]+"|[^\s'"|&;<>]+)(.*)\n?""")


class ShellPatch(Struct, frozen=True):
    text: str
    folder: str | None = None  # From a leading `cd DIR &&`.


def patch_in(command: str) -> ShellPatch | None:
    """Return the patch, if the command does nothing but pass one to `apply_patch`."""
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
    """Return whether the command runs `apply_patch` anywhere. A mention does not count."""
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


def _cut_heredoc(command: str) -> tuple[str, str | None]:
    """Split off a here-document that ends the command.

    The grammar would look for expansions in the body, and trims its first line. A patch is
    meant literally, whichever way its delimiter is quoted.
    """
    opening = _HEREDOC.search(command)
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
    """Yield each simple command as a list of words, and the operators between them."""
    if node.type == "command":
        yield [_word(child) for child in node.children]
    elif node.type in _SEQUENCES:
        for child in node.children:
            yield from _flatten(child)
    elif node.type not in _SEPARATORS:
        raise _NotPlain
    elif node.type != "comment":
        yield node.type


def _word(node: "Node") -> str:
    """Return a word's value, without expanding patterns."""
    if node.type in WORD_GROUPS:
        return "".join(map(_word, node.children))
    if (text := unquoted(node)) is None:
        raise _NotPlain
    return text
