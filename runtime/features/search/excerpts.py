"""The few lines of a chunk that a result shows."""

from refold.runtime.features.search.chunks import Chunk
from refold.runtime.search_terms import indexed, query_terms

_LINES, _LINE_CHARS = 5, 160
_STEM_CHARS = 5  # So that "checked" finds the line with "checks".
_LEAD_CHARS = 40  # Shown before a match that is far into a long line.

Numbered = tuple[int, str]


def excerpt(chunk: Chunk, query: str) -> tuple[Numbered, ...]:
    """The first line that names the chunk, and those with the most of the query's terms."""
    lines = [(at, line) for at, line in enumerate(chunk.text.split("\n"), chunk.start) if line]
    own_name = chunk.name.rpartition(".")[2]
    head = next((each for each in lines if own_name in each[1]), lines[0])
    stems = {term[:_STEM_CHARS] for term in query_terms(query)}

    def worth(numbered: Numbered) -> tuple[bool, int, bool]:
        shared = stems.intersection(term[:_STEM_CHARS] for term in indexed(numbered[1]).split())
        return numbered == head, len(shared), numbered > head

    best = sorted(lines, key=worth, reverse=True)[:_LINES]
    return tuple((number, _shortened(line, stems)) for number, line in sorted(best))


def _shortened(line: str, stems: set[str]) -> str:
    """In prose a whole paragraph is often one line, and its start may hold no match."""
    if len(line) <= _LINE_CHARS:
        return line
    lowered = line.lower()
    match = min((lowered.find(stem) for stem in stems if stem in lowered), default=0)
    if match + _STEM_CHARS > _LINE_CHARS:
        line = f"…{line[match - _LEAD_CHARS :]}"
    return line if len(line) <= _LINE_CHARS else f"{line[:_LINE_CHARS]}…"
