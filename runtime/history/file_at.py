"""Reads one file as it was at a point of a session."""

import os
import tempfile
from pathlib import Path

from refold.events.errors import BlobError, RefoldError, UsageError
from refold.events.files import CHANGED_EARLY, FileState, decode_path, encode_path, shown_path
from refold.events.state import State
from refold.events.store.backups import BackupState, BackupStore
from refold.events.store.home import Home
from refold.events.store.manifest import read_inventory
from refold.events.views.timeline import known_files, point_named
from refold.runtime.history.whole_manifest import with_whole_manifest
from refold.sandbox.files.cache_folders import folders_above
from refold.sandbox.files.states import StateReader, is_same, locate


def file_at(
    state: State, last_seq: int, at: str | None, name: Path | str, home: Home, workspace: Path
) -> bytes:
    """Return a file's exact bytes at a point, or at the end. A symbolic link gives its target."""
    point = last_seq if at is None else point_named(at, state, last_seq)
    if "\0" in (typed := os.fspath(name)) or not typed:
        raise UsageError(f"{typed[:200]!r} is not a path")
    path = encode_path(os.path.relpath(workspace / typed, workspace))
    if path.partition("/")[0] == "..":
        raise UsageError(f"{typed} is outside the session's folder, {workspace}")
    where = f"{shown_path(path)} at event {point}"
    state = with_whole_manifest(state, home, workspace)
    if not (known := known_files(state, point)):
        raise RefoldError(f"there is no copy of {where}: this session has recorded no files")
    inventory = read_inventory(*known, home.blobs)
    above = (path, *folders_above(path), ".")
    gap = next((inventory.uncovered[each] for each in above if each in inventory.uncovered), None)
    is_absent = any(
        each in inventory.absent.get(each.rpartition("/")[0] or ".", ()) for each in above
    )
    versions: list[FileState | None] = [inventory.files.get(path)]
    if versions == [None] and gap != "hidden":
        # What such a file was later found to hold is no evidence of what it held before.
        is_lost = gap == CHANGED_EARLY
        versions = [] if is_lost else _uncovered_versions(state, point, path, home.backups)
        if not versions and gap and not is_absent:
            raise RefoldError(f"there is no copy of {where}: it is not covered ({gap})")
    elif versions == [None]:
        raise RefoldError(f"there is no copy of {where}: it is hidden")
    if path == "." or (versions and versions[0] and versions[0].is_folder):
        raise RefoldError(f"{where} is a folder. Name a file in it")
    if not (versions and versions[0]):
        raise RefoldError(f"there was no {where}")
    for version in filter(None, versions):
        is_wanted = is_same(version, versions[0])
        if is_wanted and (content := _content(version, path, home, workspace)) is not None:
            return content
    raise BlobError(f"the copy of {where} has expired, or is missing")


def _uncovered_versions(
    state: State, point: int, path: str, backups: BackupStore
) -> list[FileState | None]:
    """Return what an ignored or large file held: as it was last left, then as it was next found."""
    left: list[FileState | None] = []
    roots = {path, *folders_above(path)}
    for checkpoint in state.files.checkpoints:
        is_later = checkpoint.seq > point
        if is_later and (found := [each.state for each in checkpoint.covered if each.path == path]):
            return left or found
        backup = checkpoint.backup
        index = backup and not roots.isdisjoint(backup.paths) and backups.read_index(backup.id)
        if index and (changes := [change for change in index.changes if change.path == path]):
            if is_later:
                return [*left, changes[0].before]
            left = [changes[-1].after]
    return left


def _content(version: FileState, path: str, home: Home, workspace: Path) -> bytes | None:
    if version.link is not None:
        return os.fsencode(decode_path(version.link))
    if version.blob and (version.blob in home.blobs or not isinstance(version, BackupState)):
        return home.blobs[version.blob]
    if isinstance(version, BackupState) and home.backups.has(version.key):
        with tempfile.TemporaryDirectory(dir=home.backups.folder) as folder:
            home.backups.copy_out(version.key, f"{folder}/file")
            return Path(folder, "file").read_bytes()
    # A file gets a backup only when it is about to be lost.
    is_unchanged = is_same(version, StateReader(workspace).read(path))
    return locate(workspace, path).read_bytes() if is_unchanged else None
