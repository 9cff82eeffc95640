"""Plans a series of logged changes against the workspace: covered files and backups together."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from refold.events import types as ev
from refold.events.files import Backup, FileChange
from refold.events.state import Applied
from refold.events.store.backups import BackupStore
from refold.events.store.blobs import BlobStore
from refold.sandbox.checkpoints.backup_plan import BackupPlan, BackupPlanner
from refold.sandbox.checkpoints.restore import Conflict, is_spared, plan_restore
from refold.sandbox.files.cache_folders import count_roots, folders_above
from refold.sandbox.files.in_use import files_in_use
from refold.sandbox.files.states import is_folder

SHARED = "you and a command wrote to it at the same time"
IN_USE = "{} has it open. Stop that program first, since not even --force replaces such a file"


class Step(NamedTuple):
    """The changes of one event, to be made again or reversed."""

    event: ev.Checkpoint | ev.RollbackStarted
    is_reversed: bool
    is_inherited: bool = False  # It comes from the session that this one was copied from.
    backed_up: Callable[[str], bool] = lambda path: True  # Selects among its ignored files.

    @classmethod
    def of(cls, applied: Applied, session: str, *, is_reversed: bool) -> "Step":
        return cls(applied.checkpoint, is_reversed, applied.session != session)

    def directed(self, changes: Iterable[FileChange]) -> list[FileChange]:
        return [change.reversed() if self.is_reversed else change for change in changes]


class FilePlan(Struct, frozen=True):
    changes: tuple[FileChange, ...]
    backup: Backup | None  # On a dry run or with conflicts, it has no id.
    mtimes: dict[str, tuple[int, int]]
    conflicts: tuple[Conflict, ...]
    kept: tuple[str, ...]
    left: tuple[Conflict, ...]  # Ignored folders and large files that cannot be restored.


def plan_files(
    workspace: Path,
    steps: Sequence[Step],
    blobs: BlobStore,
    backups: BackupStore,
    history: Iterable[ev.Checkpoint],
    *,
    keep: Collection[str] = (),
    skip: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
) -> FilePlan:
    """Merge the steps, in order, with what is there now. Paths in `skip` are left out silently.

    `history` has all of the session's checkpoints, on every branch.
    """
    by_path: dict[str, list[FileChange]] = {}
    private, roots, shared = set[str](), set[str](), set[str]()
    left: dict[str, str] = {}
    mtimes: dict[str, tuple[int, int]] = {}
    for step in steps:
        event, changes = step.event, list(step.event.changes)
        if event.backup:
            index = backups.read_index(event.backup.id)
            is_here = index and Path(index.workspace) == workspace.resolve()
            if index and (is_here or not step.is_inherited):
                changes += (change for change in index.changes if step.backed_up(change.path))
                private.update(change.path for change in index.changes)
                roots.update(event.backup.paths)
            elif not step.is_inherited:  # A copy in another folder never had these files.
                left |= dict.fromkeys(
                    filter(step.backed_up, event.backup.paths), "its backup is gone"
                )
        for change in step.directed(changes):
            by_path.setdefault(change.path, []).append(change)
        if step.is_reversed and isinstance(event, ev.Checkpoint) and event.cause == "shared":
            shared.update(change.path for change in changes)
        for path, (before, after) in event.mtimes.items():
            first, last = (after, before) if step.is_reversed else (before, after)
            mtimes[path] = mtimes.get(path, (first,))[0], last

    def root_of(path: str) -> str:
        return min((each for each in folders_above(path) if each in roots), key=len, default=path)

    # The only paths that no root accounts for are caches. Their content was not saved, and an empty
    # one would keep its tool from writing the tag and the ignore rule again.
    for path in (private & by_path.keys()) - roots:
        if root_of(path) == path and is_folder(by_path[path][-1].after):
            del by_path[path]
    in_use = files_in_use(workspace) if by_path else {}
    for path in in_use:
        if path.endswith("-shm"):  # SQLite's index holds no data, and even a query changes it.
            by_path.pop(path, None)
    covered = by_path.keys() - private - set(skip)

    def plan_ignored(keep: Collection[str]) -> BackupPlan:
        earlier = _backed_up_changes(history, backups)
        planner = BackupPlanner(
            workspace, backups, blobs, root_of, shared=shared, history=earlier, force=force
        )
        return planner.plan(
            {path: each for path, each in by_path.items() if path in private},
            lambda path: is_spared(path, keep) or root_of(path) in left,
            covered,
        )

    ignored = plan_ignored(keep)
    # If a clone's repository has to stay, so do the files that are checked out from it.
    clones = {
        folder: why
        for root, why in ignored.left.items()
        if (folder := root.removesuffix("/.git")) != root
        if folder in by_path and by_path[folder][-1].after is None
    }
    if clones:
        ignored, left = plan_ignored([*keep, *clones]), left | clones
    # A file that was moved out of an ignored folder stays if it cannot go back there.
    moved_out = (p for p in covered if _deletes(by_path[p], ignored.unrestored_blobs))
    restore = plan_restore(
        workspace,
        [change for path in covered for change in by_path[path]],
        blobs,
        keep=[*keep, *clones, *moved_out],
        force=force,
        dry_run=dry_run,
        leaving={change.path for change in ignored.changes if change.after is None},
    )
    conflicts = restore.conflicts
    if not force:
        conflicts += tuple(Conflict(c.path, SHARED) for c in restore.changes if c.path in shared)
    conflicts += tuple(
        Conflict(change.path, IN_USE.format(in_use[change.path]))
        for change in (*restore.changes, *ignored.changes)
        if change.path in in_use
    )
    backup = None
    if changes := [*ignored.changes, *restore.caches]:
        index_id = (
            "" if dry_run or conflicts else backups.write_index(str(workspace.resolve()), changes)
        )
        backup = Backup(index_id, count_roots(str(workspace), (root_of(c.path) for c in changes)))
    left = {path: why for path, why in left.items() if not is_spared(path, keep)} | ignored.left
    kept = (*restore.kept, *(path for path in ignored.kept if root_of(path) not in left))
    return FilePlan(
        restore.changes,
        backup,
        {change.path: mtimes[change.path] for change in restore.changes if change.path in mtimes},
        conflicts,
        tuple(sorted({path for path in kept if not is_spared(path, clones)})),
        tuple(Conflict(*each) for each in sorted(left.items())),
    )


def _backed_up_changes(
    checkpoints: Iterable[ev.Checkpoint], backups: BackupStore
) -> Iterator[FileChange]:
    for checkpoint in checkpoints:
        if checkpoint.backup and (index := backups.read_index(checkpoint.backup.id)):
            yield from index.changes


def _deletes(steps: Sequence[FileChange], blobs: Collection[str]) -> bool:
    """Say whether these steps end by deleting a file that holds one of these blobs."""
    last = steps[-1]
    return last.after is None and last.before is not None and last.before.blob in blobs
