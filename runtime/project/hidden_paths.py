"""Expand the patterns of `read` rules into paths, because the sandbox can only hide paths."""

import glob
import itertools
import math
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from fnmatch import translate
from pathlib import Path

from refold.runtime.config.config_files import NOT_THE_PROJECTS
from refold.runtime.permissions.rules import holds

MAX_ENTRIES = 200_000  # The total number of paths that are examined.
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
    looked_at = itertools.count()
    # Search the deepest folders first, because they cost the least.
    for top in sorted(by_top, key=lambda top: -len(top.parts)):
        if not (yield from _search(top, by_top[top], workspace, looked_at)):
            warnings.append(
                f"deny Read({by_top[top][0]}) hides only what is among the first {MAX_ENTRIES:,} "
                "paths. Name the folder that it means"
            )


def _is_pattern(part: str) -> bool:
    return any(found[2] for found in _MAGIC.finditer(part))


def _search(
    top: Path, patterns: list[str], workspace: Path, looked_at: Iterator[int]
) -> Generator[str, None, bool]:
    """Yield the matching paths under `top`. Return False if the limit stopped the search."""
    may_fit = re.compile("|".join(translate(Path(pattern).name) for pattern in patterns)).match
    depth = max(math.inf if "**" in each else len((workspace / each).parts) for each in patterns)
    folders = [(str(top), len(top.parts) + 1)]
    for folder, level in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if next(looked_at) > MAX_ENTRIES:
                    return False
                if may_fit(entry.name) and any(
                    holds(pattern, Path(entry.path), workspace) for pattern in patterns
                ):
                    # Use the real folder, so that a path outside never appears to be inside.
                    real = os.path.join(os.path.realpath(folder), entry.name)
                    yield real.removeprefix(f"{workspace}/")
                elif (
                    level < depth
                    and entry.name not in NOT_THE_PROJECTS
                    and entry.is_dir(follow_symlinks=False)
                ):
                    folders.append((entry.path, level + 1))
    return True
