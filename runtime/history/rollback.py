"""Plans how to move a session, its files or both to another point. rollback_write.py writes it."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import Command, RefoldError, UsageError
from refold.events.files import (
    NOT_THE_USERS,
    Backup,
    FileChange,
    Uncovered,
    decode_path,
    describe_loss,
    encode_path,
    shown_path,
    some_paths,
)
from refold.events.log.journal import Journal
from refold.events.state import Applied, State, snapshot_at
from refold.events.store.backups import BackupStore
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_inventory
from refold.events.values import GitHead, Reverted
from refold.events.views.timeline import known_files, point_before, point_named, way_between
from refold.runtime.history.file_plan import Step, plan_files
from refold.runtime.history.git_plan import GitPlan, plan_git
from refold.runtime.history.rollback_git import agent_commits, conflicts_with_commits, git_commands
from refold.sandbox.checkpoints.restore import Conflict, is_in_effect
from refold.sandbox.files.cache_folders import folders_above, is_cache
from refold.sandbox.git.repository import head_of

UNCERTAIN = "who changed it is uncertain"
_GUESSED = ("observed", "uncertain")  # The causes of changes that were not recorded.


class Dependent(Struct, frozen=True):
    """A later call whose work depends on what a revert would take out of a path."""

    path: str
    turn: int  # 0 if the call is itself a revert.
    call: int  # Its event number.
    prompt: str


class Rollback(Struct, frozen=True, kw_only=True):
    """What an undo, a redo, a rollback or a revert does, or would do."""

    move: ev.Move
    to: int
    scope: ev.Scope
    changes: tuple[FileChange, ...]
    backup: Backup | None = None  # The changes to ignored and large files.
    mtimes: dict[str, tuple[int, int]] = {}  # The times of build outputs, now and afterwards.
    # These changed during an unrecorded command, so a save by the user would look the same.
    observed: tuple[str, ...] = ()
    conflicts: tuple[Conflict, ...] = ()  # If there are any, nothing is written.
    kept: tuple[str, ...] = ()  # Paths kept on request, and folders with other contents.
    # Paths that the agent did or may have changed, and that are not restored.
    unrestored: tuple[Conflict, ...] = ()
    uncovered: tuple[Uncovered, ...] = ()  # An unrecorded command may have changed these.
    beyond: tuple[str, ...] = ()  # Calls that could reach other folders or the network.
    commits: tuple[str, ...] = ()  # The agent made these, or switched to them. They stay.
    git: tuple[str, ...] = ()  # Commands that take back what the agent did to the repository.
    git_plan: GitPlan | None = None  # What `--git` does or would do, if that is anything.
    with_git: bool = False  # Whether that was asked for. Its conflicts are then among `conflicts`.
    reverted: Reverted | None = None
    dependents: tuple[Dependent, ...] = ()  # The causes of a revert's conflicts.

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths that change. For ignored files, it has only the outermost folders."""
        ignored = self.backup.paths if self.backup else ()
        return (*(change.path for change in self.changes), *ignored)

    @property
    def git_to_write(self) -> GitPlan | None:
        return self.git_plan if self.with_git else None

    @property
    def can_be_written(self) -> bool:
        """Whether it has no conflicts. A revert must also have something to change."""
        return not self.conflicts and bool(self.paths or not self.reverted)


def move_named(to: str) -> ev.Move:
    return "undo" if to == "undo" else "redo" if to == "redo" else "rollback"


def point_of(to: str, journal: Journal) -> int:
    """Return the event that a point's name, "undo" or "redo" leads to."""
    move, state = move_named(to), journal.state
    if move == "rollback":
        return point_named(to, state, journal.seq)
    if move == "undo" and state.conversation.undo_points:
        return point_before(state.conversation.undo_points.last, state)
    if move == "redo" and state.redo:
        return state.redo.last.seq - 1
    raise RefoldError(f"there is nothing to {move}")


