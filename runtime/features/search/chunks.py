"""A file's text, cut along its definitions."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from refold.sandbox.outline.symbols import Symbol

CHUNK_LINES, CHUNK_CHARS = 60, 4000
_PREAMBLE = ("#", "//", "/*", "*", "@", "template")  # Comments and the like, above a definition.


class Chunk(NamedTuple):
    kind: str  # function, class or text.
    name: str
    start: int
    end: int
    text: str


def chunks_of(lines: Sequence[str], symbols: Sequence[Symbol]) -> Iterator[Chunk]:
    """Each line goes to the innermost definition around it. A short function stays whole."""
    owners: list[Symbol | None] = [None] * len(lines)
    for symbol in symbols:
        if symbol.kind not in ("function", "class"):
            continue
        first = symbol.start - 1
        outer = owners[first]
        if outer and outer.kind == "function" and outer.end - outer.start < CHUNK_LINES:
            continue
        while first and owners[first - 1] is outer and _is_preamble(lines[first - 1]):
            first -= 1
        owners[first : symbol.end] = [symbol] * (symbol.end - first)
    for owner, run in groupby(range(len(lines)), owners.__getitem__):
        kind, name = (owner.kind, owner.full_name) if owner else ("text", "")
        for start, stop in _pieces(lines, [at for at in run if lines[at].strip()]):
            text = "\n".join(lines[start:stop])
            if re.search(r"\w", text):
                yield Chunk(kind, name, start + 1, stop, text)


def _pieces(lines: Sequence[str], filled: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Ranges that are short enough, over the `filled` lines: those that are not blank."""
    start = stop = size = 0
    for at in filled:
        if size and (at - start >= CHUNK_LINES or size + len(lines[at]) > CHUNK_CHARS):
            yield start, stop
            size = 0
        if not size:
            start = at
        stop = at + 1
        size += len(lines[at])
    if size:
        yield start, stop


def _is_preamble(line: str) -> bool:
    return line.lstrip().startswith(_PREAMBLE)
