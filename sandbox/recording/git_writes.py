"""Finds what commands do to the workspace's repository, so that a rollback can take it back.

git replaces a ref or the index by renaming a lock file. So when a recorded command is paused at
that rename, both the old and the new value can be read, and nothing that the user does meanwhile is
taken for the command's. An unrecorded command is judged by comparing the state before and after.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from refold.events.files import decode_path, encode_path
from refold.events.git_changes import GitChange, GitChanges
from refold.sandbox.files.safe_read import read_file
from refold.sandbox.git.repository import parse_packed_refs
from refold.sandbox.git.state import (
    OPERATION_FILE,
    RESTORED_REF,
    GitState,
    changes_between,
    is_unfinished,
    object_ids,
    read_text,
    ref_value,
)
from refold.sandbox.recording.writes import GitLock, GitWrite

# A quick test of a path's end, which spares nearly all other writes from reading the repository.
_REPLACED = re.compile(r"/(HEAD|index|packed-refs|refs/stash|refs/(heads|tags)/.+(?<!\.lock))$")
_OPERATION = re.compile(rf"/({OPERATION_FILE.pattern})$")


def may_be_git_state(kind: str, path: str) -> bool:
    """Say whether a paused call of this kind, on this absolute path, needs `git_write`."""
    return bool(
        (kind in ("rename", "unlink") and _REPLACED.search(path)) or _OPERATION.search(path)
    )


def git_lock(kind: str, path: str) -> GitLock | None:
    """Return the entry for a paused call that creates, renames or deletes a lock file of git."""
    if not (path.endswith(".lock") and ".git/" in path):
        return None
    try:
        status = os.lstat(path)
    except OSError:
        return GitLock(os.fsencode(path), None) if kind == "open" else None
    return GitLock(os.fsencode(path), status.st_ctime_ns) if kind in ("rename", "unlink") else None


def git_write(
    workspace: Path, owner: int, paths: Sequence[str], earlier: Sequence[GitWrite]
) -> GitWrite | None:
    """Return what a paused call is about to change. `paths` has two entries for a rename."""
    if not (state := GitState.of(workspace)):
        return None
    repository, path = state.repository, paths[-1]
    own, common = (
        encode_path(path.removeprefix(f"{folder}/"))
        for folder in (repository.git_dir, repository.common_dir)
    )
    if OPERATION_FILE.fullmatch(own):
        # These are written in place, so their new content is read at the next checkpoint.
        if any(write.operation is not None for write in earlier):
            return None
        files = state.operation()
        return GitWrite(owner, [], repository.head()[0], is_unfinished(files), operation=files)
    source = paths[0] if len(paths) == 2 else None
    changes: list[GitChange] = []
    if own == "index":
        after = read_file(source, os.O_NOFOLLOW) if source else b""
        changes = state.index_changes(state.index_bytes(), after)
    elif own == "HEAD" or (common.startswith("refs/") and RESTORED_REF.fullmatch(common)):
        name = own if own == "HEAD" else common
        value = ref_value(read_text(source)) if source else state.packed_ref(name)
        changes = [GitChange("ref", name, state.ref(name), value)]
    elif common == "packed-refs" and source:
        changes = _packed_changes(state, source)
    elif common == "logs/refs/stash":
        changes = [GitChange("stash", "", state.stash(), state.stash(source) if source else None)]
    elif common == "refs/stash" and source:
        changes = _pushed_stash(state, ref_value(read_text(source)))
    if not (changes := [change for change in changes if change.before != change.after]):
        return None
    tips: set[str] = set()
    if any(change.part == "ref" for change in changes):
        tips = object_ids(state.refs()).difference(*(w.tips for w in earlier if w.owner == owner))
    return GitWrite(
        owner, changes, repository.head()[0], is_unfinished(state.operation()), sorted(tips)
    )


def _packed_changes(state: GitState, source: str) -> list[GitChange]:
    """Return the changes to the refs that have no file of their own, such as a deletion."""
    old, new = (
        {encode_path(name): value.decode() for name, value in refs.items()}
        for refs in (state.repository.packed_refs(), parse_packed_refs(read_file(source)))
    )
    return [
        change
        for change in changes_between("ref", old, new)
        if RESTORED_REF.fullmatch(change.name)
        and not os.path.lexists(state.repository.ref_path(decode_path(change.name)))
    ]


def _pushed_stash(state: GitState, new: str | None) -> list[GitChange]:
    """git appends a new entry to the reflog just before it moves the ref."""
    earlier, _, last = (entries := state.stash() or "").rpartition("\n")
    top_before = earlier.rpartition("\n")[2].partition(" ")[0] or None
    is_push = last.partition(" ")[0] == new and top_before == state.ref("refs/stash")
    return [GitChange("stash", "", earlier or None, entries)] if is_push else []


class GitSnapshot:
    """The repository just before an unrecorded command."""

    def __init__(self, workspace: Path) -> None:
        self._workspace, state = workspace, GitState.of(workspace)
        self._base = state.repository.head()[0] if state else None
        self._refs = state.refs() if state else {}
        self._stash = state.stash() if state else None
        self._index = state.index_bytes() if state else b""
        self._operation = state.operation() if state else {}

    def since(self, owner: int) -> GitWrite | None:
        if not (state := GitState.of(self._workspace)):
            return None
        refs = state.refs()
        moved = changes_between("ref", self._refs, refs)
        changes = [change for change in moved if RESTORED_REF.fullmatch(change.name)]
        changes += state.index_changes(self._index, state.index_bytes())
        changes += changes_between("stash", {"": self._stash}, {"": state.stash()})
        changes += changes_between("operation", self._operation, state.operation())
        remote = (c.name for c in moved if c.after and c.name.startswith("refs/remotes/"))
        fetched = {name: refs[name] for name in remote if not state.was_last_pushed(name)}
        tips = sorted(object_ids(self._refs) | object_ids(fetched))
        in_operation = is_unfinished(self._operation)
        return GitWrite(owner, changes, self._base, in_operation, tips) if changes else None


def combined(workspace: Path, writes: Sequence[GitWrite]) -> GitChanges | None:
    """Join one author's writes, and drop those that cancel out."""
    chains: dict[tuple[str, str], list[GitChange]] = {}
    known: set[str] = set()
    new: set[str | None] = set()  # The author's own commits, which later become tips.
    for write in writes:
        changes = write.changes
        if write.operation is not None and (state := GitState.of(workspace)):
            changes = changes_between("operation", write.operation, state.operation())
        known.update(tip for tip in write.tips if tip not in new)
        new.update(c.after for c in changes if c.part == "ref" and c.after not in known)
        for change in changes:
            chain, before = chains.setdefault((change.part, change.name), []), change.before
            if chain and chain[-1].after == before:
                before = chain.pop().before
            # A new repository keeps its HEAD, without which it would not be one.
            if before != change.after and (before or (change.part, change.name) != ("ref", "HEAD")):
                chain.append(GitChange(change.part, change.name, before, change.after))
    if not (joined := tuple(change for chain in chains.values() for change in chain)):
        return None
    targets = {change.after for change in joined if change.part == "ref"}
    is_all_known = all(not each or each in known or each.startswith("ref: ") for each in targets)
    tips = tuple(sorted(known & targets if is_all_known else known))
    return GitChanges(joined, writes[0].base, tips, in_operation=writes[0].in_operation)
