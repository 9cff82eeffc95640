"""Work out what the git calls in a shell command do to a repository."""

import re
from collections.abc import Sequence

from refold.sandbox.shell.analysis import Part, read_script
from refold.sandbox.shell.parser import UNKNOWN

READS = frozenset(
    {"blame", "describe", "diff", "grep", "log", "ls-files", "merge-base", "rev-list", "rev-parse"}
    | {"shortlog", "show", "show-ref", "status"}
)
WRITES = frozenset(
    {"add", "am", "apply", "bisect", "branch", "checkout", "cherry-pick", "commit", "fetch"}
    | {"merge", "mv", "notes", "pull", "push", "rebase", "reset", "restore", "revert", "rm"}
    | {"stash", "switch", "tag", "update-index"}
)
_PRUNING = re.compile(
    r"(gc|prune|prune-packed|filter-branch|filter-repo|reflog (expire|delete)|stash clear)( .*)?"
    r"|repack .*-\w*d.*|branch (.* )?-[a-zA-Z]*D.*",
    re.DOTALL,
)
# These can also remove the last reference to a commit.
_FORCING = re.compile(
    rf"update-ref .*|branch (.* )?(-[a-zA-Z]*[MCf]|--forc).*|stash {UNKNOWN}.*", re.DOTALL
)
_OPTIONS_WITH_VALUES = ("-C", "-c", "--git-dir", "--work-tree")
_GIT_FOLDER = re.compile(r"(^|/)\.git(/|$)")


def git_call(part: Part) -> Sequence[str]:
    """Return git's subcommand and its arguments, or one empty word if there is none."""
    words, start = part.words, 1
    while start < len(words) and words[start].startswith("-"):
        start += 2 if words[start] in _OPTIONS_WITH_VALUES else 1
    return (words[start:] if part.program == "git" else ()) or ("",)


def prunes_git(part: Part) -> bool:
    words = git_call(part)
    return bool(_PRUNING.fullmatch(" ".join(words))) and not {"-n", "--dry-run"} & set(words)


def is_plain_git_write(command: str) -> bool:
    """Return whether the command changes a repository only through everyday git calls.

    It may run other programs too, as in `pytest && git commit`, since git's hooks could as well.
    """
    if "git" not in command or not any(name in command for name in WRITES):
        return False
    parts = read_script(command).parts
    return any(git_call(part)[0] in WRITES for part in parts) and not any(
        map(_is_destructive, parts)
    )


def _is_destructive(part: Part) -> bool:
    if part.program != "git":
        return any(map(_GIT_FOLDER.search, part.words))
    return prunes_git(part) or bool(_FORCING.fullmatch(" ".join(git_call(part))))