def check_folder(journal: Journal, workspace: Path) -> None:
    """Refuse to write to another project. A session whose folder is gone uses the current one."""
    state = journal.state
    if state.workspace == encode_path(workspace) or not (known := known_files(state)):
        return
    paths = read_inventory(*known, journal.blobs).files
    if sum(os.path.lexists(workspace / decode_path(path)) for path in paths) * 2 < len(paths):
        raise RefoldError(
            f"this session's folder, {shown_path(state.workspace)}, is gone, and {workspace} "
            "lacks most of its files",
            "Run this where the project is now. To rebuild the files, run ",
            Command("fork", f"{journal.path.stem} --into DIR"),
            ". To write here anyway, use ",
            Command("--force"),
        )


def is_repeat(journal: Journal, to: str, scope: ev.Scope) -> bool:
    """Say whether this move was asked for before and was cut off. It must then only be finished."""
    started = journal.state.rollback
    if started is None or (started.move, started.scope) != (move_named(to), scope):
        return False
    return started.to == point_of(to, journal)


def as_finished(
    started: ev.RollbackStarted, state: State, workspace: Path, blobs: BlobStore
) -> Rollback:
    """Report on a move that an earlier process planned and this one has finished."""
    left = {c.path for c in started.changes if not is_in_effect(workspace, c, blobs)}
    logged, last = started.git_changes, state.files.checkpoints
    git_plan = GitPlan(changes=logged.changes, dropped=logged.dropped) if logged else None
    if logged and not (last and last.last.seq > started.seq and last.last.git_changes):
        left, git_plan = left | {".git"}, None
    return Rollback(
        move=started.move,
        to=started.to,
        scope=started.scope,
        changes=tuple(change for change in started.changes if change.path not in left),
        backup=started.backup,
        reverted=started.reverted,
        git_plan=git_plan,
        with_git=bool(git_plan),
        unrestored=tuple(Conflict(path, "it has changed since") for path in sorted(left)),
    )


def plan(
    journal: Journal,
    workspace: Path,
    backups: BackupStore,
    move: ev.Move,
    to: int,
    scope: ev.Scope,
    keep: Collection[str],
    *,
    force: bool,
    uncertain: bool,
    dry_run: bool,
    git: bool | None = None,
) -> Rollback:
    """Work out what a move would write, and what it would leave.

    By default, git moves only in a redo of a rollback that moved it.
    """
    state = journal.state
    target = state.files.applied if scope == "conversation" else snapshot_at(state, to).applied
    backward, forward = way_between(state.files.applied, target)
    if uncertain:
        backward, forward = list(map(as_observed, backward)), list(map(as_observed, forward))
    if move == "redo":
        # Exactly what was written, so that what a forced rollback overwrote comes back too.
        steps = [Step(state.redo.last, is_reversed=True)]
    else:
        steps = [Step.of(each, state.session, is_reversed=True) for each in certain(backward)]
        steps += (Step.of(each, state.session, is_reversed=False) for each in certain(forward))
    files = plan_files(
        workspace,
        steps,
        journal.blobs,
        backups,
        state.files.checkpoints,
        keep=[path for typed in keep for path in paths_named(workspace, typed, steps)],
        skip=() if force or move == "redo" else outputs_of_jobs(backward),
        force=force,
        dry_run=dry_run,
    )
    conflicts, head = with_advice(files.conflicts, backward, state), GitHead(*head_of(workspace))
    if not force and not conflicts:
        changes = [change for step in steps for change in step.directed(step.event.changes)]
        conflicts = conflicts_with_commits(state, head, backward + forward, changes, files.changes)
    git_plan = plan_git(state, workspace, to, is_redo=move == "redo")
    with_git = bool(git_plan) and (move == "redo" if git is None else git)
    if git_plan and with_git:
        conflicts = git_plan.conflicts or conflicts
    observed = changed_by(backward, "observed")
    calls = [] if scope == "conversation" else list(_calls_since(state, to))
    is_guessed = any(map(_is_unrecorded, calls)) or any(
        each.checkpoint.cause in _GUESSED for each in backward + forward
    )
    unrestored = (*files.left, *(unrestored_in(backward, workspace) if move != "redo" else ()))
    commands = {call.command for call in calls if call.command}
    # The commits may have been pushed if the plan says so, or if it could not look.
    is_safe = not (
        git_plan and any(git_plan.dropped or c.path == ".git" for c in git_plan.conflicts)
    )
    return Rollback(
        move=move,
        to=to,
        scope=scope,
        changes=files.changes,
        backup=files.backup,
        mtimes=files.mtimes,
        observed=tuple(change.path for change in files.changes if change.path in observed),
        conflicts=conflicts,
        kept=files.kept,
        unrestored=unrestored,
        uncovered=tuple(
            gap
            for gap in _uncovered(state, workspace, unrestored)
            if is_guessed or (gap.reason == "withheld" and any(call.may_write for call in calls))
        ),
        beyond=_beyond(state, calls) if move != "redo" else (),
        commits=() if with_git else agent_commits(backward),
        git=() if with_git or not is_safe else git_commands(head, backward, commands),
        git_plan=git_plan,
        with_git=with_git,
    )


