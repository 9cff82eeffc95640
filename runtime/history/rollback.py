"""Moving a session, its files or both to another point: plan first, then write all or nothing."""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import Command, RefoldError, StorageError, UsageError
from refold.events.files import (
    FileChange,
    Uncovered,
    decode_path,
    encode_path,
    fate_of,
    shown_path,
    some_paths,
)
from refold.events.log.journal import Journal
from refold.events.state import Applied, State, snapshot_at
from refold.events.store.blobs import BlobStore
from refold.events.store.manifest import read_inventory
from refold.events.values import GitHead
from refold.events.views.timeline import known_files, point_before, point_named, way_between
from refold.runtime.concurrency import run_in_thread
from refold.sandbox.checkpoints.restore import (
    Conflict,
    is_in_effect,
    plan_restore,
    settle_and_merge,
)
from refold.sandbox.files.transaction import write_changes
from refold.sandbox.git.repository import head_of

UNCERTAIN = "who changed it is uncertain"
_NOT_THE_USERS = ("git's own", "refold's own")
_STAGES = re.compile(r"\bgit\b[^;&|\n]* (add|rm|mv|merge|cherry-pick|revert)( |$)", re.MULTILINE)


class Rollback(Struct, frozen=True, kw_only=True):
    """What a move does, or would do."""

    move: ev.Move
    to: int
    scope: ev.Scope
    changes: tuple[FileChange, ...]
    # Changed during a command: a save by the user then looks the same.
    observed: tuple[str, ...] = ()
    conflicts: tuple[Conflict, ...] = ()  # If there is any, nothing is written.
    kept: tuple[str, ...] = ()  # Spared on request, or a folder that holds something else.
    unrestored: tuple[Conflict, ...] = ()  # Changed by the agent, or perhaps so, and left.
    uncovered: tuple[Uncovered, ...] = ()  # What commands did in these was never recorded.
    beyond: tuple[str, ...] = ()  # Calls that could reach other folders or the network.
    git: tuple[str, ...] = ()  # Commands that take back what the agent did to the repository.


def move_named(to: str) -> ev.Move:
    return "undo" if to == "undo" else "redo" if to == "redo" else "rollback"


def point_of(to: str, journal: Journal) -> int:
    """Where a point's name, an undo or a redo leads."""
    move, state = move_named(to), journal.state
    if move == "rollback":
        return point_named(to, state, journal.seq)
    if move == "undo" and state.conversation.undo_points:
        return point_before(state.conversation.undo_points.last, state)
    if move == "redo" and state.redo:
        return state.redo.last.seq - 1
    raise RefoldError(f"there is nothing to {move}")


def check_folder(journal: Journal, workspace: Path) -> None:
    """A session whose folder is gone follows the user, who may be in quite another project."""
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
    """Whoever asks again for a move that was cut off wants it finished, not a second one."""
    started = journal.state.rollback
    if started is None or (started.move, started.scope) != (move_named(to), scope):
        return False
    return started.to == point_of(to, journal)


def as_finished(started: ev.RollbackStarted, workspace: Path, blobs: BlobStore) -> Rollback:
    """What became of a move that an earlier process planned."""
    left = {c.path for c in started.changes if not is_in_effect(workspace, c, blobs)}
    return Rollback(
        move=started.move,
        to=started.to,
        scope=started.scope,
        changes=tuple(change for change in started.changes if change.path not in left),
        unrestored=tuple(Conflict(path, "it has changed since") for path in sorted(left)),
    )


