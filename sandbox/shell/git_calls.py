"""Work out what the git calls in a shell command do to a repository."""

import re
from collections.abc import Sequence

from refold.events.lazy_regex import lazy_regex
from refold.sandbox.shell.analysis import Part, read_script
from refold.sandbox.shell.parser import UNKNOWN

READS = frozenset(
    {"blame", "describe", "diff", "grep", "log", "ls-files", "merge-base", "rev-list", "rev-parse"}
    | {"shortlog", "show", "show-ref", "status"}
)
WRITES = frozenset(
    {"add", "am", "apply", "bisect", "branch", "checkout", "cherry-pick", "commit", "fetch"}
    | {"merge", "mv", "notes", "pull", "push", "rebase", "reset", "restore", "revert", "rm"}
    | {"stash", "switch", "tag", "update-index", "lfs", "submodule", "subtree", "worktree"}
    | {"checkout-index", "commit-tree", "merge-tree", "read-tree", "rerere", "stage", "write-tree"}
)
# These also record an upstream branch, a submodule or the like in git's config.
_CONFIGURING = frozenset(
    {"branch", "checkout", "config", "lfs", "mv", "pull", "push", "rm", "submodule", "switch"}
    | {"worktree"}
)
_SETS_HARMLESS_VALUE = lazy_regex(
    r"config (set )?(--local )?(user\.(name|email)|pull\.(rebase|ff)|push\.default) .+", re.DOTALL
)
# Programs that make everyday git calls of their own.
_GIT_TOOLS = lazy_regex(
    r"(^|[\s/])(pre[-_]commit|prek|lint-staged|lefthook|git-lfs|(npm|pnpm|yarn) version)(\s|$)"
)
_PRUNING = lazy_regex(
    r"(gc|prune|prune-packed|filter-branch|filter-repo|reflog (expire|delete)|stash clear)( .*)?"
    r"|repack .*-\w*d.*|branch (.* )?-[a-zA-Z]*D.*",
    re.DOTALL,
)
# These can also remove the last reference to a commit.
_FORCING = lazy_regex(
    rf"update-ref .*|branch (.* )?(-[a-zA-Z]*[MCf]|--forc).*|stash {UNKNOWN}.*", re.DOTALL
)
_OPTIONS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree")
_GIT_FOLDER = lazy_regex(r"(^|/)\.git(/|$)")


def git_call(part: Part) -> Sequence[str]:
    """Return git's subcommand and its arguments, or one empty word if there is none."""
    words, start = part.words, 1
    while start < len(words) and words[start].startswith("-"):
        start += 2 if words[start] in _OPTIONS_WITH_VALUES else 1
    return (words[start:] if part.program == "git" else ()) or ("",)


def prunes_git(part: Part) -> bool:
    words = git_call(part)
    return bool(_PRUNING.fullmatch(" ".join(words))) and not {"-n", "--dry-run"} & set(words)


def may_change_git(command: str) -> bool:
    """Return whether the command has a git call that does more than read."""
    parts = read_script(command).parts if "git" in command else ()
    return any(git_call(part)[0] not in ("", *READS) for part in parts)


def is_plain_git_write(command: str) -> bool:
    """Return whether the command changes a repository only through everyday git calls.

    It may run other programs too, as in `pytest && git commit`, since git's hooks could as well.
    """
    may_write = "git" in command and any(name in command for name in (*WRITES, "config"))
    if not may_write and not _GIT_TOOLS.search(command):
        return False
    return any(map(_writes, read_script(command).parts)) and not may_destroy_history(command)


def may_destroy_history(command: str) -> bool:
    """Return whether the command prunes, forces a ref, or gives a program a path inside .git."""
    return any(map(_is_destructive, read_script(command).parts))


def may_configure_git(command: str) -> bool:
    """Return whether one of the command's everyday git calls may have to change git's config."""
    calls = (git_call(part) for part in read_script(command).parts if _writes(part))
    return any(
        (call[0] in _CONFIGURING and "--" not in call)
        or any(word.startswith(("--recurse-submodules", "--set-upstream")) for word in call)
        or call[0] == "submodule"
        for call in calls
    )


def _writes(part: Part) -> bool:
    if part.program != "git":
        return bool(_GIT_TOOLS.search(" ".join(part.words))) and not part.is_redirection
    call = git_call(part)
    return call[0] in WRITES or bool(_SETS_HARMLESS_VALUE.fullmatch(" ".join(call)))


def _is_destructive(part: Part) -> bool:
    if part.program != "git":
        return any(map(_GIT_FOLDER.search, part.words))
    return prunes_git(part) or bool(_FORCING.fullmatch(" ".join(git_call(part))))
