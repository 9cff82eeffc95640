"""Check and store the blobs of a large export in another process, while its logs are checked."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from refold.events.store.blobs import BlobStore
from refold.events.store.home import Home
from refold.events.store.kept_blobs import KeptBlobs
from refold.runtime.history import archive
from refold.sandbox.background_worker import background_worker

WORKER_ABOVE_BYTES = 8 * 2**20  # A smaller export is imported before a worker could start.

_open_until_exit = ExitStack()  # Only the worker uses it.


class BlobImport(NamedTuple):
    sound: Callable[[], set[str]]  # Waits for the blobs that are known to be whole.
    # Takes the opened store and the blobs to copy, and returns a function that waits for the end.
    start_storing: Callable[[BlobStore, list[str]], Callable[[], None]]


@contextmanager
def importing_blobs(path: Path, home: Home) -> Iterator[BlobImport]:
    """Yield the way to import the blobs of a log or an export."""
    if not archive.is_archive(path) or path.stat().st_size <= WORKER_ABOVE_BYTES:
        yield BlobImport(set, lambda stored, digests: lambda: store(stored, digests, home.blobs))
        return
    path, folder = path.absolute(), home.blobs.folder.absolute()
    with background_worker() as worker:
        yield BlobImport(
            worker.start(_sound_blobs, path).result,
            lambda _, digests: worker.start(_store, path, digests, folder).result,
        )


def store(source: BlobStore, digests: Iterable[str], target: BlobStore) -> None:
    with target.batch() as put:
        for _, content in source.read_all(digests):
            put(content)


@cache
def _opened(path: Path) -> tuple[archive.ArchivedBlobs, KeptBlobs]:
    packed = _open_until_exit.enter_context(archive.opened_blobs(path))
    return packed, KeptBlobs(packed)


def _sound_blobs(path: Path) -> set[str]:
    packed, kept = _opened(path)
    return {digest for digest in packed.digests() if kept.get(digest) is not None}


def _store(path: Path, digests: list[str], folder: Path) -> None:
    store(_opened(path)[1], digests, BlobStore(folder))
