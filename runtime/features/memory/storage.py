"""Read and write the file of memories. Each has its own line, so damage stays within one line."""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from refold.events.errors import RefoldError
from refold.events.secrets.masking import Secrets
from refold.events.secrets.redaction import as_bytes, as_text
from refold.events.store.atomic_write import replace_file
from refold.events.store.disk import read_at_most, storing
from refold.events.store.home import Home
from refold.events.store.lock import FileLock

MAX_MEMORIES = 20_000
MAX_LINES = 5 * MAX_MEMORIES
MAX_TEXT_BYTES = 1000
MAX_FILE_BYTES = 64 * 2**20


class Memory(Struct, frozen=True, kw_only=True):
    """One fact that the user saved."""

    format: Literal[1] = 1
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}\Z")]
    text: Annotated[str, Meta(min_length=1, max_length=MAX_TEXT_BYTES)]
    project: str | None  # As `encode_path` writes it. None means every project.
    always: bool = False  # Whether it is recalled for every prompt.
    saved: str = ""
    inode: int | None = None  # The project folder's inode, used only to notice that it was renamed.


class MemoryLine(NamedTuple):
    """One line of the file.

    An unchanged line is written back as it was read, so neither a damaged line nor one from a newer
    refold is lost.
    """

    raw: bytes
    memory: Memory | None = None
    problem: str = ""


_DECODER = msgspec.json.Decoder(Memory)


class MemoryStorage:
    """The file of memories in one home folder."""

    def __init__(self, home: Home) -> None:
        self.path = home.memories
        self._old_index = self.path.with_name("index.sqlite")  # Version 0.1.0 stored one.
        self._lock_path = home.folder / "locks" / self.path.name

    def read(self) -> bytes:
        """Return the file's content, without waiting for a writer."""
        with suppress(OSError):
            self._old_index.unlink()
        try:
            return read_at_most(self.path, MAX_FILE_BYTES >> 20)
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise RefoldError(f"cannot read {self.path}: {error.strerror}") from error

    @contextmanager
    def changing(self) -> Iterator[list[MemoryLine]]:
        """Lock the file and yield its lines, to be changed in place and then saved.

        If the block raises, nothing is saved.
        """
        with FileLock(self._lock_path):
            before = parse(self.read(), self.path)
            lines = before.copy()
            yield lines
            with storing(self.path):
                for leftover in self._leftovers():  # It may hold a text that is being removed.
                    leftover.unlink(missing_ok=True)
            if lines != before:
                replace_file(self.path, b"".join(line.raw + b"\n" for line in lines))

    def owns(self, path: Path) -> bool:
        """Return whether `mask` cleans or deletes this file."""
        return path in (self.path, *self._leftovers())

    def mask(self, secrets: Secrets) -> None:
        """Mask the secrets in every memory, and keep the rest of its text."""
        with self.changing() as lines:
            for at, (raw, memory, _) in enumerate(lines):
                if memory is None:
                    lines[at] = MemoryLine(as_bytes(secrets.redact(as_text(raw))))
                elif (text := secrets.redact(memory.text)) != memory.text:
                    lines[at] = line_of(replace(memory, text=text))

    def _leftovers(self) -> list[Path]:
        """List the old index, and the temporary files of writers that were killed."""
        names = (self.path.name, self._old_index.name)
        drafts = (path for name in names for path in self.path.parent.glob(f".{name}.????????"))
        return [self._old_index, *drafts]


def line_of(memory: Memory) -> MemoryLine:
    """Encode a memory as a line."""
    return MemoryLine(msgspec.json.encode(memory), memory)


def parse(content: bytes, path: Path) -> list[MemoryLine]:
    """Split the content of the file at `path` into lines, leaving out blank ones."""
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise RefoldError(f"{path} has over {MAX_LINES:,} lines, which is too many for memories")
    lines, ids = [], set[str]()
    for number, raw in enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not raw.strip():
            continue
        try:
            memory = _DECODER.decode(raw)
            if memory.id in ids:
                raise ValueError("an earlier line has its id")
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            why = "a newer refold wrote it" if "`$.format`" in str(error) else str(error)[:100]
            lines.append(MemoryLine(raw, problem=f"line {number}: {why}"))
        else:
            ids.add(memory.id)
            lines.append(MemoryLine(raw, memory))
    return lines


def memories_in(lines: Iterable[MemoryLine]) -> list[Memory]:
    """Return the memories of the lines that could be read."""
    return [line.memory for line in lines if line.memory]


def damage_in(lines: Iterable[MemoryLine], path: Path) -> str:
    """Return a warning about the lines that could not be read, or "" if there are none."""
    if not (problems := [line.problem for line in lines if line.problem]):
        return ""
    more = f"; and {len(problems) - 3:,} more lines" if len(problems) > 3 else ""
    return f"{path}, {'; '.join(problems[:3])}{more}. That is kept, but skipped until you fix it"
