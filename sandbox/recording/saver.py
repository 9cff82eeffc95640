"""Saves the content that a write would destroy, within the disk budget for backups."""

import errno
import filecmp
import os
import stat
from collections.abc import Set
from contextlib import suppress
from itertools import count
from typing import Literal

from refold.events.errors import RefoldError
from refold.events.store.backups import BackupStore, batch_of, new_id
from refold.sandbox.files.safe_read import stamp_of
from refold.sandbox.recording.command import CannotSave
from refold.sandbox.recording.paths import WorkspacePaths
from refold.sandbox.recording.syscalls import WouldBlock
from refold.sandbox.recording.writes import Version

LARGE_BYTES = 4 << 20  # Copying or comparing more than this takes too long to do in passing.

# "link" suits a file that is about to lose its only name. It costs no copying and no more space.
Method = Literal["link", "copy"]


class Saver:
    def __init__(self, paths: WorkspacePaths, store: BackupStore, budget_bytes: int) -> None:
        self._paths, self._store, self._budget = paths, store, budget_bytes
        self._batch, self._numbers = new_id(), count(1)
        self._saved: dict[str, tuple[Method, int]] = {}  # By key, since the last checkpoint.
        self._pending_bytes = 0
        self._sealed_bytes: int | None = None  # What older backups hold, once that has mattered.
        # Copies of large files that were opened for writing and only read, by path, with the
        # stamp that the file had. They are kept for the session, to spare copying them again.
        self._unchanged: dict[str, tuple[int, str]] = {}
        self._stamps: dict[str, tuple[str, int]] = {}  # The path and stamp of each large copy.

    def new_key(self) -> str:
        return f"{self._batch}/{next(self._numbers)}"

    def key_for(self, path: str, status: os.stat_result) -> str:
        """Return a key for content that no pending write knows."""
        stamp, key = self._unchanged.get(path, (0, ""))
        if key and stamp == stamp_of(status) and self._store.has(key):
            self._saved[key], self._stamps[key] = ("copy", 0), (path, stamp)
            return key
        return self.new_key()

    def save(self, path: str, version: Version, method: Method, *, may_block: bool) -> None:
        """Save a path's content under the version's key, unless that has been done."""
        key, size = version.key, version.size
        done, counted = self._saved.get(key, (None, 0))
        if done in (method, "copy"):
            return
        self._make_room(path, size - counted, may_block)
        try:
            folder, name = self._paths.locate(path)
            if not (method == "link" and self._store.link(key, name, folder)):
                if not stat.S_ISREG(version.mode):
                    return  # A socket or a FIFO has no content to lose.
                if size > LARGE_BYTES and not may_block:
                    raise WouldBlock
                method = "copy"
                self._copy(path, version, folder, name)
        except FileNotFoundError:
            return
        except OSError as error:
            raise CannotSave(path, f"it could not be copied ({error.strerror})") from error
        self._saved[key] = method, size
        self._pending_bytes += size - counted

    def is_unchanged(self, path: str, version: Version) -> bool:
        """Say whether a file that has kept its size and time has also kept its bytes."""
        if version.key not in self._saved or not os.path.exists(self._store.path(version.key)):
            return not version.blob  # With nothing to compare, the size and time must do.
        status = self._paths.status(path)
        if status and self._stamps.get(version.key) == (path, stamp_of(status)):
            return True
        with suppress(OSError):
            folder, name = self._paths.locate(path)
            filecmp.clear_cache()
            copy = self._store.path(version.key)
            return filecmp.cmp(f"/proc/self/fd/{folder}/{name}", copy, shallow=False)
        return False

    def finish(self, needed: Set[str], still_open: Set[str]) -> None:
        """Keep the content that the new checkpoints need, and delete the rest."""
        sizes, reusable = {self._batch: 0}, {key for _, key in self._unchanged.values()}
        for key, (method, size) in self._saved.items():
            if key in still_open:
                continue
            path, stamp = self._stamps.get(key, ("", 0))
            if key in needed:
                self._unchanged.pop(path, None)
                self._stamps.pop(key, None)
                if method == "copy" and path and self._compacted(key):
                    self._sealed_bytes, size = None, 0
            elif path:
                self._keep_unchanged(path, stamp, key)
            elif key not in reusable:
                self._store.discard(key)
                size = 0
            sizes[batch_of(key)] = sizes.get(batch_of(key), 0) + size
        successor = new_id()
        if self._store.reuse(self._batch, successor):
            del sizes[self._batch]
        if self._saved:
            for batch, size in sizes.items():
                self._store.seal(batch, size if batch == self._batch else None)
            if self._sealed_bytes is not None:
                self._sealed_bytes += sizes.get(self._batch, 0)
        self._saved = {key: saved for key, saved in self._saved.items() if key in still_open}
        self._pending_bytes = sum(size for _, size in self._saved.values())
        self._batch = successor

    def close(self) -> None:
        for _, key in self._unchanged.values():
            if key not in self._saved:
                self._store.discard(key)
                self._store.seal(batch_of(key))
        self._unchanged.clear()
        if not self._saved:
            self._store.seal(self._batch)  # This removes its folder, which is empty.

    def _copy(self, path: str, version: Version, folder: int, name: str) -> None:
        stamp = stamp_of(os.lstat(name, dir_fd=folder))
        try:
            self._store.copy(version.key, name, folder)
        except OSError as error:
            # Old backups are worth less than this file, but only if they make enough room for it.
            if error.errno != errno.ENOSPC or (held := self._store.size()) < version.size:
                raise
            self._expire(held - version.size)
            self._store.copy(version.key, name, folder)
        if version.size > LARGE_BYTES:
            self._stamps[version.key] = path, stamp

    def _make_room(self, path: str, size: int, may_block: bool) -> None:
        needed = self._pending_bytes + size
        if needed > self._budget:
            budget = f"{self._budget / 1e9:g} GB"
            raise CannotSave(path, f"the backups would exceed their budget of {budget}")
        if self._sealed_bytes is None:
            self._sealed_bytes = self._store.size()
        if self._sealed_bytes and self._sealed_bytes + needed > self._budget:
            if not may_block:
                raise WouldBlock
            # A little more than is needed, so that the next file does not start this again.
            self._expire(int(self._budget * 0.95) - needed)

    def _expire(self, keep_bytes: int) -> None:
        left = self._store.expire(keep_bytes, spared=set(map(batch_of, self._saved)))
        self._sealed_bytes = min(left, max(keep_bytes, 0))

    def _compacted(self, key: str) -> bool:
        with suppress(OSError, RefoldError):  # On a full disk, the plain copy stays.
            self._store.compact(key)
            return True
        return False

    def _keep_unchanged(self, path: str, stamp: int, key: str) -> None:
        _, earlier = self._unchanged.get(path, (0, key))
        if earlier != key:
            self._store.discard(earlier)
            self._store.seal(batch_of(earlier))
        self._unchanged[path] = stamp, key
