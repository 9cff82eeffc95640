"""Many small blobs in one SQLite file, so that thousands cost one sync and little space."""

import errno
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from refold.events.store.disk import sync_folder

# Contents have a table of their own, so that marking a blob as used does not rewrite it.
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS blobs (digest BLOB PRIMARY KEY, id INTEGER, used REAL) WITHOUT ROWID;
"""
_FIND = "SELECT id, content FROM blobs LEFT JOIN contents USING (id) WHERE digest = ?"
_FIND_ALL = """
SELECT digest, content FROM blobs JOIN contents USING (id)
WHERE digest IN ({}) AND typeof(content) = 'blob'
"""
_RENEW = "UPDATE blobs SET used = ? WHERE digest = ?"
_PAGE = """
SELECT digest, content FROM blobs JOIN contents USING (id)
WHERE digest > ? AND typeof(content) = 'blob' ORDER BY digest LIMIT 200
"""
_WAIT_S = 120


class Pack:
    """Any failure is an OSError, as it is for a blob in a file of its own."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            with suppress(FileExistsError):  # SQLite would let other users read it.
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            sync_folder(path.parent)
        self._path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def get(self, digest: str) -> bytes | None:
        with self._database() as database:
            row = database.execute(_FIND, (bytes.fromhex(digest),)).fetchone()
        return row[1] if row and isinstance(row[1], bytes) else None

    def get_all(self, digests: Iterable[str]) -> dict[str, bytes]:
        keys = list(map(bytes.fromhex, digests))
        with self._database() as database:
            rows = database.execute(_FIND_ALL.format(",".join("?" * len(keys))), keys).fetchall()
        return {key.hex(): content for key, content in rows}

    def add(self, contents: Mapping[str, bytes]) -> None:
        now = time.time()
        with self._database(writing=True) as database:
            for digest, content in sorted(contents.items()):
                key = bytes.fromhex(digest)
                row, stored = database.execute(_FIND, (key,)).fetchone() or (None, None)
                if stored != content:
                    added = database.execute("REPLACE INTO contents VALUES (?, ?)", (row, content))
                    row = added.lastrowid
                database.execute("REPLACE INTO blobs VALUES (?, ?, ?)", (key, row, now))

    def renew(self, digests: Iterable[str]) -> list[str]:
        """Mark these as just used, and return the ones that are not here."""
        now = time.time()
        with self._database(writing=True) as database:
            return [
                digest
                for digest in sorted(digests)
                if not database.execute(_RENEW, (now, bytes.fromhex(digest))).rowcount
            ]

    def sweep(self, keep: Set[str], used_before: float, dry_run: bool) -> list[int]:
        """Delete the other blobs, and return their sizes."""
        with self._database(writing=not dry_run) as database:
            old = database.execute(
                "SELECT digest, id, length(content) FROM blobs JOIN contents USING (id)"
                " WHERE used <= ?",
                (used_before,),
            )
            doomed = [(key, row, size) for key, row, size in old if key.hex() not in keep]
            for key, row, _ in () if dry_run else doomed:
                _delete(database, key, row)
        return [size for _, _, size in doomed]

    def copies(self) -> Iterator[tuple[str, bytes]]:
        """A few at a time, so that a slow reader never keeps a writer waiting."""
        after = b""
        while True:
            with self._database() as database:
                rows = database.execute(_PAGE, (after,)).fetchall()
            if not rows:
                return
            yield from ((key.hex(), content) for key, content in rows)
            after = rows[-1][0]

    def erase(self, digests: Iterable[str]) -> None:
        with self._database(writing=True) as database:
            for key in map(bytes.fromhex, digests):
                if row := database.execute(_FIND, (key,)).fetchone():
                    _delete(database, key, row[0])
        with self._database() as database:
            database.execute("VACUUM")  # A page that was split may keep a stale copy of a row.

    @contextmanager
    def _database(self, *, writing: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connect() as database:
                if writing:
                    database.execute("BEGIN IMMEDIATE")
                yield database
        except sqlite3.Error as error:
            with suppress(FileNotFoundError):  # SQLite only says that it cannot open its journal.
                if (disk := os.statvfs(self._path)).f_files and not disk.f_favail:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise OSError(None, f"{self._path.name}: {error}") from error

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            database = sqlite3.connect(self._path, timeout=_WAIT_S, check_same_thread=False)
            weakref.finalize(self, database.close)
            # A commit survives a power cut, and a purged secret does not linger in free pages.
            database.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON")
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'blobs'").fetchone():
                database.executescript(_SCHEMA)
            self._connection = database
        return self._connection


def _delete(database: sqlite3.Connection, key: bytes, row: int) -> None:
    database.execute("DELETE FROM blobs WHERE digest = ?", (key,))
    database.execute("DELETE FROM contents WHERE id = ?", (row,))
