"""What a run must not read. The real project holds the original answer, and later commits."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from refold.events.files import decode_path
from refold.runtime.evals.trial import Start
from refold.sandbox.copies.dependency_links import LINKED_VARIABLE
from refold.sandbox.copies.workspace_copy import WorkspaceCopy
from refold.sandbox.exec.policy import HiddenPaths, innermost

_NO_TOOLS = ("PWD", "OLDPWD", LINKED_VARIABLE)


def hidden_paths_of(start: Start, tree: WorkspaceCopy) -> HiddenPaths:
    """All of `start.answer_paths`, but for what is lent, and the tools that are installed there."""
    user_home = _real(tree.environment.get("HOME", "/"))
    covered = tuple(path for path in start.answer_paths if not user_home.is_relative_to(path))
    linked = [os.fspath(path) for path in tree.needed_outside]
    if start.source:
        linked += (os.path.join(start.source, decode_path(path)) for path in tree.linked)
    history = {folder / "objects" for folder in covered}
    inside = {p for p in map(_real, linked) if innermost(p.parent, covered)} - {*covered, *history}
    return HiddenPaths(covered, tuple(sorted({*inside, *_tools(covered, tree)} - {*covered})))


def _tools(covered: tuple[Path, ...], tree: WorkspaceCopy) -> Iterator[Path]:
    """The ignored folders that the environment leads into, such as a conda environment."""
    values = (value for name, value in tree.environment.items() if name not in _NO_TOOLS)
    named = (part for value in values for part in value.split(os.pathsep) if part.startswith("/"))
    for path in map(_real, (*named, sys.executable, sys.base_prefix)):
        if folder := innermost(path, covered):
            inside = path.relative_to(folder)
            for way in reversed((inside, *inside.parents)):
                if not os.path.lexists(tree.folder / way):
                    yield folder / way
                    break


def _real(path: str) -> Path:
    return Path(os.path.realpath(path))
