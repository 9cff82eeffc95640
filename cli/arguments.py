"""Arguments that many subcommands take, and the folders and logs that they refer to."""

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
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def home() -> Home:
    return Home.named_in(os.environ)


def workspace() -> Path:
    folder: Path = click.get_current_context().obj
    return folder


def project() -> Path:
    """Return the folder whose sessions apply here. It may be a parent of the current folder."""
    return project_of(home(), workspace())


def log_named(session: str) -> Path:
    is_file = "." in session and "/" not in session and os.path.isfile(workspace() / session)
    return find_log(home(), f"./{session}" if is_file else session, workspace())


def typed_from(folder: Path) -> Path:
    """Return the base for paths that are typed for a session that works in `folder`.

    That is the current folder if it is in `folder`. If it is in the project of which `folder` is a
    worktree, it is the same place in the worktree. Otherwise it is `folder`.
    """
    from refold.sandbox.copies.lasting_copy import copy_at

    here = workspace()
    if here.is_relative_to(folder):
        return here
    if (copy := copy_at(home(), folder)) and copy.is_worktree and here.is_relative_to(copy.project):
        return folder / here.relative_to(copy.project)
    return folder
