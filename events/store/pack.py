"""Stores many small blobs in one SQLite file, so that thousands need one sync and little space."""

import errno
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Set, Sized
from contextlib import contextmanager, suppress
from itertools import islice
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
_FIND_KEYS = "SELECT digest FROM blobs WHERE digest IN ({})"
_FIND_ROWS = "SELECT digest, id, content FROM blobs JOIN contents USING (id) WHERE digest IN ({})"
_LAST_ROW = "SELECT coalesce(max(id), 0) FROM contents"
_RENEW = "UPDATE blobs SET used = ? WHERE digest IN ({})"
_PAGE = """
SELECT digest, content FROM blobs JOIN contents USING (id)
WHERE digest > ? AND typeof(content) = 'blob' ORDER BY digest LIMIT 200
"""
_DELETED_TOGETHER_MAX = 1024
# One statement for many rows is several times as fast. Old versions of SQLite allow 999 values.
_ROWS_TOGETHER, _BYTES_TOGETHER = 300, 256 * 1024


class Pack:
    """Maps digests to bytes. Any failure is an OSError, as it is for a blob in its own file."""

    def __init__(self, path: Path, *, wait_s: float = 120) -> None:
        if not path.exists():
            with suppress(FileExistsError):  # SQLite would let other users read it.
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            sync_folder(path.parent)
        self._path, self._wait_s = path, wait_s
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def get(self, digest: str) -> bytes | None:
        with self._database() as database:
            row = database.execute(_FIND, (bytes.fromhex(digest),)).fetchone()
        return row[1] if row and isinstance(row[1], bytes) else None

    def get_all(self, digests: Iterable[str]) -> dict[str, bytes]:
        keys = list(map(bytes.fromhex, digests))
        with self._database() as database:
            rows = database.execute(_FIND_ALL.format(_marks(keys)), keys).fetchall()
        return {key.hex(): content for key, content in rows}

    def add(self, contents: Iterable[tuple[str, bytes]]) -> None:
        """Store each content under its digest in one transaction, replacing a damaged copy."""
        now = time.time()
        with self._database(writing=True) as database:
            (last_row,) = database.execute(_LAST_ROW).fetchone()
            for some in _groups(contents):
                found = database.execute(_FIND_ROWS.format(_marks(some)), list(some))
                known = {key: (row, stored) for key, row, stored in found}
                new: list[object] = []
                names: list[object] = []
                for key, content in some.items():
                    row, stored = known.get(key) or (last_row := last_row + 1, None)
                    if stored != content:
                        new += row, content
                    names += key, row, now
                _replace(database, "contents", 2, new)
                _replace(database, "blobs", 3, names)

    def renew(self, digests: Iterable[str]) -> list[str]:
        """Mark blobs as just used, and return the digests of those that are missing."""
        now, missing = time.time(), list[str]()
        with self._database(writing=True) as database:
            rest = iter(sorted(map(bytes.fromhex, digests)))
            while keys := list(islice(rest, _ROWS_TOGETHER)):
                marks = _marks(keys)
                if database.execute(_RENEW.format(marks), (now, *keys)).rowcount < len(keys):
                    found = {key for (key,) in database.execute(_FIND_KEYS.format(marks), keys)}
                    missing += (key.hex() for key in keys if key not in found)
        return missing

    def sweep(self, keep: Set[str], used_before: float, dry_run: bool) -> list[int]:
        """Delete the blobs that are neither kept nor recent, and return their sizes.

        The caller must keep writers out, because this takes several transactions.
        """
        with self._database() as database:
            old = database.execute(
                "SELECT digest, id, length(content) FROM blobs JOIN contents USING (id)"
                " WHERE used <= ?",
                (used_before,),
            )
            doomed = [(key, row, size) for key, row, size in old if key.hex() not in keep]
        # SQLite copies what it deletes to its journal first. The transactions start small, so that
        # on a disk that is nearly full each one makes room for the next.
        done = 0
        while done < len(doomed) and not dry_run:
            batch = doomed[done : done + min(done // 4 + 1, _DELETED_TOGETHER_MAX)]
            with self._database(writing=True) as database:
                for key, row, _ in batch:
                    _delete(database, key, row)
            done += len(batch)
        return [size for _, _, size in doomed]

    def copies(self) -> Iterator[tuple[str, bytes]]:
        """Yield every blob. A few are read at a time, so a slow reader never blocks a writer."""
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
        self.vacuum()

    def vacuum(self) -> None:
        """Rewrite the file, because a page that was split may keep a copy of a deleted row."""
        with self._database() as database:
            # Mapping the file saves a system call for each page, and so half of the time.
            database.executescript(f"PRAGMA mmap_size = {2**31}; VACUUM; PRAGMA mmap_size = 0")

    @contextmanager
    def _database(self, *, writing: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connect() as database:
                if writing:
                    database.execute("BEGIN IMMEDIATE")
                yield database
        except sqlite3.Error as error:
            if writing and self._connection:
                # After a failed write, SQLite gives the space back only when it next reads.
                with self._lock, suppress(sqlite3.Error):
                    self._connection.execute("PRAGMA schema_version")
            is_full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
            # With no inode left, SQLite only says that it cannot open its journal.
            with suppress(FileNotFoundError):
                if is_full or ((disk := os.statvfs(self._path)).f_files and not disk.f_favail):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise OSError(None, f"{self._path.name}: {error}") from error

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            database = sqlite3.connect(self._path, timeout=self._wait_s, check_same_thread=False)
            weakref.finalize(self, database.close)
            # A commit survives a power cut, and a purged secret does not linger in free pages.
            database.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON")
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'blobs'").fetchone():
                database.executescript(_SCHEMA)
            self._connection = database
        return self._connection


def _groups(contents: Iterable[tuple[str, bytes]]) -> Iterator[dict[bytes, bytes]]:
    """Yield the contents by key, a few at a time. They may be a stream too large for memory."""
    group, size = dict[bytes, bytes](), 0
    for digest, content in contents:
        group[bytes.fromhex(digest)], size = content, size + len(content)
        if len(group) >= _ROWS_TOGETHER or size >= _BYTES_TOGETHER:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _marks(values: Sized) -> str:
    return ",".join("?" * len(values))


def _replace(database: sqlite3.Connection, table: str, columns: int, values: list[object]) -> None:
    if values:
        rows = ",".join([f"({_marks(range(columns))})"] * (len(values) // columns))
        database.execute(f"REPLACE INTO {table} VALUES {rows}", values)


def _delete(database: sqlite3.Connection, key: bytes, row: int) -> None:
    database.execute("DELETE FROM blobs WHERE digest = ?", (key,))
    database.execute("DELETE FROM contents WHERE id = ?", (row,))
