"""Store one SQLite index for each project. Any of them can be deleted and rebuilt."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from refold.events import VERSION
from refold.events.errors import RefoldError, StorageError
from refold.events.store.blobs import digest_of
from refold.events.store.home import Home
from refold.events.store.lock import FileLock
from refold.runtime.features.search.progress import Progress
from refold.runtime.search_terms import TOKENIZER
from refold.sandbox.files.remove import remove
from refold.sandbox.files.safe_read import read_file

T = TypeVar("T")

_FILE, _PROJECT, _LOCK = "index.sqlite", "project", "lock"
_BUSY_S = 30
# Paths are bytes, since they need not be UTF-8. Ids of chunks and vectors only ever grow. With a
# larger hash table, FTS5 writes fewer segments that it must merge later.
_SCHEMA = f"""
CREATE TABLE files (id INTEGER PRIMARY KEY, path BLOB UNIQUE, stamp INTEGER, digest TEXT);
CREATE TABLE chunks (id INTEGER PRIMARY KEY AUTOINCREMENT, file INTEGER, key BLOB,
    kind TEXT, name TEXT, start INTEGER, end INTEGER, text TEXT);
CREATE INDEX chunks_by_file ON chunks (file);
CREATE VIRTUAL TABLE terms USING fts5 (name, path, body, content='', tokenize='{TOKENIZER}');
INSERT INTO terms (terms, rank) VALUES ('hashsize', 16777216);
CREATE TABLE symbols (file INTEGER, kind TEXT, name TEXT, within TEXT, start INTEGER, end INTEGER);
CREATE INDEX symbols_by_file ON symbols (file);
CREATE TABLE models (id INTEGER PRIMARY KEY, name TEXT UNIQUE, size INTEGER, done INTEGER);
CREATE TABLE vectors (id INTEGER PRIMARY KEY AUTOINCREMENT, model INTEGER, key BLOB, signs BLOB,
    vector BLOB, UNIQUE (model, key));
"""
_VERSION = int(digest_of(f"{VERSION}{_SCHEMA}".encode())[:7], 16)
_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
)


class IndexStore:
    def __init__(self, home: Home, workspace: Path) -> None:
        self._home, self._workspace = home, os.fsencode(workspace)
        self.folder = _root(home) / digest_of(self._workspace)[:32]
        self._file = self.folder / _FILE

    def use(self, work: Callable[[sqlite3.Connection], T], progress: Progress) -> T:
        """Run `work` on the index under a lock. If the index is damaged, retry on a new one."""
        try:
            with locked(self.folder / _LOCK, progress):
                try:
                    return self._run(work)
                except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
                    if code & 0xFF not in _DAMAGE:  # The higher bytes only add detail.
                        raise
                _discard(self.folder)
                return self._run(work)
        except (sqlite3.Error, OSError, StorageError) as error:
            # Not a StorageError, which would end the session: the log is not affected.
            reason = error.__cause__ or error
            raise RefoldError(f"cannot keep the search index in {self.folder}: {reason}") from None

    def start_from_a_copy(self, db: sqlite3.Connection, sample: Sequence[str]) -> None:
        """Copy the index of another folder that has most of these paths, if there is one."""
        paths = [os.fsencode(path) for path in sample]
        count = f"SELECT count(*) FROM files WHERE path IN ({','.join('?' * len(paths))})"
        for folder in sorted(_indexes(self._home), key=_written, reverse=True):
            if folder == self.folder:
                continue
            with suppress(sqlite3.Error), closing(_connect(folder / _FILE)) as other:
                is_usable = _version_of(other) == _VERSION
                if is_usable and 2 * other.execute(count, paths).fetchone()[0] > len(paths):
                    other.backup(db)
                    break
        _mark_as_new(db)
        remove_unused(self._home)

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._file.exists():
            with closing(_connect(self._file)) as db:
                if _version_of(db) == _VERSION:
                    with db:
                        return work(db)
        _discard(self.folder)
        for path in (self.folder / _PROJECT, self._file):
            path.touch(0o600)
        (self.folder / _PROJECT).write_bytes(self._workspace)
        with closing(_connect(self._file)) as db, db:
            db.executescript(f"BEGIN; {_SCHEMA} PRAGMA user_version = {_VERSION}; COMMIT")
            _mark_as_new(db)
            return work(db)


def add_lookups(db: sqlite3.Connection) -> None:
    """Create the indexes that only queries need. Filling them last is quicker than row by row."""
    db.execute("CREATE INDEX IF NOT EXISTS chunks_by_key ON chunks (key)")
    db.execute("CREATE INDEX IF NOT EXISTS symbols_by_name ON symbols (name)")


def identity(db: sqlite3.Connection) -> int:
    """Return an id that changes when the index is rebuilt, which invalidates earlier reads."""
    return int(db.execute("PRAGMA application_id").fetchone()[0])


def remove_unused(home: Home, *, dry_run: bool = False) -> int:
    """Remove the indexes of folders that are gone, and return their size."""
    size = 0
    for folder in _indexes(home):
        project = read_file(folder / _PROJECT)
        is_being_made = not project and time.time() - _written(folder) < _BUSY_S
        if not (os.path.isdir(project) or is_being_made):
            lock = FileLock(folder / _LOCK)
            if lock.try_acquire():
                with suppress(OSError):
                    size += (folder / _FILE).stat().st_size
                if not dry_run:
                    with suppress(OSError):
                        remove(folder)
                lock.release()
    return size


def remove_all(home: Home) -> None:
    """Delete every index, for a purge. A search would miss a secret that was split into terms."""
    for folder in _indexes(home):
        with locked(folder / _LOCK, Progress()):
            _discard(folder)


@contextmanager
def locked(path: Path, progress: Progress) -> Iterator[None]:
    lock = FileLock(path)
    while not lock.try_acquire():
        progress("waiting for another process that is indexing this folder")
        time.sleep(0.005)
    try:
        yield
    finally:
        lock.release()


def _discard(folder: Path) -> None:
    for path in folder.glob(f"{_FILE}*"):
        path.unlink(missing_ok=True)


def _root(home: Home) -> Path:
    return home.folder / "cache" / "index"


def _indexes(home: Home) -> list[Path]:
    return [lock.parent for lock in _root(home).glob(f"*/{_LOCK}")]


def _written(folder: Path) -> float:
    with suppress(OSError):
        return folder.stat().st_mtime  # Each transaction makes a journal in it.
    return 0


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, timeout=_BUSY_S)
    db.execute("PRAGMA temp_store = MEMORY")  # No piece of the project goes to /tmp.
    return db


def _version_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _mark_as_new(db: sqlite3.Connection) -> None:
    db.execute(f"PRAGMA application_id = {int.from_bytes(os.urandom(4)) >> 1}")