def plan(
    journal: Journal,
    workspace: Path,
    move: ev.Move,
    to: int,
    scope: ev.Scope,
    keep: Collection[str],
    *,
    force: bool,
    uncertain: bool,
    dry_run: bool,
) -> Rollback:
    state = journal.state
    target = state.files.applied if scope == "conversation" else snapshot_at(state, to).applied
    backward, forward = way_between(state.files.applied, target)
    if uncertain:
        backward, forward = list(map(_as_observed, backward)), list(map(_as_observed, forward))
    crossed = backward + forward
    if move == "redo":
        # Exactly what was written, so that what a forced rollback overwrote comes back too.
        steps = [change.reversed() for change in state.redo.last.changes]
    else:
        steps = [change.reversed() for change in _certain(backward)] + _certain(forward)
    spared = [path for typed in keep for path in _spared(workspace, typed, steps)]
    if not force and move != "redo":
        outputs = _outputs_of_jobs(backward)
        steps = [step for step in steps if step.path not in outputs]
    restore = plan_restore(
        workspace, steps, journal.blobs, keep=spared, force=force, dry_run=dry_run
    )
    conflicts, head = restore.conflicts, GitHead(*head_of(workspace))
    if not force and not conflicts:
        conflicts = _over_new_commits(state, head, crossed, steps, restore.changes)
    observed = {c.path for a in backward if a.checkpoint.cause == "observed" for c in _all(a)}
    calls = [] if scope == "conversation" else list(_calls_since(state, to))
    commands = {call.command for call in calls if call.command}
    ran_commands = commands or any(applied.checkpoint.cause != "exact" for applied in crossed)
    # The index would still hold what is undone, and the user's next commit would take it.
    staged = backward and head == backward[0].checkpoint.git and any(map(_STAGES.search, commands))
    return Rollback(
        move=move,
        to=to,
        scope=scope,
        changes=restore.changes,
        observed=tuple(change.path for change in restore.changes if change.path in observed),
        conflicts=conflicts,
        kept=restore.kept,
        unrestored=_unrestored(backward) if move != "redo" else (),
        uncovered=_uncovered(state, workspace, backward) if ran_commands else (),
        beyond=_beyond(state, calls) if move != "redo" else (),
        git=_git_commands(head, backward) or (("git reset",) if staged else ()),
    )


async def carry_out(journal: Journal, workspace: Path, planned: Rollback) -> None:
    started = journal.append(
        ev.RollbackStarted(
            move=planned.move,
            to=planned.to,
            scope=planned.scope,
            changes=planned.changes,
            note=_note(journal.state, planned),
        )
    )
    journal.sync()
    try:
        await run_in_thread(
            lambda: write_changes(workspace, started.changes, journal.blobs, through_links=False)
        )
    except StorageError:
        raise
    except RefoldError as error:
        journal.append(ev.RollbackFailed(message=str(error)))
        raise
    _done(journal, started, ())


def finish(journal: Journal, workspace: Path, started: ev.RollbackStarted) -> None:
    """After a kill: write what is still as the plan found it."""
    unwritten = settle_and_merge(workspace, started.changes, journal.blobs, through_links=False)
    _done(journal, started, unwritten)


def _done(journal: Journal, started: ev.RollbackStarted, unwritten: tuple[str, ...]) -> None:
    journal.append(
        ev.RolledBack(move=started.move, to=started.to, scope=started.scope, unwritten=unwritten)
    )
    journal.sync()


def _all(applied: Applied) -> tuple[FileChange, ...]:
    return applied.checkpoint.changes


def _as_observed(applied: Applied) -> Applied:
    if applied.checkpoint.cause != "uncertain":
        return applied
    return replace(applied, checkpoint=replace(applied.checkpoint, cause="observed"))


def _certain(way: Iterable[Applied]) -> list[FileChange]:
    return [c for applied in way if applied.checkpoint.cause != "uncertain" for c in _all(applied)]


def _spared(workspace: Path, typed: str, steps: Sequence[FileChange]) -> list[str]:
    """The paths that a name stands for, through links too. A typo must not cost the real file."""
    place = workspace / typed
    spellings = place, Path(os.path.realpath(place.parent), place.name), os.path.realpath(place)
    paths = [encode_path(os.path.relpath(spelling, workspace)) for spelling in spellings]
    paths = [path for path in paths if path.partition("/")[0] != ".."]
    if not paths:
        raise UsageError(f"cannot keep {typed}: it is outside the session's folder, {workspace}")
    tops = tuple(f"{path}/" for path in paths)
    if not (os.path.lexists(place) or any(f"{step.path}/".startswith(tops) for step in steps)):
        raise UsageError(f"cannot keep {typed}: there is no such path. Nothing was written")
    return paths


def _outputs_of_jobs(backward: Sequence[Applied]) -> set[str]:
    """Files that a command made and that went on changing beside a job, as a server's log does.

    They stay, like any uncertain change, and must not hold up the rest as conflicts.
    """
    made, outputs, existed = set(), set(), set()
    for applied in reversed(backward):
        for change in _all(applied):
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
        if call.confinement and (call.confinement.network or (all_could and call.may_write))
    )
    return tuple(dict.fromkeys(found))


