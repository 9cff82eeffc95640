"""Draws diffs with line numbers, syntax colours and the changed words marked."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

from rich.text import Text

from refold.cli.present import formatting
from refold.cli.present.diffs import FileDiff
from refold.cli.terminal import theme
from refold.cli.terminal.styled_text import safe, tinted, wrapped
from refold.cli.terminal.syntax import Highlighter, language_of
from refold.events.files import encode_path

PROPOSED = {"added": "Add", "deleted": "Delete", "modified": "Edit"}
DONE = {"added": "Added", "deleted": "Deleted", "modified": "Edited"}

_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_FILE = re.compile(r"^diff --git (.*)", re.MULTILINE)
_UNSHOWN_HEADERS = ("diff ", "index ", "--- ", "+++ ", "deleted file ", "new file mode 100644")
_SIDES = {"+": ("added", "green"), "-": ("removed", "red")}
_CONTINUED = Text("       ↪ ", "dim")
_TOKEN = re.compile(r"\w+|\s+|.")
_LONGEST_COMPARED = 400
_LOOK_AHEAD = 3  # The number of added lines that are tried as the new version of a removed one.

Ranges = tuple[tuple[int, int], ...]


class DiffLine(NamedTuple):
    sign: str  # "+", "-" or " ". It is empty for a remark, such as the gap between two hunks.
    number: int
    text: str


def files_in(patches: str) -> Iterator[FileDiff]:
    """Split a patch in git's format into its files."""
    _, *parts = _FILE.split(patches)
    for names, patch in zip(parts[::2], parts[1::2], strict=True):
        # The header has the same path twice, with git's quoting.
        name = names[len(names) // 2 + 1 :].strip('"').removeprefix("b/")
        path = encode_path(os.fsdecode(codecs.escape_decode(name.encode())[0]))
        yield FileDiff.parse(path, f"diff --git {names}{patch}")


def title(diff: FileDiff, verb: str, lead: Text | str, width: int) -> list[Text]:
    text = Text.assemble(
        (f"{verb} ", "bold"),
        safe(formatting.name(diff.path)),
        (f" +{diff.added:,}" if diff.added else "", "green"),
        (f" -{diff.removed:,}" if diff.removed else "", "red"),
    )
    return wrapped(text, width, lead)


def lines_of(diff: FileDiff) -> list[DiffLine]:
    lines = []
    old = new = hunks = 0
    for line in diff.patch.removesuffix("\n").split("\n") if diff.patch else ():
        if hunk := _HUNK.match(line):
            lines += [DiffLine("", 0, "   ⋮")] * bool(hunks)
            old, new, hunks = int(hunk[1]), int(hunk[2]), hunks + 1
        elif hunks and (sign := line[:1]) in (" ", "+", "-"):
            lines.append(DiffLine(sign, old if sign == "-" else new, line[1:].removesuffix("\r")))
            old, new = old + (sign != "+"), new + (sign != "-")
        else:
            if line.startswith("diff "):  # A file that became a link has two headers.
                hunks = 0
            if not line.startswith(_UNSHOWN_HEADERS):
                lines.append(DiffLine("", 0, "Binary file" if line.startswith("Binary ") else line))
    return lines


def rows(path: str, lines: Sequence[DiffLine], width: int) -> Iterator[Text]:
    language = language_of(path)
    for is_change, run in groupby(lines, lambda line: line.sign in _SIDES):
        escaped = [line._replace(text=safe(line.text).plain) for line in run]
        words = _changed_words(escaped) if is_change else {}
        for index, line in enumerate(escaped):
            yield from _row(line, language, words.get(index, ()), width)


def _row(line: DiffLine, language: str, words: Ranges, width: int) -> list[Text]:
    if not line.sign:
        return wrapped(Text(line.text, "dim"), width)
    side, colour = _SIDES.get(line.sign, ("", ""))
    tint = theme.tints.get(side, "")
    # Each line is highlighted alone, because a hunk can begin in the middle of a string.
    is_red = line.sign == "-" and not tint
    text = Text(line.text, "red") if is_red else Highlighter(language).line(line.text)
    for start, end in words:
        text.stylize(theme.tints.get(f"{side} words", "bold underline"), start, end)
    margin = Text(f"{line.number:>6} {line.sign} ", colour or "dim")
    return tinted(wrapped(text, width, margin, _CONTINUED), tint, width)


def _changed_words(run: Sequence[DiffLine]) -> dict[int, Ranges]:
    """Pair removed lines with similar added ones, and return the ranges that differ, by index."""
    words: dict[int, Ranges] = {}
    unpaired = sum(line.sign == "-" for line in run)  # In a run, the removed lines come first.
    for old in range(unpaired):
        for new in range(unpaired, min(unpaired + _LOOK_AHEAD, len(run))):
            if differences := _differences(run[old].text, run[new].text):
                words[old], words[new] = differences
                unpaired = new + 1
                break
    return words


@lru_cache(maxsize=4096)
def _differences(old: str, new: str) -> tuple[Ranges, Ranges] | None:
    """Return the ranges in which two lines differ, or None if they have little in common."""
    if max(len(old), len(new)) > _LONGEST_COMPARED:
        return None
    before, after = _TOKEN.findall(old), _TOKEN.findall(new)
    at_old, at_new = (list(accumulate(map(len, each), initial=0)) for each in (before, after))
    removed, added, shared = [], [], 0
    for kind, a, b, c, d in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if kind == "equal":
            shared += len(old[at_old[a] : at_old[b]].strip())
        else:
            removed.append((at_old[a], at_old[b]))
            added.append((at_new[c], at_new[d]))
    is_similar = shared * 4 >= len(old.strip()) + len(new.strip())
    return (tuple(removed), tuple(added)) if is_similar else None
