"""Following a workspace through a session: a first manifest, then what changed at each look."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.files import Covered, FileChange, FileRecord, Uncovered, decode_path
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_inventory, write_manifest
from refold.sandbox.checkpoints.move_detection import file_clock_ns
from refold.sandbox.checkpoints.scan import Scan, ScanLimits, Site
from refold.sandbox.checkpoints.scan_result import ScanResult
from refold.sandbox.checkpoints.stat_cache import StatCache
from refold.sandbox.checkpoints.tree import FileTree, is_plain
from refold.sandbox.checkpoints.watch import Watcher
from refold.sandbox.git.ignores import Ignores

Progress = Callable[[int], None]  # Is told how many paths have been seen, and may raise to stop.


class Baseline(Struct, frozen=True):
    manifest: str
    files: int
    head: str | None
    branch: str | None
    uncovered: tuple[Uncovered, ...]


class DetectedChanges(Struct, frozen=True):
    """What to log. `resume` takes the three lists back in this order."""

    changes: tuple[FileChange, ...]
    uncovered: tuple[Uncovered, ...]  # Newly not covered, or not covered and seen to be touched.
    covered: tuple[Covered, ...]
    head: str | None
    branch: str | None


class Tracker:
    """For one thread at a time. After any error, `start` or `resume` it again."""

    def __init__(
        self, workspace: Path, blobs: BlobStore, home: Path, limits: ScanLimits | None = None
    ) -> None:
        self._workspace, self._blobs, self._home = workspace, blobs, home
        self._limits = limits or ScanLimits()
        self._site: Site | None = None
        self._result = ScanResult()
        self._looked_ns = 0

    def start(self, progress: Progress) -> Baseline:
        tree = FileTree()
        self._result = ScanResult()
        self._looked_ns = file_clock_ns()
        with self._blobs.batch() as put:
            site = self._first_scan(tree, put, None, progress)
            uncovered = tree.uncovered()
            manifest = write_manifest(tree.listings(), uncovered, put)
        self._site = site
        files = sum(1 for entry in tree.entries() if entry.content)
        return Baseline(manifest, files, *_head(site), uncovered)

    def resume(self, manifest: str, changes: Iterable[FileRecord], progress: Progress) -> None:
        """Carry on from the log. The next look reports all that differs from it."""
        tree = FileTree.from_inventory(read_inventory(manifest, changes, self._blobs))
        self._result = ScanResult()
        self._looked_ns = 0  # The log does not keep inodes.
        with self._blobs.batch() as put:
            site = self._first_scan(tree, put, self._result, progress)
        self._site = site

    def scan(self, also: Iterable[str] = (), *, full: bool = False) -> DetectedChanges:
        """Report what changed since the last look, with its contents stored.

        `also` names paths to cover from now on, even if they are ignored. `full` compares every
        path's stamp, which finds what no notification tells of: a write through a mapping that is
        still open, and, past `ScanLimits.file_watches`, one through a new hard link from elsewhere.
        """
        site = self._site
        if site is None:
            raise RuntimeError("the tracker has not been started")
        was_replaced = _inode(site.workspace) != site.tree.folders[""].inode
        since_ns, self._looked_ns = self._looked_ns, file_clock_ns()
        paths = site.watcher.drain()
        if full or was_replaced:
            paths.add("")
        for path in filter(is_plain, map(decode_path, also)):
            site.tree.pin(path)
            while path.rpartition("/")[0] not in site.tree.folders:
                path = path.rpartition("/")[0]
            paths.add(path)
        try:
            with self._blobs.batch() as put:
                Scan(site, put, self._result).run(paths)
        except BaseException:
            self.close()  # The tree may now name blobs that were never stored.
            raise
        found, self._result = self._result, ScanResult()
        if since_ns and site.watcher.is_all_local:
            found.spare_arrivals(site.workspace, since_ns)
        return DetectedChanges(found.changes(), found.uncovered(), found.covered(), *_head(site))

    @property
    def is_local(self) -> bool:
        """Whether this is Linux, and the workspace is known to be on its own disks."""
        return bool(self._site and self._site.watcher.is_all_local)

    def close(self) -> None:
        if self._site:
            self._site.watcher.close()
            self._site = None

    def _first_scan(
        self,
        tree: FileTree,
        put: Callable[[bytes], str],
        result: ScanResult | None,
        progress: Progress,
    ) -> Site:
        self.close()
        workspace, limits = os.path.realpath(self._workspace), self._limits
        _inode(workspace)  # Raises if it cannot be read.
        own = {
            os.path.relpath(os.path.realpath(folder), workspace)
            for folder in (self._home, self._blobs.folder)
        }
        if "." in own:
            raise RefoldError(f"{workspace} holds refold's own state; work in another folder")
        cache = StatCache(self._home, workspace, self._blobs)
        ignores = Ignores(workspace)
        watcher = Watcher(
            workspace, watches_max=limits.watches, file_watches_max=limits.file_watches
        )
        site = Site(workspace, own, limits, tree, ignores, watcher)
        try:
            Scan(site, put, result, cached=cache.digests, progress=progress).run(watcher.drain())
        except BaseException:
            watcher.close()
            raise
        cache.save(tree)
        return site


def _inode(workspace: str) -> tuple[int, int]:
    try:
        status = os.stat(f"{workspace}/")
    except OSError as error:
        raise RefoldError(f"cannot read the workspace {workspace}: {error.strerror}") from error
    return status.st_dev, status.st_ino


def _head(site: Site) -> tuple[str | None, str | None]:
    repository = site.ignores.repository
    return repository.head() if repository else (None, None)
