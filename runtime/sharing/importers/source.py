"""Another program's JSONL file: its records, the limits on it, and what was left out of it."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from refold.events.errors import RefoldError
from refold.events.log.lines import MAX_VALUES, is_too_intricate
from refold.runtime.providers.wire import Json, string
from refold.runtime.sharing.importers.fields import decoded, objects

MAX_FILE_BYTES = 1024 * 2**20
MAX_LINE_BYTES = 64 * 2**20
MAX_REWRITES = 2000
_OPENING_LINES = 20
_LINES_NAMED = 3
_TEXT_BLOCKS = {"text", "input_text", "output_text", "summary_text", "reasoning_text"}

DEAD_BRANCHES = "Abandoned branches were left out, with their commands and usage."
SEALED_REASONING = "Encrypted reasoning was left out."
STRAY_RESULTS = "Results whose calls are not in the file were left out."


class SourceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: dict[str, None] = {}  # An ordered set.
        self.ts = 0  # Of the latest record that has a time.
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
        """A compaction or an exclusion costs as much as the whole context that it changes."""
        self._rewrites += 1
        if self._rewrites > MAX_REWRITES:
            raise self.refusal(f"it has over {MAX_REWRITES:,} compactions and context edits")

    def opening(self) -> Iterator[Json]:
        """The first few records, which tell whose file it is."""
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
        """Those of this file, or of one that it continues."""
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
        """The texts in a string or a list of blocks. Any other block leaves a mark."""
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
