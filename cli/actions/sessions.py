"""Actions on the project's other sessions."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from msgspec import Struct

from refold.cli.actions.action import Action, Invocation
from refold.cli.actions.arguments import Flag, Text, as_keywords
from refold.cli.output import Line
from refold.cli.present import merge_text, session_text
from refold.runtime import Session
from refold.runtime.concurrency import run_in_thread

if TYPE_CHECKING:
    from refold.runtime.history.session_search import FoundSession
    from refold.runtime.history.worktree_merge import Merge

_MAX_LISTED = 20


class MergeOptions(Struct, frozen=True, kw_only=True, rename="camel"):
    """The options of merge. A field added here appears in every interface."""

    keep: Annotated[tuple[str, ...], Flag("Leave this file or folder as it is.", "PATH")] = ()
    dry_run: Annotated[bool, Flag("Show the paths, and change nothing.")] = False
    force: Annotated[bool, Flag("Overwrite conflicts. `undo` brings them back.")] = False


class MergeArguments(MergeOptions, frozen=True, kw_only=True):
    session: str = ""  # By default this session if it has a worktree, or else the latest that has.


class FindArguments(Struct, frozen=True):
    text: Text


async def _find(session: Session, arguments: FindArguments) -> "list[FoundSession]":
    from refold.runtime import search_sessions

    project = session.project
    search = partial(search_sessions, limit=_MAX_LISTED, environment=project.environment)
    return await run_in_thread(partial(search, arguments.text, project.root))


def _describe_found(found: "list[FoundSession]", _: Invocation[FindArguments]) -> Iterable[Line]:
    if not found:
        return [("No session of this project has that.", None)]
    return session_text.search_results(found, with_folder=False)


async def merge(session: Session, arguments: MergeArguments) -> "Merge":
    from refold.runtime import merge_worktree

    options = as_keywords(arguments, MergeOptions)
    project = session.project
    if not project.is_worktree:
        return await session.merge(arguments.session or "last", **options)
    name = arguments.session or session.id
    return await merge_worktree(name, project.root, environment=project.environment, **options)


def _describe_merge(merged: "Merge", invocation: Invocation[MergeArguments]) -> Iterable[Line]:
    is_own = merged.logged_in == invocation.session.id
    return merge_text.lines_of(merged, invocation.interface if is_own else "shell")


MERGE = Action(
    "merge",
    "Bring a worktree's work into the project",
    "Sessions",
    MergeArguments,
    merge,
    _describe_merge,
    usage="[SESSION] [--dry-run] [--force] [--keep PATH]",
    activity="Merging",
)
FIND = Action(
    "sessions",
    "Search this project's sessions",
    "Sessions",
    FindArguments,
    _find,
    _describe_found,
    usage="TEXT",
    activity="Searching",
    mid_turn=True,
)
