"""Plans a revert: it reverses one older turn, call, path or hunk, and keeps all that came later.

A revert is written like a rollback. It then counts as a step of the branch, so `undo` takes it
back and a rollback to an earlier point reverses it along with the rest.
"""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import Command, RefoldError, UsageError
from refold.events.files import FileChange, encode_path, some_paths
from refold.events.log.journal import Journal
from refold.events.state import Applied, State
from refold.events.store.backups import BackupStore
from refold.events.store.blobs import BlobStore
from refold.events.values import Reverted
from refold.runtime.history import rollback
from refold.runtime.history.file_plan import Step, plan_files
from refold.runtime.history.hunks import Review
from refold.runtime.history.later_work import LaterWork, reverted_paths
from refold.runtime.history.net_diff import applied_in
from refold.runtime.history.origin import applied_by_call
from refold.runtime.history.rollback import Rollback
from refold.runtime.history.rollback_git import agent_commits
from refold.sandbox.checkpoints.restore import is_spared
from refold.sandbox.files.cache_folders import folders_above


class Selection(Struct, frozen=True):
    """Part of the agent's work on the current branch. Paths and hunks narrow a turn or a call."""

    turn: int | None = None
    call: int | None = None
    paths: tuple[str, ...] = ()
    hunks: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        workspace: Path,
        turn: int | None,
        call: int | None,
        paths: Collection[str],
        hunks: Collection[str] = (),
    ) -> "Selection":
        if isinstance(paths, str) or isinstance(hunks, str):
            raise UsageError("`paths` and `hunks` take a list, not a single string")
        inside = (os.fspath(path).removeprefix(f"{workspace}/") for path in paths)
        relative = ("." if path == str(workspace) else path for path in inside)
        return cls(turn, call, tuple(relative), tuple(hunks))

    @property
    def label(self) -> str:
        whole = "" if self.call is None else f"the call at event {self.call}"
        whole = whole if self.turn is None else f"turn {self.turn}"
        if self.hunks:
            return f"{'hunks' if self.hunks[1:] else 'hunk'} {some_paths(self.hunks, 5)}"
        names = some_paths(map(encode_path, self.paths), 5)
        part = names and f"the changes to {names}"
        return " in ".join(filter(None, (part, whole)))

    def applied(self, state: State) -> list[Applied]:
        """Return the checkpoints of the turn or the call, or else all of them."""
        if self.turn is not None and self.call is not None:
            raise UsageError("name a turn or a call, not both")
        if self.call is None:
            return applied_in(state, self.turn)
        return applied_by_call(state, self.call)


def is_repeat(state: State, selection: Selection) -> bool:
    """Say whether this revert was asked for before and was cut off. It must then be finished."""
    reverted = state.rollback and state.rollback.reverted
    return bool(reverted and reverted.label == selection.label)


def plan(
    journal: Journal,
    workspace: Path,
    backups: BackupStore,
    selection: Selection,
    keep: Collection[str],
    *,
    force: bool,
    uncertain: bool,
    dry_run: bool,
) -> Rollback:
    """Work out what a revert would write. Raises RefoldError if that is nothing."""
    state, label = journal.state, selection.label
    if not label:
        raise UsageError("name a turn, a call, a path or a hunk to revert")
    backward = selection.applied(state)[::-1]
    backward = list(map(rollback.as_observed, backward)) if uncertain else backward
    later = LaterWork(state, workspace, journal.blobs, backward)
    if selection.hunks:
        changes = review(state, workspace, journal.blobs, selection).rejecting(selection.hunks)
        changes += _folders_made_for(changes, backward)
        steps = [Step(ev.Checkpoint(cause="exact", changes=changes), is_reversed=False)]
        backward = []
    else:
        steps = _steps(state, workspace, selection, backward, later)
    kept = [path for typed in keep for path in rollback.paths_named(workspace, typed, steps)]
    files = plan_files(
        workspace,
        steps,
        journal.blobs,
        backups,
        state.files.checkpoints,
        keep=kept,
        skip=() if force else rollback.outputs_of_jobs(backward),
        force=force,
        dry_run=dry_run,
    )
    wanted = _path_filter(workspace, selection, backward)
    moved = (each for each in later.moved_away if wanted(each.path) and not force)
    conflicts = (*files.conflicts, *(each for each in moved if not is_spared(each.path, kept)))
    conflicts, dependents = later.explain(conflicts, steps)
    left = (each for each in rollback.unrestored_in(backward, workspace) if wanted(each.path))
    observed = rollback.changed_by(backward, "observed")
    planned = Rollback(
        move="revert",
        to=journal.seq,
        scope="files",
        changes=files.changes,
        backup=files.backup,
        mtimes=files.mtimes,
        observed=tuple(change.path for change in files.changes if change.path in observed),
        conflicts=rollback.with_advice(conflicts, backward, state),
        kept=tuple(filter(wanted, files.kept)) if not selection.hunks else (),
        unrestored=(*map(later.with_author, files.left), *left),
        commits=() if selection.paths else agent_commits(backward),
        reverted=Reverted(label, tuple(s.event.seq for s in steps if s.event.seq)),
        dependents=dependents,
    )
    if not (planned.paths or planned.conflicts or planned.unrestored):
        raise _nothing_to_revert(state, label, backward, kept)
    return planned


