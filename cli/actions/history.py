"""Actions that move a session to another point: undo, redo and rollback."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import asdict

from refold.cli.actions.action import Action, Invocation
from refold.cli.actions.arguments import Flag, as_keywords
from refold.cli.output import Line
from refold.cli.present import rollback_text
from refold.events.types import Scope
from refold.runtime import Session
from refold.runtime.history.rollback import Rollback

_GIT = Flag(
    "Also take back the agent's commits, branches, staging and stash. By default, only a redo "
    "moves git, if the undo did.",
    opposite="no-git",
)


class RollbackOptions(Struct, frozen=True, kw_only=True, rename="camel"):
    """The options of undo, redo and rollback. A field added here appears in every interface.

    The editor protocol spells the names in camel case.
    """

    keep: Annotated[tuple[str, ...], Flag("Leave this file or folder as it is.", "PATH")] = ()
    dry_run: Annotated[bool, Flag("Show the paths, and change nothing.")] = False
    force: Annotated[bool, Flag("Overwrite conflicts. `redo` brings them back.")] = False
    uncertain: Annotated[bool, Flag("Also restore what changed while a job was running.")] = False
    git: Annotated[bool | None, _GIT] = None


class RollbackArguments(RollbackOptions, frozen=True, kw_only=True):
    to: str  # A point, "undo" or "redo".
    scope: Scope = "both"


async def rollback(
    session: Session,
    arguments: RollbackArguments,
    approve: Callable[[Rollback], bool] = lambda planned: True,
) -> Rollback:
    """Plan a rollback, and carry it out if it has no conflicts and `approve` accepts it."""
    options = as_keywords(arguments, RollbackArguments)
    return await session.rollback(**options, approve=approve)


def _action(name: str, summary: str) -> Action[RollbackOptions, Rollback]:
    async def run(session: Session, options: RollbackOptions) -> Rollback:
        return await rollback(session, RollbackArguments(to=name, **asdict(options)))

    usage = "[git] [force] [uncertain]"
    return Action(name, summary, "Go back", RollbackOptions, run, describe_result, usage)


def describe_result(planned: Rollback, invocation: Invocation[Any]) -> Iterator[Line]:
    """Report on a rollback or a revert."""
    interface, dry_run = invocation.interface, invocation.arguments.dry_run
    if planned.conflicts:
        yield from rollback_text.conflicts_of(planned)
        yield f"Nothing was written. {rollback_text.way_out(planned, interface)}.", None
        return
    yield from rollback_text.changes_of(planned, interface, preview=dry_run)
    yield from rollback_text.leftovers_of(planned, interface, dry_run=dry_run)
    yield rollback_text.outcome_of(planned, invocation.session, interface, dry_run=dry_run), None


UNDO = _action("undo", "Take back the last turn, and keep your own edits")
REDO = _action("redo", "Take back the last undo or rewind")
