"""Split a file into chunks at its definitions, and choose the lines of a chunk to show."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from refold.runtime.search_terms import indexed, query_terms
from refold.sandbox.outline.symbols import Symbol

CHUNK_LINES, CHUNK_CHARS = 60, 4000
_PREAMBLE = ("#", "//", "/*", "*", "@", "template")  # Comments and the like, above a definition.
_EXCERPT_LINES, _LINE_CHARS = 5, 160
_STEM_CHARS = 5  # So that "checked" finds the line with "checks".
_LEAD_CHARS = 40  # Shown before a match that is far into a long line.
_WORD = re.compile(r"\w")

Numbered = tuple[int, str]


class Chunk(NamedTuple):
    kind: str  # function, class or text.
    name: str
    start: int
    end: int
    text: str


def chunks_of(lines: Sequence[str], symbols: Sequence[Symbol]) -> Iterator[Chunk]:
    """Yield chunks. Each line goes to its innermost definition, but short functions stay whole."""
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
    end = 0
    for owner, run in groupby(owners):
        begin, end = end, end + len(list(run))
        kind, name = (owner.kind, owner.full_name) if owner else ("text", "")
        for start, stop in _pieces(lines, [at for at in range(begin, end) if lines[at].strip()]):
            text = "\n".join(lines[start:stop])
            if _WORD.search(text):
                yield Chunk(kind, name, start + 1, stop, text)


def _pieces(lines: Sequence[str], filled: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield ranges within the size limits that cover `filled`, the lines that are not blank."""
    start, stop = (filled[0], filled[-1] + 1) if filled else (0, 0)
    if 0 < stop - start <= CHUNK_LINES and sum(map(len, lines[start:stop])) <= CHUNK_CHARS:
        yield start, stop  # As most definitions do, it fits in one.
        return
    size = 0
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


def excerpt(chunk: Chunk, query: str) -> tuple[Numbered, ...]:
    """Return the line that names the chunk, and the lines with the most query terms."""
    lines = [(at, line) for at, line in enumerate(chunk.text.split("\n"), chunk.start) if line]
    own_name = chunk.name.rpartition(".")[2]
    head = next((each for each in lines if own_name in each[1]), lines[0])
    stems = {term[:_STEM_CHARS] for term in query_terms(query)}

    def worth(numbered: Numbered) -> tuple[bool, int, bool]:
        shared = stems.intersection(term[:_STEM_CHARS] for term in indexed(numbered[1]).split())
        return numbered == head, len(shared), numbered > head

    best = sorted(lines, key=worth, reverse=True)[:_EXCERPT_LINES]
    return tuple((number, _shortened(line, stems)) for number, line in sorted(best))


def _shortened(line: str, stems: set[str]) -> str:
    """Shorten a line around its first match. In prose, a paragraph is often one line."""
    if len(line) <= _LINE_CHARS:
        return line
    lowered = line.lower()
    match = min((lowered.find(stem) for stem in stems if stem in lowered), default=0)
    if match + _STEM_CHARS > _LINE_CHARS:
        line = f"…{line[match - _LEAD_CHARS :]}"
    return line if len(line) <= _LINE_CHARS else f"{line[:_LINE_CHARS]}…"
