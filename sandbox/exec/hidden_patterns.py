"""Find the paths that hidden patterns such as `**/*.pem` match, since a sandbox hides only paths.

The workspace is searched again before each command, and the rest of the disk once. Folders of
dependencies and of the system are not searched, because hiding their files would break the programs
in them. A path there is hidden as soon as a command or a tool names it, and from each recursive
search that would reach it.
"""

import glob
import math
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import translate
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from refold.events.errors import UsageError
from refold.sandbox.files.globs import matched_length
from refold.sandbox.git.ignores import Ignores

MAX_ENTRIES = 2_000_000  # For one search. Past it, refold refuses to work.
_MAX_EXPANSIONS = 1000  # For one word of a command.
_MAX_MOUNTS = 200  # For one recursive search. Each hidden path is a mount or a rule.
_STABLE_NS = 2 * 10**9  # A folder may change again within one tick of its disk's clock.
_DEPENDENCIES = {".git", "node_modules", ".venv", "venv", "site-packages", "__pycache__"}
_CACHES = {".cache", ".cargo", ".rustup", ".npm", ".m2", ".gradle", "Library"}  # Only outside.
_KERNEL = {"/proc", "/sys", "/dev"}
_SYSTEM = {"/usr", "/nix", "/snap", "/System", "/Applications"}
_MAGIC = re.compile(r"\[([*?[])\]|([*?[])")  # An escaped character, or a real pattern.


class _Listing(NamedTuple):
    modified_ns: int | None  # None if the folder must be read again.
    folders: list[str]


