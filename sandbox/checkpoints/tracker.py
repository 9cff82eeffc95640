"""Tracks a workspace through a session: first a manifest, then the changes at each scan."""

import os
import stat
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events.files import NOT_READ, Covered, FileChange, FileRecord, Uncovered, decode_path
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_inventory
from refold.events.types import Checkpoint
from refold.events.values import GitHead
from refold.sandbox.checkpoints.move_detection import file_clock_ns
from refold.sandbox.checkpoints.partial_manifest import PartialManifest, is_large
from refold.sandbox.checkpoints.scan import NEVER, Progress, Scan, ScanContext, ScanLimits
from refold.sandbox.checkpoints.scan_result import ScanResult
from refold.sandbox.checkpoints.stat_cache import StatCache
from refold.sandbox.checkpoints.tree import NOT_FOUND, FileEntry, FileTree, is_plain, join, logged
from refold.sandbox.checkpoints.whole_scan import (
    BackgroundScan,
    Target,
    WholeScan,
    inode_of,
    scan_whole,
)
from refold.sandbox.files.cache_folders import folders_above
from refold.sandbox.files.safe_read import file_stamp, read_start

_COMPILED_SUFFIXES = (".o", ".a", ".so", ".class", ".jar", ".wasm")


class Baseline(Struct, frozen=True):
    manifest: str
    head: str | None
    branch: str | None
    uncovered: tuple[Uncovered, ...]
    covered: tuple[Covered, ...] = ()  # The paths that had changed when they were read.

    def completing(self, partial: Checkpoint, git: GitHead) -> Checkpoint:
        """Return the event that puts this in the place of a partial manifest."""
        return Checkpoint(
            cause="manifest",
            manifest=self.manifest,
            completes=partial.seq,
            uncovered=self.uncovered,
            covered=self.covered,
            git=git,
        )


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
        self._target = Target(workspace, home, blobs.folder, hidden, limits or ScanLimits())
        self._blobs = blobs
        self._context: ScanContext | None = None
        self._result = ScanResult()
        self._scanned_ns = 0
        self._partial: tuple[PartialManifest, BackgroundScan] | None = None

    def start(self, progress: Progress, *, in_parts: bool = False) -> Baseline:
        """Take a manifest.

        With `in_parts`, only the top folder of a large workspace is read now, and a child process
        reads the rest. Until `finish` has returned that, call `read` before a path is changed.
        """
        began_ns = file_clock_ns()
        with self._opening(tree := FileTree()) as context:
            self._scanned_ns = began_ns
            listings: dict[str, str] = {}
            inotify = context.watcher.share() if in_parts and is_large(context) else None
            if inotify is None:
                home = self._target.home
                listings = scan_whole(context, self._blobs, home, NEVER, progress).listings
            else:
                copy = FileTree()
                rest = BackgroundScan(self._target, inotify, began_ns)
                self._partial = PartialManifest(copy), rest
            with self._blobs.batch() as put:
                if self._partial:
                    scan = Scan(context, put, None, cached={}, progress=progress, only=set())
                    scan.run(context.watcher.drain())
                    copy.graft(tree, "")
                manifest = tree.store_manifest(put, listings)
            return Baseline(manifest, *_head(context), tree.uncovered())

    def read(self, paths: Iterable[str], since_ns: int) -> Baseline:
        """Add these paths, and the folders on the way to them, to a partial manifest.

        `since_ns` is the moment that the manifest describes.
        """
        assert self._context and self._partial
        context, partial = self._context, self._partial[0]
        only = {each for path in paths for each in (path, *folders_above(path))}
        wanted = only.intersection(partial.unread)
        with self._blobs.batch() as put:
            scan = Scan(context, put, None, cached={}, only=only, since_ns=since_ns)
            for path in (still_there := self._still_unread(wanted)):
                scan.read(path)
            partial.give_up_on(wanted - still_there)
            manifest, covered = partial.fill(still_there, context.tree, scan.recent, put)
        covered += _forget_gone(context, still_there)
        return Baseline(manifest, *_head(context), partial.tree.uncovered(), covered)

    def finish(self, since_ns: int) -> Baseline | None:
        """Complete a partial manifest, or return None if the child process is still reading."""
        assert self._context and self._partial
        context, (partial, rest) = self._context, self._partial
        if not (whole := rest.result()):
            return None
        still_there = self._still_unread(unread := partial.unread)
        for path in still_there:
            context.tree.graft(whole.tree, path)
        context.watcher.take_over(whole.watches)
        context.ignores.add_missing(whole.ignores)
        partial.give_up_on(set(unread) - still_there)
        self._partial = None
        found = self._filled(partial, still_there, whole, since_ns, context)
        return replace(found, covered=found.covered + _forget_gone(context, still_there))

    def complete(self, manifest: str, since_ns: int, progress: Progress) -> Baseline:
        """Complete the partial manifest of an earlier process. This does not start the tracker."""
        partial = PartialManifest(
            FileTree.from_inventory(read_inventory(manifest, (), self._blobs))
        )
        with closing(self), self._opening(FileTree()) as context:
            whole = scan_whole(context, self._blobs, self._target.home, since_ns, progress)
            return self._filled(partial, partial.unread, whole, since_ns, context)

    def resume(self, manifest: str, changes: Iterable[FileRecord], progress: Progress) -> None:
        """Continue from the files in the log. The next scan reports all that differs from them."""
        tree = FileTree.from_inventory(read_inventory(manifest, changes, self._blobs))
        with self._opening(tree) as context:
            self._scanned_ns = 0  # The log does not keep inodes.
            known = {entry.content for entry in tree.entries()}
            cache = StatCache(self._target.home, context.workspace, self._blobs, known)
            with self._blobs.batch() as put:
                scan = Scan(context, put, self._result, cached=cache.digests, progress=progress)
                scan.run(context.watcher.drain())
            cache.save(tree)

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
        was_replaced = inode_of(context.workspace) != context.tree.folders[""].inode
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

    def find_unreported(self, progress: Progress) -> list[str]:
        """Return the files that `full` would find to have changed, to be passed to `suspect`.

        This changes nothing, so it may run in a thread while the tracker is in use.
        """
        if not (context := self._context):
            return []
        found: list[str] = []
        for path, folder in list(context.tree.folders.items()):
            progress(0)
            for name, entry in list(folder.entries.items()):
                if entry.stamp or stat.S_ISREG(entry.mode):
                    file = join(path, name)
                    if not entry.stamp or entry.stamp != file_stamp(f"{context.workspace}/{file}"):
                        found.append(file)
        return found

    def suspect(self, paths: Iterable[str]) -> None:
        """Have the next scan compare these paths."""
        if self._context:
            self._context.watcher.unwatched.update(paths)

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
        if self._partial:
            self._partial[1].close()
        if self._context:
            self._context.watcher.close()
        self._context = self._partial = None

    @contextmanager
    def _opening(self, tree: FileTree) -> Iterator[ScanContext]:
        """Begin again from `tree`. The tracker stays closed if the block fails."""
        self.close()
        self._context, self._result = self._target.open(tree), ScanResult()
        try:
            yield self._context
        except BaseException:
            self.close()
            raise

    def _still_unread(self, paths: Iterable[str]) -> set[str]:
        """Leave out the paths that a scan has seen disappear together with a folder above them."""
        return {path for path in paths if (entry := self.entry(path)) and entry.reason == NOT_READ}

    def _filled(
        self,
        partial: PartialManifest,
        paths: Iterable[str],
        whole: WholeScan,
        since_ns: int,
        context: ScanContext,
    ) -> Baseline:
        changed = (path for path, ctime_ns in whole.recent.items() if ctime_ns >= since_ns)
        with self._blobs.batch() as put:
            manifest, covered = partial.fill(paths, whole.tree, changed, put, whole.listings)
        return Baseline(manifest, *_head(context), partial.tree.uncovered(), covered)


def _forget_gone(context: ScanContext, paths: Iterable[str]) -> tuple[Covered, ...]:
    """Of the paths that were to be read and were not found, report those that no longer exist."""
    tree, gone = context.tree, []
    for path in sorted(paths):
        if tree.get(path) == NOT_FOUND:
            context.watcher.unwatched.add(path)
            if not os.path.lexists(f"{context.workspace}/{path}"):
                tree.set_absent(path)
                gone.append(Covered(logged(path), None))
    return tuple(gone)


def _head(context: ScanContext) -> tuple[str | None, str | None]:
    repository = context.ignores.repository
    return repository.head() if repository else (None, None)
