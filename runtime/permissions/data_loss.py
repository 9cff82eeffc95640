"""Recognises commands that would destroy data which no checkpoint has saved."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from refold.events.access import Access
from refold.events.files import NOT_READ, Reason, decode_path, encode_path, shown_path
from refold.events.lazy_regex import lazy_regex
from refold.runtime.permissions.programs import REMOVERS, written_by
from refold.sandbox.shell.analysis import APPEND, Part, Script
from refold.sandbox.shell.git_calls import git_call
from refold.sandbox.shell.parser import UNKNOWN

# A command that contains none of these does not need to be parsed.
_SIGNS = lazy_regex(
    r"\b(rm|unlink|shred|mv|cp|install|rsync|truncate|tee|dd|sed|perl|find|git)\b"
    r"|(?<!>)>(?![>&]| ?/dev/null)"
)
_CACHE = lazy_regex(r"__pycache__|\.(pytest|mypy|ruff)_cache|\.hypothesis|.*\.(py[co]|egg-info)")
_TEMPORARY = ("/tmp", "/dev")


def may_destroy(command: str) -> bool:
    return bool(_SIGNS.search(command))


class Losses:
    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        # Files that a redirection created, so that `test > build/log` may be repeated.
        self._own: set[Path] = set()

    def of(
        self, script: Script, workdir: Path, uncovered_paths: Mapping[str, Reason], access: Access
    ) -> Iterator[tuple[Part, str]]:
        """Yield each part of a command that would destroy something for good, and a description."""
        parts, programs = list(script.parts), {part.program for part in script.parts}
        if not script.clear:
            parts += (Part((n, UNKNOWN)) for n in REMOVERS if n in script.mentioned - programs)
        for part in parts:
            lost = self._lost(part, script, workdir, uncovered_paths, access)
            if first := next(lost, None):
                yield part, first

    def _lost(
        self,
        part: Part,
        script: Script,
        workdir: Path,
        uncovered_paths: Mapping[str, Reason],
        access: Access,
    ) -> Iterator[str]:
        if git_call(part)[0] == "clean":
            yield from self._cleaned(part, uncovered_paths)
        if part.program in (APPEND, "touch") or _is_about_caches(part):
            return
        for path in written_by(part, script, workdir):
            if not os.path.lexists(path):
                if part.is_redirection or part.program == "tee":
                    self._own.add(path)
            elif path in self._own:
                continue
            elif path.is_relative_to(self._workspace):
                yield from self._uncovered(path, uncovered_paths)
            elif self._can_write(path, access):
                yield f"{shown_path(encode_path(path))} (outside the project)"

    def _uncovered(self, path: Path, uncovered_paths: Mapping[str, Reason]) -> Iterator[str]:
        inside = path.relative_to(self._workspace)
        name = encode_path(inside)
        above = [
            gap for gap in map(encode_path, (inside, *inside.parents)) if gap in uncovered_paths
        ]
        is_unread = bool(above) and uncovered_paths[above[0]] == NOT_READ
        if is_unread and os.path.isfile(path) and ".git" not in inside.parts:
            return  # Only a recorded command runs this early. A folder might hold a repository.
        if above and not any(map(_CACHE.fullmatch, inside.parts)):
            yield f"{shown_path(name)} ({uncovered_paths[above[0]]})"
        if not above and os.path.isdir(path) and not os.path.islink(path):
            for gap, reason in uncovered_paths.items():
                if (name == "." or gap.startswith(f"{name}/")) and self._matters(gap, reason):
                    yield f"{shown_path(gap)} ({reason})"

    def _cleaned(self, part: Part, uncovered_paths: Mapping[str, Reason]) -> Iterator[str]:
        letters = "".join(word for word in git_call(part) if re.fullmatch(r"-\w+", word))
        if "n" not in letters and "--dry-run" not in part.words:
            reached = ("too large", "ignored") if "x" in letters.lower() else ("too large",)
            for gap, reason in uncovered_paths.items():
                if reason in reached and self._matters(gap, reason):
                    yield f"{shown_path(gap)} ({reason})"

    def _matters(self, gap: str, reason: Reason) -> bool:
        if reason == "special file" or _CACHE.fullmatch(gap.rpartition("/")[2]):
            return False
        return os.path.lexists(self._workspace / decode_path(gap))

    def _can_write(self, path: Path, access: Access) -> bool:
        if self._workspace.is_relative_to(path):
            return True
        if access.sandbox == "danger-full-access":
            return not any(map(path.is_relative_to, _TEMPORARY))
        folders = (self._workspace / os.path.expanduser(name) for name in access.writable)
        real = (Path(os.path.realpath(folder)) for folder in folders)
        return any(path.is_relative_to(folder) or folder.is_relative_to(path) for folder in real)


def _is_about_caches(part: Part) -> bool:
    """Return whether this only concerns caches, as in `find . -name '*.pyc' -delete`."""
    pairs = zip(part.words, part.words[1:], strict=False)
    names = [word for before, word in pairs if before == "-name"]
    negated = "!" in part.words or "-not" in part.words
    return (
        part.program == "find" and bool(names) and all(map(_CACHE.fullmatch, names)) and not negated
    )