class PatternSearch:
    """The matches of some absolute patterns. A path that has matched once stays a match."""

    def __init__(self, workspace: Path, patterns: tuple[str, ...]) -> None:
        self._workspace, self._patterns = workspace, [Path(each).parts for each in patterns]
        self._may_match = re.compile("|".join(translate(p[-1]) for p in self._patterns)).match
        self._found: set[Path] = set()
        self._listings: dict[str, _Listing] = {}
        self._skipped: set[Path] = set()  # The folders of dependencies and of the system.
        self._searched: set[bool] = set()  # Whether inside, whether outside.
        self._lock = threading.Lock()

    def found(self, *, outside: bool = True) -> set[Path]:
        """Return the real paths of the matches. Without `outside`, search only the workspace."""
        with self._lock:
            for inside in {True, not outside} - self._searched:
                self._search(inside=inside)
                self._searched.add(inside)
            return set(self._found)

    def refresh(self, named: Iterable[Path] = ()) -> None:
        """Search the workspace again, and check `named` paths, which may be shell patterns."""
        with self._lock:
            self._search(inside=True)
            for path in named:
                for each in (str(path), *islice(glob.iglob(str(path)), _MAX_EXPANSIONS)):
                    for form in (os.path.normpath(each), os.path.realpath(each)):
                        if (match := self.match(Path(form))) and os.path.lexists(match):
                            self._found.add(Path(os.path.realpath(match)))

    def reached_by(self, start: Path, *, reads_ignored: bool) -> set[Path]:
        """Return the matches in skipped folders that a recursive search of `start` would read.

        This costs less than that search. A folder with many matches is returned in their place.
        """
        with self._lock:
            skipped = sorted(self._skipped)
        found: set[Path] = set()
        for folder in skipped:
            is_below = start in folder.parents and (reads_ignored or not _is_passed_over(folder))
            if is_below or start.is_relative_to(folder):
                top = folder if is_below else start
                matches = set(islice(self._matches_below(top), _MAX_MOUNTS + 1))
                found |= matches if len(found) + len(matches) <= _MAX_MOUNTS else {top}
        return found

    def _matches_below(self, top: Path) -> Iterator[Path]:
        for folder, subfolders, files in os.walk(top):
            for name in filter(self._may_match, (*subfolders, *files)):
                if self.match(path := Path(folder, name)):
                    yield Path(os.path.realpath(path))
                    if name in subfolders:
                        subfolders.remove(name)

    def match(self, path: Path) -> Path | None:
        """Return the path, or the folder above it, that matches. The workspace never does."""
        least = len(self._workspace.parts) + 1 if self._workspace in (path, *path.parents) else 1
        lengths = (matched_length(each, path.parts, least) for each in self._patterns)
        length = min(filter(None, lengths), default=0)
        return Path(*path.parts[:length]) if length else None

    def _search(self, *, inside: bool) -> None:
        depths: dict[Path, float] = {}
        for parts in self._patterns:
            fixed = next((n for n, part in enumerate(parts) if _is_pattern(part)), len(parts))
            top = Path(*(_MAGIC.sub(r"\1", part) for part in parts[:fixed]))
            if fixed == len(parts):
                self._found.add(Path(os.path.realpath(top)))
                continue
            if inside and top in self._workspace.parents:
                top = self._workspace
            if top.is_relative_to(self._workspace) == inside:
                depths[top] = max(depths.get(top, 0), math.inf if "**" in parts else len(parts))
        entries = 0
        for top, depth in depths.items():
            folders = [(str(top), len(top.parts) + 1)]
            for folder, level in folders:
                with suppress(OSError):
                    listing, count = self._list(folder, inside)
                    folders += ((each, level + 1) for each in listing.folders if level < depth)
                    entries += count
                if entries > MAX_ENTRIES:
                    raise UsageError(
                        f"a rule hides a pattern under {top}, which has over {MAX_ENTRIES:,} paths "
                        "and cannot be searched",
                        "Change the rule so that it names a smaller folder",
                    )

    def _list(self, folder: str, inside: bool) -> tuple[_Listing, int]:
        """Note the matches in one folder. Return its listing, and how many entries were read."""
        modified_ns = os.stat(folder).st_mtime_ns if inside else 0
        if (known := self._listings.get(folder)) and known.modified_ns == modified_ns:
            return known, 0
        is_stable = time.time_ns() - modified_ns > _STABLE_NS
        listing, count = _Listing(modified_ns if is_stable else None, []), 0
        with os.scandir(folder) as entries:
            for entry in entries:
                count += 1
                if self._may_match(entry.name) and self.match(Path(entry.path)):
                    self._found.add(Path(os.path.realpath(entry.path)))
                elif entry.is_dir(follow_symlinks=False) and self._enters(entry, inside):
                    listing.folders.append(entry.path)
        if inside:
            self._listings[folder] = listing
        return listing, count

    def _enters(self, entry: os.DirEntry[str], inside: bool) -> bool:
        if entry.path in _KERNEL or entry.path == str(self._workspace):
            return False
        is_installed = not inside and (entry.name in _CACHES or entry.path in _SYSTEM)
        if is_installed or entry.name in _DEPENDENCIES:
            self._skipped.add(Path(entry.path))
            return False
        return True


def _is_passed_over(folder: Path) -> bool:
    """Return whether a search that respects ignore rules, such as ripgrep's, skips a folder."""
    if folder.name.startswith("."):
        return True
    ignores = Ignores(str(folder.parent))
    return bool(ignores.repository) and ignores.ignores(folder.name, is_folder=True)


@lru_cache(maxsize=32)
def search_for(workspace: Path, patterns: tuple[str, ...]) -> PatternSearch:
    """Return the search that all of this process's sessions and tools share."""
    return PatternSearch(workspace, patterns)


def paths_in(command: str, workdir: Path, home: str) -> set[Path]:
    """Return the paths that a command's words may mean, also after a `cd`."""
    text = re.sub(r"""(?<![^\s=<"'])~(?=/)|\$HOME\b|\$\{HOME\}""", lambda _: home, command)
    words = re.findall(r"""[^\s;&|<>()=,`\0]+""", re.sub(r"""["']""", " ", text))
    quoted = [
        single or double for single, double in re.findall(r"""'([^'\0]+)'|"([^"\0]+)\"""", text)
    ]
    names = [name for name in dict.fromkeys((*words, *quoted)) if len(name) < 4096]
    moves = (after for before, after in pairwise(words) if before == "cd")
    folders = [workdir, *(workdir / name for name in islice(moves, 5))]
    return {folder / name for folder in folders for name in names[:500]}


def _is_pattern(part: str) -> bool:
    return any(found[2] for found in _MAGIC.finditer(part))
