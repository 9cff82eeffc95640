"""The methods of `Session` that inspect or change its history.

They take the locks and checkpoints. The planning and writing are in `runtime/history/`, which is
imported on first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from anyio.lowlevel import checkpoint_if_cancelled

from refold.events import types as ev
from refold.events.errors import Command, UsageError
from refold.events.history import texts_of
from refold.events.log.journal import Journal
from refold.events.state import JobState, State
from refold.events.store.home import Home
from refold.runtime.concurrency import run_in_thread
from refold.runtime.project.project import Project
from refold.runtime.tools.tool import ToolContext

if TYPE_CHECKING:
    from refold.runtime.history.adoption import Adoption
    from refold.runtime.history.fork import Fork
    from refold.runtime.history.hunks import Hunk
    from refold.runtime.history.rollback import Rollback
    from refold.runtime.history.worktree_merge import Merge

MAX_NAME_CHARS = 200


class HistoryMethods(ABC):
    """The base class that gives `Session` its rollback, revert, merge, fork and similar methods."""

    journal: Journal
    home: Home
    workspace: Path
    project: Project
    context: ToolContext

    @property
    @abstractmethod
    def jobs(self) -> tuple[JobState, ...]: ...

    @property
    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def _exclusive(self) -> AbstractAsyncContextManager[None]: ...

    def rename(self, name: str) -> None:
        """Set the name that listings show in place of the first prompt."""
        name = " ".join(name.split())
        if not 0 < len(name) <= MAX_NAME_CHARS:
            raise UsageError(f"a name has 1 to {MAX_NAME_CHARS} characters")
        self.journal.append(ev.SessionNamed(name=name))

    async def rollback(
        self,
        to: str,
        *,
        scope: ev.Scope = "both",
        git: bool | None = None,
        keep: Collection[str] = (),
        force: bool = False,
        uncertain: bool = False,
        dry_run: bool = False,
        approve: "Callable[[Rollback], bool]" = lambda planned: True,
    ) -> "Rollback":
        """Go to a point: an event's number, "turn:N" or "start"; or "undo" or "redo".

        Nothing is written if the result names conflicts, or if `approve` refuses the plan.
        `uncertain` also moves the changes that may be a background job's, or the user's.
        `git` also takes back the agent's commits, branches, staging and stash. A redo moves git
        if the rollback did, unless `git` is false.
        """
        from refold.runtime.history import rollback

        journal, move, backups = self.journal, rollback.move_named(to), self.home.backups
        if git and scope == "conversation":
            raise UsageError(
                "git moves with the files, so it cannot move with only the conversation"
            )
        if not force and scope != "conversation":
            rollback.check_folder(journal, self.workspace)

        def plan() -> "Rollback":
            point = rollback.point_of(to, journal)
            planner = partial(rollback.plan, journal, self.workspace, backups, move, point, scope)
            return planner(keep, force=force, uncertain=uncertain, dry_run=dry_run, git=git)

        is_repeat = rollback.is_repeat(journal, to, scope)
        return await self._change_history(plan, approve, is_repeat=is_repeat, dry_run=dry_run)

    async def revert(
        self,
        *,
        turn: int | None = None,
        call: int | None = None,
        paths: Collection[str] = (),
        hunks: Collection[str] = (),
        keep: Collection[str] = (),
        force: bool = False,
        uncertain: bool = False,
        dry_run: bool = False,
        approve: "Callable[[Rollback], bool]" = lambda planned: True,
    ) -> "Rollback":
        """Reverse one turn or call, and keep all later work. `undo` takes this back.

        `paths`, and the ids of `hunks`, select part of it, or alone part of the whole branch.
        Nothing is written if the result names conflicts, or if `approve` refuses the plan.
        """
        from refold.runtime.history import revert, rollback

        journal = self.journal
        selection = revert.Selection.of(self.workspace, turn, call, paths, hunks)
        if not force:
            rollback.check_folder(journal, self.workspace)
        planner = partial(revert.plan, journal, self.workspace, self.home.backups, selection, keep)
        plan = partial(planner, force=force, uncertain=uncertain, dry_run=dry_run)
        is_repeat = revert.is_repeat(self.state, selection)
        return await self._change_history(plan, approve, is_repeat=is_repeat, dry_run=dry_run)

    async def hunks(
        self, *, turn: int | None = None, call: int | None = None, paths: Collection[str] = ()
    ) -> "list[Hunk]":
        """List the agent's changes that the files still hold, in parts that `revert` takes."""
        from refold.runtime.history import revert

        selection = revert.Selection.of(self.workspace, turn, call, paths)
        listing = partial(revert.review, self.state, self.workspace, self.journal.blobs, selection)
        return (await run_in_thread(listing)).hunks

    def show(self, path: Path | str, at: str | None = None) -> bytes:
        """Return a file's exact bytes at a point, or as they were last recorded."""
        from refold.runtime.history.file_at import file_at

        return file_at(self.state, self.journal.seq, at, path, self.home, self.workspace)

    async def adopt(self, run: str) -> "Adoption":
        """Bring in the work of a run that `compare` forked from this session. Undo takes it back.

        Nothing is written if the result names conflicts.
        """
        from refold.runtime.history import adoption

        offer = adoption.offer_of(self.home.find(run, self.workspace), self.home, self.journal.path)
        checkpoints = self.context.checkpoints
        async with self._exclusive(), checkpoints.locked():
            planned = adoption.plan(self.journal, self.workspace, offer)
            if planned.changes:
                await checkpoints.before(also=[change.path for change in planned.changes])
                checkpoints.close()
                adoption.carry_out(self.journal, self.workspace, offer, planned)
            return planned

    async def merge(
        self,
        session: str = "last",
        *,
        keep: Collection[str] = (),
        force: bool = False,
        dry_run: bool = False,
    ) -> "Merge":
        """Bring in the work of another session's worktree of this project. Undo takes it back.

        Nothing is written if the result names conflicts.
        """
        from refold.runtime.history import worktree_merge

        source = worktree_merge.find(self.home, session, self.workspace)
        merger, checkpoints = worktree_merge.Merger(source, self.home), self.context.checkpoints
        async with self._exclusive(), checkpoints.locked():
            with merger.locked():
                planned = await run_in_thread(partial(merger.plan, self.project, keep, force=force))
                if dry_run or not planned.changes:
                    return planned
                await checkpoints.before(also=[change.path for change in planned.changes])
                checkpoints.close()
                return merger.carry_out(self.journal, planned)

    def fork(self, at: str | None = None, *, into: Path | str | None = None) -> "Fork":
        """Copy the session up to a point. With `into`, its files are built in that new folder."""
        from refold.runtime.history.fork import fork

        folder, environment = None if into is None else Path(into), self.project.environment
        return fork(
            self.journal.path, self.home, self.workspace, at, folder, environment=environment
        )

    async def exclude(self, seq: int, *, restore: bool = False) -> None:
        """Take a prompt, reply, result or summary out of the context, or put it back."""
        async with self._exclusive():
            conversation = self.state.conversation
            if restore and seq not in conversation.excluded:
                raise UsageError(f"event {seq} is not excluded")
            if not restore and seq in conversation.excluded:
                raise UsageError(f"event {seq} is already excluded")
            if not restore and all(
                at != seq for i in conversation.history for at, _ in texts_of(i)
            ):
                raise UsageError(
                    f"event {seq} is not in the context",
                    "Name a user_message, model_replied, tool_finished or compacted event of "
                    "this branch. ",
                    Command("log"),
                    " lists them",
                )
            self.journal.append(ev.Excluded(target=seq, restored=restore))
            self.journal.sync()

    async def _change_history(
        self,
        plan: "Callable[[], Rollback]",
        approve: "Callable[[Rollback], bool]",
        *,
        is_repeat: bool,
        dry_run: bool,
    ) -> "Rollback":
        """Plan a rollback or a revert, and write it. One that was cut off is only finished."""
        from refold.runtime.history import rollback, rollback_write

        journal, backups, checkpoints = self.journal, self.home.backups, self.context.checkpoints
        cut_off = self.state.rollback if is_repeat else None
        with rollback_write.explaining_a_full_disk(journal, self.workspace, backups):
            async with self._exclusive(), checkpoints.locked(), checkpoints.jobs_paused():
                if cut_off and not dry_run:
                    return rollback.as_finished(cut_off, self.state, self.workspace, journal.blobs)
                if self.jobs if dry_run else self.state.jobs:  # So that their changes are listed.
                    await self.context.jobs.catch_up()
                planned = await run_in_thread(plan)
                await checkpoint_if_cancelled()  # The last moment at which nothing has changed.
                if not dry_run and planned.can_be_written and approve(planned):
                    # The user's edits and commits must not count as part of this step.
                    if planned.reverted or planned.with_git:
                        await checkpoints.before(also=[change.path for change in planned.changes])
                    checkpoints.close()
                    return await rollback_write.carry_out(journal, self.workspace, backups, planned)
                return planned
