"""Compares the disk with the tree of the last scan, and updates that tree.

Two rules keep undo correct. A covered path stays covered while it is readable and not too large,
even if the ignore rules change. And a path is reported as created only if it was known to be
absent.
"""

import errno
import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from refold.events.files import NOT_READ, Reason
from refold.events.store.blobs import digest_of
from refold.sandbox.checkpoints.scan_result import ScanResult
from refold.sandbox.checkpoints.tree import ABSENT, NOT_FOUND, FileEntry, FileTree, Folder, join
from refold.sandbox.checkpoints.watch import Watcher
from refold.sandbox.files.safe_read import is_stable, read_start, stamp_of
from refold.sandbox.git.ignores import RULE_NAMES, Ignores

# Larger files are read last, so that data files cannot use up the limits before source code.
_READ_LAST_BYTES = 256 * 1024
_OUTGROWN_FACTOR = 5
_PROGRESS_EVERY = 500
NEVER = 2**63  # A time in nanoseconds.
# These errors mean that the path has just been replaced. The next scan will find its new state.
_REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.EISDIR, errno.ESTALE)

# This receives the number of paths seen so far, and may raise to stop the scan.
Progress = Callable[[int], None]


class ScanLimits(Struct, frozen=True, kw_only=True):
    paths: int = 200_000  # Files, links and folders.
    total_bytes: int = 2 * 1024**3
    file_bytes: int = 20 * 1024**2
    ignored_file_bytes: int = 1024**2
    scan_s: float = 60  # After this long, a scan covers no new paths.
    watches: int = 250_000  # With 0, every scan compares all paths.
    file_watches: int = 10_000
    # Up to these two, reading all of a workspace is about as quick as starting a process for it.
    quick_paths: int = 2000
    quick_bytes: int = 16 * 1024**2


class ScanContext(Struct, frozen=True):
    """The state that is kept from one scan to the next."""

    workspace: str
    never_read: Mapping[str, Reason]
    limits: ScanLimits
    tree: FileTree
    ignores: Ignores
    watcher: Watcher


