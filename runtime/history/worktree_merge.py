"""Merge a worktree's files into its project, as one step that `undo` takes back."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import Command, RefoldError, SessionBusy, UsageError
from refold.events.files import FileChange, Uncovered, decode_path, encode_path, some_paths
from refold.events.log.journal import Journal, lock_log
from refold.events.log.reader import LogReader
from refold.events.state import State
from refold.events.store.home import Home, summarise
from refold.events.store.lock import FileLock
from refold.events.store.session_lookup import project_of
from refold.runtime.history import adoption, rollback, worktrees
from refold.runtime.history.file_plan import Step
from refold.runtime.history.ignored_files import ignored_among
from refold.runtime.history.merge_back import Work, map_to_project, merge_into
from refold.runtime.project.project import Project
from refold.sandbox.checkpoints.restore import Conflict, is_spared
from refold.sandbox.copies.lasting_copy import LastingCopy, MergeRecord, copy_at
from refold.sandbox.copies.path_mapper import PathMapper
from refold.sandbox.copies.workspace_copy import repository_top

_NOTE = (
    "The user merged the work of another session, which ran in a copy of the project: {!r}\n"
    "These files changed. Read them again before you rely on them: {}"
)


class Merge(Struct, frozen=True, kw_only=True):
    """A merge, planned or done. If there are conflicts, nothing is written."""

    session: str  # The worktree's session.
    worktree: str
    repository: str  # The top of the worktree's repository.
    project: str
    changes: tuple[FileChange, ...]
    conflicts: tuple[Conflict, ...]
    kept: tuple[str, ...]  # Paths that the project keeps as they are. They remain unmerged.
    left_out: tuple[Uncovered, ...]  # Paths that checkpoints do not cover.
    by_products: tuple[str, ...]  # Ignored files that no patch wrote, such as a coverage file.
    has_commits: bool  # Whether commits were made in the worktree. They stay there.
    logged_in: str = ""  # The session whose `undo` takes the merge back, once it is written.


def find(home: Home, name: str, here: Path) -> Path:
    """Return the log that `name` means. `last` is the project's latest session in a worktree."""
    if name != "last":
        return home.find(name, here)
    for summary in home.summaries(project := project_of(home, here)):
        if (
            summary.worktree_of
            and home.copy_record(Path(decode_path(summary.workspace or ""))).exists()
        ):
            return home.log_path(summary.session)
    raise UsageError(f"no session of {project} has a worktree", "`refold --worktree` starts one")


