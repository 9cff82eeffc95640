"""Store one model's vectors in an index, and find those nearest to a query's.

Only their signs are held in memory, one bit for each dimension. The few whose signs agree best with
the query's are then read in full and compared exactly.
"""

import json
import sqlite3
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from refold.runtime.features.search.ranking import CANDIDATES, Scores
from refold.runtime.features.search.store import identity

_SHORTLIST = 500


class Vectors:
    def __init__(self, model: str) -> None:
        self._model = model
        self._read_from: tuple[int, int, int] | None = None
        self._ids: list[int] = []
        self._signs = b""

    def done(self, db: sqlite3.Connection) -> int:
        """Return the id up to which every chunk has been embedded or skipped."""
        row = db.execute("SELECT done FROM models WHERE name = ?", [self._model]).fetchone()
        return int(row[0]) if row else 0

    def has(self, db: sqlite3.Connection, key: bytes) -> bool:
        query = "SELECT 1 FROM vectors JOIN models ON models.id = model WHERE name = ? AND key = ?"
        return bool(db.execute(query, [self._model, key]).fetchone())

    def add(self, db: sqlite3.Connection, by_key: Mapping[bytes, Sequence[float]]) -> None:
        for key, vector in by_key.items():
            row = self._row(db, len(vector)), key, _signs(vector), _quantized(vector).tobytes()
            db.execute("INSERT OR IGNORE INTO vectors VALUES (NULL, ?, ?, ?, ?)", row)

    def advance(self, db: sqlite3.Connection, before: int, done: int) -> None:
        """Move `done` forward, unless the vectors were dropped since it was `before`."""
        db.execute("INSERT OR IGNORE INTO models VALUES (NULL, ?, 0, 0)", [self._model])
        query = "UPDATE models SET done = ? WHERE name = ? AND done = ?"
        db.execute(query, [done, self._model, before])

    def tidy(self, db: sqlite3.Connection) -> None:
        """Delete unused vectors once there are many. A few are kept, for a branch or a redo."""
        query = "SELECT (SELECT count(*) FROM vectors) > 2 * (SELECT count(*) FROM chunks)"
        if db.execute(query).fetchone()[0]:
            db.execute("DELETE FROM vectors WHERE key NOT IN (SELECT key FROM chunks)")
            self._read_from = None

    def nearest(self, db: sqlite3.Connection, query: Sequence[float]) -> Scores:
        self._catch_up(db, self._row(db, len(query)), len(query))
        wanted = np.frombuffer(_signs(query), np.uint64)
        signs = np.frombuffer(self._signs, np.uint64).reshape(-1, len(wanted))
        distances = np.bitwise_count(signs ^ wanted).sum(axis=1, dtype=np.uint16)
        shortlist = [self._ids[at] for at in np.argsort(distances, kind="stable")[:_SHORTLIST]]
        rows = db.execute(
            "SELECT chunks.id, vector FROM vectors JOIN chunks USING (key) "
            "WHERE vectors.id IN (SELECT value FROM json_each(?))",
            [json.dumps(shortlist)],
        ).fetchall()
        stored = np.frombuffer(b"".join(vector for _, vector in rows), np.int8)
        matrix = stored.reshape(-1, len(query)).astype(np.float32)
        nearness = (matrix * _quantized(query)).sum(axis=1) / (
            np.linalg.norm(matrix, axis=1) + 1e-9
        )
        best = np.argsort(-nearness)[:CANDIDATES]
        return {rows[at][0]: float(nearness[at]) for at in best if nearness[at] > 0}

    def _row(self, db: sqlite3.Connection, size: int) -> int:
        """Return the model's id. Delete vectors of another size, from an earlier model."""
        query = "SELECT id, size FROM models WHERE name = ?"
        row, known_size = db.execute(query, [self._model]).fetchone() or (None, 0)
        if known_size != size:
            db.execute("DELETE FROM vectors WHERE model = ?", [row])
            replace = "INSERT OR REPLACE INTO models VALUES (?, ?, ?, 0)"
            row = db.execute(replace, [row, self._model, size]).lastrowid
        return int(row or 0)

    def _catch_up(self, db: sqlite3.Connection, model: int, size: int) -> None:
        if self._read_from != (source := (identity(db), model, size)):
            self._read_from, self._ids, self._signs = source, [], b""
        query = "SELECT id, signs FROM vectors WHERE id > ? AND +model = ? ORDER BY id"
        rows = db.execute(query, [self._ids[-1] if self._ids else 0, model]).fetchall()
        self._ids += (row for row, _ in rows)
        self._signs += b"".join(signs for _, signs in rows)


def _quantized(vector: Sequence[float]) -> NDArray[np.int8]:
    """Quantize a vector to one byte for each dimension, keeping its direction."""
    values = np.asarray(vector, np.float64)
    quantized: NDArray[np.int8] = np.rint(values / (np.abs(values).max() or 1) * 127).astype(
        np.int8
    )
    return quantized


def _signs(vector: Sequence[float]) -> bytes:
    packed = np.packbits(np.asarray(vector) > 0).tobytes()
    return packed + bytes(-len(packed) % 8)
