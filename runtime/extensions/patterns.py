"""Finding the paths that `read` rules with patterns mean. The sandbox can only hide paths."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import translate
from pathlib import Path

from refold.runtime.extensions.files import NOT_THE_PROJECTS
from refold.runtime.permissions.rules import holds

MAX_ENTRIES = 200_000  # Looked at below one folder.
_MAGIC = re.compile(r"\[([*?[])\]|([*?[])")  # An escaped character, or a real pattern.


def hidden_by(
    patterns: Iterable[str], workspace: Path, user_folder: Path | None, warnings: list[str]
) -> Iterator[str]:
    by_top: dict[Path, list[str]] = {}
    for pattern in patterns:
        pattern = re.sub(r"(?<=.)/(\*\*(/\*)?)?$", "", pattern)
        if user_folder and pattern.partition("/")[0] == "~":
            pattern = glob.escape(str(user_folder)) + pattern[1:]
        parts = Path(pattern).parts
        fixed = next((n for n, part in enumerate(parts) if _is_pattern(part)), len(parts))
        top = Path(*(_MAGIC.sub(r"\1", part) for part in parts[:fixed]))
        if fixed == len(parts):
            yield str(top)
        else:
            by_top.setdefault(Path(os.path.normpath(workspace / top)), []).append(pattern)
    for top, below in by_top.items():
        yield from _search(top, below, workspace, warnings)


def _is_pattern(part: str) -> bool:
    return any(found[2] for found in _MAGIC.finditer(part))


def _search(top: Path, patterns: list[str], workspace: Path, warnings: list[str]) -> Iterator[str]:
    may_fit = re.compile("|".join(translate(Path(pattern).name) for pattern in patterns)).match
    depth = max(len((workspace / each).parts) + 1000 * ("**" in each) for each in patterns)
    folders, count = [(str(top), len(top.parts) + 1)], 0
    for folder, level in folders:
        if count > MAX_ENTRIES:
            warnings.append(
                f"deny Read({patterns[0]}) hides only what is among the first {MAX_ENTRIES:,} "
                f"paths in {top}. Name the folder that it means"
            )
            return
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                count += 1
                if may_fit(entry.name) and any(
                    holds(pattern, Path(entry.path), workspace) for pattern in patterns
                ):
                    yield entry.path.removeprefix(f"{workspace}/")
                elif (
                    level < depth
                    and entry.name not in NOT_THE_PROJECTS
                    and entry.is_dir(follow_symlinks=False)
                ):
                    folders.append((entry.path, level + 1))
