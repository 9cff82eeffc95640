"""`grants`: lists and revokes the rules that allow calls without asking."""

import os
from contextlib import closing
from typing import TYPE_CHECKING

import click

from refold.cli.arguments import home, json_option, log_named, project, workspace
from refold.cli.output import say, say_json, tell

if TYPE_CHECKING:
    from refold.events.state import State

_session_option = click.option(
    "--session", metavar="SESSION", help="Default: this folder's last session."
)


@click.group(invoke_without_command=True)
@_session_option
@json_option
@click.pass_context
def grants(ctx: click.Context, session: str | None, as_json: bool) -> None:
    """List or revoke what runs without asking."""
    if ctx.invoked_subcommand:
        return
    from refold.runtime.permissions.rules import from_settings
    from refold.runtime.project.grants import saved, saved_for_project
    from refold.runtime.project.project import Project

    loaded = Project.load(home(), workspace(), os.environ)
    state = _state(session)
    settings, source_of = loaded.settings, loaded.layers.allowed_by.get
    here, everywhere = saved_for_project(settings), saved(settings)
    rows = [
        {"rule": rule.text, "scope": "always", "source": source_of(rule.text, str(settings.path))}
        for rule in from_settings(settings, "allow")
        if rule.text not in here or rule.text in everywhere
    ]
    rows += [{"rule": rule, "scope": "project", "source": str(loaded.root)} for rule in here]
    if state:
        source = f"session {state.session}"
        rows += [{"rule": r, "scope": "session", "source": source} for r in state.authority.grants]
    if as_json:
        say_json(rows)
        return
    width = max((len(row["rule"]) for row in rows), default=0)
    for row in rows:
        say(f"{row['rule']:{min(width, 50)}}  {row['scope']:7}  {row['source']}")
    tell("Revoke one with: refold grants revoke 'RULE'" if rows else "Nothing is granted.", "dim")


@grants.command()
@click.argument("rule")
@_session_option
@click.pass_context
def revoke(ctx: click.Context, rule: str, session: str | None) -> None:
    """Revoke a rule, written as `refold grants` shows it."""
    from refold.runtime.history import log as session_log
    from refold.runtime.project import grants as granted
    from refold.runtime.project.project import Project

    session = session or (ctx.parent.params["session"] if ctx.parent else None)
    rule = rule.strip()
    loaded = Project.load(home(), workspace(), os.environ)
    state = _state(session)
    loaded.layers.check_revocable(rule)
    if state and rule in state.authority.grants:
        with closing(session_log.open_own(home(), log_named(session or "last"))) as journal:
            session_log.take_over(journal, session_log.workspace_of(journal.state, workspace()))
            granted.revoke(rule, loaded.settings, journal)
    else:
        granted.revoke(rule, loaded.settings, None)
    say(f"Revoked {rule}")


def _state(session: str | None) -> "State | None":
    from refold.events.log.reader import LogReader

    if session is None and not any(home().summaries(project())):
        return None
    log = log_named(session or "last")
    return LogReader(log).state() if home().keeps(log) else None  # A foreign log grants nothing.