class Scan:
    def __init__(
        self,
        context: ScanContext,
        put: Callable[[bytes], str],
        result: ScanResult | None,
        *,
        cached: Mapping[int, bytes] | None = None,
        progress: Progress | None = None,
        only: Set[str] | None = None,
        since_ns: int = NEVER,
    ) -> None:
        """Prepare a scan. Only a session's first scan gets `cached`, and it stores every blob.

        With `only`, all other folders and large files are marked as not read yet. `recent` gets the
        ctime of each path that has changed since `since_ns`.
        """
        self._only, self._since_ns = only, since_ns
        self.recent: dict[str, int] = {}
        self._context, self._tree, self._limits = context, context.tree, context.limits
        self._put = put
        self._result = result
        self._cached = cached
        self._progress = progress
        self._deadline = time.monotonic() + context.limits.scan_s
        self._is_full = False
        self._seen = 0
        # For each folder, the names whose stamp cannot be trusted.
        self._flagged: dict[str, set[str]] = {}
        self._visited: set[str] = set()
        self._folders: deque[tuple[str, FileEntry | None, os.stat_result]] = deque()
        self._large: list[tuple[int, str, FileEntry | None]] = []
        self._new_rules: set[str] = set()

    def run(self, paths: Set[str]) -> None:
        """Compare these paths and all below them, by the old ignore rules and then by the new."""
        self._compare(paths)
        if self._context.watcher.found_hard_link and "" not in paths:
            self._compare({""})  # inotify reported nothing for the file's other names.
        ignores = self._context.ignores
        for folder in self._new_rules:
            ignores.load(folder)
        if ignores.refresh() or self._new_rules:
            self._compare(
                path
                for path, reason in self._tree.uncovered_paths()
                if reason == "ignored" and (ignores.tracked_in(path) or not self._is_ignored(path))
            )

    def read(self, path: str) -> None:
        """Read a path that is marked as not read yet."""
        folder, _, name = path.rpartition("/")
        self._tree.set(path, None)
        with suppress(OSError), self._opened(folder) as descriptor:
            self._check(folder, descriptor, name, unlisted=None)
        self._visit_folders()
        self._read_large_files()
        if self._tree.get(path) in (None, ABSENT):
            self._tree.set(path, NOT_FOUND)

    def _compare(self, paths: Iterable[str]) -> None:
        self._visited.clear()
        starts: dict[str, set[str]] = {}
        for path in paths:
            folder, _, name = path.rpartition("/")
            self._flagged.setdefault(folder, set()).add(name)
            # A folder that is not covered is always compared as a whole.
            while path and (above := self._tree.get(folder)) and above.reason:
                path = folder
                folder, _, name = path.rpartition("/")
            starts.setdefault(folder, set()).add(name)
        if "" in starts.get("", ()):
            self._folders.append(("", self._tree.top, os.stat(self._context.workspace)))
            self._visit_folders()
        for folder in sorted(starts):  # Each comes after the folders above it.
            if folder in self._tree.folders and folder not in self._visited:
                try:
                    with self._opened(folder) as descriptor:
                        for name in sorted(starts[folder]):
                            self._check(folder, descriptor, name, unlisted=ABSENT)
                except OSError:
                    self._context.watcher.unwatched.add(folder)
                self._visit_folders()
        self._read_large_files()
        self._flagged.clear()

    def _visit_folders(self) -> None:
        while self._folders:  # Go breadth first, so that a limit leaves out the deepest paths.
            self._visit(*self._folders.popleft())

    def _visit(self, path: str, old: FileEntry | None, status: os.stat_result) -> None:
        self._visited.add(path)
        inode = (status.st_dev, status.st_ino)
        try:
            with self._opened(path, inode) as descriptor:
                self._compare_folder(path, descriptor, old, status)
        except OSError as error:
            # Keep what is known about its contents until it can be read again.
            self._context.watcher.unwatched.add(path)
            if error.errno not in _REPLACED:
                self._tree.folders.setdefault(path, Folder()).inode = inode
                self._record_folder(path, old, status, (old and old.reason) or "unreadable", set())
            elif old in (None, ABSENT):
                self._record(path, old, ABSENT)

    def _compare_folder(
        self, path: str, descriptor: int, old: FileEntry | None, status: os.stat_result
    ) -> None:
        folder = self._tree.folders.setdefault(path, Folder())
        is_first_sight = folder.inode is None
        folder.inode = (status.st_dev, status.st_ino)
        reason = self._why_not_list(path, old)
        names = {*folder.entries, *self._tree.pins.get(path, ())}
        if reason == "ignored":
            names.update(self._context.ignores.tracked_in(path))
        if reason != "over the cap" or names:
            # Watch it before listing it, so that no change is missed.
            self._context.watcher.watch_folder(path, status)
        listed = None if reason else self._list(folder, descriptor)
        if listed is None:
            self._record_folder(path, old, status, reason or "over the cap", names)
        else:
            self._record_folder(path, old, status, None, names)
            if self._since_ns != NEVER:  # It may have changed while it waited to be listed.
                self._note_time(path, os.fstat(descriptor))
            if (is_first_sight or (old and old.reason)) and listed & RULE_NAMES:
                self._context.ignores.load(path)
            for name in names - listed:
                if not self._is_put_off(join(path, name), gone := folder.entries.get(name, ABSENT)):
                    self._record(join(path, name), gone, ABSENT)
        unlisted = ABSENT if old and not old.reason else None
        rest = sorted(names if listed is None else listed)
        if listed and path not in self._flagged:
            rest = self._check_plain_files(path, descriptor, rest)
        for name in rest:
            self._check(path, descriptor, name, unlisted=unlisted)

    def _check_plain_files(self, folder: str, descriptor: int, names: list[str]) -> list[str]:
        """Do what `_check` would for the small files that need no record, and return the others.

        These are nearly all the files of a first scan and of a full one. Without the function calls
        of the general case, they take far less time.
        """
        tree, context, cached, limits = self._tree, self._context, self._cached, self._limits
        entries, prefix, others = tree.folders[folder].entries, join(folder, ""), []
        size_max = min(_READ_LAST_BYTES, limits.file_bytes, limits.ignored_file_bytes)
        may_add = self._result is None and time.monotonic() < self._deadline
        for name in names:
            old = entries.get(name)
            is_plain = old.content and not old.reason if old else may_add
            if not is_plain or name[0] == "." or prefix + name in context.never_read:
                others.append(name)
                continue
            try:
                status = os.lstat(name, dir_fd=descriptor)
                mode, size, stamp = status.st_mode, status.st_size, stamp_of(status)
                if (
                    not stat.S_ISREG(mode)
                    or size > size_max
                    or status.st_ctime_ns >= self._since_ns
                ):
                    others.append(name)
                    continue
                context.watcher.watch_file(prefix + name, status)
                if not (old and old.stamp == stamp):
                    digest = cached.get(stamp) if cached else None
                    is_same = old and (old.mode, old.content) == (mode, digest)
                    has_room = tree.count <= limits.paths and tree.size + size <= limits.total_bytes
                    if not ((is_same if old else has_room) and is_stable(status)):
                        others.append(name)
                        continue
                    if digest is None:
                        content = read_start(name, size, os.O_NOFOLLOW, descriptor)
                        digest = bytes.fromhex(self._put(content))
                    entries[name] = FileEntry(mode, digest, size, stamp, None, status.st_ino)
                    tree.count += old is None
                    tree.size += size - (old.size if old else 0)
            except OSError:
                others.append(name)
                continue
            self._seen += 1
            if self._progress and self._seen % _PROGRESS_EVERY == 0:
                self._progress(self._seen)
        return others

    def _why_not_list(self, path: str, old: FileEntry | None) -> Reason | None:
        if old and old.reason == "over the cap":
            return old.reason
        if not path or (old and old.is_folder and not old.reason):
            return None
        above = self._tree.get(path.rpartition("/")[0])
        if above and above.reason == "over the cap":
            return above.reason
        if self._is_ignored(path):
            return "ignored"
        return "over the cap" if self._is_full or self._is_spent() else None

    def _list(self, folder: Folder, descriptor: int) -> set[str] | None:
        """Return the names in a folder, or None if they would exceed the limit on paths."""
        room = max(self._limits.paths - self._tree.count, 0) + len(folder.entries)
        with os.scandir(descriptor) as found:
            names = {entry.name for entry in islice(found, room + 1)}
        return names if len(names) <= room else None

    def _check(
        self, folder: str, descriptor: int, name: str, *, unlisted: FileEntry | None
    ) -> None:
        """Compare one name. `unlisted` is what was there if the tree has no entry for it."""
        path = join(folder, name)
        old = self._tree.folders[folder].entries.get(name, unlisted)
        if self._is_put_off(path, old):
            return
        self._seen += 1
        if self._progress and self._seen % _PROGRESS_EVERY == 0:
            self._progress(self._seen)
        try:
            status = os.lstat(name, dir_fd=descriptor)
        except OSError as error:
            self._record(path, old, self._after_failure(path, old, error))
            return
        self._note_time(path, status)
        is_slow = stat.S_ISDIR(status.st_mode) or status.st_size > _READ_LAST_BYTES
        if name.casefold() == ".git":
            self._record(path, old, FileEntry(reason="git's own"))
        elif reason := self._context.never_read.get(path):
            self._record(path, old, FileEntry(reason=reason))
        elif is_slow and self._only is not None and path not in self._only:
            self._tree.set(path, FileEntry(reason=NOT_READ))
        elif stat.S_ISDIR(status.st_mode):
            self._tree.set(path, old or ABSENT)  # It now counts towards the limit on paths.
            self._folders.append((path, old, status))
        elif stat.S_ISREG(status.st_mode):
            self._context.watcher.watch_file(path, status)
            is_flagged = name in self._flagged.get(folder, ())
            if old and old.stamp == stamp_of(status) and not is_flagged:
                return
            if status.st_size > _READ_LAST_BYTES:
                self._tree.set(path, old or ABSENT)
                self._large.append((status.st_size, path, old))
            else:
                self._check_file(path, descriptor, old, status)
        else:
            self._check_file(path, descriptor, old, status)

    def _is_put_off(self, path: str, old: FileEntry | None) -> bool:
        """Say whether a path has not been read yet. It is then compared once it has been."""
        if old and old.reason == NOT_READ:
            self._context.watcher.unwatched.add(path)
            return True
        return False

    def _note_time(self, path: str, status: os.stat_result) -> None:
        if status.st_ctime_ns >= self._since_ns:
            self.recent[path] = status.st_ctime_ns

    def _read_large_files(self) -> None:
        self._large.sort(key=lambda waiting: waiting[:2], reverse=True)
        while self._large:
            _, path, old = self._large.pop()
            folder, _, name = path.rpartition("/")
            if self._progress:
                self._progress(self._seen)
            try:
                with self._opened(folder) as descriptor:
                    self._note_time(path, status := os.lstat(name, dir_fd=descriptor))
                    self._check_file(path, descriptor, old, status)
            except OSError as error:
                self._record(path, old, self._after_failure(path, old, error))

    def _check_file(
        self, path: str, descriptor: int, old: FileEntry | None, status: os.stat_result
    ) -> None:
        try:
            if stat.S_ISREG(status.st_mode):
                new = self._file_entry(path, descriptor, old, status)
            elif stat.S_ISLNK(status.st_mode):
                target = os.readlink(path.rpartition("/")[2], dir_fd=descriptor)
                new = FileEntry(stat.S_IFLNK, os.fsencode(target), inode=status.st_ino)
            else:
                new = FileEntry(reason="special file")
        except OSError as error:
            new = self._after_failure(path, old, error)
        self._record(path, old, new)

    def _file_entry(
        self, path: str, descriptor: int, old: FileEntry | None, status: os.stat_result
    ) -> FileEntry:
        size, stamp = status.st_size, stamp_of(status)
        was_covered = bool(old and old.mode and not old.reason)
        reason = self._why_not_read(path, old, size, was_covered)
        # A covered file that grows too large is stored one last time, so this can be undone.
        if reason and not (was_covered and size <= self._limits.file_bytes * _OUTGROWN_FACTOR):
            return FileEntry(stamp=stamp, reason=reason)
        lasting_stamp = stamp if is_stable(status) else 0
        digest = self._cached.get(stamp) if self._cached else None
        if digest is None:
            content = read_start(path.rpartition("/")[2], size, os.O_NOFOLLOW, descriptor)
            is_stored = self._cached is None and old and old.content.hex() == digest_of(content)
            digest = old.content if old and is_stored else bytes.fromhex(self._put(content))
        if reason:
            return FileEntry(status.st_mode, digest, 0, stamp, reason)
        return FileEntry(status.st_mode, digest, size, lasting_stamp, inode=status.st_ino)

    def _why_not_read(
        self, path: str, old: FileEntry | None, size: int, was_covered: bool
    ) -> Reason | None:
        limits = self._limits
        if size > limits.file_bytes:
            return "too large"
        if self._tree.is_pinned(path):
            return None
        if size > limits.ignored_file_bytes and self._is_ignored(path, is_folder=False):
            return "ignored"
        if was_covered:
            return None
        if self._tree.size + size > limits.total_bytes:
            self._is_full |= size <= _READ_LAST_BYTES
            return "over the cap"
        was_refused = old and old.reason == "over the cap"
        return "over the cap" if was_refused or self._is_spent() else None

    def _is_ignored(self, path: str, *, is_folder: bool | None = None) -> bool:
        ignores, above = self._context.ignores, self._tree.get(path.rpartition("/")[0])
        if is_folder is None:
            is_folder = path in self._tree.folders
        is_inside = above is not None and above.reason == "ignored"
        is_matched = is_inside or ignores.ignores(path, is_folder=is_folder)
        return is_matched and not ignores.is_tracked(path)

    def _is_spent(self) -> bool:
        return self._tree.count > self._limits.paths or time.monotonic() > self._deadline

    def _after_failure(self, path: str, old: FileEntry | None, error: OSError) -> FileEntry:
        """Return the entry for a path that could not be read."""
        if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
            return ABSENT
        if error.errno != errno.EACCES:
            # The error may go away without any inotify event.
            self._context.watcher.unwatched.add(path)
        return old if old and error.errno in _REPLACED else FileEntry(reason="unreadable")

    def _record_folder(
        self,
        path: str,
        old: FileEntry | None,
        status: os.stat_result,
        reason: Reason | None,
        wanted: Set[str],
    ) -> None:
        """Record a folder. `wanted` are the names in it to track even if it is not covered."""
        new = FileEntry(status.st_mode, stamp=stamp_of(status) if reason else 0, reason=reason)
        self._tree.set(path, new)
        if self._result:
            touched = bool(old and old.stamp and old.stamp != stamp_of(status))
            if reason and (flagged := self._flagged.get(path, set()) - {""}):
                touched = not flagged <= wanted
            # Creating a folder with nothing covered in it is not a change that undo can reverse.
            told = replace(new, mode=0) if reason and old == ABSENT and not wanted else new
            self._result.note(path, old, told, touched=touched)

    def _record(self, path: str, old: FileEntry | None, new: FileEntry) -> None:
        """Record anything but a folder."""
        if path in self._tree.folders and not new.is_folder:
            self._forget_folder(path, new)
        folder, _, name = path.rpartition("/")
        if self._result and old != new:
            is_stamped = bool(old and old.stamp and old.stamp != new.stamp)
            self._result.note(path, old, new, touched=is_stamped or new == ABSENT)
        if name in RULE_NAMES and old != new and self._cached is None:
            self._new_rules.add(folder)
        if new == ABSENT:
            self._tree.set_absent(path)
        else:
            self._tree.set(path, new)

    def _forget_folder(self, path: str, successor: FileEntry) -> None:
        below = [path]
        for folder in below:
            inside = (join(folder, name) for name in self._tree.folders[folder].entries)
            below.extend(filter(self._tree.folders.__contains__, inside))
        for folder in reversed(below):
            entries, old = self._tree.folders[folder].entries, self._tree.get(folder)
            if self._result and old and old.reason and any(e.mode for e in entries.values()):
                # The folder was not covered, but undo must recreate it for the covered paths in it.
                new = successor if folder == path else ABSENT
                self._result.note(folder, replace(old, reason=None), new)
            for name, entry in list(entries.items()):
                self._record(join(folder, name), entry, ABSENT)
                self._tree.set(join(folder, name), None)
            del self._tree.folders[folder]

    @contextmanager
    def _opened(self, folder: str, inode: tuple[int, int] | None = None) -> Iterator[int]:
        # The dot makes this fail for a folder that can be listed but not entered.
        descriptor = os.open(f"{self._context.workspace}/{folder}/.", os.O_RDONLY | os.O_DIRECTORY)
        try:
            status = os.fstat(descriptor)
            if (status.st_dev, status.st_ino) != (inode or self._tree.folders[folder].inode):
                raise OSError(errno.ESTALE, "replaced, perhaps by a link to elsewhere")
            yield descriptor
        finally:
            os.close(descriptor)
