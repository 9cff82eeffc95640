"""Reads a whole workspace for its manifest, in this process or in a child process.

A thread would compete for the interpreter's lock, and so slow down every step and recorded write.
"""

import os
import threading
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from refold.events.errors import RefoldError
from refold.events.files import Reason
from refold.events.store.blobs import BlobStore
from refold.sandbox.checkpoints.scan import Progress, Scan, ScanContext, ScanLimits
from refold.sandbox.checkpoints.stat_cache import StatCache
from refold.sandbox.checkpoints.tree import FileTree
from refold.sandbox.checkpoints.watch import Watcher, Watches
from refold.sandbox.git.ignores import Ignores


class Target(NamedTuple):
    """What to scan. `hidden` are the paths in the workspace that must never be read."""

    workspace: Path
    home: Path
    blob_folder: Path
    hidden: Collection[str]
    limits: ScanLimits

    def open(self, tree: FileTree, inotify: int | None = None) -> ScanContext:
        """Prepare to scan into `tree`. The caller must close the context's watcher."""
        workspace, limits = os.path.realpath(self.workspace), self.limits
        inode_of(workspace)  # Raises if it cannot be read.
        own = {
            os.path.relpath(os.path.realpath(folder), workspace)
            for folder in (self.home, self.blob_folder)
        }
        if "." in own:
            raise RefoldError(f"{workspace} holds refold's own state; work in another folder")
        never_read: dict[str, Reason] = dict.fromkeys(self.hidden, "hidden")
        never_read |= dict.fromkeys(own, "refold's own")
        ignores = Ignores(workspace)
        watcher = Watcher(workspace, limits.watches, limits.file_watches, inotify)
        return ScanContext(workspace, never_read, limits, tree, ignores, watcher)


class WholeScan(NamedTuple):
    tree: FileTree
    listings: dict[str, str]  # The hash of each folder's stored listing.
    recent: dict[str, int]  # The ctime of each path that has changed since the given time.
    ignores: Ignores
    watches: Watches


def scan_whole(
    context: ScanContext, blobs: BlobStore, home: Path, since_ns: int, progress: Progress
) -> WholeScan:
    """Store every covered file and every listing of a workspace. The context's tree is empty."""
    cache, listings = StatCache(home, context.workspace, blobs), dict[str, str]()
    with blobs.batch() as put:
        scan = Scan(context, put, None, cached=cache.digests, progress=progress, since_ns=since_ns)
        scan.run(context.watcher.drain_unwatched())
        context.tree.store_listings(put, listings)
    cache.save(context.tree)
    return WholeScan(context.tree, listings, scan.recent, context.ignores, context.watcher.watches)


class BackgroundScan:
    """A whole scan in a child process, which adds its watches to the given inotify instance."""

    def __init__(self, target: Target, inotify: int, since_ns: int) -> None:
        from refold.sandbox.worker import Worker

        self._target, self._inotify, self._since_ns = target, inotify, since_ns
        self._outcome = Future[WholeScan]()
        self._worker = Worker(descriptors=[inotify])
        self._thread = threading.Thread(target=self._wait, daemon=True)
        self._thread.start()

    def result(self) -> WholeScan | None:
        """Return None while the process runs. If it has failed, scan here, which shows why."""
        if not self._outcome.done():
            return None
        if self._outcome.exception():
            return _scan_with(self._target, os.dup(self._inotify), self._since_ns)
        return self._outcome.result()

    def close(self) -> None:
        """Stop the process, if it is still running."""
        self._worker.kill()
        self._thread.join()

    def _wait(self) -> None:
        arguments = self._target, self._inotify, self._since_ns
        try:
            self._outcome.set_result(self._worker.call(_scan_with, *arguments))
        except Exception as error:
            self._outcome.set_exception(error)
        finally:
            self._worker.close()


def inode_of(workspace: str) -> tuple[int, int]:
    try:
        status = os.stat(f"{workspace}/")
    except OSError as error:
        raise RefoldError(f"cannot read the workspace {workspace}: {error.strerror}") from error
    return status.st_dev, status.st_ino


def _scan_with(target: Target, inotify: int, since_ns: int) -> WholeScan:
    context, blobs = target.open(FileTree(), inotify), BlobStore(target.blob_folder)
    with closing(context.watcher):
        return scan_whole(context, blobs, target.home, since_ns, lambda paths: None)
