"""Plans how to restore ignored and large files from their backups.

These files are never merged. An ignored folder is restored whole or left whole, because half of a
virtual environment or a build is worse than either.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events.files import FileChange, FileState, decode_path, encode_path, shown_path
from refold.events.store.backups import BackupState, BackupStore, new_id
from refold.events.store.blobs import BlobStore
from refold.sandbox.checkpoints.backup_aliases import BackupAliases
from refold.sandbox.files.cache_folders import folders_above, is_cache, is_environment
from refold.sandbox.files.safe_read import list_folder
from refold.sandbox.files.states import StateReader, is_folder, is_same


class BackupPlan(Struct, frozen=True):
    changes: tuple[FileChange, ...] = ()  # From what is there now.
    left: dict[str, str] = {}  # The outermost paths that stay as they are, each with the reason.
    kept: tuple[str, ...] = ()  # Paths kept on request, and folders that contain something else.
    unrestored_blobs: frozenset[str] = frozenset()  # The content of files that stay away.


class BackupPlanner:
    """`root_of` gives the outermost ignored folder or file that a path belongs to.

    `shared` are the paths that the user wrote to while a command had them open. `history` has
    every change to ignored files in the session, and is only read if a backup seems to be missing.
    """

    def __init__(
        self,
        workspace: Path,
        store: BackupStore,
        blobs: BlobStore,
        root_of: Callable[[str], str],
        *,
        shared: Set[str],
        history: Iterable[FileChange],
        force: bool,
    ) -> None:
        self._workspace, self._store, self._blobs = workspace, store, blobs
        self._root_of, self._shared, self._force = root_of, shared, force
        self._history = history
        self._reader = StateReader(workspace)
        self._changes: dict[str, FileChange] = {}
        self._left: dict[str, str] = {}
        self._kept: set[str] = set()
        self._batch = new_id()
        self._used_keys: set[str] = set()
        # Each checkpoint names content by keys of its own. These groups name the same content.
        self._aliases: dict[str, list[BackupState]] = {}

    def plan(
        self,
        steps: Mapping[str, Sequence[FileChange]],
        is_spared: Callable[[str], bool],
        others: Set[str],
    ) -> BackupPlan:
        """Plan each path's steps. `others` are the paths that the same rollback writes."""
        for path, changes in steps.items():
            if is_spared(path):
                self._kept.add(path)
            elif not _is_in_lasting_repository(path, steps):
                self._follow(path, changes)
        self._keep_moves_whole([steps[path] for path in self._kept])
        self._check_folders(others)
        changes = self._with_sources()
        kept = (path for path in self._kept if self._kept.isdisjoint(folders_above(path)))
        blobs = (
            each.blob
            for path, own in steps.items()
            if path in self._kept or self._root_of(path) in self._left
            if isinstance(wanted := own[-1].after, BackupState) and not self._reader.read(path)
            for each in self._group(wanted)
        )
        return BackupPlan(changes, self._left, tuple(sorted(kept)), frozenset(filter(None, blobs)))

    def _keep_moves_whole(self, spared: Iterable[Sequence[FileChange]]) -> None:
        """Keep both places of a moved file if one is spared, so that the file stays somewhere."""
        held, wanted = set[str](), set[str]()
        for steps in spared:
            for keys, end in ((held, steps[0].before), (wanted, steps[-1].after)):
                keys |= self._keys_of(end)
        for path, change in list(self._changes.items()) if held or wanted else ():
            leaves = change.after is None and wanted & self._keys_of(change.before)
            if leaves or (change.before is None and held & self._keys_of(change.after)):
                self._kept.add(path)
                del self._changes[path]

    def _keys_of(self, state: FileState | None) -> set[str]:
        return (
            {each.key for each in self._group(state)} if isinstance(state, BackupState) else set()
        )

    def _follow(self, path: str, steps: Sequence[FileChange]) -> None:
        """Take a path from what is there now through its steps."""
        joints = [(one.after, following.before) for one, following in pairwise(steps)]
        if not (steps[0].before or steps[-1].after) and all(is_same(*each) for each in joints):
            for each in joints:
                self._alias(*each)
            return  # It was only there for a while. Anything that is there now is someone else's.
        found = state = self._reader.read(path)
        first = steps[0].before
        if is_same(found, steps[-1].after) and not is_same(found, first):
            for each in filter(lambda each: is_same(*each), joints):
                self._alias(*each)
            return  # It is as it should be already, for example after `make clean`.
        if isinstance(found, BackupState):
            key = first.key if isinstance(first, BackupState) and is_same(found, first) else ""
            if not key or key in self._used_keys:
                key = f"{self._batch}/{len(self._used_keys)}"
            self._used_keys.add(key)
            found = state = replace(found, key=key)
        if path in self._shared and not self._force:
            self._leave(path, "was changed by you while a command had it open")
        for step in steps:
            if self._is_same(path, state, step.before, is_on_disk=state is found):
                self._alias(state, step.before)
            elif self._is_same(path, state, step.after, is_on_disk=state is found):
                self._alias(state, step.after)
                continue
            # Even `git status` rewrites the index. Staged content would show as new objects.
            elif not (self._force or (path.endswith("/.git/index") and step.after is None)):
                self._leave(path, "has changed since")
            state = step.after
        if found and first and is_same(found, first) and found.mode != first.mode:
            is_same_kind = state and state.mode and state.is_folder == found.is_folder
            if state and is_same_kind and not self._force:  # The user has changed its mode since.
                state = replace(state, mode=found.mode)
        if (replace(state, blob=None) if isinstance(state, BackupState) else state) != found:
            self._changes[path] = FileChange(path, found, state)

    def _is_same(
        self, path: str, state: FileState | None, other: FileState | None, *, is_on_disk: bool
    ) -> bool:
        """Compare two states, of which only one may be known by its hash."""
        if not (state and other) or isinstance(state, BackupState) == isinstance(
            other, BackupState
        ):
            return is_same(state, other)
        known, hashed = (state, other) if isinstance(state, BackupState) else (other, state)
        assert isinstance(known, BackupState)
        if not hashed.blob or known.blob:
            return hashed.blob is not None and hashed.blob == known.blob
        if is_on_disk and known is state:
            with suppress(OSError), open(self._workspace / decode_path(path), "rb", 0) as file:
                is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
                return is_regular and hashlib.file_digest(file, "sha256").hexdigest() == hashed.blob
        return len(self._blobs.get(hashed.blob) or b"") == known.size

    def _alias(self, one: FileState | None, other: FileState | None) -> None:
        if isinstance(one, BackupState) and isinstance(other, BackupState):
            group, more = self._group(one), self._group(other)
            if group is not more:
                group += more
                self._aliases.update((each.key, group) for each in more)

    def _group(self, state: BackupState) -> list[BackupState]:
        group = self._aliases.setdefault(state.key, [state])
        if state.blob and state not in group:
            group.append(state)
        return group

    def _check_folders(self, others: Set[str]) -> None:
        """Keep the folders that hold someone else's files, and note what blocks a new file."""
        for path, change in sorted(self._changes.items(), reverse=True):
            absolute = f"{self._workspace}/{decode_path(path)}"
            if change.after and change.before is None:
                for folder in folders_above(path):
                    if folder in self._changes or folder in others:
                        break
                    if (found := self._reader.read(folder)) and not found.is_folder:
                        self._leave(path, f"cannot go back, as {shown_path(folder)} is no folder")
            if not is_folder(change.before) or is_folder(change.after) or is_cache(absolute):
                continue
            if not os.access(absolute, os.R_OK | os.X_OK):
                self._leave(path, "cannot be read, because of its mode")
            names = [f"{path}/{encode_path(entry.name)}" for entry in list_folder(absolute)]
            staying = [n for n in names if n not in others and not self._is_leaving(n)]
            if caches := removable_caches(self._workspace, staying):
                self._changes.update((each.path, each) for each in caches)
            elif staying and (change.after or (is_environment(absolute) and not self._force)):
                self._leave(path, "has other files in it now")
            elif staying:
                self._kept.add(path)
                del self._changes[path]

    def _is_leaving(self, path: str) -> bool:
        return path in self._changes and self._changes[path].after is None

    def _with_sources(self) -> tuple[FileChange, ...]:
        """Name each new content by a key that has it. Leave the roots for which there is none."""
        while True:
            left = len(self._left)
            holders = {
                c.before.key: c.path
                for c in self._changes.values()
                if isinstance(c.before, BackupState)
            }
            changes = [self._with_source(change, holders) for change in self._changes.values()]
            if len(self._left) == left:
                planned = (c for c in changes if self._root_of(c.path) not in self._left)
                return tuple(sorted(planned, key=lambda change: change.path))

    def _with_source(self, change: FileChange, holders: Mapping[str, str]) -> FileChange:
        path, after = change.path, change.after
        if not isinstance(after, BackupState):
            if after and after.blob and after.blob not in self._blobs:
                self._leave(path, "has no copy any longer")
            return change
        group = self._group(after)
        if held := next((each.key for each in group if each.key in holders), None):
            # A moved file has no backup, so both of its places are restored, or neither is.
            for one, other in ((path, holders[held]), (holders[held], path)):
                if self._root_of(one) in self._left:
                    self._leave(other, f"was moved to or from {shown_path(one)}, which stays")
            return replace(change, after=replace(after, key=held))
        for each in group:
            if self._store.has(each.key):
                return replace(change, after=replace(after, key=each.key))
        for each in group:
            if each.blob and each.blob in self._blobs:
                return replace(change, after=replace(after, blob=each.blob))
        if key := next(filter(self._store.has, self._older_aliases.of(after.key)), None):
            return replace(change, after=replace(after, key=key))
        self._leave(path, "has no backup: it has expired, or could not be made")
        return change

    @cached_property
    def _older_aliases(self) -> BackupAliases:
        return BackupAliases(self._history)

    def _leave(self, path: str, problem: str) -> None:
        root = self._root_of(path)
        self._left.setdefault(root, f"{'it' if root == path else shown_path(path)} {problem}")


def removable_caches(workspace: Path, paths: Iterable[str]) -> list[FileChange]:
    """Return the removal of these paths if they are all cache folders, and otherwise nothing."""
    changes = []
    for path in paths:
        absolute = f"{workspace}/{decode_path(path)}"
        if os.path.islink(absolute) or not (os.path.isdir(absolute) and is_cache(absolute)):
            return []
        changes.append(FileChange(path, FileState(mode=0o755), None))
    return changes


def _is_in_lasting_repository(path: str, steps: Mapping[str, Sequence[FileChange]]) -> bool:
    """Say whether a path is git's own. A nested repository only comes or goes as a whole."""
    above, found, _ = f"{path}/".partition("/.git/")
    own = steps.get(f"{above}/.git")
    return bool(found) and not (own and (own[0].before is None) != (own[-1].after is None))
