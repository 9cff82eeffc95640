"""Carries out a plan for ignored and large files, by renaming wherever it can.

A file that goes is first moved to a staging folder in the workspace, which takes no space and can
be reversed. Every phase skips what is done already, so it can be repeated after a kill.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from refold.events.files import FileChange, FileState, decode_path
from refold.events.store.backups import BackupState, BackupStore, batch_of
from refold.events.store.blobs import BlobStore
from refold.sandbox.files.cache_folders import folders_above, is_cache
from refold.sandbox.files.remove import remove
from refold.sandbox.files.states import FileError, StateReader, is_folder, is_same, mode_of, naming


class BackupWriter:
    """Call `clear`, `place`, `set_folder_modes` and `release`, in that order."""

    def __init__(
        self,
        workspace: Path,
        changes: Sequence[FileChange],
        name: str,
        store: BackupStore,
        blobs: BlobStore,
    ) -> None:
        self._workspace, self._name, self._store, self._blobs = workspace, name, store, blobs
        self._changes = sorted(changes, key=lambda change: change.path)
        self._stage = f"{workspace}/{staging_folder(name)}"
        self._placed: dict[str, str] = {}  # Where the content of each key is now.

    def reversed(self) -> "BackupWriter":
        changes = [change.reversed() for change in self._changes]
        return BackupWriter(self._workspace, changes, self._name, self._store, self._blobs)

    def clear(self) -> None:
        """Take away everything that is to be replaced or deleted, and is still as planned."""
        with self._unlocked():
            self._clear()

    def place(self) -> list[str]:
        """Put everything where it belongs. Return the paths that someone else has changed."""
        with self._unlocked():
            return self._place()

    def _unlocked(self) -> AbstractContextManager[None]:
        return folders_unlocked(self._workspace, (change.path for change in self._changes), set())

    def _clear(self) -> None:
        reader = StateReader(self._workspace)
        held = {c.before.key for c in self._changes if isinstance(c.before, BackupState)}
        for change in reversed(self._changes):
            before, after, absolute = change.before, change.after, self._absolute(change.path)
            if before is None or _keeps_entry(change):
                continue
            if not is_same(reader.read(change.path), before):
                continue
            with naming(change.path):
                if isinstance(before, BackupState):
                    has_successor = not isinstance(after, BackupState) or (
                        after.blob or after.key in held or self._has(after.key)
                    )
                    if has_successor and not os.path.lexists(self._staged(before.key)):
                        os.makedirs(self._stage, 0o700, exist_ok=True)
                        shutil.move(absolute, self._staged(before.key))
                elif not before.is_folder:
                    os.unlink(absolute)
                elif is_cache(absolute):
                    remove(Path(absolute))
                else:
                    _remove_if_empty(absolute)

    def _place(self) -> list[str]:
        reader, skipped = StateReader(self._workspace), []
        for change in reversed(self._changes):  # These may have held files of the other kind.
            must_go = is_folder(change.before) and not is_folder(change.after)
            if must_go and is_folder(reader.read(change.path)):
                _remove_if_empty(self._absolute(change.path))
        reader = StateReader(self._workspace)
        for change in self._changes:
            after, found = change.after, reader.read(change.path)
            with naming(change.path):
                if after and found is None:
                    reader.make_folders_above(change.path)
                    self._create(change.path, after)
                elif found and _keeps_entry(change) and is_same(found, change.before):
                    _set_metadata(self._absolute(change.path), after)
                elif not (is_same(found, after) or _is_written_blob(found, after)):
                    is_kept_folder = is_folder(found) and after is None
                    if not is_kept_folder:
                        skipped.append(change.path)
        return skipped

    def set_folder_modes(self) -> None:
        reader = StateReader(self._workspace)
        for change in reversed(self._changes):
            if is_folder(change.after) and is_folder(reader.read(change.path)):
                with suppress(OSError):
                    os.chmod(self._absolute(change.path), mode_of(change.after))

    def release(self, is_agents: Callable[[str], bool], *, free_space: bool = False) -> None:
        """Move what was taken away to the backups, for a redo.

        `is_agents` says whether a key names content that the agent made. Only that is deleted, if
        it does not fit or with `free_space`. Anything else that does not fit stays where it is.
        """
        batches, must_stay = {batch_of(key) for key in self._placed}, False
        remove(Path(f"{self._stage}/draft"))
        for name in os.listdir(self._stage) if os.path.isdir(self._stage) else ():
            key, staged = name.replace("-", "/"), f"{self._stage}/{name}"
            try:
                if not (free_space and is_agents(key)):
                    batches.add(batch_of(key))
                    self._store.move_in(key, staged)
                    continue
            except OSError:
                if os.path.isfile(staged) and not is_agents(key):
                    must_stay = True
                    continue
            remove(Path(staged))
        if not must_stay:
            remove(Path(self._stage))
        for batch in batches:
            self._store.seal(batch)

    def _create(self, path: str, state: FileState) -> None:
        absolute = self._absolute(path)
        if state.link is not None:
            os.symlink(decode_path(state.link), absolute)
            return
        if state.is_folder:
            os.mkdir(absolute, 0o700)
            return
        key = state.key if isinstance(state, BackupState) else ""
        for source in (self._staged(key), self._store.path(key)) if key else ():
            try:
                _set_metadata(source, state)
                os.rename(source, absolute)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EXDEV):
                    raise
            else:
                self._placed[key] = absolute
                return
        os.makedirs(self._stage, 0o700, exist_ok=True)
        draft = f"{self._stage}/draft"
        remove(Path(draft))
        if copy := self._placed.get(key) or (
            os.path.isfile(self._staged(key)) and self._staged(key)
        ):
            shutil.copyfile(copy, draft)
        elif key and self._store.has(key):
            self._store.copy_out(key, draft)
        elif state.blob:
            with open(draft, "xb") as file:
                self._blobs.copy_to(state.blob, file)
        else:
            raise FileError(path, "its backup is gone")
        _set_metadata(draft, state)
        shutil.move(draft, absolute)

    def _has(self, key: str) -> bool:
        return self._store.has(key) or os.path.lexists(self._staged(key))

    def _staged(self, key: str) -> str:
        return f"{self._stage}/{key.replace('/', '-')}"

    def _absolute(self, path: str) -> str:
        return f"{self._workspace}/{decode_path(path)}"


def staging_folder(name: str) -> str:
    return f".refold-{name}"


@contextmanager
def folders_unlocked(workspace: Path, paths: Iterable[str], skip: set[str]) -> Iterator[None]:
    """Make the read-only folders above these paths writable for a while, except those in `skip`."""
    reader, locked = StateReader(workspace), {}
    parents = {path.rpartition("/")[0] for path in paths} - {""}
    try:
        for folder in sorted({f for p in parents for f in (p, *folders_above(p))} - skip):
            found = reader.read(folder)
            if is_folder(found) and mode_of(found) & 0o700 != 0o700:
                with suppress(OSError):
                    os.chmod(workspace / decode_path(folder), mode_of(found) | 0o700)
                    locked[folder] = mode_of(found)
        yield
    finally:
        reader = StateReader(workspace)
        for folder, mode in reversed(locked.items()):
            if is_folder(reader.read(folder)):
                os.chmod(workspace / decode_path(folder), mode)


def _keeps_entry(change: FileChange) -> bool:
    """Say whether only the mode or the time changes."""
    before, after = change.before, change.after
    if isinstance(before, BackupState) and isinstance(after, BackupState):
        return before.key == after.key
    return is_folder(before) and is_folder(after)


def _is_written_blob(found: FileState | None, wanted: FileState | None) -> bool:
    return isinstance(found, BackupState) and type(wanted) is FileState and bool(wanted.blob)


def _set_metadata(path: str, state: FileState | None) -> None:
    status = os.lstat(path)
    if is_folder(state) or stat.S_ISLNK(status.st_mode):
        return
    if stat.S_IMODE(status.st_mode) != mode_of(state):
        os.chmod(path, mode_of(state))
    if isinstance(state, BackupState) and state.mtime_ns != status.st_mtime_ns:
        os.utime(path, ns=(status.st_atime_ns, state.mtime_ns))


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)
