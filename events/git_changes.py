"""How the log describes changes to a git repository."""

from typing import Literal

from refold.events.files import shown_path
from refold.events.values import Value

GitPart = Literal["ref", "index", "stash", "operation"]


class GitChange(Value, frozen=True):
    """One value of a repository, before and after. None means that it did not exist.

    Part        Name                              Value
    ref         HEAD, refs/heads/X, refs/tags/X   An object id, or "ref: " and a ref's name
    index       A path from the repository's top  "MODE ID FLAGS" for each stage, one a line
    stash       Empty                             The entries, one a line, the oldest first
    operation   A file such as MERGE_HEAD         Its content, while a merge or rebase is unfinished
    """

    part: GitPart
    name: str
    before: str | None = None
    after: str | None = None

    def reversed(self) -> "GitChange":
        return GitChange(self.part, self.name, self.after, self.before)


class GitChanges(Value, frozen=True):
    """What one call or one rollback did to the repository that contains the workspace."""

    changes: tuple[GitChange, ...]
    base: str | None = None  # The commit that was checked out before.
    # The tips of the branches that existed already. Other commits that it moved a ref to are new.
    known: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()  # For a rollback: the new commits that leave their branches.
    in_operation: bool = False  # A merge or rebase was in progress before.


def short_name(ref: str) -> str:
    """Return a ref's name as people write it, such as "main" or "origin/main"."""
    return shown_path(ref.split("/", 2)[-1])
