"""Reading a workspace's paths, and changing many of them, all or none.

A write checks every path, stages the new content, and only then swaps it in. It uses three kinds of
scratch file, named after the path so that `settle_changes` can find what a kill left:

    draft    the new content, complete and synced before anything is touched
    backup   the old entry itself, so that putting it back needs no free space
    marker   says that the path is being changed in more than one step
"""

import errno
import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader
from itertools import zip_longest
from pathlib import Path

from refold.events.blobs import BlobStore
from refold.events.disk import sync_folder, write_all
from refold.events.errors import BlobError, RefoldError
from refold.events.files import FileChange, FileState, decode_path, encode_path

_SYNC_THREADS = 8  # Syncs that wait together share one flush of the disk's journal.


class FileError(RefoldError):
    """A path in the workspace cannot be read or changed."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path if path.isprintable() else repr(path)}: {problem}")
        self.path = path
        self.problem = problem


class StaleFileError(FileError):
    """Someone changed the path after the change to it was planned."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "it has changed since it was read, so nothing was written")


def locate(workspace: Path, logged_path: str) -> Path:
    """Find a logged path, refusing any that leads elsewhere: the log may be someone else's."""
    names = _names(logged_path)
    with _naming(logged_path):
        if stat.S_ISLNK(_obstacle(workspace, names[:-1]) or 0):
            raise FileError(logged_path, "a folder on the way to it is a symbolic link")
    return workspace.joinpath(*names)


def read_state(
    workspace: Path, logged_path: str, store: Callable[[bytes], str]
) -> FileState | None:
    """Describe a path without following links. Nothing is below a link or a file.

    Raises FileError for what cannot be described: a FIFO, a socket, a device, an unreadable file.
    """
    names = _names(logged_path)
    with _naming(logged_path):
        status = _status(workspace, names)
        return _describe(workspace.joinpath(*names), status, lambda file: store(file.read()))


def is_folder(state: FileState | None) -> bool:
    return state is not None and state.blob is None and state.link is None


def write_changes(workspace: Path, changes: Sequence[FileChange], blobs: BlobStore) -> None:
    """Move every path from `before` to `after`, durably, or raise FileError and move none.

    The order of `changes` does not matter. A folder to be deleted stays if it is not empty.
    """
    targets = _targets(workspace, changes, blobs)
    for target in targets:
        target.inspect()
        if target.found != target.change.before:
            raise StaleFileError(target.change.path)
    if homeless := _without_a_folder(targets, targets):
        raise FileError(homeless[0].change.path, "its folder is missing, or is a link or a file")
    _write([target for target in targets if target.found != target.after])


def settle_changes(
    workspace: Path, changes: Sequence[FileChange], blobs: BlobStore
) -> tuple[str, ...]:
    """Finish a write that was killed, or take it back if given the reversed changes.

    Returns the paths that do not end at `after`, because someone else has changed them.
    """
    targets = _targets(workspace, changes, blobs)
    for target in targets:
        target.discard(target.draft, target.backup)
    ours = [target for target in targets if target.is_ours_to_finish()]
    blocked = set(_without_a_folder(ours, targets)) | _crowded_folders(ours)
    _write([target for target in ours if target not in blocked])
    for target in targets:
        target.discard(target.marker)
    return tuple(target.change.path for target in targets if not target.has_arrived())


