"""`acp`: serves an editor. The protocol's package is slow to import, so it is loaded on use."""

import gc
import os
import stat
from typing import Any

import click

from refold.cli.options import access_options, limit_options, model_options
from refold.events.errors import UsageError


@click.command()
@model_options
@access_options
@limit_options
def acp(**options: Any) -> None:
    """Serve an editor, such as Zed, over the Agent Client Protocol.

    The editor starts this, and talks to it on stdin and stdout. The model's flags are for new
    sessions, the access flags for all, and the limits for each prompt.
    """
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
