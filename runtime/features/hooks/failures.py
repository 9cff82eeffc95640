"""Decide what a hook's failure means: whether it was only logging, or may have been a guard."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from refold.events.store.disk import read_at_most
from refold.runtime.config.hook_settings import Hook
from refold.runtime.features.hooks.process import Ran
from refold.sandbox.shell.analysis import read_script

_MAX_SCRIPTS = 10
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
_DENIES = re.compile(
    r"(?i)(?:exit\w*|return)\W{1,5}2\b|permission_?decision|\bdecision\b"
    r"""|["'](?:deny|block)\\?["']|["']continue\\?["']\s*:\s*false"""
)
_GUARD_NAME = re.compile(r"(?i)guard|block|deny|protect|prevent|policy|secur|safe|valid|enforc")
_REPORTS = re.compile(r">>|(?<![a-z])(?:tee|log\w*|notify\w*|afplay|paplay|osascript|say)(?![a-z])")
_DISCARDS = re.compile(r"(?<!2)> */dev/null|-o /dev/null")
_UTILITIES = {">", "cat", "cp", "date", "echo", "jq", "mkdir", "mv", "printf", "rm", "touch"}
_WORD = re.compile(r"""[^\s;&|<>()='"`\0]+""")
_REFUSED = re.compile(r"(?i)read-only file system|permission denied|operation not permitted")
_PATH = re.compile(r"""['"‘](/[^'"’\n\0]+)['"’]|: (?:cannot create )?(/[^:\n\0]+)(?=: )""")
_LOG_NAME = re.compile(r"(?i)(?<![a-z])(?:logs?|audit|history|trace)(?![a-z])")
_LOG_FOLDERS = {"log", "logs"}
_LOG_SUFFIXES = (".log", ".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def may_have_denied(hook: Hook, ran: Ran, workspace: Path, home: str) -> bool:
    """Return whether a hook that gave no answer could have stopped the action if it had worked.

    It could if its command or its scripts have a way to deny. Otherwise, a tool call is held back
    only if nothing shows what the hook is for.
    """
    command = " ".join((hook.command, *(hook.args or ())))
    scripts = _scripts(command, workspace, home).values()
    if _DENIES.search(command):
        return True
    # Holding back a prompt stops all work, so it needs more than a script with a way to deny.
    if hook.event != "PreToolUse" and (ran.code == _NOT_EXECUTABLE or _REPORTS.search(command)):
        return False
    if any(map(_DENIES.search, scripts)):
        return True
    if hook.event != "PreToolUse" or (hook.fault and not scripts):
        return False
    if _GUARD_NAME.search(re.sub(r"[^\s/]*/", "", command)):
        return True
    if ran.blocked_by_sandbox:  # It works in the agent that it was written for, and may deny there.
        only_reports = any(map(_REPORTS.search, (command, *scripts)))
        programs = (part.words[0] for part in read_script(command).parts)
        return not (only_reports or _DISCARDS.search(command) or _UTILITIES.issuperset(programs))
    if scripts or _REPORTS.search(command):
        return False
    # A missing program denies nothing in Claude Code either, but the model can delete a script.
    named = _paths_in(command, workspace, workspace, home)
    is_missing = ran.code == _NOT_FOUND or "can't open file" in ran.errors
    return not is_missing or any(path.is_relative_to(workspace) for path in named)


def refused_logs(hook: Hook, ran: Ran, workspace: Path, home: str) -> Iterator[Path]:
    """Yield the log files, and the folders of logs, that the sandbox kept a hook from writing.

    The project's code could print such an error too. So a log counts only if the hook's command or
    a script outside the project has its name, and the model can edit neither.
    """
    if not (lines := list(filter(_REFUSED.search, ran.errors[-10_000:].splitlines()))):
        return
    command = " ".join((hook.command, *(hook.args or ())))
    scripts = _scripts(command, workspace, home)
    own = (text for path, text in scripts.items() if not path.is_relative_to(workspace))
    words = set(re.findall(r"[\w.-]+", " ".join((command, *own))))
    for quoted, bare in (found for line in lines for found in _PATH.findall(line)):
        path = Path(os.path.normpath(quoted or bare))
        if os.path.realpath(path) != os.path.realpath(path.parent) + f"/{path.name}":
            continue
        if path.name in _LOG_FOLDERS:
            is_log = path.name in words and not path.exists()
        else:
            is_in_folder = path.parent.name in words & _LOG_FOLDERS
            is_named = path.name in words and _LOG_NAME.search(path.name)
            is_log = path.suffix in _LOG_SUFFIXES and bool(is_in_folder or is_named)
        if is_log and not path.is_relative_to(workspace):
            yield path.resolve()


def create_log(path: Path) -> None:
    """Create a log file or folder if it is missing, since only what exists can be writable."""
    if path.name in _LOG_FOLDERS:
        path.mkdir(parents=True, exist_ok=True)
    elif not path.is_file():
        path.touch(0o600, exist_ok=False)


def _scripts(command: str, workspace: Path, home: str) -> dict[Path, str]:
    """Return the scripts that a command names, and those that they name in turn."""
    found: dict[Path, str] = {}
    paths = list(_paths_in(command, workspace, workspace, home))
    for path in paths:
        with suppress(OSError):
            is_new = path.suffix not in (*_LOG_SUFFIXES, ".md") and path.resolve() not in found
            is_wanted = is_new and len(found) < _MAX_SCRIPTS and path.is_file()
            if is_wanted and b"\0" not in (content := read_at_most(path, 1)):
                found[path.resolve()] = text = content.decode(errors="replace")
                paths += islice(_paths_in(text, path.parent, workspace, home), 500)
    return found


def _paths_in(text: str, folder: Path, workspace: Path, home: str) -> Iterator[Path]:
    for word in _WORD.findall(re.sub(r"""["'](?=/)""", "", text)):
        if "/" in word or re.search(r"\.(?:sh|py|[cm]?js|ts|rb)$", word):
            word = re.sub(r"^\$\{?\w+_PROJECT_DIR[^/]*", lambda _: str(workspace), word)
            word = re.sub(r"^(?:~|\$\{?HOME\}?)(?=/)", lambda _: home, word)
            yield folder / re.sub(
                r"^\$[^/]*/", "", word
            )  # A variable is often the script's folder.
