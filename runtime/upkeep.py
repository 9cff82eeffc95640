"""Deleting sessions, and the blobs that none needs. Nothing is ever deleted unasked."""

import os
import re
import time
from pathlib import Path

from msgspec import Struct

from refold.events.errors import BlobError, UsageError
from refold.events.home import Home
from refold.events.journal import lock_log
from refold.events.manifest import manifest_blobs
from refold.sandbox.commands.scratch import Scratch

SPARE_S = 3600  # A running session may have stored a blob that its log does not name yet.

# The bytes are searched, not parsed, so that a damaged log or a later refold's keeps its blobs.
_NAMED = re.compile(rb'"(\w+)": ?"([0-9a-f]{64})"')


class DiskUse(Struct, frozen=True):
    sessions: int
    log_bytes: int
    store_bytes: int  # Before the collection.
    freed_blobs: int
    freed_bytes: int
    freed_trees: int  # The working trees that killed runs left.
    freed_index_bytes: int  # In the search indexes of folders that are gone.


def delete(path: Path, home: Home, *, dry_run: bool = False) -> int:
    """Remove one log, and return its size. Its forks are copies, so they stay whole."""
    if not home.keeps(path):
        raise UsageError(f"{path} is not in {home.sessions}, so refold leaves it alone")
    lock = lock_log(path)
    try:
        size = os.fstat(lock).st_size
        if not dry_run:
            Scratch(home.folder, path.stem).tidy(keep_stamp=False)
            path.unlink()
    finally:
        os.close(lock)
    return size


def collect(home: Home, *, dry_run: bool = False, spare_s: float = SPARE_S) -> DiskUse:
    from refold.runtime.index.store import remove_unused
    from refold.sandbox.trees.claims import sweep

    trees = sweep(home.folder, dry_run=dry_run)
    indexes = remove_unused(home, dry_run=dry_run)
    began = time.time()
    keep: set[str] = set()
    sizes = []
    for path in [*home.sessions.glob("*.draft"), *home.sessions.glob("*.jsonl")]:
        try:
            status = path.stat()
            if path.suffix == ".draft" and status.st_mtime < began - SPARE_S:
                if not dry_run:
                    path.unlink()  # A fork or an import that was killed.
                continue
            _add_blobs(path, home, keep)
            sizes.append(status.st_size)
        except FileNotFoundError:
            continue
    size = home.blobs.size()
    freed = home.blobs.sweep(
        keep, spare_newer_than_s=spare_s + time.time() - began, dry_run=dry_run
    )
    return DiskUse(len(sizes), sum(sizes), size, freed.blobs, freed.bytes, trees, indexes)


def _add_blobs(log: Path, home: Home, keep: set[str]) -> None:
    with log.open("rb") as file:
        while block := file.read(2**20) + file.readline():
            for field, name in _NAMED.findall(block):
                digest = name.decode()
                if field == b"manifest" and digest not in keep:
                    try:
                        keep |= manifest_blobs(digest, home.blobs)
                    except BlobError as error:
                        raise BlobError(
                            f"nothing was freed, since it is not known what session {log.stem} "
                            f"needs: {error}. `refold delete {log.stem}` would let this go on"
                        ) from error
                elif field != b"sha256":
                    keep.add(digest)
