"""What `--git` does to a repository, in words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from refold.cli.output import Line
from refold.cli.present import formatting
from refold.events.files import shown_path, some_paths
from refold.events.git_changes import GitChange, short_name

if TYPE_CHECKING:
    from refold.runtime.history.git_plan import GitPlan


def changes_of(planned: "GitPlan") -> Iterator[Line]:
    for text in _steps(planned):
        yield f"git: {text}", None
    if planned.kept:
        yield f"git: leave what you have since staged: {some_paths(planned.kept, 8)}", "yellow"


def summary_of(planned: "GitPlan") -> str:
    """Name the kinds of change, as in "2 commits, a branch switch and staging"."""
    parts = {change.part for change in planned.changes}
    refs = {change.name for change in planned.changes if change.part == "ref"}
    kinds = {
        formatting.counted(len(planned.dropped), "commit"): planned.dropped,
        "a branch switch": "HEAD" in refs,
        "branches and tags": refs - {"HEAD"} and not planned.dropped,
        "staging": "index" in parts,
        "the stash": "stash" in parts,
        "an unfinished merge": "operation" in parts,
    }
    *first, last = [kind for kind, applies in kinds.items() if applies]
    return f"{', '.join(first)} and {last}" if first else last


def _steps(planned: "GitPlan") -> Iterator[str]:
    for change in planned.changes:
        if change.part == "ref":
            yield _ref_step(change)
        elif change.part == "stash":
            old, new = (
                len(each.split("\n")) if each else 0 for each in (change.before, change.after)
            )
            yield f"restore the stash (entries: {old} now, {new} afterwards)"
    if planned.dropped:
        commits = ", ".join(commit[:10] for commit in planned.dropped[:10])
        yield f"take back {formatting.counted(len(planned.dropped), 'commit')}: {commits}"
    if staged := [change.name for change in planned.changes if change.part == "index"]:
        yield f"restore what was staged for {some_paths(staged, 8)}"
    if any(change.part == "operation" for change in planned.changes):
        yield "restore the state of a merge or rebase"


def _ref_step(change: GitChange) -> str:
    if change.name == "HEAD":
        return f"switch from {_value(change.before)} to {_value(change.after)}"
    what = (
        f"{'tag' if change.name.startswith('refs/tags/') else 'branch'} {short_name(change.name)}"
    )
    if not change.after:
        return f"delete {what}, which is at {_value(change.before)}"
    if not change.before:
        return f"restore {what}, at {_value(change.after)}"
    return f"move {what} from {_value(change.before)} to {_value(change.after)}"


def _value(value: str | None) -> str:
    text = value or ""
    return short_name(text) if text.startswith("ref: ") else shown_path(text[:10])
