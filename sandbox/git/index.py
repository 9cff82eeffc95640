"""Reads and edits git's index (see gitformat-index).

Entries stay raw bytes, which is many times faster than a full parser and keeps them exact.
"""

import hashlib
import os
import struct
from collections.abc import Iterator, Mapping

_STAT_BYTES = 40
_EXTENDED, _NAME_LENGTH_MAX = 0x4000, 0xFFF


class Index:
    """Raises ValueError if the index is damaged, split or sparse. Empty content has no entries."""

    def __init__(self, content: bytes, id_bytes: int) -> None:
        self._id_bytes = id_bytes
        self._records: dict[bytes, list[bytes]] = {}  # By path, one for each stage.
        if not content:
            return
        try:
            at = 12
            for path, record, at in _entries(content, id_bytes):  # noqa: B007 (`at` is used below)
                self._records.setdefault(path, []).append(record)
            while at < len(content) - id_bytes:
                name, size = struct.unpack_from(">4sI", content, at)
                if not name[:1].isupper():  # The other extensions are caches.
                    raise ValueError("it is split or sparse")
                at += 8 + size
        except (struct.error, IndexError) as error:
            raise ValueError("it is damaged") from error

    def get(self, path: bytes) -> str | None:
        """Return "MODE ID FLAGS" for each stage of a path, one a line. The flags hold the stage."""
        lines = []
        for record in self._records.get(path, ()):
            flags_at = _STAT_BYTES + self._id_bytes
            flags = int.from_bytes(record[flags_at:].ljust(4, b"\0")) & ~(_NAME_LENGTH_MAX << 16)
            mode, object_id = int.from_bytes(record[24:28]), record[_STAT_BYTES:flags_at].hex()
            lines.append(f"{mode:o} {object_id} {flags:x}")
        return "\n".join(lines) or None

    def differences(self, later: "Index") -> Iterator[tuple[bytes, str | None, str | None]]:
        """Yield each path that is staged differently in `later`, with both values."""
        mine, other = self._records, later._records
        for path in sorted(p for p in mine.keys() | other.keys() if mine.get(p) != other.get(p)):
            if (before := self.get(path)) != (after := later.get(path)):
                yield path, before, after

    def has_path_clash(self, values: Mapping[bytes, str | None]) -> bool:
        """Say whether these values would make one path both a file and a folder."""
        paths = {p for p in self._records.keys() | values.keys() if values.get(p, "") is not None}
        folders = {path[:at] for path in paths for at in _slashes(path)}
        return any(path in folders or any(path[:at] in paths for at in _slashes(path))
                   for path, value in values.items() if value)  # fmt: skip

    def with_values(self, values: Mapping[bytes, str | None]) -> bytes:
        """Return the index with these paths set. git compares their files when it next looks."""
        records = self._records | {
            path: [_record(path, line) for line in value.split("\n")] if value else []
            for path, value in values.items()
        }
        entries = [(path, record) for path in sorted(records) for record in records[path]]
        is_extended = any(len(record) > _STAT_BYTES + self._id_bytes + 2 for _, record in entries)
        pieces = [struct.pack(">4sII", b"DIRC", 3 if is_extended else 2, len(entries))]
        pieces += (rest + path + bytes(8 - (len(rest) + len(path)) % 8) for path, rest in entries)
        content = b"".join(pieces)
        algorithm = "sha1" if self._id_bytes == 20 else "sha256"
        return content + hashlib.new(algorithm, content, usedforsecurity=False).digest()


def index_paths(content: bytes, id_bytes: int) -> Iterator[str]:
    """Yield the names in an index. A damaged one raises after the names that precede the damage."""
    return (os.fsdecode(path) for path, _, _ in _entries(content, id_bytes))


def _entries(index: bytes, id_bytes: int) -> Iterator[tuple[bytes, bytes, int]]:
    """Yield each entry's path, the bytes before the path, and where the entry ends."""
    version, count = struct.unpack_from(">4xII", index)
    start, path = 12, b""
    for _ in range(count):
        flags_at = start + _STAT_BYTES + id_bytes
        at = flags_at + (4 if index[flags_at] & _EXTENDED >> 8 else 2)
        kept, record = b"", index[start:at]
        # Each name starts with the number of bytes to drop from the previous name.
        if version == 4:
            dropped = index[at] & 0x7F
            while index[at] & 0x80 and dropped < len(path):
                at += 1
                dropped = (dropped + 1) << 7 | index[at] & 0x7F
            kept, at = path[: len(path) - dropped], at + 1
        end = index.index(0, at)
        path = kept + index[at:end]
        start = end + 1 if version == 4 else start + ((end - start + 8) & ~7)
        yield path, record, start


def _record(path: bytes, line: str) -> bytes:
    mode, object_id, flags_text = line.split()
    flags = int(flags_text, 16) | min(len(path), _NAME_LENGTH_MAX) << 16
    status = bytes(24) + int(mode, 8).to_bytes(4) + bytes(12)
    return (
        status + bytes.fromhex(object_id) + flags.to_bytes(4)[: 4 if flags >> 16 & _EXTENDED else 2]
    )


def _slashes(path: bytes) -> Iterator[int]:
    at = 0
    while (at := path.find(b"/", at + 1)) > 0:
        yield at