class Merger:
    """Plans and writes the merge of the worktree in which the session of `log` works."""

    def __init__(self, log: Path, home: Home) -> None:
        self._log, self._home = log, home
        self.state: State = LogReader(log).state()
        self._merged: tuple[FileChange, ...] = ()  # The planned changes, as the worktree has them.
        self.worktree = self._find_worktree()
        self.title = summary.title if (summary := summarise(log)) else ""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other merges of this worktree out, and refuse if its agent is in mid-turn."""
        lock = FileLock(self._home.folder / "locks" / f"merge-{self.worktree.session}")
        if not lock.try_acquire():
            raise RefoldError(f"the worktree of session {self._log.stem} is being merged already")
        try:
            self.worktree = self._find_worktree()
            if self.state.conversation.turn:
                try:
                    os.close(lock_log(self._log))  # If this works, the turn was cut off.
                except SessionBusy:
                    fix = "Wait for its turn to end, or interrupt it"
                    raise RefoldError(f"session {self._log.stem} is still working", fix) from None
            yield
        finally:
            lock.release()

    def plan(self, project: Project, keep: Collection[str] = (), *, force: bool = False) -> Merge:
        """Plan the merge. `keep` has paths to leave alone, and `force` overwrites conflicts."""
        worktree, blobs, state = self.worktree, self._home.blobs, self.state
        if project.workspace != worktree.project:
            raise UsageError(f"that is a worktree of {worktree.project}", "Merge it there")
        work = worktrees.unmerged_work(worktree, self._home)
        exact = (a.checkpoint for a in state.files.applied if a.checkpoint.cause == "exact")
        unpatched = {c.path for c in work.changes} - {c.path for p in exact for c in p.changes}
        ignored = ignored_among(unpatched, worktree.path, state, state.past.last.seq, blobs)
        named = {path for typed in keep for path in self._paths_named(typed, work)}
        wanted = tuple(c for c in work.changes if not is_spared(c.path, named))
        mapped = map_to_project(
            Work(wanted, frozenset(ignored)),
            PathMapper(worktree.project, worktree.path),
            worktree.linked,
            project.hidden_paths(worktree.hidden),
            blobs,
        )
        plan = merge_into(worktree.project, mapped, blobs, force=force)
        merged = {change.path for change in mapped.changes} - set(plan.kept)
        self._merged = tuple(change for change in wanted if change.path in merged)
        return Merge(
            session=self._log.stem,
            worktree=worktree.folder,
            repository=encode_path(repository_top(worktree.path)),
            project=worktree.source,
            changes=() if plan.conflicts else plan.changes,
            conflicts=plan.conflicts,
            kept=tuple(change.path for change in work.changes if change.path not in merged),
            left_out=work.left_out,
            by_products=tuple(sorted(ignored)),
            has_commits=bool(worktrees.new_commits(worktree)),
        )

    def carry_out(self, journal: Journal, planned: Merge) -> Merge:
        """Log and write the changes of the latest plan."""
        journal.begin()
        paths = some_paths(change.path for change in planned.changes)
        started = ev.AdoptionStarted(
            run=planned.session,
            model=self.state.model,
            at=journal.seq,
            prompt=self.title,
            changes=planned.changes,
            note=_NOTE.format(self.title, paths),
            worktree=planned.worktree,
        )
        # This is saved first, because recovery finishes a merge that was killed halfway.
        call_id = replace(started, seq=journal.seq + 1).as_call.call_id
        merges = (*self.worktree.merges, MergeRecord(journal.path.stem, call_id, self._merged))
        replace(self.worktree, merges=merges).save(self._home)
        adoption.write(journal, self.worktree.project, started)
        return replace(planned, logged_in=journal.path.stem)

    def _paths_named(self, typed: str, work: Work) -> list[str]:
        """Return what a name in the project or the worktree stands for, as in an undo."""
        steps = [Step(ev.Checkpoint(cause="exact", changes=work.changes), is_reversed=False)]
        in_project = typed.removeprefix(f"{self.worktree.path}/")
        return rollback.paths_named(self.worktree.project, in_project, steps)

    def _find_worktree(self) -> LastingCopy:
        name = self._log.stem
        copy = copy_at(self._home, Path(decode_path(self.state.workspace)))
        if not (copy and copy.manifest and self._home.keeps(self._log)):
            raise UsageError(f"session {name} has no worktree", "`refold --worktree` makes one")
        if not copy.exists:
            fix = Command("fork", f"{name} --into DIR"), " builds its files again"
            raise RefoldError(f"the worktree {copy.path} no longer exists", *fix)
        if not copy.project.is_dir():
            raise RefoldError(f"the project {copy.project} is gone. The work is in {copy.path}")
        return copy


def remove_merged(merged: Merge, home: Home) -> str:
    """Remove the worktree of a merge. Only its ignored files may be unmerged.

    If it has new commits, return the ref that keeps them in the project's repository.
    """
    if not (worktree := copy_at(home, Path(decode_path(merged.worktree)))):
        return ""
    ignored = (entry.path for entry in merged.left_out if entry.reason == "ignored")
    expendable = {*merged.by_products, *ignored}
    with worktrees.unused(worktree, home):
        try:
            if reason := worktrees.why_kept(worktree, home, expendable=expendable, keeps_head=True):
                raise RefoldError(reason)
            ref = worktrees.keep_commits(worktree, os.environ)
        except RefoldError as error:
            raise RefoldError(f"the worktree was not removed, because {error}") from error
        worktree.remove(home)
    return ref
