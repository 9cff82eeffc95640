"""Replace absolute paths in text that moves between a project and a copy of it."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from refold.events.files import FileState, decode_path, encode_path
from refold.events.store.blobs import BlobStore
from refold.sandbox.copies.lease import ROOT_NAME

# The path comes before the look-behinds, so that the regex engine can skip ahead to it.
_PATH_START = r"{0}(?:(?<![\w.~}})*-]{0})|(?<=\s-[A-Za-z]{0}))"
_PATH_END = r"(?![\w-]|\.\w)"
_REST_OF_NAME = re.compile(r"""[^/\n"']{0,255}""")
_REST_OF_PATH = re.compile(r"""(?:/[^\s/"'`;:,|&<>()，。：、（）]+)*""")


def replace_paths(
    text: str, moves: Mapping[str, str], keep: Callable[[str], bool] = lambda rest: False
) -> str:
    """Replace each whole path in `text` that is a key of `moves`.

    For `/app`, this matches `/app/x` and `-I/app`, but not `src/app` or `/apple`. It also skips
    `/app copy` if that exists. `keep` is given the part below a match, such as `/x`, and returns
    true to leave that match unchanged.
    """
    present = sorted((old for old in moves if old.strip("/") and old in text), key=len)
    if not present:
        return text
    # The path of a temporary copy is unique, so whatever stands before it is not part of it.
    starts = (
        re.escape(old) if ROOT_NAME.search(old) else _PATH_START.format(re.escape(old))
        for old in reversed(present)
    )

    def replacement(found: re.Match[str]) -> str:
        name, rest = (each.match(text, found.end()) for each in (_REST_OF_NAME, _REST_OF_PATH))
        assert name and rest  # Both patterns match the empty string.
        is_sibling = name[0] and os.path.lexists(found[0] + name[0])
        return found[0] if is_sibling or keep(rest[0].rstrip(".")) else moves[found[0]]

    return re.sub(f"(?:{'|'.join(starts)}){_PATH_END}", replacement, text, flags=re.ASCII)


class PathMapper:
    """Maps paths between a project and one copy of it, in both directions.

    `aliases` are further paths that stand for the same files, such as an earlier location.
    """

    def __init__(self, project: Path, copy: Path, aliases: Iterable[Path] = ()) -> None:
        self.project, self.copy = project, copy
        self._aliases = [str(alias) for alias in aliases]

    def to_copy(self, text: str) -> str:
        """Make every path into the project lead into the copy."""
        return replace_paths(text, _moves([str(self.project), *self._aliases], self.copy))

    def to_copy_if_present(self, text: str) -> str:
        """Map paths to the copy, except those that only the project has (an ignored folder)."""

        def only_in_project(rest: str) -> bool:
            exists = os.path.lexists
            return exists(f"{self.project}{rest}") and not exists(f"{self.copy}{rest}")

        return replace_paths(text, _moves([str(self.project)], self.copy), only_in_project)

    def to_project(self, text: str) -> str:
        """Make every path into the copy lead into the project.

        A temporary copy may get another root when it is rebuilt, so any root's name matches.
        """
        copy = str(self.copy)
        rebuilt = [ROOT_NAME.sub(name, copy) for name in set(ROOT_NAME.findall(text))]
        return replace_paths(text, _moves([copy, *rebuilt, *self._aliases], self.project))

    def rule_to_copy(self, rule: str) -> str:
        """Make a permission rule about a path in the project apply to the copy.

        Rules hold glob patterns, and a command's first word may be quoted.
        """
        old, new = glob.escape(str(self.project)), glob.escape(str(self.copy))
        for opening in ("(", "('", '("'):
            rule = rule.replace(f"{opening}{old}/", f"{opening}{new}/")
        return rule


def map_file(
    state: FileState,
    convert: Callable[[str], str],
    blobs: BlobStore,
    put: Callable[[bytes], str],
    *,
    binary: bool = False,
) -> FileState:
    """Apply `convert` to a link's target or a file's content, and store the result with `put`.

    Binary content is converted only with `binary`: a path of another length would corrupt it.
    """
    if state.link is not None:
        return FileState(link=encode_path(convert(decode_path(state.link))))
    if state.blob is None:
        return state
    content = blobs[state.blob]
    if binary or b"\0" not in content:
        content = os.fsencode(convert(os.fsdecode(content)))
    return FileState(put(content), state.mode)


def _moves(sources: list[str], target: Path) -> dict[str, str]:
    """Map each source to `target`, also where its spaces are escaped for a shell."""
    escaped = {old.replace(" ", r"\ "): str(target).replace(" ", r"\ ") for old in sources}
    return escaped | dict.fromkeys(sources, str(target))
