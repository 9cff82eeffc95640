"""Large contents, stored as compressed chunks that their versions share.

The places to cut are chosen by the bytes around them (FastCDC), so an insertion changes only the
chunks near it. A content is described by its chunk list: the SHA-256 of each chunk, 32 bytes each,
in order. The caller stores the list.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import zstandard
from pyfastcdc import FastCDC

from refold.events.store.pack import Pack

# Other sizes would cut in other places, so new versions would share nothing with stored ones.
_CHUNK_BYTES_AVERAGE = 32 * 1024
_CHUNK_BYTES_MAX = 128 * 1024
_DIGEST_BYTES = 32
_WAIT_S = 3600  # Another process holds the database for as long as it takes to store one file.


class ChunkStore:
    """Keeps each chunk once, in one SQLite file. Any failure is an OSError."""

    def __init__(self, path: Path) -> None:
        self._pack = Pack(path, wait_s=_WAIT_S)

    def add(self, source: BinaryIO) -> tuple[str, bytes]:
        """Store the rest of a stream, and return its SHA-256 and its chunk list.

        This is one transaction, so a failure or a kill leaves no chunk behind.
        """
        whole, chunk_list = hashlib.sha256(), bytearray()
        chunker = FastCDC(_CHUNK_BYTES_AVERAGE, max_size=_CHUNK_BYTES_MAX)
        compressor = zstandard.ZstdCompressor(level=1)

        def rows() -> Iterator[tuple[str, bytes]]:
            for chunk in chunker.cut_stream(source):
                whole.update(chunk.data)
                chunk_list.extend(digest := hashlib.sha256(chunk.data).digest())
                yield digest.hex(), compressor.compress(chunk.data)

        self._pack.add(rows())
        return whole.hexdigest(), bytes(chunk_list)

    def read(self, chunk_list: bytes) -> Iterator[bytes]:
        """Yield what is left of each chunk. Only the hash of the whole shows that it is sound."""
        decompressor = zstandard.ZstdDecompressor()
        for digest in _digests(chunk_list):
            chunk = self._pack.get(digest) or b""
            try:
                # The size in a damaged header could be anything, so it is not trusted.
                yield decompressor.stream_reader(chunk).read(_CHUNK_BYTES_MAX)
            except zstandard.ZstdError:
                yield chunk  # It may still hold a secret that a purge must find.

    def sweep(self, chunk_lists: Iterable[bytes], *, dry_run: bool = False) -> int:
        """Delete the chunks that none of the lists names, and return the bytes that they held."""
        needed = {digest for chunk_list in chunk_lists for digest in _digests(chunk_list)}
        return sum(self._pack.sweep(needed, math.inf, dry_run))

    def vacuum(self) -> None:
        self._pack.vacuum()


def _digests(chunk_list: bytes) -> Iterator[str]:
    for start in range(0, len(chunk_list), _DIGEST_BYTES):
        yield chunk_list[start : start + _DIGEST_BYTES].hex()
