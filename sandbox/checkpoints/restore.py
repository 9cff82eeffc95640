"""Plans how to apply logged changes to the files as they are now."""

import os
from collections.abc import Collection, Sequence, Set
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from refold.events.errors import BlobError
from refold.events.files import FileChange, FileState, decode_path, encode_path
from refold.events.store.blobs import BlobStore, digest_of
from refold.sandbox.checkpoints.backup_plan import removable_caches
from refold.sandbox.checkpoints.state_merge import Clash, StateMerger, runs_of
from refold.sandbox.files.cache_folders import folders_above
from refold.sandbox.files.safe_read import READ_BYTES_MAX, read_file
from refold.sandbox.files.transaction import (
    FileError,
    StaleFileError,
    finish_write,
    is_folder,
    locate,
    read_state,
    write_changes,
)

_NEW_FOLDER = FileState(mode=0o755)


class Conflict(Struct, frozen=True):
    path: str
    reason: str


class RestorePlan(Struct, frozen=True):
    # These start from the current files, so reversing them is an exact redo.
    changes: tuple[FileChange, ...]
    conflicts: tuple[Conflict, ...]  # If there are any, nothing may be written.
    kept: tuple[str, ...]  # The paths in `keep`, and folders that contain something else.
    caches: tuple[FileChange, ...] = ()  # Cache folders that must go before their parents can.


def plan_restore(
    workspace: Path,
    steps: Sequence[FileChange],
    blobs: BlobStore,
    *,
    keep: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    leaving: Set[str] | None = None,
) -> RestorePlan:
    """Plan a restore by merging each step, in order, with the current files.

    `force` resolves a conflict in favour of the step. It never removes what could not be stored
    first, so some conflicts remain. Nothing is stored on a dry run or when there is a conflict.
    `leaving` are paths that the caller removes first. Such a caller also removes the `caches`.
    """
    by_path: dict[str, list[FileChange]] = {}
    for step in steps:
        by_path.setdefault(step.path, []).append(step)
    planner = _Planner(workspace, blobs, force, leaving)
    for path, changes in sorted(by_path.items()):
        if is_spared(path, keep):
            planner.kept.add(path)
        else:
            planner.carry_out(path, changes)
    planner.provide_folders()
    planner.spare_occupied_folders()
    return planner.finish(store=not dry_run)


def is_spared(path: str, keep: Collection[str]) -> bool:
    """Say whether a path, or a folder above it, is among the paths to keep."""
    return bool(keep) and not {".", path, *folders_above(path)}.isdisjoint(
        map(os.path.normpath, keep)
    )


def finish_write_and_merge(
    workspace: Path, changes: Sequence[FileChange], blobs: BlobStore, *, through_links: bool = True
) -> tuple[str, ...]:
    """Like `finish_write`, but also merge with what someone has saved since the kill."""
    left = dict.fromkeys(finish_write(workspace, changes, blobs, through_links=through_links))
    for change in changes:
        if change.path in left and _is_edit(change):
            plan = plan_restore(workspace, [change], blobs)
            if not plan.conflicts:
                with suppress(StaleFileError):
                    write_changes(workspace, plan.changes, blobs, through_links=through_links)
                    del left[change.path]
    return tuple(left)


def is_in_effect(workspace: Path, change: FileChange, blobs: BlobStore) -> bool:
    """Return whether the path contains this change, perhaps together with others."""
    plan = plan_restore(workspace, [change], blobs, dry_run=True)
    return not (plan.changes or plan.conflicts or plan.kept)


def _is_edit(change: FileChange) -> bool:
    return all(end and end.blob for end in (change.before, change.after))


