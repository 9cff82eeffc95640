"""Finds what a command's text does not show about its git calls: its scripts and repositories."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from refold.events.lazy_regex import lazy_regex
from refold.sandbox.files.safe_read import list_folder, read_file

_MAX_SCRIPTS = 5
_MAX_SCRIPT_BYTES = 2**16
# At the start of a command: a shell with its script, or a program that is named by its path.
_SCRIPT = lazy_regex(
    r"(?:^|[;&|(\n]) {0,8}(?:(?:ba|z)?sh +(?:-\w+ +)?([\w./-]+)|([\w.-]*/[\w./-]+))"
)
_SHELL = lazy_regex(rb"#!.*\b(ba|da|z)?sh\b")


def scripts_with_git(command: str, workdir: Path, workspace: Path) -> str:
    """Return the text of the project's shell scripts that a command runs and that mention git."""
    texts = []
    for found in islice(_SCRIPT.finditer(command), _MAX_SCRIPTS):
        path = os.path.normpath(os.path.join(workdir, found[1] or found[2]))
        with suppress(OSError):
            if path.startswith(f"{workspace}/") and os.path.getsize(path) <= _MAX_SCRIPT_BYTES:
                content = read_file(path, os.O_NOFOLLOW)
                if b"git " in content and (found[1] or _SHELL.match(content)):
                    texts.append(content.decode(errors="replace"))
    return "\n".join(texts)


def older_repositories(
    command: str, workdir: Path, workspace: Path, known: Collection[Path], before_ns: int
) -> Iterator[Path]:
    """Yield the nested repositories that a command works in or names, and that are not `known`.

    One that was made since `before_ns` is left out, so commands can delete what they have cloned.
    """
    from refold.sandbox.exec.hidden_patterns import paths_in

    named = {workdir, *paths_in(command, workdir, "~")}
    paths = {Path(os.path.realpath(path)) for path in named if os.path.exists(path)}
    inside = (takewhile(lambda up: workspace in up.parents, (p, *p.parents)) for p in paths)
    for folder in sorted(set().union(*inside).difference(known)):
        with suppress(OSError):
            entries = [entry.path for entry in list_folder(folder / ".git")] or [f"{folder}/.git"]
            if any(os.lstat(entry).st_ctime_ns < before_ns for entry in entries):
                yield folder
