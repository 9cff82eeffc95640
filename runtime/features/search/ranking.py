"""Rank chunks by a query's words, combined with their similarity in meaning."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator, Mapping

from refold.runtime.features.search.chunks import Chunk
from refold.runtime.search_terms import match_any, query_terms

Scores = Mapping[int, float]  # By chunk.

CANDIDATES = 100
_BM25 = "bm25(terms, 4, 1, 1)"  # A term weighs this much in a chunk's name, path and text.
_SCORED_MAX = 5000
_TEST_OR_DOC_WEIGHT = 0.7  # These repeat the words of the code that the user is looking for.
_TEST_OR_DOC = re.compile(rb"(^|[/_.])(tests?|specs?|docs?)[/_.]|Tests?\.|\.(md|rst|txt)$")
_TEST_OR_DOC_TERMS = {"test", "tests", "spec", "doc", "docs", "documentation", "readme"}


def by_words(db: sqlite3.Connection, query: str) -> Scores:
    """Score chunks by BM25. To save time in a large project, a chunk needs a rare term."""
    count = "SELECT count(*) FROM terms WHERE terms MATCH ?"
    phrases = [f'"{term}"' for term in query_terms(query)]
    rare: list[str] = []
    total = 0
    for chunks, phrase in sorted((db.execute(count, [p]).fetchone()[0], p) for p in phrases):
        if total and total + chunks > _SCORED_MAX:
            break
        total += chunks
        rare.append(phrase)
    if not total:
        return {}
    return dict(
        db.execute(
            f"SELECT rowid, -{_BM25} AS score FROM terms WHERE terms MATCH ? "
            "AND +rowid IN (SELECT rowid FROM terms WHERE terms MATCH ?) "
            "ORDER BY score DESC LIMIT ?",
            [match_any(query), " OR ".join(rare), CANDIDATES],
        )
    )


def ranked(
    db: sqlite3.Connection, query: str, words: Scores, meaning: Scores
) -> Iterator[tuple[str, Chunk]]:
    """Yield paths and chunks, the best first. A definition with several chunks appears once."""
    words, meaning = _scaled(words), _scaled(meaning)
    weight = 1 if _TEST_OR_DOC_TERMS.intersection(query_terms(query)) else _TEST_OR_DOC_WEIGHT
    scored = []
    for row, path, *fields in db.execute(
        "SELECT chunks.id, path, kind, name, start, end, text FROM chunks "
        "JOIN files ON files.id = file WHERE chunks.id IN (SELECT value FROM json_each(?))",
        [json.dumps([*words, *meaning, *_defining(db, query)])],
    ):
        chunk = Chunk(*fields)
        score = words.get(row, 0) + meaning.get(row, 0)
        score *= weight if _TEST_OR_DOC.search(path) else 1
        is_named = f".{chunk.name}".endswith(f".{query}")
        scored.append((not is_named, -score, os.fsdecode(path), chunk))
    seen = set()
    for *_, path, chunk in sorted(scored):
        if (place := (path, chunk.name or chunk.start)) not in seen:
            seen.add(place)
            yield path, chunk


def _defining(db: sqlite3.Connection, query: str) -> list[int]:
    """Return the chunks that define the name in the query, however common that word is."""
    rows = db.execute(
        "SELECT chunks.id FROM symbols JOIN chunks USING (file, kind) WHERE symbols.name = ? "
        "AND symbols.start BETWEEN chunks.start AND chunks.end LIMIT ?",
        [query.rpartition(".")[2], CANDIDATES],
    )
    return [row for (row,) in rows]


def _scaled(scores: Scores) -> Scores:
    """Scale scores from 0 to 1, so that two kinds can be added. A full list's last gets 0."""
    if not scores:
        return {}
    best = max(scores.values())
    floor = min(scores.values()) if len(scores) >= CANDIDATES else 0
    return {row: (s - floor) / (best - floor) if best > floor else 1 for row, s in scores.items()}
