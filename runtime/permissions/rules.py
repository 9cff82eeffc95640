"""Parses and matches rules such as `run(git commit *)` and `edit(src/**)`."""

import glob
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from refold.events.errors import UsageError
from refold.events.lazy_regex import lazy_regex
from refold.runtime.config.settings import Settings
from refold.runtime.permissions.programs import part_only_reads
from refold.sandbox.files.globs import matched_length
from refold.sandbox.shell.analysis import Part, Script
from refold.sandbox.shell.parser import UNKNOWN

READING = "run(@read-only)"  # Allows the well-known programs that only read, such as cat and rg.

_FORM = lazy_regex(r"(run|network|edit|read|tool|text)\((.*)\)", re.DOTALL)
_FORMS = "Write run(git push *), network(npm install *), edit(src/**), read(.env) or tool(NAME)"
_OPERATOR = lazy_regex(r"""[;&|<>(){}`'"]""")
_SHORT_OPTIONS = lazy_regex(r"-[a-zA-Z]+")
_SUBCOMMANDS = lazy_regex(
    r"git|gh|npm|pnpm|yarn|bun|npx|cargo|go|uv|uvx|pip3?|poetry|make|docker|kubectl|bundle|dotnet"
)
# These programs can do anything, so "always" is only offered for their exact arguments.
_OPEN_ENDED = lazy_regex(
    r"python[\d.]*|node|ruby|perl|php|\w*sh|source|\.|sudo|doas|env|xargs|find|awk|sed|curl|wget"
    r"|ssh|scp|rsync|rm|mv|cp|dd|shred|truncate|chmod|chown|\w*kill\w*"
)


class Rule(Struct, frozen=True):
    text: str
    kind: str
    words: tuple[str, ...]  # The patterns for a command's words, or for one path or name.


def parse_rule(text: str) -> Rule:
    """Parse a rule, or raise ValueError with the reason."""
    form = _FORM.fullmatch(text)
    if not form or not form[2].strip() or "\0" in text:
        raise ValueError(_FORMS)
    kind, inside = form[1], form[2].strip()
    if kind == "text":
        return Rule(text, kind, (f"*{_spaced(inside)}*",))
    if kind not in ("run", "network"):
        return Rule(text, kind, (re.sub(r"(?<=.)/(\*\*)?$", "", inside),))
    quoted = re.search(r"""['"\\]""", inside)
    if re.search(r"[;&|<>]|:\*$", re.sub(r"""'[^']*'|"[^"]*"|\\.""", "", inside)):
        raise ValueError("A rule names one program and its arguments, as in run(git push *)")
    return Rule(text, kind, tuple(shlex.split(inside) if quoted else inside.split()))


class RuleSet:
    """A set of rules, indexed by kind and program so that many are as quick as a few."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules: dict[str, dict[str, list[Rule]]] = {}
        for rule in rules:
            is_named = rule.kind in ("run", "network") and not glob.has_magic(rule.words[0])
            program = rule.words[0].rpartition("/")[2] if is_named else ""
            self._rules.setdefault(rule.kind, {}).setdefault(program, []).append(rule)

    def has(self, *kinds: str) -> bool:
        return any(kind in self._rules for kind in kinds)

    def every(self, kind: str) -> Iterator[Rule]:
        return (rule for rules in self._rules.get(kind, {}).values() for rule in rules)

    def covering(self, kind: str, part: Part) -> Rule | None:
        """Return a rule that certainly matches this part. Allowing a command needs such a match."""
        found = self._first(kind, part.program, lambda rule: _is_surely(rule.words, part.words))
        if not found and part_only_reads(part):
            return self._first(kind, "@read-only", lambda rule: rule.text == READING)
        return found

    def touching(self, kind: str, script: Script) -> Rule | None:
        """Return a rule that may match some part of the script.

        That is enough to deny or to ask.
        """
        mentioned = script.mentioned
        suspects = [part.words for part in script.parts if not part.is_redirection]
        if not script.clear:
            suspects += [(word, UNKNOWN) for word in sorted(mentioned)]
        for words in suspects:
            program = words[0].rpartition("/")[2]
            for rule in self._about(kind, program):
                named = fnmatchcase(program, rule.words[0].rpartition("/")[2])
                if named and _may_be(rule.words[1:], words[1:], mentioned):
                    return rule
        return None

    def in_text(self, command: str) -> Rule | None:
        spaced = _spaced(command) if self.has("text") else ""
        return self._first("text", "", lambda rule: fnmatchcase(spaced, rule.words[0]))

    def for_path(self, path: Path, workspace: Path) -> Rule | None:
        return self._first("edit", "", lambda rule: holds(rule.words[0], path, workspace))

    def for_tool(self, name: str) -> Rule | None:
        return self._first("tool", "", lambda rule: fnmatchcase(name, rule.words[0]))

    def _first(self, kind: str, program: str, fits: Callable[[Rule], bool]) -> Rule | None:
        return next(filter(fits, self._about(kind, program)), None)

    def _about(self, kind: str, program: str) -> list[Rule]:
        rules = self._rules.get(kind, {})
        general = rules.get("", [])
        return rules.get(program, []) + general if program else general


def from_settings(settings: Settings, name: str) -> list[Rule]:
    """Parse the `allow`, `ask` or `deny` list of the settings.

    An invalid rule is an error, because skipping it could drop a denial.
    """
    rules = []
    for text in getattr(settings.values.rules, name):
        try:
            rule = parse_rule(text)
            rules.append(rule)
            if rule.kind == "read" and name == "ask":
                raise ValueError("The sandbox can deny reading, but cannot ask about it")
            if rule.kind == "text" and name == "allow":
                raise ValueError("A text rule can only deny or ask")
            if text == READING and name != "allow":
                raise ValueError("It can only allow")
        except ValueError as error:
            # After these characters, the TOML source may have escapes.
            spelled = re.split(r"""["'\\\n]""", text)[0]
            place = settings.place_of("rules", name, *filter(None, [spelled]))
            raise UsageError(f"{place}: {text[:200]!r} is not a valid rule. {error}") from None
    return rules


