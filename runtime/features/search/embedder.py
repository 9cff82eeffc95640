"""Embed an index's chunks in a background thread, so that no search waits long."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from refold.events.errors import RefoldError
from refold.events.secrets.masking import Secrets
from refold.runtime.features.search.embedding_models import EmbeddingModel
from refold.runtime.features.search.progress import Progress
from refold.runtime.features.search.store import IndexStore, identity, locked
from refold.runtime.features.search.vectors import Vectors
from refold.sandbox.browse import Bounds

_BATCH, _ROWS_PER_QUERY = 32, 1000
_EMBEDDED_CHARS = 1500
_RETRY_S = 60


class _Closed(Exception):
    pass


class _Batch(NamedTuple):
    source: int  # The identity of the index.
    after: int
    through: int
    texts: dict[bytes, str]


class Embedder:
    def __init__(
        self,
        model: EmbeddingModel,
        store: IndexStore,
        bounds: Callable[[], Bounds],
        secrets: Secrets,
    ) -> None:
        self.vectors = Vectors(model.name)
        self.problem = ""
        self._is_loaded = False
        self._model, self._store, self._bounds = model, store, bounds
        self._secrets = secrets
        self._worker: threading.Thread | None = None
        self._starting = threading.Lock()
        self._is_closed = False
        self._activity = "loading the embedding model"
        self._retry_at = 0.0

    def share_done(self, db: sqlite3.Connection) -> float:
        query = "SELECT count(*) FROM chunks WHERE id > ?"
        left: int = db.execute(query, [self.vectors.done(db)]).fetchone()[0]
        if not left:
            return 1
        total: int = db.execute("SELECT count(*) FROM chunks").fetchone()[0]
        return 1 - left / total

    def start(self, *, despite_failure: bool = False) -> bool:
        """Start the thread. Return False if it is already running or failed recently."""
        with self._starting:
            if self._is_working() or (time.monotonic() < self._retry_at and not despite_failure):
                return False
            self.problem, self._retry_at = "", 0
            self._worker = threading.Thread(target=self._work, daemon=True)
            self._worker.start()
            return True

    def wait(self, limit_s: float, progress: Progress) -> None:
        deadline = time.monotonic() + limit_s
        while self._worker and self._is_working() and time.monotonic() < deadline:
            progress(self._activity)
            self._worker.join(0.05)

    def of_query(self, query: str) -> Sequence[float] | None:
        if self._is_loaded and not self.problem:
            try:
                return self._embed([query])[0]
            except RefoldError as error:
                self._fail(error)
        return None

    def close(self) -> None:
        self._is_closed = True

    def _is_working(self) -> bool:
        return bool(self._worker and self._worker.is_alive())

    def _embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        # Mask before cutting, because a cut could split a key.
        return self._model.embed([self._secrets.mask(text)[:_EMBEDDED_CHARS] for text in texts])

    def _work(self) -> None:
        progress, use = Progress(check=self._check_open), self._store.use
        try:
            if not self._is_loaded:
                self._model.load()
                self._is_loaded = True
            self._activity = "embedding the code"
            if not use(self._next, progress):
                return
            with locked(self._store.folder / "embedding", progress):  # Embed each chunk once.
                while batch := use(self._next, progress):
                    self._check_open()
                    found = self._embed(list(batch.texts.values())) if batch.texts else ()
                    self._check_open()
                    use(partial(self._keep, batch, found), progress)
                use(self.vectors.tidy, progress)
        except _Closed:
            return
        except RefoldError as error:
            self._fail(error)

    def _next(self, db: sqlite3.Connection) -> _Batch | None:
        after = through = self.vectors.done(db)
        bounds = self._bounds()  # They may have narrowed since the index was brought up to date.
        texts: dict[bytes, str] = {}
        for row, path, key, name, text in db.execute(
            "SELECT chunks.id, path, key, name, text FROM chunks JOIN files ON files.id = file "
            "WHERE chunks.id > ? ORDER BY chunks.id LIMIT ?",
            [after, _ROWS_PER_QUERY],
        ):
            if len(texts) == _BATCH:
                break
            through = row
            is_hidden = bounds.hides(f"{bounds.roots[0]}/{os.fsdecode(path)}")
            if not (is_hidden or self.vectors.has(db, key)):
                texts[key] = f"{name}\n{text}"
        return _Batch(identity(db), after, through, texts) if through > after else None

    def _keep(
        self, batch: _Batch, found: Sequence[Sequence[float]], db: sqlite3.Connection
    ) -> None:
        if identity(db) == batch.source:  # Otherwise the index was purged or rebuilt meanwhile.
            self.vectors.add(db, dict(zip(batch.texts, found, strict=True)))
            self.vectors.advance(db, batch.after, batch.through)
            left = "SELECT max(id) - ? FROM chunks"
            count = max(0, db.execute(left, [batch.through]).fetchone()[0] or 0)
            self._activity = f"embedding the code: {count:,} chunks to go"

    def _fail(self, error: RefoldError) -> None:
        self.problem, self._retry_at = str(error), time.monotonic() + _RETRY_S

    def _check_open(self) -> None:
        if self._is_closed:
            raise _Closed