class _Target:
    """One path on its way to `after`. Each step first registers how to take itself back."""

    def __init__(
        self, workspace: Path, change: FileChange, listed: set[str], blobs: BlobStore
    ) -> None:
        self.workspace, self.change, self.after, self.blobs = workspace, change, change.after, blobs
        self.names = _names(change.path)
        self.path = workspace.joinpath(*self.names)
        self.parent = change.path.rpartition("/")[0]
        # Scratch files live in the nearest folder that the write itself leaves alone.
        home = self.parent
        while home in listed:
            home = home.rpartition("/")[0]
        self.home_names = _names(home) if home else []
        self.home = workspace.joinpath(*self.home_names)
        stem = f"{self.home}/.refold-{hashlib.sha256(os.fsencode(self.relative)).hexdigest()[:16]}"
        self.draft, self.backup, self.marker = f"{stem}.draft", f"{stem}.backup", f"{stem}.marker"
        self.status: os.stat_result | None = None
        self.found: FileState | None = None
        self.in_place = False

    @property
    def relative(self) -> str:
        return "/".join(self.names)

    def inspect(self) -> None:
        with _naming(self.change.path):
            self.status = _status(self.workspace, self.names)
            self.found = _describe(
                self.path, self.status, lambda file: hashlib.file_digest(file, "sha256").hexdigest()
            )

    def has_arrived(self) -> bool:
        with suppress(FileError):
            self.inspect()
            return self.found == self.after
        return False

    def is_ours_to_finish(self) -> bool:
        try:
            self.inspect()
        except FileError:
            return False
        if self.found == self.after:
            return False
        with _naming(self.change.path):
            return self.found == self.change.before or self._is_half_written()

    def _is_half_written(self) -> bool:
        ends = [end for end in (self.change.before, self.after) if end]
        if is_folder(self.found):
            return any(is_folder(end) and _mode(self.found) == _mode(end) | 0o700 for end in ends)
        if len(ends) < 2 or not os.path.lexists(self.marker):
            return False
        if self.found is None:
            return True
        if not (self.found.blob and ends[0].blob and ends[1].blob):
            return False
        # An interrupted overwrite leaves, at each offset, the old byte or the new one.
        content, old, new = self.path.read_bytes(), *(self.blobs[end.blob or ""] for end in ends)
        return min(len(old), len(new)) <= len(content) <= max(len(old), len(new)) and all(
            byte in pair for byte, pair in zip(content, zip_longest(old, new), strict=False)
        )

    @property
    def keeps_its_entry(self) -> bool:
        """Whether only the mode differs."""
        found, after = self.found, self.after
        return bool(found and after and (found.blob, found.link) == (after.blob, after.link))

    def check_blobs(self) -> None:
        # The old content too: without it the write could never be undone.
        for state in (self.change.before, self.after):
            if state and state.blob:
                self.blobs[state.blob]

    def check_untouched(self) -> None:
        if _identity(_status(self.workspace, self.names)) != _identity(self.status):
            raise StaleFileError(self.change.path)

    def stage(self) -> None:
        after = self.after
        if after is None or self.keeps_its_entry:
            return
        if after.link is not None:
            os.symlink(decode_path(after.link), self.draft)
        elif after.blob is None:
            os.mkdir(self.draft, 0o700)
            os.chmod(self.draft, _mode(after) | 0o700)
        else:
            with _opened(self.draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                write_all(descriptor, self.blobs[after.blob])
                if self.status and stat.S_ISREG(self.status.st_mode):
                    try:
                        _copy_ownership(self.path, self.status, descriptor)
                    except OSError:
                        self.in_place = True  # The only way left to keep the owner.
                os.fchmod(descriptor, _mode(after))
                os.fsync(descriptor)

    def unlock(self, undo: "_Undo") -> None:
        """Let a read-only folder's entries change."""
        if is_folder(self.found) and _mode(self.found) & 0o700 != 0o700:
            undo.add(self, os.chmod, self.path, _mode(self.found))
            os.chmod(self.path, _mode(self.found) | 0o700)

    def clear(self, undo: "_Undo") -> None:
        """Take away what a rename cannot replace."""
        if self.found is None or (self.after and is_folder(self.found) == is_folder(self.after)):
            return
        if self.after:
            self._mark(undo)
        if not is_folder(self.found):
            undo.add(self, self._restore_backup)
            os.rename(self.path, self.backup)
            return
        undo.add(self, self._restore_folder)
        try:
            os.rmdir(self.path)
        except OSError as error:
            if self.after or error.errno != errno.ENOTEMPTY:
                raise
            self._restore_folder()

    def place(self, undo: "_Undo") -> None:
        if self.after is None or self.keeps_its_entry:
            return
        if self.in_place:
            os.unlink(self.draft)  # It has shown that there is room; now the room is needed.
            self._mark(undo)
            undo.add(self, _overwrite, self.path, self.path.read_bytes(), _mode(self.found))
            _overwrite(self.path, self.blobs[self.after.blob or ""], _mode(self.after))
            return
        if self.found and not is_folder(self.found) and not is_folder(self.after):
            undo.add(self, self._restore_backup)
            try:
                os.link(self.path, self.backup, follow_symlinks=False)
            except OSError:  # Not every file system has hard links.
                self._mark(undo)
                os.rename(self.path, self.backup)
        elif os.path.lexists(self.path):
            raise StaleFileError(self.change.path)
        else:
            undo.add(self, self._withdraw)
        os.rename(self.draft, self.path)

    def set_mode(self, undo: "_Undo") -> None:
        if self.keeps_its_entry or is_folder(self.after):
            with _opened(self.path, os.O_RDONLY) as descriptor:
                undo.add(self, os.chmod, self.path, stat.S_IMODE(os.fstat(descriptor).st_mode))
                os.fchmod(descriptor, _mode(self.after))
                os.fsync(descriptor)

    def discard(self, *scratch_files: str) -> None:
        with suppress(OSError):
            if _obstacle(self.workspace, self.home_names) is None:
                for scratch in filter(os.path.lexists, scratch_files):
                    _remove(scratch)

    def _mark(self, undo: "_Undo") -> None:
        if not os.path.lexists(self.marker):
            undo.add(self, self.discard, self.marker)
            with _opened(self.marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL):
                sync_folder(self.home)

    def _withdraw(self) -> None:
        if not os.path.lexists(self.draft):
            _remove(self.path)

    def _restore_backup(self) -> None:
        if os.path.lexists(self.backup):
            os.rename(self.backup, self.path)

    def _restore_folder(self) -> None:
        if self.status and not os.path.lexists(self.path):
            os.mkdir(self.path, 0o700)
            with suppress(PermissionError):
                os.chown(self.path, self.status.st_uid, self.status.st_gid)
        if _mode(self.found) != stat.S_IMODE(os.lstat(self.path).st_mode):
            os.chmod(self.path, _mode(self.found))


class _Undo:
    def __init__(self) -> None:
        self._steps: list[tuple[str, Callable[[], object]]] = []

    def add(self, target: _Target, step: Callable[..., object], *arguments: object) -> None:
        self._steps.append((target.change.path, partial(step, *arguments)))

    def run(self) -> list[str]:
        """Take back every step, newest first, and return the paths where that failed."""
        stuck: list[str] = []
        for path, step in reversed(self._steps):
            try:
                if path not in stuck:  # A stuck path keeps its marker.
                    step()
            except OSError:
                stuck.append(path)
        return stuck


def _targets(workspace: Path, changes: Sequence[FileChange], blobs: BlobStore) -> list[_Target]:
    """Validate the changes, and order them so that a folder comes before what it holds."""
    listed: set[str] = set()
    for change in changes:
        _names(change.path)
        if change.path in listed:
            raise FileError(change.path, "it is listed twice in one write")
        if change.after and change.after.link is None and change.after.mode not in range(0o10000):
            raise FileError(change.path, "its recorded mode is not valid")
        listed.add(change.path)
    targets = [_Target(workspace, change, listed, blobs) for change in changes]
    return sorted(targets, key=lambda target: target.names)


def _without_a_folder(moving: list[_Target], targets: list[_Target]) -> list[_Target]:
    """Those of `moving` that would have no real folder to go into."""
    will_be_folder: dict[str, bool] = {}
    movers, homeless = set(moving), []
    for target in targets:
        with _naming(target.change.path):
            if target.parent not in will_be_folder:
                obstacle = _obstacle(target.workspace, target.names[:-1])
                will_be_folder[target.parent] = obstacle is None
        if target in movers:
            housed = will_be_folder[target.parent]
            will_be_folder[target.change.path] = housed and is_folder(target.after)
            if target.after and not housed:
                homeless.append(target)
    return homeless


def _crowded_folders(moving: list[_Target]) -> set[_Target]:
    """The folders that must go but hold something that stays."""
    leaving: set[Path] = set()
    crowded = set()
    for target in reversed(moving):
        with _naming(target.change.path):
            must_go = is_folder(target.found) and not is_folder(target.after)
            if must_go and not leaving.issuperset(target.path.iterdir()):
                crowded.add(target)
            elif target.after is None:
                leaving.add(target.path)
    return crowded


def _write(targets: list[_Target]) -> None:
    def each(step: Callable[[_Target], None], order: Sequence[_Target] = targets) -> None:
        for target in order:
            with _naming(target.change.path):
                step(target)

    each(_Target.check_blobs)
    _choose_in_place(targets)
    undo = _Undo()
    try:
        each(lambda target: target.discard(target.draft, target.backup))
        _in_parallel(lambda target: each(_Target.stage, [target]), targets)
        each(_Target.check_untouched)  # Staging takes long enough for someone to save a file.
        each(lambda target: target.unlock(undo))
        each(lambda target: target.clear(undo), targets[::-1])
        each(lambda target: target.place(undo))
        each(lambda target: target.set_mode(undo), targets[::-1])
        neighbours = list({target.parent: target for target in targets}.values())
        each(_sync_parent, neighbours)
    except BaseException as error:
        if stuck := undo.run():
            problem = f"it could not be put back after a failed write ({error})"
            raise FileError(stuck[0], f"{problem}; paths in that state: {len(stuck)}") from error
        raise
    finally:
        each(lambda target: target.discard(target.draft, target.backup))
    each(lambda target: target.discard(target.marker))


def _choose_in_place(targets: list[_Target]) -> None:
    """Overwrite files that have other names, unless those names are to get different content."""
    names_of: dict[tuple[int, int], list[_Target]] = {}
    for target in targets:
        status, after = target.status, target.after
        if status and stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and after and after.blob:
            names_of.setdefault((status.st_dev, status.st_ino), []).append(target)
    for names in names_of.values():
        agree = len({target.after for target in names}) == 1
        for target in names:
            target.in_place = agree


def _in_parallel(step: Callable[[_Target], None], targets: list[_Target]) -> None:
    if len(targets) <= _SYNC_THREADS:
        for target in targets:
            step(target)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(step, targets))


