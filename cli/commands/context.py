"""`compact` and `exclude`: changing what the model is sent."""

from typing import Any

import anyio
import click

from refold.cli.arguments import session_argument, workspace
from refold.cli.headless import Headless
from refold.cli.options import choices, model_options
from refold.cli.output import say
from refold.cli.progress import ProgressPrinter
from refold.cli.spinner import waiting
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
    headless = Headless(as_json=as_json)
    return anyio.run(
        headless.run, lambda opened: opened.compact(focus), workspace(), session, *choices(options)
    )


@click.command()
@click.argument("session")
@click.argument("seq", type=int)
@click.option("--restore", is_flag=True, help="Put it back.")
def exclude(session: str, seq: int, restore: bool) -> None:
    """Take one item out of the context, with no model call.

    SEQ is the number of a prompt, a reply, a call's result or a summary in `refold log`.
    A reply takes its calls' results with it.
    """

    async def change() -> None:
        async with Session(workspace(), resume=session, listeners=[ProgressPrinter()]) as opened:
            await opened.exclude(seq, restore=restore)
        back = f"`refold exclude {opened.id} {seq} --restore` puts it back."
        say(f"Event {seq} is back in the context." if restore else f"Event {seq} is out. {back}")

    with waiting("reading the log"):
        anyio.run(change)
