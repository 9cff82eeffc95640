"""Bring an index up to date with the project's files."""

import hashlib
import os
import sqlite3
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from refold.events.secrets.masking import Secrets
from refold.events.store.blobs import digest_of
from refold.runtime.features.search.chunks import chunks_of
from refold.runtime.features.search.progress import Progress
from refold.runtime.features.search.sources import SourceScan, text_of
from refold.runtime.features.search.store import IndexStore
from refold.runtime.search_terms import indexed
from refold.sandbox.browse import Bounds
from refold.sandbox.outline.process import Outliner
from refold.sandbox.outline.symbols import Symbol

_COMMIT_S = 2  # A kill loses this much work at most.
_SAMPLE = 100
_PARSED_AHEAD = 2


class _Change(NamedTuple):
    path: str
    stamp: int | None
    digest: str
    lines: list[str]
    symbols: Future[list[Symbol]] | None


class Updater:
    def __init__(self, store: IndexStore, secrets: Secrets) -> None:
        self._store, self._secrets, self._outliner = store, secrets, Outliner()

    def update(self, db: sqlite3.Connection, bounds: Bounds, progress: Progress) -> None:
        """Make the index contain exactly the current files within `bounds`."""
        known = _stamps(db)
        scan = SourceScan(bounds, known, progress)
        if not known:
            files = [path for path, is_wanted in scan.changed.items() if is_wanted]
            self._store.start_from_a_copy(db, files[:: len(files) // _SAMPLE + 1])
            known = _stamps(db)
        paths = [*(known.keys() - scan.stamps.keys()), *scan.changed]
        committed = time.monotonic()
        db.execute("PRAGMA cache_size = -32000")
        waiting = deque[_Change]()
        with ThreadPoolExecutor(1) as parser:  # Files are parsed while earlier ones are stored.
            for count, path in enumerate(paths):
                progress(f"indexing the code: {100 * count // len(paths)}% of {len(paths):,} paths")
                text = text_of(Path(bounds.roots[0], path)) if scan.changed.get(path) else ""
                text, stamp = self._secrets.mask(text), scan.stamps.get(path)
                digest = digest_of(text.encode())[:32]
                if not _restamp(db, path, stamp, digest):
                    lines = text.split("\n") if text else []
                    parsed = parser.submit(self._outliner.symbols_in, path, lines) if text else None
                    waiting.append(_Change(path, stamp, digest, lines, parsed))
                if len(waiting) > _PARSED_AHEAD:
                    _record(db, waiting.popleft())
                if time.monotonic() - committed > _COMMIT_S:
                    db.commit()
                    committed = time.monotonic()
            for change in waiting:
                _record(db, change)
        db.commit()

    def close(self) -> None:
        self._outliner.close()


def _restamp(db: sqlite3.Connection, path: str, stamp: int | None, digest: str) -> bool:
    """Give a file its new stamp if its text is unchanged. Return whether it was."""
    update = "UPDATE files SET stamp = ? WHERE path = ? AND digest = ?"
    return stamp is not None and db.execute(update, [stamp, os.fsencode(path), digest]).rowcount > 0


def _record(db: sqlite3.Connection, change: _Change) -> None:
    """Store a path, or delete it if it has no stamp. Without text, only the stamp is stored."""
    path, stamp, digest, lines, symbols = change
    name = os.fsencode(path)
    if old := db.execute("SELECT id FROM files WHERE path = ?", [name]).fetchone():
        _remove(db, old[0], path)
    if stamp is not None:
        added = db.execute("INSERT INTO files VALUES (NULL, ?, ?, ?)", [name, stamp, digest])
        if symbols:
            _add(db, added.lastrowid, path, lines, symbols.result())


def _stamps(db: sqlite3.Connection) -> Mapping[str, int]:
    return {os.fsdecode(path): stamp for path, stamp in db.execute("SELECT path, stamp FROM files")}


def _add(
    db: sqlite3.Connection, file: int | None, path: str, lines: list[str], symbols: list[Symbol]
) -> None:
    db.executemany("INSERT INTO symbols VALUES (?, ?, ?, ?, ?, ?)", [(file, *s) for s in symbols])
    for chunk in chunks_of(lines, symbols):
        # The vector is stored under this key, so it survives a rename and other edits to the file.
        key = hashlib.sha256(f"{chunk.name}\n{chunk.text}".encode()).digest()[:12]
        row = db.execute(
            "INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", [file, key, *chunk]
        )
        db.execute(
            "INSERT INTO terms (rowid, name, path, body) VALUES (?, ?, ?, ?)",
            [row.lastrowid, *_terms(chunk.name, path, chunk.text)],
        )


def _remove(db: sqlite3.Connection, file: int, path: str) -> None:
    chunks = db.execute("SELECT id, name, text FROM chunks WHERE file = ?", [file]).fetchall()
    # The table keeps no copy of a row's terms, so deleting a row needs them again.
    db.executemany(
        "INSERT INTO terms (terms, rowid, name, path, body) VALUES ('delete', ?, ?, ?, ?)",
        [(chunk, *_terms(name, path, text)) for chunk, name, text in chunks],
    )
    db.execute("DELETE FROM chunks WHERE file = ?", [file])
    db.execute("DELETE FROM symbols WHERE file = ?", [file])
    db.execute("DELETE FROM files WHERE id = ?", [file])


def _terms(name: str, path: str, text: str) -> tuple[str, str, str]:
    return indexed(name), indexed(os.path.splitext(path)[0]), indexed(text)
