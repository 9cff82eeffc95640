"""The `--key` option, which `sign` and `export` share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from refold.cli.arguments import home, project, workspace

if TYPE_CHECKING:
    from refold.runtime.history.signing import SshKeygen

key_option: Callable[[Any], Any] = click.option(
    "--key",
    metavar="FILE",
    help="Sign with this SSH key, or this .pub file of a key in ssh-agent. "
    "Default: the setting signing_key.",
)


def chosen_key(given: str | None) -> Path | None:
    """Return the key that the option names, or else the one that the settings name."""
    from refold.runtime.history.log import load_project
    from refold.runtime.history.signing import key_path

    if given is None:
        settings = load_project(home(), project(), os.environ, defer_errors=True).settings
        given = settings.values.signing_key
    return None if given is None else workspace() / key_path(given, os.environ)


def keygen() -> "SshKeygen":
    from refold.runtime.history.signing import SshKeygen

    return SshKeygen(workspace(), os.environ, may_ask=os.isatty(0))