def _over_new_commits(
    state: State,
    head: GitHead,
    crossed: Sequence[Applied],
    steps: Sequence[FileChange],
    changes: Sequence[FileChange],
) -> tuple[Conflict, ...]:
    """Refuse to lay old files over another branch, or over what a pull brought."""
    if not crossed or not head.commit:
        return ()
    since = min(applied.checkpoint.seq for applied in crossed)
    moves = [(state.files.git, head)] + [
        (earlier.git, later.git)
        for earlier, later in pairwise(state.files.checkpoints)
        if later.seq > since and later.call_id is None
    ]
    by_user = [(old, new) for old, new in moves if old.commit and old.commit != new.commit]
    elsewhere = [a.checkpoint.git for a in crossed if a.checkpoint.git.commit != head.commit]
    if not by_user or not elsewhere:
        return ()
    then = elsewhere[0]
    other_branch = then.branch != head.branch and any(a.branch != b.branch for a, b in by_user)
    # Where a file is just as the agent left it, the new commits hold the agent's own work.
    as_left = {(step.path, step.before) for step in steps}
    reason = f"git has since moved from {_spelled(then)} to {_spelled(head)}"
    return tuple(
        Conflict(change.path, reason)
        for change in changes
        if other_branch or (change.path, change.before) not in as_left
    )


def _spelled(git: GitHead) -> str:
    return f"{git.branch or 'HEAD'} at {(git.commit or 'no commit')[:10]}"


def _unrestored(backward: Sequence[Applied]) -> tuple[Conflict, ...]:
    found = {}
    for applied in backward:
        for gap in applied.checkpoint.uncovered:
            if gap.reason not in ("ignored", *_NOT_THE_USERS):
                found[gap.path] = f"not covered: {gap.reason}"
        if applied.checkpoint.cause == "uncertain":
            found |= {change.path: UNCERTAIN for change in _all(applied)}
    for applied in backward:
        found |= {path: fate_of(copy) for path, copy in applied.checkpoint.lost.items()}
    return tuple(Conflict(*entry) for entry in sorted(found.items()))


def _uncovered(state: State, workspace: Path, backward: Sequence[Applied]) -> tuple[Uncovered, ...]:
    gaps: dict[str, Uncovered] = {}
    for checkpoint in state.files.checkpoints:
        gaps |= {gap.path: gap for gap in checkpoint.uncovered}
        for covered in checkpoint.covered:
            gaps.pop(covered.path, None)
    lost = {path for applied in backward for path in applied.checkpoint.lost}  # Named already.
    touched = {gap.path for applied in backward for gap in applied.checkpoint.uncovered}
    return tuple(
        gap
        for path, gap in sorted(gaps.items())
        if gap.reason not in _NOT_THE_USERS
        and path not in lost
        and (
            gap.reason == "ignored"
            if path in touched
            else os.path.lexists(workspace / decode_path(path))
        )
    )


def _git_commands(head: GitHead, backward: Sequence[Applied]) -> tuple[str, ...]:
    """Commits stay, since they may have been shared. These commands would drop them."""
    moves = [applied for applied in backward if applied.checkpoint.git != applied.git_before]
    if not moves or moves[0].checkpoint.git != head:
        return ()
    before = moves[-1].git_before
    ref = shlex.quote(f"refs/heads/{before.branch}")
    switch = [f"git symbolic-ref HEAD {ref}"] if before.branch not in (None, head.branch) else []
    if before.commit:
        return (*switch, f"git reset {shlex.quote(before.commit)}")
    return ("git update-ref -d HEAD",) if before.branch and head.commit else ()


def _note(state: State, planned: Rollback) -> str:
    """Tell the model wherever the files are not as its conversation says."""
    if planned.move == "redo":
        return ""
    if planned.scope == "files":
        paths = [change.path for change in planned.changes]
        return _naming("The user put these files back to how they were at another point", paths)
    paths = [*planned.kept, *(left.path for left in planned.unrestored)]
    if planned.scope == "conversation":
        ways = way_between(state.files.applied, snapshot_at(state, planned.to).applied)
        paths = [change.path for way in ways for change in _certain(way)]
    # The conversation that is left may hold the note of an earlier move, still untold.
    earlier = state.redo.last.note.split("\n") if state.redo else []
    return "\n".join(filter(None, dict.fromkeys([*earlier, files_differ(paths)])))


def files_differ(paths: Iterable[str]) -> str:
    return _naming("These files may not be as this conversation last left them", paths)


def _naming(opening: str, paths: Iterable[str]) -> str:
    listed = some_paths(paths)
    return listed and f"{opening}. Read them again before you rely on them: {listed}"
