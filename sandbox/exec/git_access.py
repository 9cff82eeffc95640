"""Decides how to protect git's history from one command: by the backend, or by a backup."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct

from refold.sandbox.exec.backends.registry import UNCONFINED
from refold.sandbox.exec.policy import innermost
from refold.sandbox.git.repository import CONFIG_ENTRIES, Repository


class GitAccess(Struct, frozen=True):
    backend: str
    plain: bool  # The command makes plain git calls.
    summary: Literal["read-only", "writable", "restored", "none"]
    writable: tuple[Path, ...] = ()
    read_only: tuple[Path, ...] = ()
    kept: tuple[Path, ...] = ()  # Copied before the command, and repaired after it.
    shared: bool = False  # It runs in the background, so the user is likely to use git meanwhile.
    configures: bool = False  # Its calls may change the config. Only harmless changes are kept.
    folders: tuple[Path, ...] = ()  # The git folders that belong to the workspace.
    tops: tuple[Path, ...] = ()  # The top folder of each working tree.


def git_access(
    backend: str,
    workspace: Path,
    writable: Sequence[Path],
    repositories: Sequence[Repository],
    *,
    plain: bool,
    configures: bool,
) -> GitAccess:
    if not repositories:
        return GitAccess(backend, plain, "none")
    if backend == UNCONFINED:
        return GitAccess(backend, plain, "writable")
    trusted = {
        each.git_dir: common
        for each in repositories
        if (common := each.trusted_common_dir(workspace))
    }
    folders = _outermost(trusted.values())
    tops = tuple(each.dot_git.parent for each in repositories)
    access = partial(GitAccess, backend, plain, configures=configures, folders=folders, tops=tops)
    # Such calls move and remove the submodules and worktrees inside the workspace.
    movable = {
        each.git_dir for each in repositories if configures and workspace in Path(each.top).parents
    }
    pointers = tuple(
        each.dot_git
        for each in repositories
        if each.dot_git != each.git_dir and each.git_dir not in movable
    )
    # Plain calls are backed by a copy too, since other programs may run beside them or as hooks.
    if backend == "landlock":
        inside = tuple(path for path in (*folders, *pointers) if innermost(path, writable))
        if plain:
            return access("writable", folders, kept=_outermost(folders + inside))
        return access("restored" if inside else "read-only", kept=inside)

    pointers = tuple(path for path in pointers if not path.is_symlink())
    if not plain:
        return access("read-only", read_only=folders + pointers)
    gitdirs = {*trusted.values(), *trusted.keys() - movable}
    # Plain calls write no packs, and packs are nearly all that would have to be copied.
    names = [
        name for name in (*CONFIG_ENTRIES, "objects/pack") if name != "config" or not configures
    ]
    fixed = [gitdir / name for gitdir in sorted(gitdirs) for name in names]
    fixed = [path for path in fixed if os.path.exists(path) and path.resolve() == path]
    return access("writable", folders, (*fixed, *pointers), kept=folders)


def list_refs(workspace: Path, repositories: Sequence[Repository]) -> str:
    """Return a script that prints every ref. It uses git, which stores refs in several ways."""
    lines = ["exec 2>/dev/null"]
    for each in repositories:
        folder = (
            os.path.relpath(each.top, workspace) if workspace in Path(each.top).parents else "."
        )
        git = f"git -C {shlex.quote(folder)}"
        lines += [
            f"printf 'in %s\\n' {shlex.quote(folder)}",
            f"{git} show-ref --head",
            f"{git} stash list --format='%H %gd'",
        ]
    return "\n".join(lines)


def parse_refs(listing: str) -> dict[str, str]:
    """Map ref names to object ids. A nested repository's names start with `FOLDER:`."""
    refs, prefix = {}, ""
    for value, name in re.findall(r"^(in|[0-9a-f]{40,64}) (.+)$", listing, re.MULTILINE):
        if value == "in":
            prefix = "" if name == "." else f"{name}:"
        else:
            refs[prefix + name] = value
    return refs


def _outermost(paths: Iterable[Path]) -> tuple[Path, ...]:
    result: list[Path] = []
    for path in sorted(paths):
        if not result or not path.is_relative_to(result[-1]):
            result.append(path)
    return tuple(result)
