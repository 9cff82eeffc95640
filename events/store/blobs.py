"""The content-addressed store, which keeps each content once under its SHA-256.

A blob is stored in one of three ways, which no reader needs to know. Small blobs that arrive in a
batch share the pack. A large blob is a list of chunks. Any other is a file of its own.
docs/events.md describes the layout.

Writers hold a shared lock and mark each blob that they reuse as recent. A sweep holds the lock
alone and spares recent blobs, so it cannot delete one that a session is about to name in its log.
"""

import hashlib
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, BinaryIO, NamedTuple

from refold.events.errors import BlobError
from refold.events.lazy_regex import lazy_regex
from refold.events.store.atomic_write import atomic_write
from refold.events.store.disk import make_private_folder, storing, sync_folder
from refold.events.store.lock import FileLock

if TYPE_CHECKING:
    from refold.events.store.chunks import ChunkStore
    from refold.events.store.pack import Pack

DIGEST = lazy_regex("[0-9a-f]{64}")

_PACK_NAME = "pack.sqlite"
_CHUNKS_NAME = "chunks.sqlite"
_LIST_SUFFIX = ".chunks"
_PACKED_BYTES_MAX = 256 * 1024
_WHOLE_BYTES_MAX = 1024 * 1024  # A larger blob is cut into chunks.
_UNCHECKED_BYTES_MAX = 128 * 1024 * 1024  # A larger blob is loaded only if its hash is right.
_PACKED_COUNT_MIN = 4  # With fewer blobs than this, syncing each one is quicker.
_FETCHED_TOGETHER = 250
_BATCH_BYTES_MAX = 4 * 1024 * 1024
_BATCH_BYTES_PER_BLOB = 256  # The memory that one blob takes, besides its content.
_BLOCK_BYTES = 1024 * 1024
_PART_BYTES = 16 * 1024 * 1024
_PART_OVERLAP_BYTES = 128 * 1024  # This is longer than the longest secret.

_Reader = Callable[[], Iterator[bytes]]  # Each call reads one stored copy from its start.


