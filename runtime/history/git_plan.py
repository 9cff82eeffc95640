"""Plans how to take back what the agent did to git: commits, branches, staging and the stash.

Each value is merged with what is there now, as files are. A branch moves only if it is where the
agent left it, and only if no other branch, tag or remote has the commits that it would lose.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import dropwhile, pairwise
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.events.git_changes import GitChange, GitChanges, GitPart, short_name
from refold.events.state import State
from refold.events.types import Checkpoint
from refold.events.values import GitHead
from refold.sandbox.checkpoints.restore import Conflict
from refold.sandbox.checkpoints.state_merge import runs_of
from refold.sandbox.git.commit_graph import CommitGraph
from refold.sandbox.git.state import GitState, is_unfinished, object_ids, to_bytes
from refold.sandbox.git.state_writer import StateWriter

_SYMBOLIC = "ref: "
_NEEDS_NO_OBJECT = ("160000 ", " 40002000")  # A submodule, and `git add --intent-to-add`.


class GitPlan(Struct, frozen=True, kw_only=True):
    """What `--git` does, or would do."""

    changes: tuple[GitChange, ...] = ()  # From what is there now.
    base: str | None = None  # The commit that is checked out now.
    head: GitHead = GitHead()  # Where HEAD ends.
    dropped: tuple[str, ...] = ()  # The agent's commits that leave their branches.
    kept: tuple[str, ...] = ()  # Paths that the user has staged again since. They stay staged.
    conflicts: tuple[Conflict, ...] = ()  # If there is any, git is not moved.


def plan_git(state: State, workspace: Path, to: int, *, is_redo: bool) -> GitPlan | None:
    """Plan to reverse all that the agent and rollbacks did to git after event `to`.

    Return None if that is nothing.
    """
    if is_redo:
        made, unknown = [each] if (each := state.redo.last.git_changes) else [], []
    else:
        later = [each for each in state.files.checkpoints if each.seq > max(to, state.own_since)]
        made = [each.git_changes for each in later if each.git_changes]
        unknown = list(_unrecorded_moves(state, to))
    if not (made or unknown):
        return None
    try:
        git, graph = _open(workspace)
    except RefoldError as error:
        return GitPlan(conflicts=(Conflict(".git", str(error)),))
    with closing(graph):
        steps = [change.reversed() for each in made[::-1] for change in each.changes[::-1]]
        planner = _Planner(git, graph, steps)
        planner.conflicts += unknown[:1]
        planner.check_switch(made, _committed_after_switch(state, to, git))
        planner.check_operation(is_expected=not made or made[0].in_operation)
        planner.follow_index(committed_since=made[0].base if made else planner.head.commit)
        planned = planner.finish(planner.new_commits(made))
    return planned if planned.changes or planned.conflicts else None


def as_logged(planned: GitPlan, workspace: Path) -> GitChanges:
    """Return a plan as a rollback logs it, so that it can be finished and later reversed."""
    git = GitState.of(workspace)
    moves_refs = any(change.part == "ref" for change in planned.changes)
    known = sorted(object_ids(git.refs())) if git and moves_refs else ()
    in_operation = bool(git and is_unfinished(git.operation()))
    return GitChanges(planned.changes, planned.base, tuple(known), planned.dropped, in_operation)


def write_git(workspace: Path, logged: GitChanges, reason: str) -> None:
    """Write a logged plan, or the rest of one. Raises RefoldError if it is no longer safe."""
    git, graph = _open(workspace)
    writer = StateWriter(git)
    with closing(graph), writer.locked(logged.changes):
        planner = _Planner(git, graph, logged.changes)
        restores_one = any(change.part == "operation" for change in logged.changes)
        planner.check_operation(is_expected=logged.in_operation or restores_one)
        planner.follow_index(committed_since=planner.head.commit)
        planned = planner.finish(set(logged.dropped))
        for conflict in planned.conflicts:
            raise RefoldError(f"git has changed meanwhile: {conflict.path}: {conflict.reason}")
        writer.write(planned.changes, f"refold: {reason}")


def _open(workspace: Path) -> tuple[GitState, CommitGraph]:
    if not (git := GitState.of(workspace)):
        raise RefoldError("there is no repository here that refold can write to")
    if git.repository.has_reftable:
        raise RefoldError("its refs are in a reftable, which refold cannot write")
    return git, CommitGraph(workspace)


def _unrecorded_moves(state: State, to: int) -> Iterator[Conflict]:
    """Yield the moves of HEAD during a call for which the log lacks the details."""
    own = [each for each in state.files.checkpoints if each.seq > state.own_since]
    recorded = {each.call_id for each in own if each.git_changes}
    for earlier, later in pairwise(state.files.checkpoints):
        is_unknown = later.call_id is not None and later.call_id not in recorded
        has_moved = later.git != earlier.git and (later.git.commit or earlier.git.commit)
        if later.seq > to and is_unknown and has_moved:
            reason = f"it moved at event {later.seq}, and there is no record that the agent did it"
            yield Conflict("HEAD", reason)


def _committed_after_switch(state: State, to: int, git: GitState) -> str | None:
    """Return a branch that the user has committed to since the first switch after event `to`."""
    now = Checkpoint(cause="outside", git=GitHead(*git.repository.head()))
    later = (each for each in state.files.checkpoints if each.seq > to)
    since = dropwhile(lambda each: not _changes_any(each.git_changes, "HEAD"), later)
    for earlier, each in pairwise((*since, now)):
        is_users = each.call_id is None and not each.git_changes
        if is_users and earlier.git.branch == each.git.branch and earlier.git != each.git:
            return each.git.branch
    return None


def _changes_any(made: GitChanges | None, *refs: str) -> bool:
    return bool(made and any(each.part == "ref" and each.name in refs for each in made.changes))


class _Planner:
    """Merges the steps with the repository as it is now."""

    def __init__(self, git: GitState, graph: CommitGraph, steps: Iterable[GitChange]) -> None:
        self._git, self._graph = git, graph
        self._steps: dict[GitPart, dict[str, list[tuple[str | None, str | None]]]] = {}
        for step in steps:
            self._steps.setdefault(step.part, {}).setdefault(step.name, []).append(
                (step.before, step.after)
            )
        self._changes: list[GitChange] = []
        self._kept: list[str] = []
        self.conflicts: list[Conflict] = []
        self._refs = git.refs()
        self._moved = {c.name: c for c in self._follow("ref", self._refs)}
        self._changes += self._moved.values()
        self._changes += self._follow("operation", git.operation())
        self._follow_stash()
        head = self._final("HEAD") or ""
        branch = head.removeprefix(_SYMBOLIC) if head.startswith(_SYMBOLIC) else None
        self._branch = branch
        self.head = GitHead(
            self._final(branch) if branch else head, branch and branch.removeprefix("refs/heads/")
        )

    def check_switch(self, made: Sequence[GitChanges], committed_to: str | None) -> None:
        """Refuse to switch back if either branch has moved, since the files would not fit."""
        if "HEAD" in self._moved and committed_to and not self.conflicts:
            self.conflicts.append(Conflict(committed_to, "you have committed to it since"))
        if "HEAD" in self._moved and self._branch and not self.conflicts:
            first = next(each for each in made if _changes_any(each, "HEAD", self._branch))
            if first.base != self.head.commit:
                self._refuse(self._branch, "it has moved since the agent switched away from it")

    def check_operation(self, *, is_expected: bool) -> None:
        """Refuse to move HEAD under a merge or rebase that the user has begun since."""
        restored = {each.name: each.after for each in self._changes if each.part == "operation"}
        has_moved = self.head != GitHead(*self._git.repository.head())
        if has_moved and not is_expected and is_unfinished({**self._git.operation(), **restored}):
            self._refuse("HEAD", "a merge or rebase is in progress. Finish or abort it first")

    def follow_index(self, committed_since: str | None) -> None:
        """Restore staged paths, except those that the user has since staged or committed."""
        if not (steps := self._steps.get("index")):
            return
        try:
            index = self._git.index()
            if "" in steps:
                raise ValueError("it was split, sparse or damaged when the agent changed it")
        except ValueError as error:
            self.conflicts.append(Conflict("the index", f"refold cannot restore it: {error}"))
            return
        changes = []
        for path, each in steps.items():
            name = to_bytes(path)
            now, runs = index.get(name), runs_of(each)
            if not runs or now == runs[-1][-1]:
                continue
            if self.head.commit != committed_since:
                committed = self._graph.entry(self.head.commit, name)
                is_clean = committed == (now and now.rpartition(" ")[0])
                if is_clean and committed != self._graph.entry(committed_since, name):
                    continue
            result, is_merged = _through(runs, now)
            if not is_merged:
                self._kept.append(path)
            if result != now:
                changes.append(GitChange("index", path, now, result))
                lines = (result or "").splitlines()
                needed = (e for e in lines if not any(mark in e for mark in _NEEDS_NO_OBJECT))
                self._need(f"the staged {path}", (entry.split()[1] for entry in needed))
        if changes and index.has_path_clash({to_bytes(c.name): c.after for c in changes}):
            reason = "you have since staged a file in place of a folder, or the reverse"
            self.conflicts.append(Conflict("the index", reason))
        self._changes += changes

    def new_commits(self, made: Iterable[GitChanges]) -> set[str]:
        """Return the commits that were made by these changes, and not only checked out."""
        found: set[str] = set()
        for each in made if self._moved else ():
            tips = [change.after for change in each.changes if change.part == "ref"]
            found.update(self._graph.between(tips, each.known))
        return found

    def finish(self, new_commits: set[str]) -> GitPlan:
        others = self._git.other_heads()
        staying = {name: value for name, value in self._refs.items() if name not in self._moved}
        dropped: dict[str, None] = {}
        for name, change in self._moved.items():
            if change.after and not change.after.startswith(_SYMBOLIC):
                self._need(short_name(name), [change.after])
            if name != "HEAD" and f"{_SYMBOLIC}{name}" in others.values():
                self._refuse(name, "it is checked out in another working tree")
            if name == "HEAD" and self._branch and change.after in others.values():
                self._refuse(self._branch, "it is now checked out in another working tree")
            # A deleted ref loses all of its history, of which only the new commits matter.
            keeps = self.head.commit if name == "HEAD" else change.after
            lost = self._graph.between(
                [change.before], [keeps] if keeps else self._older(new_commits)
            )
            own = [commit for commit in lost if commit in new_commits]
            dropped |= dict.fromkeys(own)
            if holder := self._holder(own, staying | others) or self._pushed_as(change, lost):
                self._refuse(name, holder)
        return GitPlan(
            changes=tuple(self._changes),
            base=self._git.repository.head()[0],
            head=self.head,
            dropped=tuple(dropped),
            kept=tuple(sorted(self._kept)),
            conflicts=tuple(dict.fromkeys(self.conflicts)),
        )

    def _follow(self, part: GitPart, values: dict[str, str]) -> Iterator[GitChange]:
        for name, steps in self._steps.get(part, {}).items():
            result, is_merged = _through(runs_of(steps), now := values.get(name))
            if not is_merged and name == "HEAD":
                self._refuse(name, "you have switched to another branch or commit since")
            elif not is_merged and part == "ref":
                self._refuse(name, "you have committed to it, or moved it, since")
            elif not is_merged:
                self._refuse(name, "you have gone on with the merge or rebase since")
            elif result != now:
                yield GitChange(part, name, now, result)

    def _follow_stash(self) -> None:
        """Remove the entries that were added, and put those that were dropped back in place."""
        now = self._git.stash()
        entries = _by_id(now)
        for before, after in self._steps.get("stash", {}).get("", ()):
            old, new = _by_id(before), _by_id(after)
            lines = [line for key, line in entries.items() if key in new or key not in old]
            place = 0
            for key, line in new.items():
                present = list(_by_id("\n".join(lines)))
                if key in present:
                    place = present.index(key) + 1
                elif key not in old:
                    lines.insert(place, line)
                    place += 1
            entries = _by_id("\n".join(lines))
        if (result := "\n".join(entries.values()) or None) != now:
            self._need("the stash", entries.keys() - _by_id(now).keys())
            self._changes.append(GitChange("stash", "", now, result))

    def _older(self, commits: set[str]) -> set[str]:
        return {p for commit in commits for p in self._graph.time_and_parents(commit)[1]} - commits

    def _holder(self, commits: Sequence[str], tips: dict[str, str]) -> str | None:
        """Say which of the tips has one of the commits, if any does."""
        if not commits or not self._reached(commits, tips.values()):
            return None
        for name in sorted(tips, key=lambda name: not name.startswith("refs/remotes/")):
            for commit in self._reached(commits, [tips[name]]):
                if name.startswith("refs/remotes/"):
                    return f"commit {commit[:10]} has been pushed to {short_name(name)}"
                user = short_name(name) if name.startswith("refs/") else "a detached HEAD"
                return f"{user} is built on commit {commit[:10]}"
        return None

    def _pushed_as(self, change: GitChange, lost: Sequence[str]) -> str | None:
        """Find a push of this very branch, which also protects commits that it only merged."""
        if not (change.after and change.name.startswith("refs/heads/")):
            return None
        branch = change.name.removeprefix("refs/heads/")
        pushed = {
            name: value
            for name, value in self._refs.items()
            if name.startswith("refs/remotes/")
            and name.split("/", 3)[3:] == [branch]
            and self._git.was_last_pushed(name)
        }
        return self._holder(lost, pushed)

    def _reached(self, commits: Sequence[str], tips: Iterable[str]) -> list[str]:
        beyond = set(self._graph.between(commits, [*tips, *self._older(set(commits))]))
        return [commit for commit in commits if commit not in beyond]

    def _need(self, what: str, objects: Iterable[str]) -> None:
        for missing in (each for each in objects if not self._graph.has(each)):
            self.conflicts.append(Conflict(what, f"git no longer has the object {missing[:10]}"))

    def _final(self, ref: str) -> str | None:
        return self._moved[ref].after if ref in self._moved else self._refs.get(ref)

    def _refuse(self, ref: str, reason: str) -> None:
        self.conflicts.append(Conflict(short_name(ref), reason))


def _through(runs: Sequence[list[str | None]], value: str | None) -> tuple[str | None, bool]:
    """Take a value through its runs as far as it goes, and say whether that was to the end."""
    for run in runs:
        if value not in run:
            return value, value == runs[-1][-1]
        value = run[-1]
    return value, True


def _by_id(stash: str | None) -> dict[str, str]:
    return {line.partition(" ")[0]: line for line in (stash or "").split("\n") if line}
