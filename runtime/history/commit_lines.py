"""Find the lines that a commit added, with a few runs of git however many files it changed."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from refold.runtime.history.isolated_git import IsolatedGit

_DIFF = ("diff-tree", "-r", "--root", "--no-commit-id")
# Without context, every line of a file starts with a sign, so it cannot be taken for a header.
_PATCH = ("--find-renames", "-l0", "--raw", "-z", "--patch", "--unified=0", "--full-index")
_ENTRY = re.compile(rb":\d+ (\d+) (\w+) (\w+) (?:R\d+\0[^\0]*|([A-Z]))\0([^\0]*)\0")
_HEADER = re.compile(rb"\n(?:index (\w+\.\.\w+)|@@ -\S+ \+(\d+)(?:,(\d+))? @@)")


class CommittedLines(NamedTuple):
    path: str
    content: bytes
    new: list[int]  # The numbers of the lines that no parent has.


def added_lines(
    git: IsolatedGit, commit: str, parents: Sequence[str], wanted: Callable[[str], bool]
) -> Iterator[CommittedLines]:
    """Yield the `wanted` text files that a commit added, edited or moved with edits."""
    names = git(*_DIFF, "-z", "--name-only", "--diff-filter=d", *parents[:1], commit)
    if not (paths := set(filter(wanted, map(os.fsdecode, names.split(b"\0")[:-1])))):
        return
    first = _changes(git, [*parents[:1], commit])
    others = [_changes(git, [parent, commit]) for parent in parents[1:]]
    found = {path: change for path, change in first.items() if path in paths}
    blobs = "".join(f"{blob}\n" for blob, _ in found.values())
    contents = io.BytesIO(git("cat-file", "--batch", stdin=blobs.encode()))
    for path, (_, new) in found.items():
        content = contents.read(int(contents.readline().split()[2]) + 1)[:-1]
        in_others = (other[path][1] if path in other else () for other in others)
        yield CommittedLines(path, content, sorted(new.intersection(*in_others)))


def _changes(git: IsolatedGit, commits: Sequence[str]) -> dict[str, tuple[str, set[int]]]:
    """Return the blob and the new lines of each regular text file whose content changed."""
    entries, _, patch = git(*_DIFF, *_PATCH, *commits).partition(b"\0\0")
    lines: dict[bytes, set[int]] = {}  # By the old and the new blob. Paths in a patch are quoted.
    pair = b""
    for named, start, count in _HEADER.findall(patch):
        if named:
            pair = named
        else:
            numbers = range(int(start), int(start) + int(count or 1))
            lines.setdefault(pair, set()).update(numbers)
    found = {}
    for mode, old, new, status, name in _ENTRY.findall(entries + b"\0"):
        # A patch shows a link that became a file as a deletion and a creation.
        pair = b"%s..%s" % (b"0" * len(old) if status == b"T" else old, new)
        if mode.startswith(b"100") and pair in lines:
            found[os.fsdecode(name)] = new.decode(), lines[pair]
    return found
