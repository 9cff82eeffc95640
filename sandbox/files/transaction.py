"""Changes many paths in a workspace, either all or none. Patches and rollbacks both use this.

A write checks every path, stages the new content, and only then swaps it in.
"""

import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from refold.events.files import FileChange
from refold.events.store.blobs import BlobStore
from refold.events.store.disk import sync_folder
from refold.sandbox.files.states import (
    FileError,
    StaleFileError,
    is_folder,
    locate,
    mode_of,
    naming,
    obstacle_among,
    read_state,
    split_path,
)
from refold.sandbox.files.steps import Target, Undo

__all__ = [
    "FileError",
    "StaleFileError",
    "finish_write",
    "is_folder",
    "locate",
    "mode_of",
    "read_state",
    "split_path",
    "write_changes",
]

_SYNC_THREADS = 8  # Syncs that wait together share one flush of the disk's journal.


def write_changes(
    workspace: Path, changes: Sequence[FileChange], blobs: BlobStore, *, through_links: bool = True
) -> None:
    """Durably change every path from `before` to `after`, or raise FileError and change none.

    The order of `changes` does not matter. A folder to be deleted stays if it is not empty. Without
    `through_links`, a file is separated from hard links that are not among the changes.
    """
    targets = _targets(workspace, changes, blobs)
    for target in targets:
        target.inspect()
        if target.found != target.change.before:
            raise StaleFileError(target.change.path)
    if homeless := _without_a_folder(targets, targets):
        raise FileError(homeless[0].change.path, "its folder is missing, or is a link or a file")
    _write([target for target in targets if target.found != target.after], through_links)


def finish_write(
    workspace: Path, changes: Sequence[FileChange], blobs: BlobStore, *, through_links: bool = True
) -> tuple[str, ...]:
    """Finish a write that was killed, or take it back if given the reversed changes.

    Returns the paths that do not end at `after`, because someone else has changed them.
    """
    targets = _targets(workspace, changes, blobs)
    for target in targets:
        target.discard(target.draft, target.backup)
    ours = [target for target in targets if target.is_ours_to_finish()]
    blocked = set(_without_a_folder(ours, targets)) | _occupied_folders(ours)
    _write([target for target in ours if target not in blocked], through_links)
    for target in targets:
        target.discard(target.marker)
    return tuple(target.change.path for target in targets if not target.has_arrived())


def _targets(workspace: Path, changes: Sequence[FileChange], blobs: BlobStore) -> list[Target]:
    """Validate the changes, and order them so that a folder comes before what it holds."""
    listed: set[str] = set()
    for change in changes:
        split_path(change.path)
        if change.path in listed:
            raise FileError(change.path, "it is listed twice in one write")
        if change.after and change.after.link is None and change.after.mode not in range(0o10000):
            raise FileError(change.path, "its recorded mode is not valid")
        listed.add(change.path)
    targets = [Target(workspace, change, listed, blobs) for change in changes]
    return sorted(targets, key=lambda target: target.names)


def _without_a_folder(moving: list[Target], targets: list[Target]) -> list[Target]:
    """Return the targets in `moving` that would have no real parent folder."""
    will_be_folder: dict[str, bool] = {}
    movers, homeless = set(moving), []
    for target in targets:
        with naming(target.change.path):
            if target.parent not in will_be_folder:
                obstacle = obstacle_among(target.workspace, target.names[:-1])
                will_be_folder[target.parent] = obstacle is None
        if target in movers:
            housed = will_be_folder[target.parent]
            will_be_folder[target.change.path] = housed and is_folder(target.after)
            if target.after and not housed:
                homeless.append(target)
    return homeless


def _occupied_folders(moving: list[Target]) -> set[Target]:
    """Return the folders that must be removed but contain something that stays."""
    leaving: set[Path] = set()
    occupied = set()
    for target in reversed(moving):
        with naming(target.change.path):
            must_go = is_folder(target.found) and not is_folder(target.after)
            if must_go and not leaving.issuperset(target.path.iterdir()):
                occupied.add(target)
            elif target.after is None:
                leaving.add(target.path)
    return occupied


def _write(targets: list[Target], through_links: bool) -> None:
    def each(step: Callable[[Target], None], order: Sequence[Target] = targets) -> None:
        for target in order:
            with naming(target.change.path):
                step(target)

    each(Target.check_blobs)
    _choose_in_place(targets, through_links)
    undo = Undo()
    try:
        each(lambda target: target.discard(target.draft, target.backup))
        _in_parallel(lambda target: each(Target.stage, [target]), targets)
        each(Target.check_untouched)  # Staging takes long enough for someone to save a file.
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
        # Freeing a file's blocks can wait for the disk, as a sync does.
        _in_parallel(lambda target: target.discard(target.draft, target.backup), targets)
    each(lambda target: target.discard(target.marker))


def _choose_in_place(targets: list[Target], through_links: bool) -> None:
    """Overwrite files that have other names, unless those names are to get different content."""
    names_of: dict[tuple[int, int], list[Target]] = {}
    for target in targets:
        status, after = target.status, target.after
        if status and stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and after and after.blob:
            names_of.setdefault((status.st_dev, status.st_ino), []).append(target)
    for names in names_of.values():
        agree = len({target.after for target in names}) == 1
        for target in names:
            all_named = bool(target.status and target.status.st_nlink == len(names))
            target.in_place = agree and (through_links or all_named)


def _in_parallel(step: Callable[[Target], None], targets: list[Target]) -> None:
    if len(targets) <= _SYNC_THREADS:
        for target in targets:
            step(target)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(step, targets))


def _sync_parent(target: Target) -> None:
    if obstacle_among(target.workspace, target.names[:-1]) is None:
        sync_folder(target.path.parent)
