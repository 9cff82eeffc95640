"""The full-text index of the memories. Its file is only ever replaced whole, or deleted."""

import os
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from refold.events.store.blobs import digest_of
from refold.runtime import search_terms
from refold.runtime.features.memory.file import Memory

Scopes = Collection[str | None]  # Projects, and None for the user's own memories.

_VERSION = 1  # Raised with any change to the schema or the terms.
_SCHEMA = f"""
CREATE TABLE source (stamp TEXT, damage TEXT);
CREATE TABLE projects (project TEXT PRIMARY KEY, inode TEXT);
CREATE TABLE memories (row INTEGER PRIMARY KEY, id TEXT UNIQUE, always INTEGER, memory BLOB);
CREATE INDEX standing ON memories (always) WHERE always;
CREATE VIRTUAL TABLE words USING fts5(text, scope, content='', tokenize='{search_terms.TOKENIZER}');
"""
_DECODER = msgspec.json.Decoder(Memory)


def stamp_of(source: Path) -> str:
    """It changes whenever the file does."""
    try:
        status = os.stat(source)
    except OSError:
        return ""
    return f"{_VERSION} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class Index:
    """A damaged one raises `sqlite3.Error`, or `ValueError`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @classmethod
    def at(cls, path: Path) -> "Index":
        return cls(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True))

    @classmethod
    def of(cls, memories: Sequence[Memory], stamp: str, damage: str, earlier: bytes) -> "Index":
        """Built in memory. It extends an `earlier` one, unless that would keep a trace of more."""
        rows = {msgspec.json.encode(memory): memory for memory in memories}
        database, known = _extensible(earlier, rows.keys())
        added = [(row, *pair) for row, pair in enumerate(rows.items(), 1)][known:]
        with database:
            database.executemany(
                "INSERT INTO memories VALUES (?, ?, ?, ?)",
                ((row, memory.id, memory.always, raw) for row, raw, memory in added),
            )
            database.executemany(
                "INSERT INTO words (rowid, text, scope) VALUES (?, ?, ?)",
                (
                    (row, search_terms.indexed(each.text), _token(each.project))
                    for row, _, each in added
                ),
            )
            database.executemany(
                "REPLACE INTO projects VALUES (?, ?)",
                ((each.project, str(each.inode)) for _, _, each in added if each.project),
            )
            database.execute("DELETE FROM source")
            database.execute("INSERT INTO source VALUES (?, ?)", (stamp, damage))
        return cls(database)

    def close(self) -> None:
        self._database.close()

    def as_bytes(self) -> bytes:
        return self._database.serialize()

    def is_of(self, stamp: str) -> bool:
        return bool(self._ask("SELECT 1 FROM source WHERE stamp = ?", stamp))

    def damage(self) -> str:
        """That of the file of memories."""
        return str(self._ask("SELECT damage FROM source")[0][0])

    def projects(self) -> dict[str, str]:
        """Each with its inode."""
        return dict(self._ask("SELECT project, inode FROM projects"))

    def has(self, memory_id: str) -> bool:
        return bool(self._ask("SELECT 1 FROM memories WHERE id = ?", memory_id))

    def memory(self, row: int) -> Memory:
        [(raw,)] = self._ask("SELECT memory FROM memories WHERE row = ?", row)
        return _DECODER.decode(raw)

    def standing(self, scopes: Scopes) -> list[Memory]:
        found = (
            _DECODER.decode(r) for (r,) in self._ask("SELECT memory FROM memories WHERE always")
        )
        return [memory for memory in found if memory.project in scopes]

    def rows_with(self, term: str, scopes: Scopes, limit: int) -> list[int]:
        query = "SELECT json_group_array(rowid) FROM (SELECT rowid FROM words(?) LIMIT ?)"
        [(rows,)] = self._ask(query, _within(scopes, f'"{term}"'), limit)
        return msgspec.json.decode(rows, type=list[int])

    def search(self, text: str, scopes: Scopes, limit: int) -> list[Memory]:
        query = "SELECT rowid FROM words(?) ORDER BY bm25(words, 1, 0), rowid DESC LIMIT ?"
        rows = self._ask(query, _within(scopes, search_terms.match_any(text)), limit)
        return [self.memory(row) for (row,) in rows]

    def _ask(self, query: str, *values: object) -> list[Any]:
        return self._database.execute(query, values).fetchall()


def _extensible(earlier: bytes, rows: Collection[bytes]) -> tuple[sqlite3.Connection, int]:
    """A database that holds the first so many of the rows, and nothing else."""
    if earlier:
        database = sqlite3.connect(":memory:")
        with suppress(sqlite3.Error):
            database.deserialize(earlier)
            held = [raw for (raw,) in database.execute("SELECT memory FROM memories ORDER BY row")]
            same = database.execute("SELECT 1 FROM source WHERE stamp LIKE ?", [f"{_VERSION} %"])
            if same.fetchall() and held == list(rows)[: len(held)]:
                return database, len(held)
        database.close()
    database = sqlite3.connect(":memory:")
    database.executescript(_SCHEMA)
    return database, 0


def _token(project: str | None) -> str:
    return f"{digest_of((project or '').encode())[:24]}0"  # No stemmer shortens a final digit.


def _within(scopes: Scopes, query: str) -> str:
    return f"text: ({query}) AND scope: ({' OR '.join(map(_token, scopes))})"
