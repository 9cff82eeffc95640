"""Work out what a shell command would run and write, without running it."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from refold.events.lazy_regex import lazy_regex
from refold.sandbox.shell.parser import (
    MAX_SCRIPT_CHARS,
    UNKNOWN,
    WORD_GROUPS,
    parse,
    text_of,
    unquoted,
)

if TYPE_CHECKING:
    from tree_sitter import Node

REPLACE, APPEND = ">", ">>"
_MAX_PARTS = 5000
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "ash"})
# Programs that only run the rest of their arguments, each with its options that take a value.
_WRAPPERS = {
    "builtin": "",
    "command": "",
    "coproc": "",
    "env": "-u --unset",
    "exec": "-a",
    "nice": "-n --adjustment",
    "nohup": "",
    "setsid": "",
    "stdbuf": "-i -o -e",
    "time": "-f --format",
    "timeout": "-s -k --signal --kill-after",
    "xargs": "-I -n -P -L -d -E -s -a",
}
# With one of these options, a wrapper does something other than just run its arguments.
_CHANGES_BEHAVIOUR = lazy_regex(r"env (-\w*[SC]|--(spl|ch))|command -\w*[vV]|time (-o|--o)")
# Programs that do something of their own, and then run a command that starts at some later word.
_LAUNCHERS = lazy_regex(
    r"(sudo|doas|su|busybox|chroot|flock|ionice|taskset|strace|watch|parallel|script|npx|uvx) .*"
    r"|(uv|poetry|pipenv|pdm|hatch|conda) run|(npm|pnpm|yarn|bundle) exec",
    re.DOTALL,
)
# Variables that choose which code a program runs.
_CODE_VARIABLES = lazy_regex(
    r"\w*(PATH|PAGER|EDITOR|OPTIONS|OPTS?|FLAGS|SHELL|HOME|COMMAND|WRAPPER)"
    r"|(LD|DYLD|GIT|BASH|PERL|XDG|npm_config)_?\w*|ENV|IFS|PS4|CC|CXX|LESSOPEN"
)
# The grammar and bash disagree about a word that is continued on the next line, and about escapes
# between backquotes.
_MISREAD = lazy_regex(r"\S\\\n\S|\\`")
_PLACES = {"TMPDIR": "/tmp", "PWD": ".", "HOME": "~"}


class Part(Struct, frozen=True):
    """A program with its arguments, or a redirection (REPLACE or APPEND) with its file.

    UNKNOWN takes the place of any piece of a word that is only known at run time.
    """

    words: tuple[str, ...]
    folder: str = "."  # The folder that earlier `cd` commands led to.
    guessed: bool = False  # Whether this is only a guess at what a launcher such as sudo runs.

    @property
    def program(self) -> str:
        return self.words[0].rpartition("/")[2]

    @property
    def is_redirection(self) -> bool:
        return self.words[0] in (REPLACE, APPEND)


class Script(Struct, frozen=True):
    parts: tuple[Part, ...]
    clear: bool  # False if the script may run more than `parts`.
    mentioned: frozenset[str]  # Every word in the script. An unknown word may be any of them.


@lru_cache(maxsize=8)
def read_script(text: str) -> Script:
    reader = _Reader()
    try:
        reader.script(text)
    except (RecursionError, _TooLong):
        reader.clear = False
    spellings = (text, re.sub(r"""\\\n|[\\'"]""", "", text))
    words = {word for each in spellings for word in re.split(r"""[\s;&|()<>{}`=,'"]+""", each)}
    return Script(tuple(reader.parts), reader.clear, frozenset(words - {""}))


class _TooLong(Exception):
    pass


class _Reader:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.clear = True
        self._folder = "."
        self._places = dict(_PLACES)
        self._chars = 0

    def script(self, text: str) -> None:
        self._chars += len(text)
        if self._chars > MAX_SCRIPT_CHARS:
            raise _TooLong
        root = parse(text)
        self.clear &= not (root.has_error or UNKNOWN in text or _MISREAD.search(text))
        self._subshell(root)

    def _subshell(self, node: "Node") -> None:
        """Visit code that runs in its own shell, where `cd` has no lasting effect."""
        folder = self._folder
        for child in node.children:
            self._visit(child)
        self._folder = folder

    def _visit(self, node: "Node", more: Sequence["Node"] = ()) -> None:
        """Visit a node. `more` are its last command's words that were parsed as a redirect."""
        match node.type:
            case "command":
                self._command([*node.children, *more])
            case "redirected_statement":
                self._redirected(node)
            case "list" | "pipeline" if more:
                for child in node.children[:-1]:
                    self._visit(child)
                self._visit(node.children[-1], more)
            case "file_redirect":
                self._redirect(node)
            case "variable_assignment":
                self._assign(self._word(node), temporary="$(mktemp" in text_of(node))
            case "subshell" | "command_substitution" | "process_substitution":
                self._subshell(node)
            case "heredoc_redirect":
                self._heredoc(node)
            case "word" | "regex" | "extglob_pattern":
                self.clear &= not re.search(r"[`\n]|\$\(", text_of(node))  # The grammar missed it.
            case _:
                for child in node.children:
                    self._visit(child)

    def _redirected(self, node: "Node") -> None:
        # The grammar takes the `push` of `git >out push` for a second file.
        more = [w for c in node.children for w in c.children_by_field_name("destination")[1:]]
        self._visit(node.children[0], more)
        for child in node.children[1:]:
            self._visit(child)

    def _redirect(self, node: "Node") -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        for target in map(self._word, node.children_by_field_name("destination")[:1]):
            is_file = not re.fullmatch(r"/dev/(null|std(out|err)|fd/\d)", target)
            if ">" in operator and is_file and not (operator == ">&" and target.isdigit()):
                self._add([APPEND if ">>" in operator else REPLACE, target])

    def _heredoc(self, node: "Node") -> None:
        quoted = any(c.type == "heredoc_start" and text_of(c)[0] in "'\"\\" for c in node.children)
        for child in node.children:
            if child.type != "heredoc_body":
                self._visit(child)
            elif not quoted and re.search(r"`|\$\(", text_of(child)):
                self.clear = False

    def _command(self, nodes: Sequence["Node"]) -> None:
        words = []
        for node in nodes:
            if node.type.endswith("_redirect") or node.type in ("variable_assignment", "subshell"):
                self._visit(node)
            else:
                words.append(self._word(node))
        self._run(words)

    def _run(self, words: Sequence[str]) -> None:
        if not words:
            return
        name, rest = words[0], words[1:]
        program = re.sub(r"^(/usr)?/bin/", "", name)
        if re.search(r"[\0*?]|\[.*\]", name):
            self.clear = False
            self._add(words)
        elif re.match(r"\w+=", name):
            self._assign(name)
            self._run(rest)
        elif name in ("cd", "pushd"):
            places = [word for word in rest if not word.startswith("-")] or ["~"]
            self._folder = os.path.join("" if places[0][:1] == "~" else self._folder, places[0])
        elif program in _WRAPPERS and (inner := _wrapped(program, rest)):
            self._run(inner)
        elif program in _SHELLS and (script := _given_script(rest)) is not None:
            self.script(script)
        elif name == "eval":
            self.script(" ".join(rest))
        else:
            self._add(words)
            self._launched(self.parts[-1])

    def _launched(self, part: Part) -> None:
        """Add the commands that a program such as `find` or `sudo` runs in turn."""
        program, rest = part.program, part.words[1:]
        if program == "find":
            for start, word in enumerate(rest, 1):
                if word in ("-exec", "-execdir", "-ok", "-okdir"):
                    self._run(list(takewhile(lambda word: word not in (";", "+"), rest[start:])))
        elif program == "trap" and rest:
            self.script(rest[0])
        elif program in (*_SHELLS, "source", "."):
            # Unless it names a file, its script comes from a pipe or a here-document.
            files = [word for word in rest if not word.startswith(("-", "/dev/", UNKNOWN))]
            self.clear &= bool(files) and not any(re.fullmatch(r"-\w*[sc]\w*", w) for w in rest)
        elif program in _WRAPPERS or _LAUNCHERS.fullmatch(" ".join((program, *rest[:1]))):
            self._guess(rest)

    def _guess(self, words: Sequence[str]) -> None:
        """Add each command that could start at one of a launcher's first arguments."""
        for start, word in enumerate(words[:12]):
            if not word.startswith("-"):
                first, clear, folder = len(self.parts), self.clear, self._folder
                if " " in word:
                    self.script(word)
                else:
                    self._add(words[start:])
                self.parts[first:] = [replace(part, guessed=True) for part in self.parts[first:]]
                self.clear, self._folder = clear, folder

    def _assign(self, assignment: str, *, temporary: bool = False) -> None:
        name = re.split(r"\W", assignment)[0]
        self._places.pop(name, None)
        if temporary:
            self._places[name] = f"/tmp/{name}"
        if _CODE_VARIABLES.fullmatch(name):
            self._add([assignment])

    def _add(self, words: Sequence[str]) -> None:
        if len(self.parts) >= _MAX_PARTS:
            raise _TooLong
        self.parts.append(Part(tuple(words), self._folder))

    def _word(self, node: "Node") -> str:
        """Return a word's value without expanding patterns, and visit the commands in it."""
        if (plain := unquoted(node)) is not None:
            if node.type not in ("string", "raw_string"):
                self._visit(node)  # It may contain a command that the grammar missed.
            return plain
        text = text_of(node)
        match node.type:
            case "string":
                return "".join(map(self._word, node.named_children))
            case "string_content" | "+=" | "$":
                return text
            case kind if kind in WORD_GROUPS:
                word = "".join(map(self._word, node.children))
                # Braces, as in {a,b}, make several words of it.
                return UNKNOWN if re.search(r"\{[^{}'\"]*,", text) and text == word else word
            case "simple_expansion" | "expansion" if text.strip("${}") in self._places:
                return self._places[text.strip("${}")]
        self._visit(node)
        return UNKNOWN


def _wrapped(program: str, words: Sequence[str]) -> Sequence[str]:
    """Return the command that a wrapper runs, or nothing if that is missing or uncertain."""
    valued, start = _WRAPPERS[program].split(), 0
    while start < len(words) and (option := words[start]).startswith("-"):
        if _CHANGES_BEHAVIOUR.match(f"{program} {option}"):
            return ()
        start += 2 if option in valued else 1
    if program == "timeout":
        start += 1  # Its duration.
    inner = words[start:]
    return [*inner, UNKNOWN] if inner and program == "xargs" else inner


def _given_script(words: Sequence[str]) -> str | None:
    """Return the script of a shell's `-c SCRIPT`, if it has one."""
    has_script = False
    for before, word in zip(("", *words), words, strict=False):
        if word.startswith("--") and word not in ("--", "--login", "--norc", "--noprofile"):
            return None
        if word.startswith(("-", "+")):
            has_script |= bool(re.fullmatch(r"-\w*c\w*", word))
        elif not re.fullmatch(r"[-+]\w*[oO]", before):
            return word if has_script else None
    return None
