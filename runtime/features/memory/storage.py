"""The memories of one home on disk: changed by one process at a time, with their index."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from refold.events.errors import RefoldError
from refold.events.secrets.redactor import Redactor, as_bytes, as_text
from refold.events.store.atomic_write import replace_file
from refold.events.store.disk import storing
from refold.events.store.home import Home
from refold.events.store.lock import FileLock
from refold.runtime.features.memory import file
from refold.runtime.features.memory.file import MemoryLine
from refold.runtime.features.memory.index import Index, stamp_of

T = TypeVar("T")


class MemoryStorage:
    def __init__(self, home: Home) -> None:
        self.path = home.memories
        self._index = self.path.with_name("index.sqlite")
        self._lock_path = home.folder / "locks" / self.path.name

    def owns(self, path: Path) -> bool:
        return path in (self.path, self._index, *self._drafts())

    @contextmanager
    def changing(self) -> Iterator[list[MemoryLine]]:
        """The lines, to be changed in place. If the block raises, nothing is written."""
        with FileLock(self._lock_path):
            before = file.read(self.path)
            lines = before.copy()
            yield lines
            with storing(self.path):
                for draft in self._drafts():  # What a kill left may hold what is being removed.
                    draft.unlink()
                if lines[: len(before)] != before:  # First, so that no kill leaves a trace there.
                    self._index.unlink(missing_ok=True)
            if lines != before:
                replace_file(self.path, b"".join(line.raw + b"\n" for line in lines))
            if self.path.exists():
                self._reindex(extend=True, keep=True).close()

    def ask(self, question: Callable[[Index], T]) -> T:
        """Never waits for a writer. An index that is stale or damaged is made again."""
        with (
            suppress(sqlite3.Error, ValueError, TypeError),
            closing(Index.at(self._index)) as index,
        ):
            if index.is_of(stamp_of(self.path)):
                return question(index)
        lock, is_ours = FileLock(self._lock_path), False
        with suppress(RefoldError):
            is_ours = self.path.exists() and lock.try_acquire()
        try:
            with closing(self._reindex(extend=False, keep=is_ours)) as index:
                return question(index)
        finally:
            lock.release()

    def mask(self, redactor: Redactor) -> None:
        """Take secrets out, and keep the rest of each memory."""
        with self.changing() as lines:
            for at, (raw, memory, _) in enumerate(lines):
                if memory is None:
                    lines[at] = MemoryLine(as_bytes(redactor.text(as_text(raw))))
                elif (text := redactor.text(memory.text)) != memory.text:
                    lines[at] = file.line_of(replace(memory, text=text))
            with storing(self._index):  # It may have outlived a line that was deleted by hand.
                self._index.unlink(missing_ok=True)

    def _reindex(self, *, extend: bool, keep: bool) -> Index:
        stamp, earlier = stamp_of(self.path), b""
        lines = file.read(self.path)
        memories, damage = file.memories_in(lines), file.damage_in(lines, self.path)
        if extend:
            with suppress(OSError):
                earlier = self._index.read_bytes()
        try:
            index = Index.of(memories, stamp, damage, earlier)
        except sqlite3.Error:
            index = Index.of(memories, stamp, damage, b"")
        if keep:
            with suppress(RefoldError):  # On a full disk, each reader makes its own.
                replace_file(self._index, index.as_bytes())
        return index

    def _drafts(self) -> list[Path]:
        names = (self.path.name, self._index.name)
        return [path for name in names for path in self.path.parent.glob(f".{name}.????????")]
