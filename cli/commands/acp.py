"""`acp`: serves an editor. The protocol's package is slow to import, so it is loaded on use."""

import gc
import os
import stat
from typing import Any

import click

from refold.cli.arguments import home
from refold.cli.options import access_options, limit_options, model_options, worktree_option
from refold.cli.output import can_ask
from refold.events.errors import UsageError


@click.command()
@worktree_option
@model_options
@access_options
@limit_options
@click.option("--login", is_flag=True, help="Log in to a provider and exit. Editors run this.")
def acp(login: bool, **options: Any) -> None:
    """Serve an editor, such as Zed, over the Agent Client Protocol.

    The editor starts this, and talks to it on stdin and stdout. The model's flags are for new
    sessions, the access flags for all, and the limits for each prompt.
    """
    if login:
        _log_in(options["model"])
        return
    modes = (os.fstat(descriptor).st_mode for descriptor in (0, 1))
    if not all(stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) for mode in modes):
        raise UsageError(
            "acp talks to an editor, on pipes for stdin and stdout. "
            "Add `refold acp` to the editor's agents, or run `refold` to work in this terminal"
        )
    gc.disable()  # As at start-up: these imports make no garbage.
    import anyio

    from refold.cli.editor.server import serve

    gc.freeze()
    gc.enable()
    anyio.run(serve, options)


def _log_in(model: str | None) -> None:
    """Run `refold login`. Ask for the provider, unless a flag or a setting names the model."""
    from refold.cli.commands.login import login
    from refold.runtime.config import settings
    from refold.runtime.providers.catalog import providers

    loaded = settings.load(home().folder, os.environ)
    name = (model or loaded.values.model or "").partition("/")[0]
    if not name and can_ask():
        names = [row.name for row in providers(loaded).values() if row.needs_key]
        name = click.prompt("Provider", default=names[0], type=click.Choice(names), err=True)
    click.get_current_context().invoke(login, provider=name or None)
