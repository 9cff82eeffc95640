"""Changes one path to its new state, in steps that can each be reversed.

The steps use three kinds of temporary file, named after the path so they can be found after a kill:

    draft    the new content, complete and synced before anything is touched
    backup   the old entry itself, so that putting it back needs no free space
    marker   says that the path is being changed in more than one step
"""

import errno
import hashlib
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path

from refold.events.files import FileChange, FileState, decode_path
from refold.events.store.blobs import BlobStore, digest_of
from refold.events.store.disk import sync_file, sync_folder, write_all
from refold.sandbox.files.spelling import listed_name
from refold.sandbox.files.states import (
    FileError,
    StaleFileError,
    describe,
    is_folder,
    mode_of,
    naming,
    obstacle_among,
    opened,
    split_path,
    status_of,
)

_COPYFILE_ACL, _COPYFILE_XATTR = 1, 4  # From macOS's copyfile.h.


class Undo:
    """The steps that would take a write back."""

    def __init__(self) -> None:
        self._steps: list[tuple[str, Callable[[], object]]] = []

    def add(self, path: str, step: Callable[..., object], *arguments: object) -> None:
        self._steps.append((path, partial(step, *arguments)))

    def run(self) -> list[str]:
        """Reverse every step, newest first, and return the paths for which that failed."""
        stuck: list[str] = []
        for path, step in reversed(self._steps):
            try:
                if path not in stuck:  # A path that could not be restored keeps its marker.
                    step()
            except OSError:
                stuck.append(path)
        return stuck