def suggested(kind: str, part: Part, *, exact: bool) -> str | None:
    """Return the rule that "always" saves for commands like this part.

    With `exact`, the rule matches only this part.
    """
    if kind == "run" and not exact and part_only_reads(part):
        return READING
    words, kept = part.words, 1
    if words[1:2] == ("-m",) or (_SUBCOMMANDS.fullmatch(part.program) and len(words) > 1):
        kept = 3 if words[1] in ("-m", "run", "exec") else 2
        exact |= words[:kept][-1].startswith("-")
    else:
        exact |= bool(_OPEN_ENDED.fullmatch(part.program)) or "=" in words[0]
    words = words if exact else words[:kept]
    if any(UNKNOWN in word for word in words) or sum(map(len, words)) > 200:
        return None
    return f"{kind}({shlex.join(map(glob.escape, words))}{'' if exact else ' *'})"


def _is_surely(patterns: Sequence[str], words: Sequence[str]) -> bool:
    if patterns[-1] == "*":
        patterns, words = patterns[:-1], words[: len(patterns) - 1]
    return len(patterns) == len(words) and all(
        UNKNOWN not in word and fnmatchcase(word, pattern)
        for pattern, word in zip(patterns, words, strict=True)
    )


def _may_be(patterns: Sequence[str], words: Sequence[str], mentioned: frozenset[str]) -> bool:
    """Return whether the words may match the patterns.

    Options may come in any order and grouping, and extra ones may stand between the words.
    """
    is_open = patterns[-1:] == ("*",)
    patterns = patterns[:-1] if is_open else patterns
    if any(UNKNOWN in word for word in words):
        return all(any(fnmatchcase(word, each) for word in mentioned) for each in patterns)
    letters = {letter for word in words if _SHORT_OPTIONS.fullmatch(word) for letter in word}
    for option in (pattern for pattern in patterns if pattern.startswith("-")):
        grouped = _SHORT_OPTIONS.fullmatch(option) and letters.issuperset(option)
        if not (
            grouped or any(fnmatchcase(word.split("=")[0], option.split("=")[0]) for word in words)
        ):
            return False
    wanted = [pattern for pattern in patterns if not pattern.startswith("-")]
    for before, word in zip(("", *words), words, strict=False):
        if wanted and fnmatchcase(word, wanted[0]):
            del wanted[0]
        elif not (word.startswith("-") or before.startswith("-") or (is_open and not wanted)):
            return False
    return not wanted


def _spaced(command: str) -> str:
    """Put one space around each word and operator, so that `a|b` becomes `a | b`."""
    words = _OPERATOR.sub(r" \g<0> ", command).split()
    return f" {' '.join(words)} "


def holds(pattern: str, path: Path, workspace: Path) -> bool:
    """Return whether a path, or a folder above it, matches a pattern.

    A pattern without a slash, such as *.lock, matches at any depth.
    """
    if "/" not in pattern and glob.has_magic(pattern):
        pattern = f"**/{pattern}"
    whole = os.path.join(glob.escape(str(workspace)), os.path.expanduser(pattern))
    return bool(matched_length(Path(os.path.normpath(whole)).parts, path.parts))
