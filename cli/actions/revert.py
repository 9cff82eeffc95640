"""Actions on one part of the past: revert it, list its hunks, or show a file as it was."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

from msgspec import Struct
from msgspec.structs import replace

from refold.cli.actions.action import Action, Invocation
from refold.cli.actions.arguments import Flag, as_keywords
from refold.cli.actions.history import describe_result
from refold.cli.output import Line
from refold.cli.present import revert_text
from refold.runtime import Session
from refold.runtime.concurrency import run_in_thread
from refold.runtime.history.rollback import Rollback

if TYPE_CHECKING:
    from refold.runtime.history.hunks import Hunk


class HunksArguments(Struct, frozen=True, kw_only=True, rename="camel"):
    """Selects part of the agent's work on the current branch."""

    turn: Annotated[int | None, Flag("This turn of the current branch.", "N")] = None
    call: Annotated[int | None, Flag("The call at this event.", "SEQ")] = None
    paths: Annotated[tuple[str, ...], Flag("Only this file or folder.", "PATH", name="path")] = ()


class RevertArguments(HunksArguments, frozen=True, kw_only=True):
    hunks: Annotated[tuple[str, ...], Flag("Only this hunk. See `hunks`.", "ID", name="hunk")] = ()
    keep: Annotated[tuple[str, ...], Flag("Leave this file or folder as it is.", "PATH")] = ()
    dry_run: Annotated[bool, Flag("Show the paths, and change nothing.")] = False
    force: Annotated[bool, Flag("Overwrite later work that conflicts. `undo` restores it.")] = False
    uncertain: Annotated[bool, Flag("Also revert what changed while a job was running.")] = False


class ShowArguments(Struct, frozen=True, kw_only=True):
    path: str
    at: Annotated[str | None, Flag("Default: the end.", "POINT")] = None


async def revert(
    session: Session,
    arguments: RevertArguments,
    approve: Callable[[Rollback], bool] = lambda planned: True,
) -> Rollback:
    """Plan a revert, and carry it out if it has no conflicts and `approve` accepts it."""
    options = as_keywords(arguments, RevertArguments)
    return await session.revert(**options, approve=approve)


async def hunks(session: Session, arguments: HunksArguments) -> "list[Hunk]":
    """List hunks for display, with their secrets masked."""
    found = await session.hunks(turn=arguments.turn, call=arguments.call, paths=arguments.paths)
    return [replace(hunk, patch=session.journal.secrets.mask(hunk.patch)) for hunk in found]


async def show(session: Session, arguments: ShowArguments) -> bytes:
    return await run_in_thread(partial(session.show, arguments.path, arguments.at))


def _describe_file(content: bytes, invocation: Invocation[ShowArguments]) -> Iterator[Line]:
    text = revert_text.file_text(content, invocation.session.journal.secrets)
    yield revert_text.BINARY if text is None else text.removesuffix("\n"), None


_SELECTION = "[--turn N | --call SEQ] [--path PATH]"
REVERT = Action(
    "revert",
    "Take back one older turn, call, path or hunk, and keep later work",
    "Go back",
    RevertArguments,
    revert,
    describe_result,
    f"{_SELECTION} [--hunk ID]",
)
HUNKS = Action(
    "hunks",
    "List the agent's changes as hunks that can be reverted",
    "See what happened",
    HunksArguments,
    hunks,
    lambda found, invocation: revert_text.hunks_of(found),
    "[--turn N]",
    activity="Comparing files",
    verbatim=True,
)
SHOW = Action(
    "show",
    "Show a file as it was at any point",
    "See what happened",
    ShowArguments,
    show,
    _describe_file,
    "FILE [--at POINT]",
    verbatim=True,
    mid_turn=True,
)
