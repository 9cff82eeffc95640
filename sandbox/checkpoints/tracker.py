"""Tracks a workspace through a session: first a manifest, then the changes at each scan."""

import os
import stat
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.files import Covered, FileChange, FileRecord, Reason, Uncovered, decode_path
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_inventory, write_manifest
from refold.sandbox.checkpoints.move_detection import file_clock_ns
from refold.sandbox.checkpoints.scan import Scan, ScanContext, ScanLimits
from refold.sandbox.checkpoints.scan_result import ScanResult
from refold.sandbox.checkpoints.stat_cache import StatCache
from refold.sandbox.checkpoints.tree import FileEntry, FileTree, is_plain
from refold.sandbox.checkpoints.watch import Watcher
from refold.sandbox.files.safe_read import read_start
from refold.sandbox.git.ignores import Ignores

# This receives the number of paths seen so far, and may raise to stop the scan.
Progress = Callable[[int], None]

_COMPILED_SUFFIXES = (".o", ".a", ".so", ".class", ".jar", ".wasm")


class Baseline(Struct, frozen=True):
    manifest: str
    files: int
    head: str | None
    branch: str | None
    uncovered: tuple[Uncovered, ...]


class DetectedChanges(Struct, frozen=True):
    """What a scan found, ready to be logged. `resume` takes the three lists back in this order."""

    changes: tuple[FileChange, ...]
    # Paths that are newly uncovered, or uncovered and seen to change.
    uncovered: tuple[Uncovered, ...]
    covered: tuple[Covered, ...]
    head: str | None
    branch: str | None


class Tracker:
    """Detects changes to a workspace.

    Use it from one thread at a time. After any error, call `start` or `resume` again.
    """

    def __init__(
        self,
        workspace: Path,
        blobs: BlobStore,
        home: Path,
        limits: ScanLimits | None = None,
        hidden: Collection[str] = (),
    ) -> None:
        """`hidden` are paths in the workspace that must never be read."""
        self._hidden = hidden
        self._workspace, self._blobs, self._home = workspace, blobs, home
        self._limits = limits or ScanLimits()
        self._context: ScanContext | None = None
        self._result = ScanResult()
        self._scanned_ns = 0

    def start(self, progress: Progress) -> Baseline:
        tree = FileTree()
        self._result = ScanResult()
        self._scanned_ns = file_clock_ns()
        with self._blobs.batch() as put:
            context = self._first_scan(tree, put, None, progress)
            uncovered = tree.uncovered()
            manifest = write_manifest(tree.listings(), uncovered, put)
        self._context = context
        files = sum(1 for entry in tree.entries() if entry.content)
        return Baseline(manifest, files, *_head(context), uncovered)

    def resume(self, manifest: str, changes: Iterable[FileRecord], progress: Progress) -> None:
        """Continue from the files in the log. The next scan reports all that differs from them."""
        tree = FileTree.from_inventory(read_inventory(manifest, changes, self._blobs))
        self._result = ScanResult()
        self._scanned_ns = 0  # The log does not keep inodes.
        with self._blobs.batch() as put:
            context = self._first_scan(tree, put, self._result, progress)
        self._context = context

    def scan(
        self,
        also: Iterable[str] = (),
        *,
        full: bool = False,
        guess: bool = True,
        again: Callable[[], bool] = lambda: False,
    ) -> DetectedChanges:
        """Report what has changed since the last scan, and store the new contents.

        `also` names paths to cover from now on, even if they are ignored. `full` compares every
        path's stamp, which finds what inotify does not report: a write through a mapping that is
        still open and, past `ScanLimits.file_watches`, a write through a new hard link from
        elsewhere.

        `guess` is for changes that were not recorded. It also reports the uncovered paths that were
        touched, and does not treat a file that was moved in from one of them as new. The scan is
        repeated for as long as `again` says that something has happened meanwhile.
        """
        context = self._context
        if context is None:
            raise RuntimeError("the tracker has not been started")
        was_replaced = _inode(context.workspace) != context.tree.folders[""].inode
        since_ns, self._scanned_ns = self._scanned_ns, file_clock_ns()
        paths = context.watcher.drain()
        if full or was_replaced:
            paths.add("")
        for path in filter(is_plain, map(decode_path, also)):
            context.tree.pin(path)
            while path.rpartition("/")[0] not in context.tree.folders:
                path = path.rpartition("/")[0]
            paths.add(path)
        try:
            with self._blobs.batch() as put:
                Scan(context, put, self._result).run(paths)
                while again():
                    Scan(context, put, self._result).run(context.watcher.drain())
        except BaseException:
            self.close()  # The tree may now name blobs that were never stored.
            raise
        found, self._result = self._result, ScanResult()
        if not guess:
            found.touched.clear()
        elif since_ns and (context.watcher.is_all_local or sys.platform == "darwin"):
            found.keep_moved_in(context.workspace, since_ns)
        return DetectedChanges(found.changes(), found.uncovered(), found.covered(), *_head(context))

    def entry(self, path: str) -> FileEntry | None:
        """Return what the last scan found at a path."""
        context = self._context
        return context.tree.get(path) if context else None

    def is_output(self, path: str) -> bool:
        """Say whether a covered file is probably made by a build: ignored, or compiled code."""
        context = self._context
        if not context or path.endswith(_COMPILED_SUFFIXES):
            return True
        if context.ignores.ignores(path, is_folder=False) and not context.ignores.is_tracked(path):
            return True
        entry = context.tree.get(path)
        is_program = entry and stat.S_ISREG(entry.mode) and entry.mode & stat.S_IXUSR
        with suppress(OSError):
            return bool(is_program) and read_start(f"{context.workspace}/{path}", 4) == b"\x7fELF"
        return False

    def close(self) -> None:
        if self._context:
            self._context.watcher.close()
            self._context = None

    def _first_scan(
        self,
        tree: FileTree,
        put: Callable[[bytes], str],
        result: ScanResult | None,
        progress: Progress,
    ) -> ScanContext:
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
        unread: dict[str, Reason] = dict.fromkeys(self._hidden, "hidden")
        unread |= dict.fromkeys(own, "refold's own")
        context = ScanContext(workspace, unread, limits, tree, ignores, watcher)
        try:
            Scan(context, put, result, cached=cache.digests, progress=progress).run(watcher.drain())
        except BaseException:
            watcher.close()
            raise
        cache.save(tree)
        return context


def _inode(workspace: str) -> tuple[int, int]:
    try:
        status = os.stat(f"{workspace}/")
    except OSError as error:
        raise RefoldError(f"cannot read the workspace {workspace}: {error.strerror}") from error
    return status.st_dev, status.st_ino


def _head(context: ScanContext) -> tuple[str | None, str | None]:
    repository = context.ignores.repository
    return repository.head() if repository else (None, None)
