"""A merge in words: what it changed, and what stays in the worktree."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from refold.cli.output import Line
from refold.cli.present import formatting
from refold.cli.present.fixes import Interface, spell
from refold.events.errors import Command
from refold.events.files import shown_path, some_paths

if TYPE_CHECKING:
    from refold.runtime.history.worktree_merge import Merge


def lines_of(merged: "Merge", interface: Interface) -> Iterator[Line]:
    """Describe a merge. `interface` is the one in which the user can undo it."""
    if merged.conflicts:
        for conflict in merged.conflicts:
            yield f"conflict: {formatting.name(conflict.path)}: {conflict.reason}", "red"
        advice = "--keep PATH leaves a path as it is, and --force takes the worktree's side"
        yield f"Nothing was written. {advice}.", None
        return
    for change in merged.changes:
        yield formatting.change(change), None
    if merged.kept:
        yield f"Not merged: {some_paths(merged.kept)}", "yellow"
    if merged.left_out:
        paths = formatting.uncovered_list(merged.left_out)
        yield f"Not covered by checkpoints, so only in the worktree: {paths}", "yellow"
    if merged.has_commits:
        fetch = f"git fetch {shlex.quote(shown_path(merged.repository))} HEAD"
        yield f"A merge brings files, not commits. `{fetch}` gets the worktree's commits.", "yellow"
    count = formatting.counted(len(merged.changes), "path")
    if merged.logged_in:
        undo = spell(interface, Command("undo", merged.logged_in * (interface == "shell")))
        yield f"Merged {count} into {formatting.name(merged.project)}. {undo} takes it back.", None
    else:
        yield f"Would merge {count}." if merged.changes else "There is nothing to merge.", None