class _Planner:
    def __init__(
        self, workspace: Path, blobs: BlobStore, force: bool, leaving: Set[str] | None
    ) -> None:
        self._workspace, self._blobs, self._force = workspace, blobs, force
        self._leaving = leaving
        self._caches: list[FileChange] = []
        self._now: dict[str, FileState | None] = {}
        self._result: dict[str, FileState | None] = {}
        self._merger = StateMerger(self._content, "change" if force else None)
        self._conflicts: dict[str, str] = {}
        self.kept: set[str] = set()

    def carry_out(self, path: str, steps: list[FileChange]) -> None:
        if not runs_of((step.before, step.after) for step in steps):
            return
        try:
            self._result[path] = self._merger.apply(path, steps, self._read(path))
        except Clash as clash:
            self._conflicts[path] = str(clash)
        except FileError as error:
            self._conflicts[path] = error.problem

    def provide_folders(self) -> None:
        """Add any missing parent folders of the paths that will exist."""
        for path in [path for path, state in self._result.items() if state]:
            for folder in folders_above(path):
                try:
                    now = self._read(folder)
                except FileError as error:
                    self._conflicts[folder] = error.problem
                    break
                planned = self._result.get(folder, now)
                if planned is None and is_folder(now):
                    self._leave(folder)
                elif planned is None:
                    self._result[folder] = _NEW_FOLDER
                elif not is_folder(planned):
                    if self._force and not is_folder(now) and folder not in self.kept:
                        self._result[folder] = _NEW_FOLDER
                    else:
                        self._conflicts[path] = f"{folder} would not be a folder"

    def spare_occupied_folders(self) -> None:
        # This order puts a folder after its contents.
        for path in sorted(self._result, reverse=True):
            result = self._result[path]
            if is_folder(self._now[path]) and not is_folder(result) and self._is_occupied(path):
                self._leave(path)
                if result:
                    self._conflicts[path] = "a folder with other files in it is in the way"

    def finish(self, *, store: bool) -> RestorePlan:
        changes = tuple(
            FileChange(path, self._now[path], result)
            for path, result in sorted(self._result.items())
            if result != self._now[path] and path not in self._conflicts
        )
        for change in changes:
            if change.after and change.after.blob:
                self._merger.content(change.path, change.after.blob)  # Raises if it is missing.
        if store and not self._conflicts:
            with self._blobs.batch() as put:
                for change in changes:
                    if change.before and change.before.blob:
                        put(self._merger.content(change.path, change.before.blob))
                    if change.after and change.after.blob:
                        put(self._merger.content(change.path, change.after.blob))
        conflicts = tuple(Conflict(*conflict) for conflict in sorted(self._conflicts.items()))
        return RestorePlan(
            changes,
            conflicts,
            tuple(sorted(self.kept - self._conflicts.keys())),
            tuple(self._caches),
        )

    def _read(self, path: str) -> FileState | None:
        if path not in self._now:
            with suppress(OSError, ValueError):  # read_state names whatever else is wrong.
                if os.lstat(f"{self._workspace}/{decode_path(path)}").st_size > READ_BYTES_MAX:
                    raise FileError(path, "it has grown too large to be stored first")
            self._now[path] = read_state(self._workspace, path, digest_of)
        return self._now[path]

    def _content(self, path: str, digest: str) -> bytes:
        if (now := self._now[path]) and now.blob == digest:
            # The file is read again, so that memory use does not grow with the plan.
            content = read_file(locate(self._workspace, path), os.O_NOFOLLOW)
            if digest_of(content) != digest:
                raise StaleFileError(path)
            return content
        try:
            return self._blobs[digest]
        except BlobError as error:
            raise BlobError(f"cannot restore {path!r}: {error}") from error

    def _is_occupied(self, folder: str) -> bool:
        try:
            names = os.listdir(locate(self._workspace, folder))
        except OSError:
            return True
        inside = (f"{folder}/{encode_path(name)}" for name in names)
        staying = [path for path in inside if path not in self._result or self._result[path]]
        if self._leaving is None:
            return bool(staying)
        staying = [path for path in staying if path not in self._leaving]
        caches = removable_caches(self._workspace, staying)
        self._caches += caches
        return bool(staying) and not caches

    def _leave(self, folder: str) -> None:
        self._result[folder] = self._now[folder]
        self.kept.add(folder)
