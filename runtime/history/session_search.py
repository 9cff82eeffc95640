"""Search the prompts, answers, commands and paths of saved sessions."""

import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from refold.events.errors import UsageError
from refold.events.log.lines import well_formed
from refold.events.store.home import Home, SessionSummary
from refold.events.store.session_lookup import project_of
from refold.runtime.history.session_text import CachedText, Kind, TurnText, fold
from refold.runtime.search_terms import UNSPACED

MAX_QUERY_CHARS = 1000
_BEFORE_CHARS, _EXCERPT_CHARS = 20, 160
_TERM = re.compile(rf'"([^"]+)"|([{UNSPACED}]+)|([^\s"、。,{UNSPACED}]+)')


class Match(Struct, frozen=True):
    """The turn of a session that has the words, and the passage that has the most of them."""

    turn: int | None  # As in `turn:N`. None if it was rolled back, or if the name matched.
    seq: int
    kind: Kind
    text: str  # An excerpt.
    prompt: str  # The start of the turn's prompt.


class FoundSession(SessionSummary, frozen=True, kw_only=True):
    match: Match


def search_sessions(
    text: str,
    folder: Path | str | None = ".",
    *,
    limit: int | None = None,
    environment: Mapping[str, str] = os.environ,
) -> list[FoundSession]:
    """Find the sessions of a folder's project, or with None of all, that have `text` in one turn.

    Sessions with the exact phrase come first, then those with all of its words. Each group is
    ordered from the latest to the oldest.
    """
    query, home = _Query(text), Home.named_in(environment)
    cached = (CachedText(home, log) for log in home.logs())
    listed = [(each.summary, each) for each in cached if each.summary]
    summaries = [summary for summary, _ in listed if not summary.parent]
    project = None if folder is None else project_of(home, Path(folder).resolve(), summaries)
    exact: list[FoundSession] = []
    loose: list[FoundSession] = []
    for summary, each in listed:
        if len(exact) == limit:
            break
        if summary.is_listed_in(project):
            # A turn of the current branch is more use than one that was rolled back.
            turns = sorted(each.turns(), key=lambda turn: turn.number is None)
            if turn := next((turn for turn in turns if query.phrase in turn.folded), None):
                exact.append(_found(summary, turn, query))
            elif turn := next(filter(query.has_all_terms, turns), None):
                loose.append(_found(summary, turn, query))
    return (exact + loose)[:limit]


class _Query:
    """The words of a search. None is an operator, except that quotes keep a phrase together."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_QUERY_CHARS:
            raise UsageError(f"the search text is over {MAX_QUERY_CHARS:,} characters")
        folded = fold(well_formed(text))
        if not folded:
            raise UsageError("the search text is empty. Give some words to look for")
        self.phrase = (folded.strip('" ') or folded).encode()
        self._words: list[bytes] = []
        # Chinese has no spaces, so a run of it may be several words that stand apart in the text.
        # It matches if each character is found together with one of its neighbours.
        self._pairs: list[list[bytes]] = []
        for quoted, run, word in _TERM.findall(folded):
            pairs = [run[at : at + 2].encode() for at in range(len(run) - 1)]
            if len(pairs) > 1:
                self._pairs += (pairs[max(at - 1, 0) : at + 1] for at in range(len(run)))
            else:
                self._words.append((quoted or run or word).encode())
        if not (self._words or self._pairs):
            self._words = [self.phrase]
        self.pieces = [self.phrase, *self._words, *(pairs[0] for pairs in self._pairs)]

    def has_all_terms(self, turn: TurnText) -> bool:
        has = turn.folded.__contains__
        return all(map(has, self._words)) and all(any(map(has, pairs)) for pairs in self._pairs)


def _found(summary: SessionSummary, turn: TurnText, query: _Query) -> FoundSession:
    lines, passages = turn.folded.split(b"\n"), turn.passages
    scores = [sum(map(line.__contains__, query.pieces)) for line in lines]
    best = passages[scores.index(max(scores))]
    prompt = passages[0].text if passages[0].kind == "prompt" else ""
    excerpt = _excerpt(best.text, (piece.decode() for piece in query.pieces))
    match = Match(turn.number, best.seq, best.kind, excerpt, _excerpt(prompt, ()))
    fields = {name: getattr(summary, name) for name in summary.__struct_fields__}
    return FoundSession(**fields, match=match)


def _excerpt(text: str, pieces: Iterable[str]) -> str:
    """Return one line of `text` around the first of `pieces` that it has."""
    line, folded = " ".join(text.split()), fold(text)
    at = next((at for at in map(folded.find, pieces) if at >= 0), 0)
    if len(folded) != len(line):  # Folding changed the length of some characters.
        at = bisect_left(range(len(line)), at, key=lambda end: len(fold(line[:end])))
    start = at - _BEFORE_CHARS if at > 2 * _BEFORE_CHARS else 0
    end = start + _EXCERPT_CHARS
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))
