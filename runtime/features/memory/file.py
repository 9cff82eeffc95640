"""The file of memories: one to a line, so that damage costs no more than its own line."""

import codecs
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from refold.events.errors import RefoldError
from refold.events.store.disk import read_at_most

MAX_MEMORIES = 20_000
MAX_LINES = 5 * MAX_MEMORIES
MAX_TEXT_BYTES = 1000
MAX_FILE_BYTES = 64 * 2**20


class Memory(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}\Z")]
    text: Annotated[str, Meta(min_length=1, max_length=MAX_TEXT_BYTES)]
    project: str | None  # Spelled by `encode_path`. None is for every project.
    always: bool = False  # It is recalled whatever the prompt.
    saved: str = ""
    inode: int | None = None  # The project's. Only a hint that the folder was renamed.


class MemoryLine(NamedTuple):
    """Written back as it was read, so that neither damage nor a newer refold's work is lost."""

    raw: bytes
    memory: Memory | None = None
    problem: str = ""


_DECODER = msgspec.json.Decoder(Memory)


def line_of(memory: Memory) -> MemoryLine:
    return MemoryLine(msgspec.json.encode(memory), memory)


def read(path: Path) -> list[MemoryLine]:
    try:
        content = read_at_most(path, MAX_FILE_BYTES >> 20)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise RefoldError(f"cannot read {path}: {error.strerror}") from error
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
    return [line.memory for line in lines if line.memory]


def damage_in(lines: Iterable[MemoryLine], path: Path) -> str:
    """In words. Empty if there is none."""
    if not (problems := [line.problem for line in lines if line.problem]):
        return ""
    more = f"; and {len(problems) - 3:,} more lines" if len(problems) > 3 else ""
    return f"{path}, {'; '.join(problems[:3])}{more}. That is kept, but skipped until you mend it"
