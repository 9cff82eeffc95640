"""The subcommands that move through a session's history: `undo`, `redo`, `rollback` and `fork`."""

import signal
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import anyio
import click

from refold.cli.actions import history
from refold.cli.actions.arguments import click_options
from refold.cli.arguments import (
    POINTS,
    home,
    json_option,
    log_named,
    session_argument,
    typed_from,
    workspace,
    yes_option,
)
from refold.cli.options import together
from refold.cli.output import agrees, can_ask, say, say_json, say_lines, show_status, tell, waiting
from refold.cli.present import formatting
from refold.cli.present.rollback_text import (
    changes_of,
    conflicts_of,
    leftovers_of,
    outcome_of,
    way_out,
)
from refold.cli.progress import ProgressPrinter
from refold.events.errors import RefoldError
from refold.events.types import Scope
from refold.runtime import Session
from refold.runtime.concurrency import background_tasks
from refold.runtime.history import fork as forking
from refold.runtime.history.rollback import Rollback

_rollback_options: Callable[[Any], Any] = together(
    session_argument,
    click_options(history.RollbackOptions),
    yes_option,
    json_option,
)


@click.command()
@_rollback_options
def undo(**options: Any) -> int:
    """Take back the last turn, and keep your own edits.

    Covers what shell commands did, too. Also takes back a `revert`, a `compact` or an `exclude`.
    """
    return anyio.run(lambda: _roll_back("undo", **options))


@click.command()
@_rollback_options
def redo(**options: Any) -> int:
    """Take back the last undo or rollback."""
    return anyio.run(lambda: _roll_back("redo", **options))


@click.command(epilog=f"{POINTS} `refold log --tree` shows them, on every branch.")
@click.option("--to", required=True, metavar="POINT", help="Where to go.")
@click.option("--only", type=click.Choice(["files", "conversation"]), help="Default: both.")
@_rollback_options
def rollback(to: str, only: Scope | None, **options: Any) -> int:
    """Go back, or to another branch, and keep your own edits."""
    return anyio.run(lambda: _roll_back(to, scope=only or "both", **options))


async def _roll_back(to: str, **options: Any) -> int:
    return await change_history(history.rollback, history.RollbackArguments, to=to, **options)


async def change_history(
    action: Callable[..., Awaitable[Rollback]],
    arguments_type: Callable[..., Any],
    *,
    session: str,
    yes: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Run a rollback or a revert: preview it, ask, write it and report. Return the exit code."""
    asks = not (yes or as_json) and can_ask()
    shown = declined = False

    def approve(planned: Rollback) -> bool:
        nonlocal shown, declined
        if asks and (planned.paths or planned.with_git):
            shown = True
            say_lines(changes_of(planned, preview=True))
            # asyncio's handler would not interrupt the blocking read of the answer.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            declined = not agrees("Go ahead?")
        # Ignore Ctrl-C from here on, or the user might think nothing changed and undo twice.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        progress.waiting("writing files")
        return not declined

    progress = ProgressPrinter()
    with waiting("reading the log"):
        opened = Session(
            workspace(), resume=session, listeners=[progress], on_wait=progress.waiting
        )
    async with opened, background_tasks(progress.show_waits):
        here = typed_from(opened.workspace)
        for name in options.keys() & {"keep", "paths"}:
            options[name] = tuple(path and str(here / path) for path in options[name])
        arguments = arguments_type(**options)
        progress.waiting("comparing files")
        planned = await action(opened, arguments, approve)
    show_status("")
    if as_json:
        say_json(planned)
    if planned.conflicts:
        for line in conflicts_of(planned):
            tell(*line)
        raise RefoldError(f"nothing was written. {way_out(planned)}")
    if declined:
        raise RefoldError("nothing was changed")
    if not as_json:
        if not shown:
            say_lines(changes_of(planned, preview=arguments.dry_run))
        show_outcome(planned, opened, dry_run=arguments.dry_run)
    return 1 if planned.unrestored else 0


def show_outcome(planned: Rollback, session: Session, *, dry_run: bool = False) -> None:
    say_lines(leftovers_of(planned, dry_run=dry_run))
    say(outcome_of(planned, session, dry_run=dry_run))


@click.command(epilog=POINTS)
@session_argument
@click.option("--at", metavar="POINT", help="Default: the end.")
@click.option(
    "--into",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Build that point's files in this new folder, with git and dependencies, and work there.",
)
@waiting("copying")
def fork(session: str, at: str | None, into: Path | None) -> None:
    """Copy a session up to a point, and print the new id.

    Without --into, no file changes.
    """
    made = forking.fork(log_named(session), home(), workspace(), at, into and workspace() / into)
    if into:
        tell(f"Built the files of event {made.at} in {made.workspace}.")
    if made.left_out:
        tell(
            f"Not in the log, so not created: {formatting.uncovered_list(made.left_out)}", "yellow"
        )
    tell(f"Continue with: refold --resume {made.session}", "dim")
    say(made.session)