class Freed(NamedTuple):
    blobs: int
    bytes: int


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.place = folder  # The location that error messages name.
        self._open_pack: Pack | None = None
        self._open_chunks: ChunkStore | None = None

    def path(self, digest: str) -> Path:
        """Return the path that a blob has if it is stored as a file of its own."""
        return Path(self._place(digest))

    def put(self, content: bytes) -> str:
        """Store `content` durably, repairing a damaged copy, and return its hash."""
        digest = digest_of(content)
        path = self.path(digest)
        with self._locked(shared=True):
            with suppress(OSError):
                if path.stat().st_size == len(content) and path.read_bytes() == content:
                    os.utime(path)
                    return digest
            if len(content) > _WHOLE_BYTES_MAX:
                return self._put_chunked(io.BytesIO(content))
            _write_file(path, content)
        return digest

    def put_file(self, path: str | Path) -> str:
        """Store a file's content durably, holding little of it in memory, and return its hash.

        The hash is that of the bytes that were read, even if the file changes meanwhile. A file
        that cannot be opened raises OSError, and a failure to store it raises StorageError.
        """
        with open(path, "rb") as file:
            start = file.read(_WHOLE_BYTES_MAX + 1)
            if len(start) <= _WHOLE_BYTES_MAX:
                return self.put(start)
            file.seek(0)
            with self._locked(shared=True):
                return self._put_chunked(file)

    @contextmanager
    def batch(self) -> Iterator[Callable[[bytes], str]]:
        """Provide a `put` for many blobs, which are durable and readable once the block ends."""
        held: dict[str, bytes] = {}
        held_bytes = 0

        def put(content: bytes) -> str:
            nonlocal held_bytes
            if len(content) > _PACKED_BYTES_MAX:
                return self.put(content)
            digest = digest_of(content)
            held[digest] = content
            held_bytes += len(content) + _BATCH_BYTES_PER_BLOB
            if held_bytes > _BATCH_BYTES_MAX:
                self._put_all(held)
                held.clear()
                held_bytes = 0
            return digest

        yield put
        self._put_all(held)

    def renew(self, digests: Iterable[str]) -> set[str]:
        """Mark blobs as recent before reusing them, and return the ones that are missing."""
        missing = set()
        with self._locked(shared=True):
            for digest in self._pack().renew(digests) if self._has_pack() else digests:
                if not (_touch(self._place(digest)) or _touch(self._list_path(digest))):
                    missing.add(digest)
        return missing

    def __getitem__(self, digest: str) -> bytes:
        problem = f"is missing from {self.place}"
        try:
            for content in self._copies(digest):
                if digest_of(content) == digest:
                    return content
                problem = f"in {self.place} is damaged"
        except OSError as error:
            problem = f"in {self.place} cannot be read: {error.strerror}"
        raise BlobError(f"blob {digest} {problem}")

    def copy_to(self, digest: str, file: IO[bytes]) -> None:
        """Write a blob to an open binary file, holding little of it in memory.

        The blob is checked first, so a missing or damaged one raises BlobError and writes nothing.
        A failure to write raises OSError.
        """
        for read in self._readers(digest):
            with suppress(BlobError):
                for _ in self._checked(digest, read):
                    pass
                break
        else:
            file.write(self[digest])  # The blob is in the pack, or this says what is wrong with it.
            return
        for block in self._checked(digest, read):
            file.write(block)

    def get(self, digest: str) -> bytes | None:
        """Return the blob, or None if it is missing or damaged."""
        with suppress(BlobError):
            return self[digest]
        return None

    def get_all(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
        """Yield each digest with what `get` returns for it, but several times as fast."""
        rest = iter(digests)
        while some := list(islice(rest, _FETCHED_TOGETHER)):
            packed = {}
            with suppress(OSError):
                if self._has_pack():
                    packed = self._pack().get_all(filter(DIGEST.fullmatch, some))
            for digest in some:
                is_sound = digest in packed and digest_of(packed[digest]) == digest
                yield digest, packed[digest] if is_sound else self.get(digest)

    def read_all(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Yield each digest with its blob. A missing or damaged blob raises BlobError."""
        for digest, content in self.get_all(digests):
            yield digest, self[digest] if content is None else content

    def __contains__(self, digest: str) -> bool:
        """Tell whether the store has a copy. Only reading the copy shows whether it is sound."""
        with suppress(OSError, BlobError):
            return any(self._readers(digest)) or next(self._copies(digest), None) is not None
        return False

    def size(self) -> int:
        """Return the number of bytes in the store's files."""
        total = 0
        for path in self.folder.rglob("*"):
            with suppress(FileNotFoundError):
                total += path.stat().st_size if path.is_file() else 0
        return total

    def sweep(self, keep: Set[str], *, spare_newer_than_s: float, dry_run: bool = False) -> Freed:
        """Delete the blobs that are neither kept nor recent, and whatever a kill left behind.

        A chunk stays for as long as any remaining blob needs it.
        """
        if not self.folder.exists():
            return Freed(0, 0)
        used_before = time.time() - spare_newer_than_s
        sizes, chunk_lists = [], []
        with self._locked(shared=False):
            # Files go first, because deleting from SQLite needs some free space.
            for digest, path in self._files():
                status = path.lstat()
                unused = digest not in keep and status.st_mtime <= used_before
                if path.suffix == ".draft" or (unused and DIGEST.fullmatch(digest)):
                    sizes.append(status.st_size)
                    if not dry_run:
                        path.unlink()
                elif path.suffix == _LIST_SUFFIX:
                    chunk_lists.append(path)
            chunk_bytes = 0
            if self._has_chunks():
                chunk_bytes = self._chunks().sweep(
                    map(Path.read_bytes, chunk_lists), dry_run=dry_run
                )
            if self._has_pack():
                sizes += self._pack().sweep(keep, used_before, dry_run)
        return Freed(len(sizes), sum(sizes) + chunk_bytes)

    def copies(self) -> Iterator[tuple[str, bytes]]:
        """Yield everything in the store, sound or not, with the hash that it was stored under.

        A very large blob comes in several parts. They overlap, so a search misses no secret.
        """
        for digest in {digest for digest, _ in self._files() if DIGEST.fullmatch(digest)}:
            for read in self._readers(digest):
                with suppress(FileNotFoundError):
                    yield from ((digest, part) for part in _overlapping_parts(read()))
        if self._has_pack():
            yield from self._pack().copies()

    def erase(self, digests: Set[str]) -> None:
        """Delete blobs however recent they are, and leave none of their bytes in any file.

        A chunk that another blob also contains stays, as part of that blob.
        """
        with self._locked(shared=False):
            chunk_lists = []
            for digest, path in self._files():
                if digest in digests or path.suffix == ".draft":
                    path.unlink()
                    sync_folder(path.parent)
                elif path.suffix == _LIST_SUFFIX:
                    chunk_lists.append(path)
            if self._has_chunks():
                self._chunks().sweep(map(Path.read_bytes, chunk_lists))
                self._chunks().vacuum()
            if self._has_pack():
                self._pack().erase(digests)

    def _put_chunked(self, source: BinaryIO) -> str:
        """Store the chunks and then their list. The caller holds the lock, to keep a sweep out."""
        digest, chunk_list = self._chunks().add(source)
        _write_file(Path(self._list_path(digest)), chunk_list)
        return digest

    def _put_all(self, contents: dict[str, bytes]) -> None:
        if len(contents) < _PACKED_COUNT_MIN:
            for content in contents.values():
                self.put(content)
        else:
            with self._locked(shared=True):
                self._pack().add(sorted(contents.items()))

    def _place(self, digest: str) -> str:
        # Digests come from logs, which may be someone else's.
        if not DIGEST.fullmatch(digest):
            raise BlobError(f"{digest!r} is not a blob's hash")
        return f"{self.folder}/{digest[:2]}/{digest[2:]}"

    def _list_path(self, digest: str) -> str:
        return self._place(digest) + _LIST_SUFFIX

    def _files(self) -> Iterator[tuple[str, Path]]:
        """Yield each whole blob, chunk list and draft, with the digest that its name spells."""
        for path in self.folder.glob("[0-9a-f][0-9a-f]/*"):
            yield path.parent.name + path.name.removesuffix(_LIST_SUFFIX), path

    def _readers(self, digest: str) -> Iterator[_Reader]:
        """Yield a reader for each copy of a blob, except one in the pack."""
        if _exists(path := self._place(digest)):
            yield partial(_read_file, path)
        if _exists(list_path := self._list_path(digest)):
            yield partial(self._read_chunks, list_path)

    def _read_chunks(self, list_path: str) -> Iterator[bytes]:
        if self._has_chunks():
            yield from self._chunks().read(Path(list_path).read_bytes())

    def _checked(self, digest: str, read: _Reader) -> Iterator[bytes]:
        """Yield a copy's blocks, and then raise BlobError unless they had the right hash."""
        whole = hashlib.sha256()
        try:
            for block in read():
                whole.update(block)
                yield block
        except OSError as error:
            problem = f"cannot be read: {error.strerror}"
            raise BlobError(f"blob {digest} in {self.place} {problem}") from error
        if whole.hexdigest() != digest:
            raise BlobError(f"blob {digest} in {self.place} is damaged")

    def _copies(self, digest: str) -> Iterator[bytes]:
        for read in self._readers(digest):
            with suppress(FileNotFoundError):
                yield _load(digest, read)
        if self._has_pack() and (content := self._pack().get(digest)) is not None:
            yield content

    def _has_pack(self) -> bool:
        return self._open_pack is not None or (self.folder / _PACK_NAME).exists()

    def _pack(self) -> "Pack":
        if self._open_pack is None:
            from refold.events.store.pack import Pack

            self._open_pack = Pack(self.folder / _PACK_NAME)
        return self._open_pack

    def _has_chunks(self) -> bool:
        return (self.folder / _CHUNKS_NAME).exists()

    def _chunks(self) -> "ChunkStore":
        if self._open_chunks is None:
            from refold.events.store.chunks import ChunkStore

            self._open_chunks = ChunkStore(self.folder / _CHUNKS_NAME)
        return self._open_chunks

    @contextmanager
    def _locked(self, *, shared: bool) -> Iterator[None]:
        with storing(self.folder), FileLock(self.folder / "lock", shared=shared):
            yield


def _write_file(path: Path, content: bytes) -> None:
    make_private_folder(path.parent)
    with atomic_write(path, path.with_name(f"{path.name}.{os.urandom(4).hex()}.draft")) as file:
        file.write(content)


def _exists(path: str) -> bool:
    """Tell whether a path exists. One that cannot be checked counts, so that reading says why."""
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def _touch(path: str) -> bool:
    """Set a file's time to now, and tell whether the file exists."""
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True


def _read_file(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _BLOCK_BYTES), b"")


def _load(digest: str, read: _Reader) -> bytes:
    """Read a copy into memory. A damaged copy may have any size, so a huge one is checked first."""
    blocks, held, size = read(), [], 0
    for block in blocks:
        held.append(block)
        if (size := size + len(block)) > _UNCHECKED_BYTES_MAX:
            whole = hashlib.sha256()
            for each in chain(held, blocks):
                whole.update(each)
            held.clear()
            return b"".join(read()) if whole.hexdigest() == digest else b"damaged"
    return b"".join(held)


def _overlapping_parts(blocks: Iterable[bytes]) -> Iterator[bytes]:
    part = bytearray()
    for block in blocks:
        if len(part) >= _PART_BYTES:
            yield bytes(part)
            del part[:-_PART_OVERLAP_BYTES]
        part += block
    yield bytes(part)
