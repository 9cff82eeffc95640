"""`revert`, `hunks` and `show`."""

import os
from typing import Any

import anyio
import click
from msgspec.structs import replace

from refold.cli.actions import revert as actions
from refold.cli.actions.arguments import click_options
from refold.cli.arguments import POINTS, json_option, log_named, session_argument, yes_option
from refold.cli.commands.changes import SelectedSession
from refold.cli.commands.history import change_history
from refold.cli.output import STDOUT, say, say_json, say_lines, waiting, write
from refold.cli.present import revert_text
from refold.events.errors import RefoldError, UsageError


@click.command(epilog="`refold log --tree` lists the turns, and `refold log` the events.")
@session_argument
@click_options(actions.RevertArguments)
@yes_option
@json_option
def revert(**options: Any) -> int:
    """Take back one older turn, call or path, and keep later work.

    Your own edits stay too. If later work depends on the same lines, nothing is written. With only
    --path, it takes back all of the session's changes to that path. `undo` takes a revert back.
    """
    if options["turn"] is options["call"] is None and not (options["paths"] or options["hunks"]):
        raise UsageError("say what to revert, with --turn N, --call SEQ, --path PATH or --hunk ID")
    return anyio.run(lambda: change_history(actions.revert, actions.RevertArguments, **options))


@click.command()
@session_argument
@click_options(actions.HunksArguments)
@json_option
@waiting("comparing files")
def hunks(
    session: str, turn: int | None, call: int | None, paths: tuple[str, ...], as_json: bool
) -> None:
    """List the agent's changes as hunks, for `revert --hunk`."""
    from refold.runtime.history.revert import Selection, review

    selected = SelectedSession(log_named(session))
    selection = Selection.of(selected.folder, turn, call, [selected.inside(path) for path in paths])
    found = review(selected.state, selected.folder, selected.home.blobs, selection).hunks
    found = [replace(hunk, patch=selected.secrets.mask(hunk.patch)) for hunk in found]
    if as_json:
        say_json(found)
    else:
        say_lines(revert_text.hunks_of(found))


@click.command(epilog=POINTS, options_metavar="[OPTIONS] [SESSION]")
@click.argument("names", nargs=-1, required=True, metavar="FILE")
@click_options(actions.ShowArguments)
@json_option
def show(names: tuple[str, ...], at: str | None, as_json: bool) -> None:
    """Print a file as it was at any point.

    Piped, the output is the file's exact bytes. On a terminal and in JSON, secrets are masked.
    """
    from refold.runtime.history.file_at import file_at

    if len(names) > 2:
        raise UsageError("name one file, as in: refold show last src/app.py --at turn:2")
    session, name = ("last", *names)[-2:]
    selected = SelectedSession(log_named(session))
    path = selected.inside(name)
    content = file_at(selected.state, selected.last_seq, at, path, selected.home, selected.folder)
    if as_json:
        say_json({"size": len(content), "text": revert_text.file_text(content, selected.secrets)})
    elif not os.isatty(STDOUT):
        write(content)
    elif (text := revert_text.file_text(content, selected.secrets)) is None:
        raise RefoldError(revert_text.BINARY)
    elif text:
        say(text.removesuffix("\n"))
