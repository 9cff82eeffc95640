"""What a rollback of files must know about git. git_plan.py has what `--git` does."""

import re
import shlex
from collections.abc import Collection, Sequence
from itertools import pairwise

from refold.events.files import FileChange
from refold.events.state import Applied, State
from refold.events.values import GitHead
from refold.sandbox.checkpoints.restore import Conflict

_STAGES = re.compile(r"\bgit\b[^;&|\n]* (add|rm|mv|merge|cherry-pick|revert)( |$)", re.MULTILINE)


def conflicts_with_commits(
    state: State,
    head: GitHead,
    crossed: Sequence[Applied],
    steps: Sequence[FileChange],
    changes: Sequence[FileChange],
) -> tuple[Conflict, ...]:
    """Return the changes that would put old files on another branch, or over pulled commits."""
    if not crossed or not head.commit:
        return ()
    since = min(applied.checkpoint.seq for applied in crossed)
    moves = [(state.files.git, head)] + [
        (earlier.git, later.git)
        for earlier, later in pairwise(state.files.checkpoints)
        if later.seq > since and later.call_id is None and not later.git_changes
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


def git_commands(
    head: GitHead, backward: Sequence[Applied], commands: Collection[str]
) -> tuple[str, ...]:
    """Return the commands that take back the agent's latest commits, and none of the user's."""
    before = head
    for applied in _moves(backward):
        if applied.checkpoint.git != before:
            break
        before = applied.git_before
    if before == head:
        # The index would still hold what is undone, and the user's next commit would take it.
        is_current = backward and head == backward[0].checkpoint.git
        return ("git reset",) if is_current and any(map(_STAGES.search, commands)) else ()
    ref = shlex.quote(f"refs/heads/{before.branch}")
    switch = [f"git symbolic-ref HEAD {ref}"] if before.branch not in (None, head.branch) else []
    if before.commit:
        return (*switch, f"git reset {shlex.quote(before.commit)}")
    return ("git update-ref -d HEAD",) if before.branch and head.commit else ()


def agent_commits(backward: Sequence[Applied]) -> tuple[str, ...]:
    """Return the commits that the agent moved HEAD to, the latest first."""
    moved = (
        a.checkpoint.git.commit
        for a in _moves(backward)
        if a.checkpoint.git.commit != a.git_before.commit
    )
    return tuple(dict.fromkeys(filter(None, moved)))


def _moves(backward: Sequence[Applied]) -> list[Applied]:
    return [applied for applied in backward if applied.checkpoint.git != applied.git_before]