def changed_by(way: Iterable[Applied], cause: ev.Cause) -> set[str]:
    return {c.path for a in way if a.checkpoint.cause == cause for c in a.checkpoint.changes}


def _is_unrecorded(call: ev.ToolStarted) -> bool:
    return call.may_write and not (call.confinement and call.confinement.recorded)


def with_advice(
    conflicts: Sequence[Conflict], backward: Sequence[Applied], state: State
) -> tuple[Conflict, ...]:
    """Say how to resolve each conflict that a background job may have caused."""
    advice = dict.fromkeys(
        changed_by(backward, "uncertain"),
        ". A background job may have done that: --uncertain undoes its changes too",
    )
    for applied in backward:
        if applied.checkpoint.job in [job.id for job in state.jobs]:
            stop = f". Job {applied.checkpoint.job} is still running: stop it first"
            advice |= dict.fromkeys(applied.checkpoint.paths, stop)
    return tuple(Conflict(c.path, c.reason + advice.get(c.path, "")) for c in conflicts)


def as_observed(applied: Applied) -> Applied:
    if applied.checkpoint.cause != "uncertain":
        return applied
    return replace(applied, checkpoint=replace(applied.checkpoint, cause="observed"))


def certain(way: Iterable[Applied]) -> list[Applied]:
    return [applied for applied in way if applied.checkpoint.cause != "uncertain"]


def paths_named(
    workspace: Path, typed: str, steps: Sequence[Step], verb: str = "keep"
) -> list[str]:
    """Return the paths that a name stands for, through links too. A misspelt name is an error."""
    if "\0" in typed or not typed:
        raise UsageError(f"cannot {verb} {typed[:200]!r}: it is not a path")
    place = workspace / typed
    spellings = place, Path(os.path.realpath(place.parent), place.name), os.path.realpath(place)
    paths = [encode_path(os.path.relpath(spelling, workspace)) for spelling in spellings]
    paths = [path for path in paths if path.partition("/")[0] != ".."]
    if not paths:
        raise UsageError(f"cannot {verb} {typed}: it is outside the session's folder, {workspace}")
    tops = tuple(f"{path}/" for path in paths)
    changed = (change.path for step in steps for change in step.event.changes)
    roots = {root for step in steps if step.event.backup for root in step.event.backup.paths}
    is_in_root = any(not roots.isdisjoint(folders_above(path)) for path in paths)
    is_changed = any(f"{path}/".startswith(tops) for path in (*changed, *roots))
    if not (os.path.lexists(place) or is_changed or is_in_root):
        raise UsageError(f"cannot {verb} {typed}: there is no such path. Nothing was written")
    return paths


def outputs_of_jobs(backward: Sequence[Applied]) -> set[str]:
    """Return the files that a command made and an unrecorded job went on changing, such as a log.

    They stay, like any uncertain change, and must not block the rest as conflicts.
    """
    made, outputs, existed = set(), set(), set()
    for applied in reversed(backward):
        for change in applied.checkpoint.changes:
            if applied.checkpoint.cause == "observed" and change.before is None:
                made.add(change.path)
            elif change.path not in made:
                existed.add(change.path)
            elif applied.checkpoint.cause == "uncertain":
                outputs.add(change.path)
    return outputs - existed


def _calls_since(state: State, seq: int) -> Iterator[ev.ToolStarted]:
    for snapshot in reversed(state.past):
        if snapshot.seq <= seq:
            break
        if running := snapshot.conversation.running:
            yield running.started


