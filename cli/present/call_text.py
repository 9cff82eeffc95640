"""Describes a tool call for the user: what it looked at, and how it ended."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from refold.cli.present import formatting
from refold.cli.present.records import Call
from refold.runtime.permissions.programs import only_reads
from refold.sandbox.shell.analysis import Part, read_script
from refold.sandbox.shell.git_calls import git_call
from refold.sandbox.shell.parser import UNKNOWN

_SEARCHERS = ("rg", "grep", "egrep", "fgrep")
# For each program, the short options that take a value, so that it is not mistaken for a file.
_READERS = {"cat": "", "head": "nc", "tail": "nc", "nl": "bvws", "wc": "", "sed": "", "jq": ""}
_LISTERS = {"ls": "I", "tree": "LIP"}
_SEARCH_OPTIONS = "ABCmgtT"
_LONG_OPTIONS = ("--glob", "--type", "--include", "--exclude", "--exclude-dir", "--max-count")
_FILTERS = ("sort", "cut", "tr", "echo", "printf", "pwd", "true")
# The sentences of a denial that only instruct the model.
_FOR_THE_MODEL = re.compile(
    r"^Denied, so nothing was done: |^The user refused this, so nothing was done\. ?"
    r"| ?Do not work around it(; tell the user)?\.$"
)
_NOTES_FOR_THE_MODEL = re.compile(
    r"(?m)^(The user changed the command\.|.* running with session ID |Some of this is not UTF-8).*"
)
_ENDINGS = {
    "running": "running in the background (/jobs)",
    "interrupted": "stopped",
    "not_run": "not run",
    "unknown": "refold stopped during this call, so its result is unknown. It was not run again",
}


class Lookup(NamedTuple):
    """One thing that a call read, searched for or listed."""

    verb: str
    subject: str


def lookups_of(call: Call) -> list[Lookup]:
    """Return what a call looked at. The list is empty if it failed or did anything else."""
    if call.result is None or call.checkpoints or call.continues_job:
        return []
    finished, lookups = call.result.finished, []
    if call.kind in ("read", "search"):
        verb, _, subject = call.title.partition(" ")
        lookups = [Lookup(verb, re.sub(r"^(the code )?for | in \.$", "", subject))]
    elif call.command and only_reads(call.command):
        lookups = [lookup for part in read_script(call.command).parts for lookup in _lookups(part)]
        if finished.note or any(not lookup.verb or UNKNOWN in lookup.subject for lookup in lookups):
            return []
    if finished.outcome == "ok":
        return lookups
    # A search that finds nothing exits with 1, which is not a failure.
    if (
        lookups
        and lookups[-1].verb == "Search"
        and finished.exit_code == 1
        and not call.printed.head
    ):
        return [*lookups[:-1], Lookup("Search", f"{lookups[-1].subject} (no match)")]
    return []


def ending_of(call: Call) -> str:
    """Say how a call ended, without the parts of its result that are addressed to the model."""
    if call.result is None:
        return ""
    finished = call.result.finished
    if finished.outcome == "running" and finished.yielded == "input":
        return "waiting for input in the background (/jobs)"
    if finished.outcome in _ENDINGS:
        return _ENDINGS[finished.outcome]
    if finished.outcome == "denied":
        why = _FOR_THE_MODEL.sub("", finished.note)
        if finished.note.startswith("The user refused"):
            return "you declined this" + why.replace("They say", "", 1)
        return "not allowed: " + why.replace("the user's rules", "your rules")
    note = "" if call.kind == "delegate" else finished.note
    note = _NOTES_FOR_THE_MODEL.sub("", note).strip()
    if finished.yielded:
        note = f"{note}\npart of it is still {_ENDINGS['running']}".strip()
    if finished.outcome == "ok":
        return note
    return ": ".join(filter(None, (formatting.outcome(finished), note.removeprefix("Error: "))))


def title_of(call: Call) -> str:
    """Return the title of a call that does not start a command."""
    if not call.continues_job:
        return call.title
    given = call.request.given
    if (job := given.get("session_id")) is None:
        return "List jobs"
    verb = "Stop" if given.get("terminate") else "Check"
    return f"Send {given['chars']!r} to job {job}" if given.get("chars") else f"{verb} job {job}"


def _lookups(part: Part) -> Iterator[Lookup]:
    """Describe a program that only reads. A look without a verb means that it cannot be."""
    program, *words = part.words

    def at(path: str) -> str:
        return path if path.startswith("~") else os.path.normpath(os.path.join(part.folder, path))

    if program in _READERS:
        files = _operands(words, _READERS[program])[program in ("sed", "jq") :]
        yield from (Lookup("Read", at(file)) for file in files)
    elif program in _LISTERS or (program == "rg" and "--files" in words):
        folders = _operands(words, _LISTERS.get(program, _SEARCH_OPTIONS)) or ["."]
        yield from (Lookup("List", at(folder)) for folder in folders)
    elif program in _SEARCHERS:
        pattern, *places = _operands(words, _SEARCH_OPTIONS) or [""]
        where = " ".join(place for place in map(at, places or ["."]) if place != ".")
        yield Lookup("Search", f"{pattern} in {where}" if where else pattern)
    elif program == "find":
        yield Lookup("List", " ".join(words) or ".")
    elif program == "git":
        yield Lookup("Git", git_call(part)[0])
    elif program not in _FILTERS:
        yield Lookup("", program)


def _operands(words: Sequence[str], letters_with_values: str) -> list[str]:
    with_values = (*(f"-{letter}" for letter in letters_with_values), *_LONG_OPTIONS)
    pairs = zip(("", *words), words, strict=False)
    return [word for before, word in pairs if word[:1] != "-" and before not in with_values]
