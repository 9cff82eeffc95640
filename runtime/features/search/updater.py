"""Bring an index up to date with the project's files."""

import os
import sqlite3
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from refold.events.secrets.masking import Secrets
from refold.events.store.blobs import digest_of
from refold.runtime.features.search.progress import Progress
from refold.runtime.features.search.rows import Row, Rows, path_terms, rows_of
from refold.runtime.features.search.sources import SourceScan, text_of
from refold.runtime.features.search.store import IndexStore, add_lookups
from refold.runtime.search_terms import indexed
from refold.sandbox.browse import Bounds
from refold.sandbox.outline.process import Outliner

_COMMIT_S = 2  # A kill loses about this much work at most.
_SAMPLE = 100
_PARSERS = min(os.cpu_count() or 1, 4)  # More could not be kept busy.
_BATCH_FILES, _BATCH_CHARS = 100, 2**18


class _Change(NamedTuple):
    path: str
    is_known: bool
    stamp: int | None  # None if the path is gone.
    digest: str
    text: str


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

        def changes() -> Iterator[_Change]:
            committed = time.monotonic()
            for count, path in enumerate(paths):
                progress(f"indexing the code: {100 * count // len(paths)}% of {len(paths):,} paths")
                text = text_of(Path(bounds.roots[0], path)) if scan.changed.get(path) else ""
                text, stamp = self._secrets.mask(text), scan.stamps.get(path)
                digest = digest_of(text.encode())[:32]
                if not (path in known and _restamp(db, path, stamp, digest)):
                    yield _Change(path, path in known, stamp, digest, text)
                if time.monotonic() - committed > _COMMIT_S:
                    db.commit()
                    committed = time.monotonic()

        db.execute("PRAGMA cache_size = -32000")
        self._parse_and_record(db, _batches(changes()))
        add_lookups(db)
        db.commit()

    def close(self) -> None:
        self._outliner.close()

    def _parse_and_record(self, db: sqlite3.Connection, batches: Iterable[list[_Change]]) -> None:
        """Store the batches in order, while later ones are parsed on all cores."""
        parsers = ThreadPoolExecutor(_PARSERS)
        waiting = deque[tuple[list[_Change], Future[list[Rows]]]]()
        try:
            for batch in batches:
                files = [(change.path, change.text) for change in batch]
                waiting.append((batch, parsers.submit(self._outliner.describe_all, files, rows_of)))
                if len(waiting) > 2 * _PARSERS:
                    _record(db, *waiting.popleft())
            while waiting:
                _record(db, *waiting.popleft())
        finally:
            parsers.shutdown(cancel_futures=True)
            self._outliner.close(keep=1)  # One is enough for the edits of a session.


def _batches(changes: Iterable[_Change]) -> Iterator[list[_Change]]:
    batch, size = [], 0
    for change in changes:
        batch.append(change)
        size += len(change.text)
        if len(batch) == _BATCH_FILES or size > _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _restamp(db: sqlite3.Connection, path: str, stamp: int | None, digest: str) -> bool:
    """Give a file its new stamp if its text is unchanged. Return whether it was."""
    update = "UPDATE files SET stamp = ? WHERE path = ? AND digest = ?"
    return stamp is not None and db.execute(update, [stamp, os.fsencode(path), digest]).rowcount > 0


def _stamps(db: sqlite3.Connection) -> Mapping[str, int]:
    return {os.fsdecode(path): stamp for path, stamp in db.execute("SELECT path, stamp FROM files")}


def _record(db: sqlite3.Connection, batch: list[_Change], parsed: Future[list[Rows]]) -> None:
    """Store paths, or delete those that have no stamp. Without text, only the stamp is stored."""
    for change in batch:
        if change.is_known:
            _remove(db, change.path)
    file = db.execute("SELECT coalesce(max(id), 0) FROM files").fetchone()[0]
    last_chunk = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'chunks'"
    chunk = db.execute(last_chunk).fetchone()[0]
    files, symbols, chunks, terms = list[Row](), list[Row](), list[Row](), list[Row]()
    for change, rows in zip(batch, parsed.result(), strict=True):
        if change.stamp is not None:
            files.append((file := file + 1, os.fsencode(change.path), change.stamp, change.digest))
            symbols += [(file, *row) for row in rows.symbols]
            for row, words in zip(rows.chunks, rows.terms, strict=True):
                chunks.append((chunk := chunk + 1, file, *row))
                terms.append((chunk, *words))
    db.executemany("INSERT INTO files VALUES (?, ?, ?, ?)", files)
    db.executemany("INSERT INTO symbols VALUES (?, ?, ?, ?, ?, ?)", symbols)
    db.executemany("INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?, ?, ?)", chunks)
    db.executemany("INSERT INTO terms (rowid, name, path, body) VALUES (?, ?, ?, ?)", terms)


def _remove(db: sqlite3.Connection, path: str) -> None:
    file = db.execute("SELECT id FROM files WHERE path = ?", [os.fsencode(path)]).fetchone()
    if not file:
        return
    chunks = db.execute("SELECT id, name, text FROM chunks WHERE file = ?", file).fetchall()
    # The table keeps no copy of a row's terms, so deleting a row needs them again.
    db.executemany(
        "INSERT INTO terms (terms, rowid, name, path, body) VALUES ('delete', ?, ?, ?, ?)",
        [(chunk, indexed(name), path_terms(path), indexed(text)) for chunk, name, text in chunks],
    )
    db.execute("DELETE FROM chunks WHERE file = ?", file)
    db.execute("DELETE FROM symbols WHERE file = ?", file)
    db.execute("DELETE FROM files WHERE id = ?", file)
