"""Recognises plain git calls and patches in shell text. What it cannot follow is neither."""

import re
from collections.abc import Iterator, Sequence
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

GIT_WRITES = frozenset(
    {"add", "am", "apply", "branch", "checkout", "cherry-pick", "commit", "merge", "mv"}
    | {"rebase", "reset", "restore", "revert", "rm", "stash", "switch", "tag"}
)
GIT_READS = frozenset(
    {"blame", "describe", "diff", "log", "ls-files", "merge-base", "rev-list", "rev-parse"}
    | {"shortlog", "show", "show-ref", "status"}
)
# Arguments that run another program, or drop the last trace of a commit.
GIT_UNPLAIN = {
    "branch": re.compile(r"-[a-zA-Z]*[DMCf].*|--forc?e?"),
    "rebase": re.compile(r"-[a-z]*x.*|--ex.*", re.DOTALL),
    "stash": re.compile(r"clear"),
}
GIT_SETTING = re.compile(r"(user\.\w+|color\.\w+|commit\.gpgsign)=.*|core\.editor=(true|:)", re.I)
GIT_VARIABLE = re.compile(r"GIT_(AUTHOR|COMMITTER)_\w+=.*|(GIT_(SEQUENCE_)?)?EDITOR=(true|:)")
# These run nothing and write no file, so they may stand between git calls.
HARMLESS = frozenset({"cat", "cd", "echo", "grep", "head", "ls", "pwd", "tail", "true", "wc"})

SEQUENCES = ("program", "list", "pipeline", "redirected_statement")
SEPARATORS = ("&&", "||", ";", "|", "comment")
HEREDOC = re.compile(r"""(?<!<)<<(-?)[ \t]*('[^'\n]+'|"[^"\n]+"|[^\s'"|&;<>]+)(.*)\n""")
UNKNOWN = "\0"  # Stands for the output of a command substitution. No real word can hold it.


class ShellPatch(Struct, frozen=True):
    text: str
    folder: str | None = None  # From a leading `cd DIR &&`.


def is_plain_git_write(command: str) -> bool:
    """Whether the command changes a repository, and does so by everyday git calls alone."""
    if "git" not in command or not any(name in command for name in GIT_WRITES):
        return False
    root = parse(command)
    try:
        return not root.has_error and not GIT_WRITES.isdisjoint(list(_git_calls(root)))
    except (_NotPlain, RecursionError):
        return False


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
        case [[name, text]] if name in PATCH_COMMANDS and body is None and UNKNOWN not in text:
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
    return _parser().parse(script.encode(errors="replace")).root_node


def text_of(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")


def _cut_heredoc(command: str) -> tuple[str, str | None]:
    """Split off a here-document that ends the command.

    The grammar would look for expansions in the body, and trims its first line. A patch is
    meant literally, whichever way its delimiter is quoted.
    """
    opening = HEREDOC.search(command)
    if opening is None:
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


def _git_calls(node: "Node") -> Iterator[str]:
    """The git subcommands that run."""
    if node.type == "command":
        if subcommand := _git_subcommand([_word(child) for child in node.children]):
            yield subcommand
    elif node.type in SEQUENCES:
        for child in node.children:
            yield from _git_calls(child)
    elif node.type == "heredoc_redirect":
        quoted = any(c.type == "heredoc_start" and text_of(c)[0] in "'\"\\" for c in node.children)
        for child in node.named_children:
            if not child.type.startswith("heredoc_"):
                yield from _git_calls(child)  # The rest of the line that opens the document.
            elif not quoted and re.search(r"[$`]", text_of(child)):
                raise _NotPlain
    elif node.type == "file_redirect":
        if not re.fullmatch(r"[12&]?>>? ?/dev/null|[12]?>&[12]|< ?[\w./-]+", text_of(node)):
            raise _NotPlain
    elif node.type not in SEPARATORS:
        raise _NotPlain


def _git_subcommand(words: Sequence[str]) -> str | None:
    while words and GIT_VARIABLE.fullmatch(words[0]):
        words = words[1:]
    match words:
        case [name, *_] if name in HARMLESS:
            return None
        case ["git", "--no-pager", *rest] | ["git", "-C", _, *rest]:
            return _git_subcommand(["git", *rest])
        case ["git", "-c", setting, *rest] if GIT_SETTING.fullmatch(setting):
            return _git_subcommand(["git", *rest])
        case ["git", subcommand, *rest] if subcommand in GIT_WRITES | GIT_READS:
            unplain = GIT_UNPLAIN.get(subcommand)
            if not any(
                word.startswith("--output")
                or (unplain and (unplain.fullmatch(word) or UNKNOWN in word))
                for word in rest
            ):
                return subcommand
    raise _NotPlain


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
        case "string":
            expansions = [_word(c) for c in node.named_children if c.type != "string_content"]
            return UNKNOWN if expansions else re.sub(r'\\([$`"\\])|\\\n', r"\1", text[1:-1])
        case "command_substitution":  # The usual way to write a long commit message.
            if GIT_WRITES.isdisjoint([c for n in node.named_children for c in _git_calls(n)]):
                return UNKNOWN
    raise _NotPlain
