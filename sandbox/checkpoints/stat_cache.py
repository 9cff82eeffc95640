"""Caches each file's hash from when a session last began. It may be deleted at any time."""

import os
import stat
import zlib
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

import msgspec

from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.disk import make_private_folder, read_at_most
from refold.sandbox.checkpoints.tree import FileTree

_FILES_MIN = 200  # With fewer files, reading them is as quick as reading the cache.


class StatCache:
    def __init__(
        self, home: Path, workspace: str, blobs: BlobStore, logged: Set[bytes] | None = None
    ) -> None:
        """Load the hashes whose blobs will stay: those that a log names, or else those renewed."""
        self._home, self._workspace = home, workspace
        self.digests: dict[int, bytes] = {}  # By stamp, which includes the inode.
        with suppress(OSError, msgspec.DecodeError):
            content = read_at_most(cache_path(home, workspace), 64)
            if content[:4] == _checksum(content[4:]):
                self.digests = msgspec.msgpack.decode(content[4:], type=dict[int, bytes])
        if logged is not None:
            self.digests = {s: digest for s, digest in self.digests.items() if digest in logged}
        elif self.digests and (missing := blobs.renew(d.hex() for d in self.digests.values())):
            self.digests = {s: d for s, d in self.digests.items() if d.hex() not in missing}

    def save(self, tree: FileTree) -> None:
        digests = {
            entry.stamp: entry.content
            for entry in tree.entries()
            if entry.stamp and stat.S_ISREG(entry.mode)
        }
        if digests != self.digests:
            write_cache(self._home, self._workspace, digests)


def cache_path(home: Path, workspace: str) -> Path:
    return home / "cache" / "stats" / digest_of(os.fsencode(workspace))[:32]


def write_cache(home: Path, workspace: str, digests: dict[int, bytes]) -> None:
    if len(digests) >= _FILES_MIN:
        path, content = cache_path(home, workspace), msgspec.msgpack.encode(digests)
        # Write in place, so that a kill leaves no temporary file. The checksum detects a torn
        # write.
        with suppress(OSError):
            make_private_folder(path.parent)
            path.touch(0o600)
            path.write_bytes(_checksum(content) + content)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)
