"""`merge`: bring the work of a session's worktree into the project."""

from functools import partial
from typing import Any

import anyio
import click
from msgspec.structs import replace

from refold.cli.actions.arguments import click_options
from refold.cli.actions.sessions import MergeOptions
from refold.cli.arguments import home, json_option, session_argument, workspace
from refold.cli.output import say_json, say_lines, tell, waiting
from refold.cli.present import merge_text
from refold.runtime import merge_worktree
from refold.runtime.history.worktree_merge import remove_merged


@click.command()
@session_argument
@click_options(MergeOptions)
@click.option("--remove", is_flag=True, help="Then remove the worktree, with its ignored files.")
@json_option
@waiting("merging")
def merge(session: str, keep: tuple[str, ...], remove: bool, as_json: bool, **options: Any) -> int:
    """Bring the work of a --worktree session into the project.

    Your own edits are kept, and `refold undo` takes the merge back. SESSION defaults to the latest
    session that has a worktree.
    """
    paths = [str(workspace() / path) for path in keep]
    merged = anyio.run(partial(merge_worktree, session, workspace(), keep=paths, **options))
    if as_json:
        say_json(merged)
    else:
        # Do not advise fetching from a repository that is about to be removed.
        say_lines(
            merge_text.lines_of(replace(merged, has_commits=False) if remove else merged, "shell")
        )
    if remove and not (merged.conflicts or options["dry_run"]):
        if ref := remove_merged(merged, home()):
            tell(f"The worktree's commits are kept in your repository, as {ref}.")
        tell("Removed the worktree. Its session now resumes in the project.")
    return 1 if merged.conflicts else 0