def _sync_parent(target: _Target) -> None:
    if _obstacle(target.workspace, target.names[:-1]) is None:
        sync_folder(target.path.parent)


def _overwrite(path: Path, content: bytes, mode: int) -> None:
    """Never truncate first: the old blocks stay reserved, so the old content can return."""
    if not os.access(path, os.W_OK):
        os.chmod(path, 0o600)
    with _opened(path, os.O_WRONLY) as descriptor:
        write_all(descriptor, content)
        os.ftruncate(descriptor, len(content))
        if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
            os.fchmod(descriptor, mode)
        os.fsync(descriptor)


def _copy_ownership(path: Path, status: os.stat_result, descriptor: int) -> None:
    """Give a draft the file's owner, group and extended attributes, which hold its ACL."""
    fresh = os.fstat(descriptor)
    if (fresh.st_uid, fresh.st_gid) != (status.st_uid, status.st_gid):
        os.fchown(descriptor, status.st_uid, status.st_gid)
    if hasattr(os, "listxattr"):
        with suppress(OSError):  # Some file systems have none, and some names are privileged.
            for name in os.listxattr(path):
                os.setxattr(descriptor, name, os.getxattr(path, name))


def _remove(path: str | Path) -> None:
    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


def _names(logged_path: str) -> list[str]:
    path = decode_path(logged_path)
    names = path.split("/")
    if "\0" in path or not {"", ".", ".."}.isdisjoint(names):
        raise FileError(logged_path, "not a plain path inside the workspace")
    if ".git" in path.casefold().split("/"):
        raise FileError(logged_path, "refold never writes git's own files")
    with _naming(logged_path):
        os.fsencode(path)
    return names


