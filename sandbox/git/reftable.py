"""Read the refs of a repository that keeps them in a reftable, as gitformat-reftable describes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from refold.sandbox.files.safe_read import read_file

_DELETED, _ID, _PEELED, _SYMBOLIC = range(4)


def table_refs(folder: str) -> dict[str, bytes]:
    """Return the refs of a git folder, each with the content that its own file would have."""
    for _ in range(2):  # git may merge the tables, and delete those that were just listed.
        names = read_file(f"{folder}/reftable/tables.list").split()
        with suppress(ValueError, IndexError):
            return _merged(folder, tuple(names))
    return {}


@lru_cache(maxsize=4)  # A table never changes, and its name is random.
def _merged(folder: str, names: tuple[bytes, ...]) -> dict[str, bytes]:
    refs: dict[bytes, bytes] = {}
    for name in names:  # The oldest comes first.
        path = f"{folder}/reftable/{os.path.basename(os.fsdecode(name))}"
        refs.update(_records(read_file(path, os.O_NOFOLLOW)))
    # git forbids ".." in a name, and it could lead out of the repository.
    return {os.fsdecode(name): v for name, v in refs.items() if v and b".." not in name}


def _records(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each ref of a table. One that was deleted has an empty value."""
    if table[:5] not in (b"REFT\1", b"REFT\2"):
        raise ValueError("not a table")
    is_first_version, block_bytes = table[4] == 1, int.from_bytes(table[5:8])
    id_bytes = 32 if not is_first_version and table[24:28] == b"s256" else 20
    start, at = 0, 24 if is_first_version else 28  # The first block includes the file's header.
    while table[at] == ord("r"):
        end = start + int.from_bytes(table[at + 1 : at + 4])
        if not at + 6 <= end < len(table):
            raise ValueError("a damaged block")
        restart_points = int.from_bytes(table[end - 2 : end])
        yield from _block(table[at + 4 : end - 2 - 3 * restart_points], id_bytes)
        is_padded = table[end] == 0
        start = at = max(start + block_bytes, end) if is_padded else end


def _block(content: bytes, id_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    at, name = 0, b""

    def take(count: int) -> bytes:
        nonlocal at
        if (at := at + count) > len(content):
            raise ValueError("a damaged record")
        return content[at - count : at]

    def number() -> int:
        value = -1
        for _ in range(10):
            byte = take(1)[0]
            value = (value + 1) << 7 | byte & 0x7F
            if byte < 0x80:
                return value
        raise ValueError("a damaged number")

    while at < len(content):
        shared, (length, kind) = number(), divmod(number(), 8)
        if len(name := name[:shared] + take(length)) > 4096 or kind > _SYMBOLIC:
            raise ValueError("a damaged record")
        number()  # The number of the update that wrote it.
        if kind == _SYMBOLIC:
            yield name, b"ref: " + take(number())
        else:
            ids = take({_DELETED: 0, _ID: 1, _PEELED: 2}[kind] * id_bytes)
            yield name, ids[:id_bytes].hex().encode()
