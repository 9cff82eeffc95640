"""`trust`: chooses which projects' own settings, hooks and servers are used."""

import os
from pathlib import Path

import click

from refold.cli.arguments import home, json_option, workspace, yes_option
from refold.cli.output import agrees, can_ask, say, say_json, tell
from refold.events.errors import UsageError


@click.group(invoke_without_command=True)
@yes_option
@click.pass_context
def trust(ctx: click.Context, yes: bool) -> int:
    """Show this folder's hooks, servers and settings, and trust them.

    The trust lasts until they change.
    """
    if ctx.invoked_subcommand:
        return 0
    from refold.runtime.history.log import load_project
    from refold.runtime.project.instructions import Instructions

    project = load_project(home(), workspace(), os.environ)
    outside = Instructions(project).outside_files
    if not (question := project.trust_question(outside, again=True)):
        say("Nothing here is waiting for trust.")
        return 0
    say(f"{question.subject}\n")
    if not (yes or can_ask()):
        raise UsageError(
            "there is no terminal to ask on. `refold trust --yes` trusts what is shown"
        )
    if not (yes or agrees(f"{question.why[0].upper()}{question.why[1:]}. Trust it?")):
        return 1
    project = project.grant_trust(outside)
    say(f"Trusted {workspace()}, until its settings change.")
    for warning in Instructions(project).warnings:
        tell(f"refold: {warning}", "yellow")
    return 0


@trust.command("list")
@json_option
def list_folders(as_json: bool) -> None:
    """List the trusted folders."""
    from refold.events.files import shown_path, some_paths
    from refold.runtime.project.trust import trusted_folders

    found = sorted(trusted_folders(home()), key=lambda each: each.workspace)
    if as_json:
        say_json(
            [{"folder": t.workspace, "files": [*t.files], "outside": t.outside} for t in found]
        )
        return
    for each in found:
        say(f"{shown_path(each.workspace)}  {some_paths((*each.files, *each.outside))}")
    tell("Revoke one with: refold trust revoke DIR" if found else "No folder is trusted.", "dim")


@trust.command()
@click.argument("folder", required=False, metavar="[DIR]", type=click.Path(path_type=Path))
def revoke(folder: Path | None) -> None:
    """Forget your answer for a folder. Default: this one."""
    from refold.runtime.project import trust as records

    folder = (workspace() / (folder or "")).resolve()
    if not records.revoke(folder, home()):
        raise UsageError(f"{folder} is not trusted. `refold trust list` shows those that are")
    say(f"{folder} is no longer trusted.")