class Target:
    """One path that is being changed to `after`. Each step first registers how to reverse it."""

    def __init__(
        self, workspace: Path, change: FileChange, listed: set[str], blobs: BlobStore
    ) -> None:
        self.workspace = workspace
        self.blobs = blobs
        self.change = change
        self.after = change.after
        self.names = split_path(change.path)
        self.path = workspace.joinpath(*self.names)
        self.parent = change.path.rpartition("/")[0]
        # Temporary files go in the nearest folder that the write itself does not change.
        home = self.parent
        while home in listed:
            home = home.rpartition("/")[0]
        self.home_names = split_path(home) if home else []
        self.home = workspace.joinpath(*self.home_names)
        stem = f"{self.home}/.refold-{digest_of(os.fsencode('/'.join(self.names)))[:16]}"
        self.draft, self.backup, self.marker = f"{stem}.draft", f"{stem}.backup", f"{stem}.marker"
        self.status: os.stat_result | None = None
        self.found: FileState | None = None
        self.in_place = False

    def inspect(self) -> None:
        with naming(self.change.path):
            self.status = status_of(self.workspace, self.names)
            self.found = describe(
                self.path, self.status, lambda file: hashlib.file_digest(file, "sha256").hexdigest()
            )

    def has_arrived(self) -> bool:
        with suppress(FileError):
            self.inspect()
            return self.found == self.after
        return False

    def is_ours_to_finish(self) -> bool:
        """Return whether the path is still as before, or as a killed write would have left it."""
        try:
            self.inspect()
        except FileError:
            return False
        if self.found == self.after:
            return False
        with naming(self.change.path):
            return self.found == self.change.before or self._is_half_written()

    def _is_half_written(self) -> bool:
        ends = [end for end in (self.change.before, self.after) if end]
        if is_folder(self.found):
            return any(
                is_folder(end) and mode_of(self.found) == mode_of(end) | 0o700 for end in ends
            )
        if len(ends) < 2 or not os.path.lexists(self.marker):
            return False
        if self.found is None:
            return True
        if not (self.found.blob and ends[0].blob and ends[1].blob):
            return False
        # An interrupted overwrite leaves, at each offset, the old byte or the new one.
        content = self.path.read_bytes()
        old, new = self.blobs[ends[0].blob], self.blobs[ends[1].blob]
        return min(len(old), len(new)) <= len(content) <= max(len(old), len(new)) and all(
            byte in pair for byte, pair in zip(content, zip_longest(old, new), strict=False)
        )

    @property
    def keeps_its_entry(self) -> bool:
        """Whether only the mode differs."""
        found, after = self.found, self.after
        return bool(found and after and (found.blob, found.link) == (after.blob, after.link))

    def check_blobs(self) -> None:
        # Check the old content too, because the write could not be undone without it.
        for state in (self.change.before, self.after):
            if state and state.blob:
                self.blobs[state.blob]  # Raises if it is missing or damaged.

    def check_untouched(self) -> None:
        if _identity(status_of(self.workspace, self.names)) != _identity(self.status):
            raise StaleFileError(self.change.path)

    def stage(self) -> None:
        after = self.after
        if after is None or self.keeps_its_entry:
            return
        if after.link is not None:
            os.symlink(decode_path(after.link), self.draft)
        elif after.blob is None:
            os.mkdir(self.draft, 0o700)
            os.chmod(self.draft, mode_of(after) | 0o700)
        else:
            with opened(self.draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
                write_all(descriptor, self.blobs[after.blob])
                if self.status and stat.S_ISREG(self.status.st_mode):
                    try:
                        _copy_ownership(self.path, self.status, descriptor)
                    except OSError:
                        # Writing in place is the only way left to keep the owner.
                        self.in_place = True
                os.fchmod(descriptor, mode_of(after))
                sync_file(descriptor)

    def unlock(self, undo: Undo) -> None:
        """Make a read-only folder writable, so that its entries can change."""
        if is_folder(self.found) and mode_of(self.found) & 0o700 != 0o700:
            undo.add(self.change.path, os.chmod, self.path, mode_of(self.found))
            os.chmod(self.path, mode_of(self.found) | 0o700)

    def clear(self, undo: Undo) -> None:
        """Remove an entry that a rename cannot replace."""
        if self.found is None or (self.after and is_folder(self.found) == is_folder(self.after)):
            return
        if self.after:
            self._mark(undo)
        if not is_folder(self.found):
            undo.add(self.change.path, self._restore_backup)
            os.rename(self.path, self.backup)
            return
        undo.add(self.change.path, self._restore_folder)
        try:
            os.rmdir(self.path)
        except OSError as error:
            if self.after or error.errno != errno.ENOTEMPTY:
                raise
            self._restore_folder()

    def place(self, undo: Undo) -> None:
        if self.after is None or self.keeps_its_entry:
            return
        if self.in_place:
            # The draft proved that there is room, and now that room is needed.
            os.unlink(self.draft)
            self._mark(undo)
            old_content = self.path.read_bytes()
            undo.add(self.change.path, _overwrite, self.path, old_content, mode_of(self.found))
            _overwrite(self.path, self.blobs[self.after.blob or ""], mode_of(self.after))
            return
        if self.found and not is_folder(self.found) and not is_folder(self.after):
            undo.add(self.change.path, self._restore_backup)
            try:
                os.link(self.path, self.backup, follow_symlinks=False)
            except OSError:  # Not every file system has hard links.
                self._mark(undo)
                os.rename(self.path, self.backup)
        elif os.path.lexists(self.path) and listed_name(str(self.path.parent), self.path.name):
            raise StaleFileError(self.change.path)
        else:
            undo.add(self.change.path, self._withdraw)
        os.rename(self.draft, self.path)

    def set_mode(self, undo: Undo) -> None:
        if self.keeps_its_entry or is_folder(self.after):
            with opened(self.path, os.O_RDONLY) as descriptor:
                old_mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
                undo.add(self.change.path, os.chmod, self.path, old_mode)
                os.fchmod(descriptor, mode_of(self.after))
                sync_file(descriptor)

    def discard(self, *temp_files: str) -> None:
        with suppress(OSError):
            if obstacle_among(self.workspace, self.home_names) is None:
                for temp_file in filter(os.path.lexists, temp_files):
                    _remove(temp_file)

    def _mark(self, undo: Undo) -> None:
        if not os.path.lexists(self.marker):
            undo.add(self.change.path, self.discard, self.marker)
            with opened(self.marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL):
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
        if mode_of(self.found) != stat.S_IMODE(os.lstat(self.path).st_mode):
            os.chmod(self.path, mode_of(self.found))


def _overwrite(path: Path, content: bytes, mode: int) -> None:
    """Overwrite the file in place, without truncating it first.

    The old blocks stay reserved, so the old content can be put back.
    """
    if not os.access(path, os.W_OK):
        os.chmod(path, 0o600)
    with opened(path, os.O_WRONLY) as descriptor:
        write_all(descriptor, content)
        os.ftruncate(descriptor, len(content))
        if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
            os.fchmod(descriptor, mode)
        sync_file(descriptor)


def _copy_ownership(path: Path, status: os.stat_result, descriptor: int) -> None:
    """Give a draft the file's owner, group and extended attributes, which include its ACL."""
    fresh = os.fstat(descriptor)
    if (fresh.st_uid, fresh.st_gid) != (status.st_uid, status.st_gid):
        os.fchown(descriptor, status.st_uid, status.st_gid)
    if sys.platform == "darwin":
        from refold.sandbox.kernel import libc

        with suppress(OSError), opened(path, os.O_RDONLY) as original:
            libc.fcopyfile(original, descriptor, None, _COPYFILE_ACL | _COPYFILE_XATTR)
    else:
        with suppress(OSError):  # Some file systems have none, and some names are privileged.
            for name in os.listxattr(path):
                os.setxattr(descriptor, name, os.getxattr(path, name))


def _remove(path: str | Path) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        os.rmdir(path)
    else:
        os.unlink(path)


def _identity(status: os.stat_result | None) -> tuple[int, ...] | None:
    if status and stat.S_ISDIR(status.st_mode):
        return (status.st_ino, status.st_mode)
    return status and (status.st_ino, status.st_mode, status.st_size, status.st_ctime_ns)
