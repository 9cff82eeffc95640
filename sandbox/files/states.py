"""Reads the state of a logged path, without following links or leaving the workspace."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

from refold.events.errors import BlobError, RefoldError
from refold.events.files import FileState, decode_path, encode_path
from refold.events.store.backups import BackupState
from refold.sandbox.files.spelling import ignores_spelling, listed_name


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
    """Return the place of a logged path on disk.

    A path that leads out of the workspace is refused, because the log may be someone else's.
    """
    names = split_path(logged_path)
    with naming(logged_path):
        if stat.S_ISLNK(obstacle_among(workspace, names[:-1]) or 0):
            raise FileError(logged_path, "a folder on the way to it is a symbolic link")
    return workspace.joinpath(*names)


def read_state(
    workspace: Path, logged_path: str, store: Callable[[bytes], str]
) -> FileState | None:
    """Return the state of a path without following links.

    A path below a link or a file counts as absent. Raises FileError for a FIFO, a socket, a device
    or an unreadable file.
    """
    names = split_path(logged_path)
    with naming(logged_path):
        status = status_of(workspace, names)
        return describe(workspace.joinpath(*names), status, lambda file: store(file.read()))


def is_folder(state: FileState | None) -> bool:
    return state is not None and state.is_folder


def mode_of(state: FileState | None) -> int:
    return (state and state.mode) or 0


def split_path(logged_path: str) -> list[str]:
    """Split a logged path into names. Raise FileError if it leaves the workspace or enters .git."""
    path = decode_path(logged_path)
    names = path.split("/")
    if "\0" in path or not {"", ".", ".."}.isdisjoint(names):
        raise FileError(logged_path, "not a plain path inside the workspace")
    if ".git" in path.casefold().split("/"):
        raise FileError(logged_path, "refold never writes git's own files")
    with naming(logged_path):
        os.fsencode(path)
    return names


def obstacle_among(workspace: Path, folders: list[str]) -> int | None:
    """Return the mode of the first of these nested names that is not a real folder.

    The mode is 0 if that name is missing.
    """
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


def status_of(workspace: Path, names: list[str]) -> os.stat_result | None:
    if obstacle_among(workspace, names[:-1]) is None:
        with suppress(FileNotFoundError):
            status = os.lstat(os.path.join(workspace, *names))
            return status if _is_spelled_so(os.fspath(workspace), names) else None
    return None


def _is_spelled_so(folder: str, names: list[str]) -> bool:
    """Say whether a path that exists has this very spelling, on a disk that ignores case."""
    for name in names if ignores_spelling(folder) else ():
        if listed_name(folder, name) != name:
            return False
        folder = f"{folder}/{name}"
    return True


class StateReader:
    """Describes many paths by their size and time, without reading them or following links."""

    def __init__(self, workspace: Path) -> None:
        self._workspace = os.fspath(workspace)
        self._ignores_spelling = ignores_spelling(self._workspace)
        self._folders = {""}  # Those that are known to be real folders.
        self._listings: dict[str, set[str]] = {}

    def read(self, logged_path: str) -> FileState | None:
        above, _, name = logged_path.rpartition("/")
        if name in ("", ".", "..") or not (above in self._folders or is_folder(self.read(above))):
            return None
        folder, name = f"{self._workspace}/{decode_path(above)}", decode_path(name)
        try:
            status = os.lstat(f"{folder}/{name}")
            if self._ignores_spelling and not self._is_listed(folder, name):
                return None
            if stat.S_ISLNK(status.st_mode):
                return FileState(link=encode_path(os.readlink(f"{folder}/{name}")))
        except OSError:
            return None
        mode = stat.S_IMODE(status.st_mode)
        if not stat.S_ISDIR(status.st_mode):
            return BackupState(mode=mode, size=status.st_size, mtime_ns=status.st_mtime_ns)
        self._folders.add(logged_path)
        return FileState(mode=mode)

    def _is_listed(self, folder: str, name: str) -> bool:
        if name not in self._listings.get(folder, ()):
            self._listings[folder] = set(os.listdir(folder))
        return name in self._listings[folder]

    def make_folders_above(self, logged_path: str) -> None:
        """Create the missing folders above a path. Raises OSError if something is in the way."""
        above = logged_path.rpartition("/")[0]
        if above not in self._folders and not is_folder(self.read(above)):
            self.make_folders_above(above)
            os.mkdir(f"{self._workspace}/{decode_path(above)}")
            self._folders.add(above)


def is_same(one: FileState | None, other: FileState | None) -> bool:
    """Say whether two states have the same content, whatever their modes and keys are."""
    if isinstance(one, BackupState) and isinstance(other, BackupState):
        return (one.size, one.mtime_ns) == (other.size, other.mtime_ns)
    if one is None or type(one) is not type(other):
        return one is other
    return other is not None and (one.blob, one.link) == (other.blob, other.link)


def describe(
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
            opened(path, os.O_RDONLY) as descriptor,
            open(descriptor, "rb", closefd=False) as file,
        ):
            if stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
                return FileState(blob=digest(file), mode=stat.S_IMODE(mode))
    raise OSError(errno.EINVAL, "not a file, a link or a folder")


@contextmanager
def opened(path: str | Path, flags: int) -> Iterator[int]:
    # The path may have become a link or a FIFO since it was checked.
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def naming(logged_path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(logged_path, error.strerror or str(error)) from error
    except (BlobError, ValueError) as error:
        raise FileError(logged_path, str(error)) from error