def review(state: State, workspace: Path, blobs: BlobStore, selection: Selection) -> Review:
    """Return the hunks of a selection."""
    applied = selection.applied(state)
    return Review(state, workspace, blobs, applied, _path_filter(workspace, selection, applied))


def _path_filter(
    workspace: Path, selection: Selection, applied: Sequence[Applied]
) -> Callable[[str], bool]:
    """Return a test for the selected paths. A misspelt path is an error."""
    if not selection.paths:
        return lambda path: True
    steps = [Step(each.checkpoint, is_reversed=True) for each in applied]
    tops = [
        path
        for typed in selection.paths
        for path in (rollback.paths_named(workspace, typed, steps, "revert") if steps else ())
    ]
    return partial(is_spared, keep=tops)


def _steps(
    state: State,
    workspace: Path,
    selection: Selection,
    backward: Sequence[Applied],
    later: LaterWork,
) -> list[Step]:
    """Return the steps that reverse the selection, without what has been reverted already."""
    wanted = _path_filter(workspace, selection, backward)
    # All changes to a path include its earlier reverts, which cancel what they reverted.
    is_whole = selection.turn is None and selection.call is None
    done = {} if is_whole else reverted_paths(state)
    steps = []
    for applied in rollback.certain(backward):
        checkpoint, skipped = applied.checkpoint, done.get(applied.checkpoint.seq, {})
        changes = [c for c in checkpoint.changes if wanted(c.path) and c.path not in skipped]
        if selection.paths:
            made = _folders_made_for([change.reversed() for change in changes], [applied])
            changes += (change.reversed() for change in made if not wanted(change.path))
        moved = replace(checkpoint, changes=tuple(map(later.at_current_path, changes)))
        step = Step.of(replace(applied, checkpoint=moved), state.session, is_reversed=True)
        steps.append(step._replace(backed_up=wanted))
    return steps


def _folders_made_for(
    changes: Sequence[FileChange], applied: Sequence[Applied]
) -> tuple[FileChange, ...]:
    """Return the removal of the folders that the agent made for the files that these delete."""
    paths = {c.path for c in changes if c.after is None}
    above = {folder for path in paths for folder in folders_above(path)} - paths
    found = {
        change.path: change.reversed()
        for each in applied
        for change in each.checkpoint.changes
        if change.path in above and change.before is None and not change.is_of_a_file
    }
    return tuple(found.values())


def _nothing_to_revert(
    state: State, label: str, backward: Sequence[Applied], kept: Sequence[str]
) -> RefoldError:
    done = reverted_paths(state)
    reverts = {seq for each in backward for seq in done.get(each.checkpoint.seq, {}).values()}
    if kept:
        return RefoldError(f"there is nothing else to revert in {label}")
    if reverts:
        return RefoldError(
            f"there is nothing left to revert in {label}, after the revert at event {max(reverts)}",
            "To bring it back, run ",
            Command("revert", f"--call {max(reverts)}"),
        )
    if any(each.checkpoint.paths for each in backward):
        return RefoldError(f"there is nothing to revert in {label}: no file has those changes")
    return RefoldError(f"there is nothing to revert in {label}: no file was changed on this branch")
