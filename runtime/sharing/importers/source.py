"""Read another program's JSONL file within limits, and find the current branch of its records."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.log.lines import MAX_VALUES, is_too_intricate
from refold.runtime.providers.wire import Json, string
from refold.runtime.sharing.importers.fields import decoded, objects
from refold.runtime.sharing.importers.transcript import ImportedEntry

MAX_FILE_BYTES = 1024 * 2**20
MAX_LINE_BYTES = 64 * 2**20
MAX_REWRITES = 2000
_OPENING_LINES = 20
_LINES_NAMED = 3
_TEXT_BLOCKS = {"text", "input_text", "output_text", "summary_text", "reasoning_text"}

ABANDONED_BRANCHES = "Abandoned branches were left out, with their commands and usage."
ENCRYPTED_REASONING = "Encrypted reasoning was left out."
STRAY_RESULTS = "Results whose calls are not in the file were left out."


class SourceFile:
    """A file of JSON records, and the notes about what was left out of the import."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: dict[str, None] = {}  # An ordered set.
        self.ts = 0  # The time of the latest record that has one.
        self._size = self._rewrites = 0
        self._hash = hashlib.sha256()

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def note(self, text: str) -> None:
        self.notes[text] = None

    def refusal(self, reason: str) -> RefoldError:
        return RefoldError(f"cannot import {self.path}: {reason}")

    def count_rewrite(self) -> None:
        """Count a compaction or exclusion. They are limited, since each is costly."""
        self._rewrites += 1
        if self._rewrites > MAX_REWRITES:
            raise self.refusal(f"it has over {MAX_REWRITES:,} compactions and context edits")

    def opening(self) -> Iterator[Json]:
        """Yield the first few records, which identify the program."""
        if not os.path.isfile(self.path):
            return
        with self._opened(self.path) as file:
            for _ in range(_OPENING_LINES):
                line = file.readline(MAX_LINE_BYTES)
                yield decoded(_text_of(line))
                if not line.endswith(b"\n"):
                    return

    def __iter__(self) -> Iterator[Json]:
        return self.records(self.path)

    def records(self, path: Path) -> Iterator[Json]:
        """Yield the records of this file, or of a file that it continues."""
        unreadable = 0
        with self._opened(path) as file:
            self._size += os.fstat(file.fileno()).st_size
            if self._size > MAX_FILE_BYTES:
                raise self.refusal("it is over 1 GB")
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                if len(line) == MAX_LINE_BYTES:
                    raise self.refusal(f"line {number} is over 64 MB")
                if is_too_intricate(text := _text_of(line)):
                    raise self.refusal(f"line {number} holds over {MAX_VALUES:,} values")
                if path is self.path:
                    self._hash.update(line)
                if record := decoded(text):
                    self.ts = _time(string(record, "timestamp")) or self.ts
                    yield record
                elif line.strip() and unreadable < _LINES_NAMED:
                    unreadable += 1
                    self.note(f"Line {number} of {path.name} is torn or damaged, and was left out.")
                elif line.strip():
                    self.note("More lines are damaged, and were left out.")

    def texts(self, content: object) -> list[str]:
        """Return the texts in a string or list of blocks. Other blocks become placeholders."""
        if isinstance(content, str):
            return [content]
        return [text for block in objects(content) if (text := self._text(block))]

    def text(self, content: object) -> str:
        return "\n".join(self.texts(content))

    def _text(self, block: Json) -> str:
        kind = string(block, "type")
        if kind in _TEXT_BLOCKS:
            return string(block, "text")
        self.note("Images and other content that is not text were left out, each marked in place.")
        return f"[{kind.removeprefix('input_') or 'content'} not imported]"

    @contextmanager
    def _opened(self, path: Path) -> Iterator[BinaryIO]:
        try:
            with path.open("rb") as file:
                yield file
        except OSError as error:
            raise self.refusal(error.strerror or "it cannot be read") from error


def _text_of(line: bytes) -> str:
    return line.decode("utf-8-sig", "replace")


def _time(text: str) -> int:
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        if 1970 <= moment.year < 3000:
            return max(0, round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))
    return 0


class RecordNode(Struct, eq=False):
    id: str
    parent_id: str  # Empty at a root.
    entries: list[ImportedEntry]
    before: int  # The parent's index if it came earlier, or -1.


class RecordTree:
    """The records of a file in which each line names its parent."""

    def __init__(self, source: SourceFile) -> None:
        self._source = source
        self._nodes: list[RecordNode] = []
        self._latest: dict[str, int] = {}  # A line can be written again, under another parent.

    def add(self, node_id: str, parent_id: str, entries: list[ImportedEntry]) -> RecordNode:
        node = RecordNode(node_id, parent_id, entries, self._latest.get(parent_id, -1))
        self._latest[node_id] = len(self._nodes)
        self._nodes.append(node)
        return node

    def get(self, node_id: str) -> RecordNode | None:
        return self._nodes[self._latest[node_id]] if node_id in self._latest else None

    def span(self, first_id: str, last_id: str) -> list[RecordNode]:
        """Return the records between two ids, inclusive, in file order."""
        if first_id not in self._latest or last_id not in self._latest:
            return []
        return self._nodes[self._latest[first_id] : self._latest[last_id] + 1]

    def branch(self, leaf: RecordNode | None) -> list[RecordNode]:
        """Return the records from the root to `leaf`."""
        path: dict[RecordNode, None] = {}
        at = self._nodes.index(leaf) if leaf else -1
        while at >= 0:
            node = self._nodes[at]
            if node in path:
                raise self._source.refusal("its parent links form a cycle")
            path[node] = None
            at = self._parent(node, at)
        live = {entry for node in path for entry in node.entries}
        if any(entry not in live for node in self._nodes for entry in node.entries):
            self._source.note(ABANDONED_BRANCHES)
        return list(reversed(path))

    def _parent(self, node: RecordNode, at: int) -> int:
        if node.before >= 0 or not node.parent_id:
            return node.before
        if node.parent_id in self._latest:
            return self._latest[node.parent_id]
        # Stopping at a missing parent would lose all earlier history.
        if at:
            self._source.note("Where a line's parent is missing, the previous line was used.")
        return at - 1


def entries_of(branch: list[RecordNode]) -> list[ImportedEntry]:
    """Return a branch's entries. An entry that spans several lines appears once."""
    return list(dict.fromkeys(entry for node in branch for entry in node.entries))
