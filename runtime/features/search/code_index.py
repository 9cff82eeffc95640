"""The public API of code search. Every query first brings the index up to date."""

import math
import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import RefoldError, UsageError
from refold.events.files import encode_path, shown_path
from refold.events.store.charges import record_charge
from refold.events.store.home import Home
from refold.runtime.features.search import embedding_models, ranking
from refold.runtime.features.search.chunks import Chunk, excerpt
from refold.runtime.features.search.progress import Progress
from refold.runtime.features.search.results import Graph, Hit, Place, Results
from refold.runtime.features.search.store import IndexStore
from refold.runtime.features.search.updater import Updater
from refold.runtime.project.project import Project
from refold.sandbox.browse import Bounds
from refold.sandbox.exec.paths import Paths
from refold.sandbox.outline.symbols import Symbol

if TYPE_CHECKING:
    from refold.runtime.features.search.embedder import Embedder

T = TypeVar("T")

MAX_QUERY_CHARS, MAX_HITS = 1000, 50
_EMBEDDING_WAIT_S = 3  # How long a search waits for the embedding that it has started.
_ENOUGH_EMBEDDED = 0.9  # With less, the chunks that were embedded first would be favoured.


class CodeIndex:
    """A project's search index. Its methods block, and may be called from several threads."""

    def __init__(
        self,
        project: Project,
        hidden: Callable[[], Iterable[Path]],
        charge: embedding_models.OnCharge | None = None,
    ) -> None:
        """`charge` is told of each paid request, from any thread. By default they are recorded."""
        workspace, home = project.workspace, project.home
        settings, keys = project.settings, project.keys
        self._workspace, self._hidden, self._secrets = workspace, hidden, keys.secrets
        self.warnings = settings.warnings
        self._store = IndexStore(home, workspace)
        self._updater = Updater(self._store, keys.secrets)
        self._embedder: Embedder | None = None
        self._unusable = ""  # Why there is no embedder, though the settings ask for one.
        try:
            model = embedding_models.chosen(
                settings, keys, charge or partial(record_charge, home.folder, workspace)
            )
        except UsageError as error:
            model, self._unusable = None, str(error)
        if model:
            from refold.runtime.features.search import embedder

            self._embedder = embedder.Embedder(
                model, self._store, self._bounds, keys.secrets.with_patterns(workspace)
            )

    @classmethod
    def open(
        cls,
        workspace: Path | str = ".",
        *,
        trust: bool = False,
        environment: Mapping[str, str] = os.environ,
    ) -> Self:
        """Open a folder's index, with the settings that a session there would have."""
        home, folder = Home.named_in(environment), Path(workspace).resolve()
        if not folder.is_dir():
            raise UsageError(f"there is no folder {workspace}")
        project = Project.load(home, folder, environment, trust=trust)
        paths, access = (
            Paths(folder, home.folder, environment),
            Access(hidden=project.always_hidden),
        )
        return cls(project, lambda: paths.hidden(access))

    def search(self, query: str, limit: int = 10, progress: Progress | None = None) -> Results:
        """Return the chunks that best match a description or a name."""
        query, progress = _checked(query, "a query"), progress or Progress()
        if not 1 <= limit <= MAX_HITS:
            raise UsageError(f"the limit is from 1 to {MAX_HITS}")
        embedder = self._embedder

        def find(db: sqlite3.Connection, vector: Sequence[float] | None, why: str) -> Results:
            meaning = embedder.vectors.nearest(db, vector) if embedder and vector else {}
            found = ranking.ranked(db, query, ranking.by_words(db, query), meaning)
            hits = tuple(self._hit(path, chunk, query) for path, chunk in islice(found, limit))
            return Results(hits, bool(vector), why and f"Ranked by words alone: {why}.")

        if not embedder:
            return self._ask(lambda db: find(db, None, self._unusable), progress)
        # The index is not locked while a model works, which may be a slow endpoint.
        vector = embedder.of_query(query)

        def find_if_ready(db: sqlite3.Connection) -> Results | None:
            return find(db, vector, "") if vector and embedder.share_done(db) == 1 else None

        def find_anyway(db: sqlite3.Connection) -> Results:
            share = embedder.share_done(db)
            if vector and share >= _ENOUGH_EMBEDDED:
                return find(db, vector, "")
            state = f"{int(share * 100)}% is embedded" if vector else "the model is still loading"
            return find(db, None, embedder.problem or f"{state}. `refold index` finishes that")

        if results := self._ask(find_if_ready, progress):
            return results
        if embedder.start():
            embedder.wait(_EMBEDDING_WAIT_S, progress)
        vector = vector or embedder.of_query(query)
        return self._ask(find_anyway, progress)

    def graph(self, name: str, limit: int = 50, progress: Progress | None = None) -> Graph:
        """Return a name's definitions, callers and subclasses.

        `Class.method` narrows the definitions. Callers and subclasses match only the last part.
        """
        parts = re.split(r"\.|::", _checked(name, "a name").removesuffix("()"))
        query = (
            "SELECT path, kind, name, within, start, end FROM symbols "
            "JOIN files ON files.id = file WHERE name = ? ORDER BY path, start"
        )
        rows = self._ask(
            lambda db: db.execute(query, parts[-1:]).fetchall(), progress or Progress()
        )
        definitions, callers, subclasses = [], [], []
        for path, *fields in rows:
            symbol = Symbol(*fields)
            place = Place(_shown(path), symbol.start, symbol.within)
            if symbol.kind == "call":
                callers.append(place)
            elif symbol.kind == "base":
                subclasses.append(place)
            elif symbol.full_name.split(".")[-len(parts) :] == parts:
                definitions.append(replace(place, name=symbol.full_name))
        return Graph(
            name=".".join(parts),
            definitions=tuple(definitions[:limit]),
            callers=tuple(callers[:limit]),
            subclasses=tuple(subclasses[:limit]),
            left_out=sum(len(places[limit:]) for places in (definitions, callers, subclasses)),
        )

    def build(self, progress: Progress | None = None) -> dict[str, int]:
        """Finish the index, embeddings included, and count its files and chunks."""
        progress = progress or Progress()
        query = "SELECT count(DISTINCT file), count(*) FROM chunks"
        files, chunks = self._ask(lambda db: db.execute(query).fetchone(), progress)
        if embedder := self._embedder:
            embedder.wait(math.inf, progress)  # For a run that began before the latest edits.
            embedder.start(despite_failure=True)
            embedder.wait(math.inf, progress)
        problem = embedder.problem if embedder else self._unusable
        if problem:
            raise RefoldError(f"words can be searched, but {problem}")
        return {"files": files, "chunks": chunks, "embedded": chunks if embedder else 0}

    def close(self) -> None:
        """Stop parsing and embedding. Finished work is kept."""
        self._updater.close()
        if self._embedder:
            self._embedder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, question: Callable[[sqlite3.Connection], T], progress: Progress) -> T:
        def work(db: sqlite3.Connection) -> T:
            self._updater.update(db, self._bounds(), progress)
            return question(db)

        return self._store.use(work, progress)

    def _bounds(self) -> Bounds:
        """Return the bounds. Hidden paths outside the project are left out, for speed."""
        root = str(self._workspace)
        inside = f"{root.rstrip('/')}/".casefold()
        hidden = (str(path) for path in self._hidden() if f"{path}/".casefold().startswith(inside))
        return Bounds((root,), tuple(hidden))

    def _hit(self, path: str, chunk: Chunk, query: str) -> Hit:
        # Mask before lines are cut. A key may have become known since the chunk was indexed.
        chunk = chunk._replace(text=self._secrets.mask(chunk.text))
        lines = excerpt(chunk, query)
        return Hit(_shown(path), chunk.start, chunk.end, chunk.kind, chunk.name, lines)


def _shown(path: str | bytes) -> str:
    return shown_path(encode_path(os.fsdecode(path))).replace("\n", "\\n")


def _checked(text: str, what: str) -> str:
    text = text.strip().encode(errors="replace").decode()
    if not 0 < len(text) <= MAX_QUERY_CHARS:
        raise UsageError(f"give {what} of 1 to {MAX_QUERY_CHARS:,} characters")
    return text
