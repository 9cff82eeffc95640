"""Private backups of the files that checkpoints do not cover: ignored folders and large files.

They never leave this machine, they share a disk budget, and the oldest expire first. A file is
known by a key and recognised by its size and time, so that saving it needs no reading.

    indexes/ID        the changes of one checkpoint or rollback. These do not expire
    files/BATCH/N     the content with the key "BATCH/N", often a hard link to a deleted file
    files/BATCH/N.blob  in its place, the hash of a large file that has been moved to `blobs`
    files/BATCH/size  the bytes that a batch holds, once nothing more is added to it
    blobs/            large files, in chunks that their versions share
    pending/SESSION   the writes that a session has recorded and not yet logged
"""

import errno
import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Struct

from refold.events.files import FileChange, FileState
from refold.events.store.blobs import BlobStore
from refold.events.store.disk import make_private_folder, storing, sync_file

_ID = re.compile("[0-9a-f]{20}")
_FICLONE = 0x40049409
_COPY_BYTES = 1 << 20


class BackupState(FileState, frozen=True):
    """A file known by its size and time. It has a `blob` only if the log has its content."""

    key: str = ""
    size: int = 0
    mtime_ns: int = 0

    @property
    def is_folder(self) -> bool:
        return False


class BackupIndex(Struct, frozen=True):
    workspace: str
    changes: list[FileChange]


# A key becomes a path in the store, so a damaged one must not lead anywhere else.
_Key = Annotated[str, msgspec.Meta(pattern=rf"\A(?:{_ID.pattern}/[0-9]{{1,20}})?\Z")]
# The mode, the blob, the link's target, the key, the size and the time.
_Row = tuple[int | None, str | None, str | None, _Key, int, int]


class _IndexFile(Struct):
    workspace: str
    changes: list[tuple[str, _Row | None, _Row | None]]


def new_id() -> str:
    """Return a name for an index or a batch. Later names sort after earlier ones."""
    return f"{time.time_ns() // 10**6:012x}{os.urandom(4).hex()}"


class BackupStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.blobs = BlobStore(folder / "blobs")
        self.pending = folder / "pending"
        self._indexes, self._files = folder / "indexes", folder / "files"

    def write_index(self, workspace: str, changes: Iterable[FileChange]) -> str:
        """Store a list of changes, and return its id."""
        rows = [(change.path, _row(change.before), _row(change.after)) for change in changes]
        path = self._indexes / new_id()
        with storing(path):
            make_private_folder(self._indexes)
            with path.open("xb") as file:
                file.write(msgspec.json.encode(_IndexFile(workspace, rows)))
                file.flush()
                sync_file(file.fileno())
        return path.name

    def read_index(self, index_id: str) -> BackupIndex | None:
        """Return a stored list of changes, or None if it is missing or damaged."""
        if _ID.fullmatch(index_id):  # The id may come from someone else's log.
            with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                read = msgspec.json.decode((self._indexes / index_id).read_bytes(), type=_IndexFile)
                changes = [FileChange(p, _state(old), _state(new)) for p, old, new in read.changes]
                return BackupIndex(read.workspace, changes)
        return None

    def path(self, key: str) -> str:
        return f"{self._files}/{key}"

    def has(self, key: str) -> bool:
        return os.path.lexists(path := self.path(key)) or os.path.exists(f"{path}.blob")

    def link(self, key: str, name: str, folder: int | None = None) -> bool:
        """Save a file as a hard link. Return False if the disks do not allow that."""
        try:
            os.link(name, self.path(key), src_dir_fd=folder, follow_symlinks=False)
        except OSError as error:
            if error.errno == errno.ENOENT and self._make_batch(key):
                return self.link(key, name, folder)
            return False
        return True

    def copy(self, key: str, name: str, folder: int | None = None) -> None:
        """Save a copy of a regular file, in place of any link that has this key."""
        self._make_batch(key)
        draft = f"{self.path(key)}.draft"
        source = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            if not stat.S_ISREG(os.fstat(source).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            _copy(source, draft)
            os.rename(draft, self.path(key))
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise
        finally:
            os.close(source)

    def move_in(self, key: str, path: str) -> None:
        """Save a file by moving it here."""
        self._make_batch(key)
        try:
            os.rename(path, self.path(key))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self.copy(key, path)  # If the disk fills up, this leaves no half of a file.
            os.unlink(path)

    def copy_out(self, key: str, destination: str) -> None:
        """Write saved content to a new file."""
        if os.path.lexists(self.path(key)):
            with open(self.path(key), "rb") as source:
                _copy(source.fileno(), destination)
        else:
            with open(destination, "xb", opener=_open_private) as file:
                self.blobs.copy_to(Path(f"{self.path(key)}.blob").read_text(), file)

    def compact(self, key: str) -> None:
        """Move a large file into chunks, which it shares with its other versions."""
        path = Path(self.path(key))
        draft = Path(f"{path}.draft")
        draft.write_text(self.blobs.put_file(path))
        draft.rename(f"{path}.blob")
        path.unlink()

    def discard(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(key))

    def seal(self, batch: str, size: int | None = None) -> None:
        """Note how much a batch holds. From now on it counts towards the budget, and can expire."""
        folder = self._files / batch
        try:
            folder.rmdir()
        except OSError:
            with suppress(OSError):
                (folder / "size").write_text(str(_size_of(folder) if size is None else size))

    def reuse(self, batch: str, successor: str) -> bool:
        """Give an empty batch's folder to the next batch. Return False if it holds anything.

        Removing a folder frees a disk block, which can take longer than the rest of a step.
        """
        with suppress(OSError):
            if os.listdir(self._files / batch):
                return False
            os.rename(self._files / batch, self._files / successor)
        return True

    def size(self) -> int:
        """Return the bytes that count towards the budget."""
        return sum(size for _, size in self._sealed()) + self.blobs.size()

    def expire(self, keep_bytes: int, spared: Set[str] = frozenset()) -> int:
        """Delete the oldest batches until at most `keep_bytes` are left. Return what is left."""
        batches = list(self._sealed())
        plain, chunked = sum(size for _, size in batches), self.blobs.size()
        for folder, size in batches:
            if plain + chunked <= keep_bytes:
                break
            if folder.name not in spared:
                had_chunks = any(_pointers([folder]))
                shutil.rmtree(folder, ignore_errors=True)
                plain -= size
                chunked = self._sweep_chunks() if had_chunks else chunked
        return plain + chunked

    def sweep(self, named: Set[str], *, spare_newer_than_s: float, dry_run: bool = False) -> int:
        """Delete what no log needs, given the indexes that logs name. Return the bytes freed."""
        needed = set(named)
        for index in filter(None, map(self.read_index, named)):
            states = (state for change in index.changes for state in (change.before, change.after))
            needed |= {batch_of(state.key) for state in states if isinstance(state, BackupState)}
        for pending in self.pending.glob("*"):
            with suppress(FileNotFoundError):
                needed.update(_ID.findall(pending.read_bytes().decode("latin-1")))
        freed, used_before = 0, time.time() - spare_newer_than_s
        for path in [*self._indexes.glob("*"), *self._files.glob("*")]:
            with suppress(FileNotFoundError):
                if path.name not in needed and path.stat().st_mtime <= used_before:
                    freed += _size_of(path) if path.is_dir() else path.stat().st_size
                    if not dry_run:
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return freed if dry_run else freed + self.blobs.size() - self._sweep_chunks()

    def erase_blobs(self, digests: Set[str]) -> None:
        """Delete these large files, so that an undo reports them as missing."""
        if digests:
            for pointer, digest in _pointers(self._files.glob("*")):
                if digest in digests:
                    pointer.unlink(missing_ok=True)
            self.blobs.erase(digests)

    def _make_batch(self, key: str) -> bool:
        """Make the folder for a key, and say whether it was missing."""
        folder = self._files / batch_of(key)
        if folder.is_dir():
            return False
        make_private_folder(self._files)
        folder.mkdir(0o700, exist_ok=True)
        return True

    def _sealed(self) -> Iterator[tuple[Path, int]]:
        for folder in sorted(self._files.glob("*")):
            with suppress(OSError, ValueError):
                yield folder, int((folder / "size").read_text())

    def _sweep_chunks(self) -> int:
        kept = {digest for _, digest in _pointers(self._files.glob("*"))}
        # Another session may have stored a blob and not yet its pointer.
        self.blobs.sweep(kept, spare_newer_than_s=5)
        return self.blobs.size()


def batch_of(key: str) -> str:
    return key.partition("/")[0]


def _pointers(batches: Iterable[Path]) -> Iterator[tuple[Path, str]]:
    """Yield each `.blob` file with its hash. Other sessions may remove any of these meanwhile."""
    for batch in batches:
        with suppress(FileNotFoundError):
            for pointer in batch.glob("*.blob"):
                with suppress(FileNotFoundError):
                    yield pointer, pointer.read_text()


def _size_of(folder: Path) -> int:
    with suppress(OSError), os.scandir(folder) as entries:
        return sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
    return 0


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _copy(source: int, destination: str) -> None:
    """Copy a file, by sharing its blocks if the disk can (a reflink)."""
    with open(destination, "wb", opener=_open_private) as target:
        try:
            fcntl.ioctl(target, _FICLONE, source)
        except OSError:
            with open(source, "rb", buffering=0, closefd=False) as file:
                shutil.copyfileobj(file, target, _COPY_BYTES)


def _row(state: FileState | None) -> _Row | None:
    if isinstance(state, BackupState):
        return state.mode, state.blob, None, state.key, state.size, state.mtime_ns
    return (state.mode, state.blob, state.link, "", 0, 0) if state else None


def _state(row: _Row | None) -> FileState | None:
    if row is None:
        return None
    mode, blob, link, key, size, mtime_ns = row
    return (
        BackupState(blob, mode, None, key, size, mtime_ns) if key else FileState(blob, mode, link)
    )