def _obstacle(workspace: Path, folders: list[str]) -> int | None:
    """The mode of the first of these nested names that is not a real folder; 0 if it is missing."""
    path = os.fspath(workspace)
    for name in folders:
        path = f"{path}/{name}"
        try:
            mode = os.lstat(path).st_mode
        except FileNotFoundError:
            return 0
        if not stat.S_ISDIR(mode):
            return mode
    return None


def _status(workspace: Path, names: list[str]) -> os.stat_result | None:
    if _obstacle(workspace, names[:-1]) is None:
        with suppress(FileNotFoundError):
            return os.lstat(os.path.join(workspace, *names))
    return None


def _identity(status: os.stat_result | None) -> tuple[int, ...] | None:
    if status and stat.S_ISDIR(status.st_mode):
        return (status.st_ino, status.st_mode)
    return status and (status.st_ino, status.st_mode, status.st_size, status.st_ctime_ns)


def _describe(
    path: Path, status: os.stat_result | None, digest: Callable[[BufferedReader], str]
) -> FileState | None:
    if status is None:
        return None
    if stat.S_ISLNK(status.st_mode):
        return FileState(link=encode_path(os.readlink(path)))
    if stat.S_ISDIR(status.st_mode):
        return FileState(mode=stat.S_IMODE(status.st_mode))
    if stat.S_ISREG(status.st_mode):
        with (
            _opened(path, os.O_RDONLY) as descriptor,
            open(descriptor, "rb", closefd=False) as file,
        ):
            if stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
                return FileState(blob=digest(file), mode=stat.S_IMODE(mode))
    raise OSError(errno.EINVAL, "not a file, a link or a folder")


def _mode(state: FileState | None) -> int:
    return (state and state.mode) or 0


@contextmanager
def _opened(path: str | Path, flags: int) -> Iterator[int]:
    # The path may have become a link or a FIFO since it was looked at.
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _naming(logged_path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(logged_path, error.strerror or str(error)) from error
    except (BlobError, ValueError) as error:
        raise FileError(logged_path, str(error)) from error
