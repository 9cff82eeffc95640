"""A forked Codex session may hold only its own part, and name the session that has the rest."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from refold.runtime.providers.wire import Json, count, string
from refold.runtime.sharing.importers.fields import nested
from refold.runtime.sharing.importers.source import SourceFile

MAX_ANCESTORS = 100
_MISSING = (
    "This session is a fork, and the file with its earlier history was not found. To get that "
    "too, import it from where Codex keeps it, or put its parent's file beside it."
)


def inherited_lines(source: SourceFile, meta: Json) -> Iterator[Json]:
    """The lines of its ancestors up to each fork, the oldest first."""
    ancestors: list[tuple[Path, int]] = []
    while base := nested(meta, "history_base"):
        if len(ancestors) == MAX_ANCESTORS:
            raise source.refusal(f"it is forked over {MAX_ANCESTORS} times, or in a circle")
        path = _file_of(string(base, "thread_id"), source.path.absolute())
        if path is None:
            source.note(_MISSING)
            break
        ancestors.append((path, count(base, "end_ordinal_exclusive")))
        meta = nested(next(SourceFile(path).opening(), {}), "payload")
    for path, end in reversed(ancestors):
        yield from _before(end, source.records(path))


def _before(end: int, lines: Iterator[Json]) -> Iterator[Json]:
    return takewhile(lambda line: count(line, "ordinal") < end, lines)


def _file_of(thread_id: str, near: Path) -> Path | None:
    if not thread_id.replace("-", "").isalnum():  # It comes from the file, and goes into a path.
        return None
    name = f"rollout-*-{thread_id}.jsonl"
    found = list(near.parent.glob(name))
    for folder in near.parents[:4]:
        if folder.name in ("sessions", "archived_sessions"):
            found += folder.parent.glob(f"sessions/*/*/*/{name}")
            found += folder.parent.glob(f"archived_sessions/{name}")
    return next(filter(Path.is_file, found), None)
