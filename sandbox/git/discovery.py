"""Finds the git data that belongs to a workspace, without running git."""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec import Struct

NESTED_DEPTH = 3
NESTED_FOLDERS = 500
NESTED_ENTRIES = 1000  # Looked at in each folder.
# What makes git run a program, or look for its settings elsewhere.
SETTINGS = ("config", "config.worktree", "commondir", "gitdir", "hooks")


class GitDirs(Struct, frozen=True):
    worktree: Path
    gitdir: Path
    common: Path  # Holds objects and refs. It differs from gitdir in a linked worktree.
    ours: bool  # False if a command could have made up the pointer that leads here.

    @property
    def pointer(self) -> Path | None:
        """The .git file, where .git is not the folder itself."""
        entry = self.worktree / ".git"
        return None if entry == self.gitdir else entry


def enclosing(workspace: Path) -> GitDirs | None:
    for folder in (workspace, *workspace.parents):
        if repository := at(folder, workspace):
            return repository
    return None


def at(worktree: Path, workspace: Path) -> GitDirs | None:
    """The repository whose top is this folder, if there is one."""
    entry = worktree / ".git"
    if not os.path.exists(entry) or (worktree != workspace and worktree.resolve() != worktree):
        return None
    if os.path.isdir(entry):
        gitdir: Path | None = entry.resolve() if entry.is_symlink() else entry
    else:
        gitdir = _follow(entry, "gitdir: ")
    if gitdir is None or not os.path.isfile(gitdir / "HEAD"):
        return None
    linked = (
        gitdir.parent.name == "worktrees"
        and _follow(gitdir / "gitdir") == entry
        and os.path.isfile(gitdir.parent.parent / "HEAD")
    )
    common = gitdir.parent.parent if linked else gitdir
    ours = (
        linked
        or workspace in gitdir.parents
        or not worktree.is_relative_to(workspace)
        or any(gitdir.is_relative_to(above / ".git" / "modules") for above in workspace.parents)
    )
    return GitDirs(worktree, gitdir, common, ours)


def nested_worktrees(workspace: Path) -> list[Path]:
    """A bounded search, so that a large project starts as fast as a small one."""
    folders = [(str(workspace), 0)]
    found = []
    for folder, depth in islice(folders, NESTED_FOLDERS):
        if depth and os.path.exists(f"{folder}/.git"):
            found.append(Path(folder))
        if depth < NESTED_DEPTH:
            with suppress(OSError), os.scandir(folder) as entries:
                folders += [
                    (entry.path, depth + 1)
                    for entry in islice(entries, NESTED_ENTRIES)
                    if entry.is_dir(follow_symlinks=False)
                    and not entry.name.startswith((".", "node_modules"))
                ]
    return found


def _follow(file: Path, prefix: str = "") -> Path | None:
    if not os.path.isfile(file):
        return None
    try:
        with file.open("rb") as stream:
            target = os.fsdecode(stream.readline(4096)).strip().removeprefix(prefix)
        return Path(os.path.realpath(file.parent / target))
    except (OSError, ValueError):
        return None
