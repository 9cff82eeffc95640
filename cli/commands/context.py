"""The `compact` and `exclude` subcommands, which change what the model is sent."""

from typing import Any

import anyio
import click

from refold.cli.actions.action import Invocation
from refold.cli.actions.arguments import click_options
from refold.cli.actions.context import COMPACT, EXCLUDE, CompactArguments, ExcludeArguments
from refold.cli.arguments import session_argument, workspace
from refold.cli.headless import Headless
from refold.cli.options import choices, model_options
from refold.cli.output import say_lines, waiting
from refold.cli.progress import ProgressPrinter
from refold.runtime import Session


@click.command()
@session_argument
@click.option("--focus", default="", metavar="TEXT", help="What the summary must be sure to keep.")
@model_options
@click.option("--json", "as_json", is_flag=True, help="Print the events, then a result line.")
def compact(session: str, focus: str, as_json: bool, **options: Any) -> int:
    """Replace older history with a summary, and print it.

    The log keeps all of it: `refold undo` brings it back, and the model can search it.
    """
    arguments = CompactArguments(focus)
    return anyio.run(
        Headless(as_json=as_json).run,
        lambda opened: COMPACT.run(opened, arguments),
        workspace(),
        session,
        *choices(options),
    )


@click.command()
@click.argument("session")
@click.argument("seq", type=int)
@click_options(ExcludeArguments)
def exclude(session: str, **options: Any) -> None:
    """Take one item out of the context, with no model call.

    SEQ is the number of a prompt, a reply, a call's result or a summary in `refold log`.
    A reply takes its calls' results with it.
    """
    arguments = ExcludeArguments(**options)

    async def change() -> None:
        async with Session(workspace(), resume=session, listeners=[ProgressPrinter()]) as opened:
            await EXCLUDE.run(opened, arguments)
        say_lines(EXCLUDE.describe(None, Invocation(opened, arguments, "shell")))

    with waiting("reading the log"):
        anyio.run(change)
