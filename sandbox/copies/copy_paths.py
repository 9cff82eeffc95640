"""Absolute paths in text that passes between a project and a working tree of it."""

import os
import re
from pathlib import Path

from refold.sandbox.copies.lease import ROOT_NAME

_START, _END = r"(?<![\w.~})*-])", r"(?![\w-]|\.\w)"  # For /app, neither src/app nor /apple.
_REST = r"""((?:/[^\s/"'`;:,|&<>()，。：、（）]+)*)"""


def into_copy(text: str, project: Path, copy: Path) -> str:
    """What only the project has, such as an ignored folder, is still read there."""

    def moved(found: re.Match[str]) -> str:
        rest = found[1].rstrip(".")
        stays = os.path.lexists(f"{project}{rest}") and not os.path.lexists(f"{copy}{rest}")
        return found[0] if stays else f"{copy}{found[1]}"

    if project in (copy, project.parent):
        return text
    return re.sub(f"{_START}{re.escape(str(project))}{_END}{_REST}", moved, text, flags=re.ASCII)


def out_of_copy(text: str, project: Path, copy: Path) -> str:
    """Also from where the copy was before a stop."""
    if project == copy:
        return text
    parts = (ROOT_NAME.pattern if ROOT_NAME.fullmatch(p) else re.escape(p) for p in copy.parts[1:])
    return re.sub(f"/{'/'.join(parts)}{_END}", lambda _: str(project), text, flags=re.ASCII)
