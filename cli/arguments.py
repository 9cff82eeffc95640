"""What the subcommands' arguments share."""

import os
from pathlib import Path

import click

from refold.events.store.home import Home
from refold.events.store.session_lookup import find_log, project_of

POINTS = (
    "A point is an event's number (the state just after it), "
    "turn:N (just before prompt N) or start."
)

session_argument = click.argument("session", default="last")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def home() -> Home:
    return Home.named_in(os.environ)


def workspace() -> Path:
    folder: Path = click.get_current_context().obj
    return folder


def project() -> Path:
    """The folder whose sessions are meant, which may be above the current one."""
    return project_of(home(), workspace())


def log_named(session: str) -> Path:
    is_file = "." in session and "/" not in session and os.path.isfile(workspace() / session)
    return find_log(home(), f"./{session}" if is_file else session, workspace())


def typed_from(folder: Path) -> Path:
    """Where a relative path starts: where the user is, if that is inside the session's `folder`."""
    return workspace() if workspace().is_relative_to(folder) else folder