def _beyond(state: State, calls: Sequence[ev.ToolStarted]) -> tuple[str, ...]:
    access = state.authority.access
    all_could = access and (access.writable or access.allow_hosts)
    found = (
        call.command or call.tool
        for call in reversed(calls)
        if call.confinement
        and (
            call.confinement.network or call.confinement.writable or (all_could and call.may_write)
        )
    )
    return tuple(dict.fromkeys(found))


def unrestored_in(backward: Sequence[Applied], workspace: Path) -> tuple[Conflict, ...]:
    """Return what the agent changed without a record, or with one that has been withheld."""
    found = {}
    for checkpoint in (applied.checkpoint for applied in backward):
        for gap in checkpoint.uncovered:
            if gap.reason == "withheld" or (
                checkpoint.cause in _GUESSED
                and gap.reason not in NOT_THE_USERS
                and not is_cache(f"{workspace}/{decode_path(gap.path)}")
            ):
                found[gap.path] = f"not covered: {gap.reason}"
        if checkpoint.cause == "uncertain":
            found |= {change.path: UNCERTAIN for change in checkpoint.changes}
    for applied in backward:
        found |= {path: describe_loss(copy) for path, copy in applied.checkpoint.lost.items()}
    return tuple(Conflict(*entry) for entry in sorted(found.items()))


def _uncovered(state: State, workspace: Path, named: Iterable[Conflict]) -> tuple[Uncovered, ...]:
    """Return the other paths in which a change by an unrecorded command would go unnoticed."""
    gaps: dict[str, Uncovered] = {}
    for checkpoint in state.files.checkpoints:
        gaps |= {gap.path: gap for gap in checkpoint.uncovered}
        for covered in checkpoint.covered:
            gaps.pop(covered.path, None)
    for each in named:
        gaps.pop(each.path, None)
    return tuple(
        gap
        for path, gap in sorted(gaps.items())
        if gap.reason not in NOT_THE_USERS and os.path.lexists(workspace / decode_path(path))
    )


def note_for_model(state: State, planned: Rollback) -> str:
    """Return a note that names the files which are not as the model's conversation says."""
    if planned.move == "redo":
        return ""
    if planned.reverted:
        return _naming(_revert_note(state, planned.reverted), planned.paths)
    if planned.scope == "files":
        opening = "The user put these files back to how they were at another point"
        git = "The user put git's branches, index and stash back to how they were at another point."
        notes = _naming(opening, planned.paths), git if planned.with_git else ""
        return "\n".join(filter(None, notes))
    paths = [*planned.kept, *(left.path for left in planned.unrestored)]
    if planned.scope == "conversation":
        ways = way_between(state.files.applied, snapshot_at(state, planned.to).applied)
        paths = [path for way in ways for each in certain(way) for path in each.checkpoint.paths]
    # The remaining conversation may have an undelivered note from an earlier rollback.
    earlier = state.redo.last.note.split("\n") if state.redo else []
    return "\n".join(filter(None, dict.fromkeys([*earlier, files_differ(paths)])))


def _revert_note(state: State, reverted: Reverted) -> str:
    what = reverted.label if reverted.checkpoints else "some of your changes, after reviewing them"
    wanted = set(reverted.checkpoints)
    selected = [each for each in state.files.applied if each.checkpoint.seq in wanted]
    # The model knows no turns or events by their numbers.
    if len({id(each.call) for each in selected}) == 1 and (command := selected[0].call.command):
        what += f", which ran {command[:200]!r}"
    if len(prompts := {each.prompts.last.text for each in selected if each.prompts}) == 1:
        what += f", in answer to {prompts.pop()[:200]!r}"
    return (
        f"The user reverted {what}. All other work stays. Do not make those changes again unless "
        "you are asked to. This changed some files"
    )


def files_differ(paths: Iterable[str]) -> str:
    return _naming("These files may not be as this conversation last left them", paths)


def _naming(opening: str, paths: Iterable[str]) -> str:
    listed = some_paths(paths)
    return listed and f"{opening}. Read them again before you rely on them: {listed}"
