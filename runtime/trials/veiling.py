"""What a run must not read. The real project holds the original answer, and later commits."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from refold.events.files import decode_path
from refold.runtime.copies.working_tree import WorkingTree
from refold.runtime.trials.trial import Start
from refold.sandbox.commands.policy import Veil, innermost

_NO_TOOLS = ("PWD", "OLDPWD", "REFOLD_LENT")


def veil_of(start: Start, tree: WorkingTree) -> Veil:
    """All of `start.veiled`, but for what is lent, and the tools that are installed there."""
    user_home = _real(tree.environment.get("HOME", "/"))
    covered = tuple(path for path in start.veiled if not user_home.is_relative_to(path))
    lent = [*filter(None, tree.environment["REFOLD_LENT"].split(os.pathsep))]
    if start.source:
        lent += (os.path.join(start.source, decode_path(path)) for path in tree.lent)
    history = {folder / "objects" for folder in covered}
    inside = {p for p in map(_real, lent) if innermost(p.parent, covered)} - {*covered, *history}
    return Veil(covered, tuple(sorted({*inside, *_tools(covered, tree)} - {*covered})))


def _tools(covered: tuple[Path, ...], tree: WorkingTree) -> Iterator[Path]:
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
