"""The content-addressed store: bytes kept once, under their SHA-256.

A blob is a file of its own, unless it is small and came in a batch: those share the pack. Writers
hold a shared lock and mark each blob that they reuse as recent. A sweep holds the lock alone and
spares recent blobs, so it cannot take one that a session is about to name in its log.
"""

import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from refold.events.errors import BlobError
from refold.events.store.disk import make_private_folder, storing, sync_folder, write_all

if TYPE_CHECKING:
    from refold.events.store.pack import Pack

DIGEST = re.compile("[0-9a-f]{64}")

_PACK_NAME = "pack.sqlite"
_PACKED_BYTES_MAX = 256 * 1024
_UNCHECKED_BYTES_MAX = 128 * 1024 * 1024  # A larger file is loaded only if its hash is right.
_PACKED_COUNT_MIN = 4  # Fewer are quicker to sync one by one.
_FETCHED_TOGETHER = 100
_BATCH_BYTES_MAX = 4 * 1024 * 1024
_BATCH_BYTES_PER_BLOB = 256  # What holding one costs, besides its content.


class Freed(NamedTuple):
    blobs: int
    bytes: int


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class BlobStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.place = folder  # Where messages say that the blobs are.
        self._open_pack: Pack | None = None

    def path(self, digest: str) -> Path:
        """Where a blob is, unless it is in the pack."""
        return Path(self._place(digest))

    def put(self, content: bytes) -> str:
        """Store `content` durably, mending a damaged copy, and return its hash."""
        digest = digest_of(content)
        path = self.path(digest)
        with self._locked(fcntl.LOCK_SH):
            with suppress(OSError):
                if path.stat().st_size == len(content) and path.read_bytes() == content:
                    os.utime(path)
                    return digest
            make_private_folder(path.parent)
            draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.draft")
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                write_all(descriptor, content)
                os.fsync(descriptor)
                draft.rename(path)
            finally:
                os.close(descriptor)
                draft.unlink(missing_ok=True)
            sync_folder(path.parent)
        return digest

    @contextmanager
    def batch(self) -> Iterator[Callable[[bytes], str]]:
        """Give a `put` for many blobs. They are durable and readable once the block has ended."""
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
        with self._locked(fcntl.LOCK_SH):
            for digest in self._pack().renew(digests) if self._has_pack() else digests:
                try:
                    os.utime(self.path(digest))
                except FileNotFoundError:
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

    def get(self, digest: str) -> bytes | None:
        """None if the blob is missing or damaged."""
        with suppress(BlobError):
            return self[digest]
        return None

    def get_all(self, digests: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
        """`get` for each, in order, but several times as fast."""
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
        """Like `get_all`, but one that is missing or damaged raises BlobError."""
        for digest, content in self.get_all(digests):
            yield digest, self[digest] if content is None else content

    def __contains__(self, digest: str) -> bool:
        """Whether there is a copy. Only reading it shows whether it is sound."""
        with suppress(OSError, BlobError):
            return self.path(digest).exists() or next(self._copies(digest), None) is not None
        return False

    def size(self) -> int:
        """The bytes that the store's files hold."""
        total = 0
        for path in self.folder.rglob("*"):
            with suppress(FileNotFoundError):
                total += path.stat().st_size if path.is_file() else 0
        return total

    def sweep(self, keep: Set[str], *, spare_newer_than_s: float, dry_run: bool = False) -> Freed:
        """Delete the blobs that are neither kept nor recent, and the drafts that a kill left."""
        if not self.folder.exists():
            return Freed(0, 0)
        used_before = time.time() - spare_newer_than_s
        with self._locked(fcntl.LOCK_EX):
            sizes = self._pack().sweep(keep, used_before, dry_run) if self._has_pack() else []
            for path in self.folder.glob("[0-9a-f][0-9a-f]/*"):
                status, digest = path.lstat(), path.parent.name + path.name
                unused = digest not in keep and status.st_mtime <= used_before
                if path.suffix == ".draft" or (unused and DIGEST.fullmatch(digest)):
                    sizes.append(status.st_size)
                    if not dry_run:
                        path.unlink()
        return Freed(len(sizes), sum(sizes))

    def copies(self) -> Iterator[tuple[str, bytes]]:
        """Everything in the store, sound or not, under the hash that it was stored as."""
        for path in self.folder.glob("[0-9a-f][0-9a-f]/*"):
            with suppress(FileNotFoundError):
                if DIGEST.fullmatch(digest := path.parent.name + path.name):
                    yield digest, path.read_bytes()
        if self._has_pack():
            yield from self._pack().copies()

    def erase(self, digests: Set[str]) -> None:
        """Delete these however recent they are, and leave none of their bytes in any file."""
        with self._locked(fcntl.LOCK_EX):
            for path in [*map(self.path, digests), *self.folder.glob("*/*.draft")]:
                with suppress(FileNotFoundError):
                    path.unlink()
                    sync_folder(path.parent)
            if self._has_pack():
                self._pack().erase(digests)

    def _put_all(self, contents: dict[str, bytes]) -> None:
        if len(contents) < _PACKED_COUNT_MIN:
            for content in contents.values():
                self.put(content)
        else:
            with self._locked(fcntl.LOCK_SH):
                self._pack().add(contents)

    def _place(self, digest: str) -> str:
        # Digests come from logs, which may be someone else's.
        if not DIGEST.fullmatch(digest):
            raise BlobError(f"{digest!r} is not a blob's hash")
        return f"{self.folder}/{digest[:2]}/{digest[2:]}"

    def _copies(self, digest: str) -> Iterator[bytes]:
        with suppress(FileNotFoundError), open(self._place(digest), "rb") as file:
            is_large = os.fstat(file.fileno()).st_size > _UNCHECKED_BYTES_MAX
            is_damaged = is_large and hashlib.file_digest(file, "sha256").hexdigest() != digest
            file.seek(0)
            yield b"damaged" if is_damaged else file.read()
        if self._has_pack() and (content := self._pack().get(digest)) is not None:
            yield content

    def _has_pack(self) -> bool:
        return self._open_pack is not None or (self.folder / _PACK_NAME).exists()

    def _pack(self) -> "Pack":
        if self._open_pack is None:
            from refold.events.store.pack import Pack

            self._open_pack = Pack(self.folder / _PACK_NAME)
        return self._open_pack

    @contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        with storing(self.folder):
            make_private_folder(self.folder)
            descriptor = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, how)
                yield
            finally:
                os.close(descriptor)
