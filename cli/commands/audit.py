"""The `audit` command, which shows what ran, what changed, who allowed it and what it cost."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from itertools import groupby
from pathlib import Path

import click

from refold.cli.arguments import home, json_option, log_named, project, workspace
from refold.cli.output import one_line, say, say_json, tell, waiting
from refold.cli.present import audit_text, formatting
from refold.events.errors import UsageError
from refold.events.files import decode_path
from refold.events.log.subagent_logs import lead_of
from refold.events.store.home import summarise
from refold.events.views import audit as audited
from refold.events.views.audit import (
    AuditCall,
    AuditEntry,
    AuditPrompt,
    AuditRequest,
)

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_INDENT = " " * 27


def _parse_time_ms(ctx: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if ago := re.fullmatch(r"([0-9]{1,9}) *([smhdw])", text.strip()):
        return int((time.time() - int(ago[1]) * _SECONDS[ago[2]]) * 1000)
    try:
        return int(datetime.fromisoformat(text.strip()).timestamp() * 1000)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            "use 2026-03-01, 2026-03-01T14:30, or an age such as 2h."
        ) from None


@click.command()
@click.argument("session", required=False)
@click.option("--all", "everything", is_flag=True, help="Every session of this folder.")
@click.option("--tool", "tools", multiple=True, metavar="NAME", help="Only calls of this tool.")
@click.option(
    "--path",
    "paths",
    multiple=True,
    metavar="PATH",
    help="Only what changed or read this file, folder or pattern.",
)
@click.option(
    "--since", callback=_parse_time_ms, metavar="TIME", help="A date, or an age such as 2h."
)
@click.option("--until", callback=_parse_time_ms, metavar="TIME", help="Only before this.")
@json_option
def audit(
    session: str | None,
    everything: bool,
    tools: tuple[str, ...],
    paths: tuple[str, ...],
    since: int | None,
    until: int | None,
    as_json: bool,
) -> None:
    """List commands, changes, approvals, network use and cost.

    SESSION is an id, the start of one, `last` (the default), a log or an export.
    Subagents, and branches that were rolled back, are included and marked.
    """
    from refold.runtime.history.archive import opened

    if everything and session is not None:
        raise UsageError("--all covers every session of this folder. Use it, or name one session")
    with ExitStack() as stack:
        with waiting("reading"):
            if everything:
                logs = [home().log_path(one.session) for one in home().summaries(project())]
            else:
                logs = [stack.enter_context(opened(log_named(session or "last"), home()))[0]]
            found = audited.audit(logs)
        folder = project() if everything else _folder_of(logs[0])
        inside = [os.path.relpath(workspace() / path, folder) for path in paths]
        wanted = audited.Filter(tools, inside, since, until)
        _report(found, wanted, with_parents=everything, as_json=as_json)
        for problem in found.problems[:-1]:
            tell(f"refold: {problem}", "red")
        if found.problems:
            raise found.problems[-1]


def _report(
    found: audited.Audit, wanted: audited.Filter, *, with_parents: bool, as_json: bool
) -> None:
    entries = list(wanted.select(found.entries))
    # Requests that a fork inherited were paid for by its parent.
    paid = [e for e in entries if isinstance(e, AuditRequest) and (with_parents or not e.inherited)]
    if as_json:
        spent = audited.spent_on(paid)
        totals = {"steps": spent.steps, "usage": spent.usage, "cost": spent.known_cost}
        say_json({"entries": entries, **totals, "problems": list(map(str, found.problems))})
    elif entries:
        _show(entries)
        for name, text in audit_text.totals(entries, paid):
            say(f"{name:<11}{' '.join(text.split())}")
    elif found.entries or not found.problems:
        tell("Nothing matches." if found.entries else "No sessions here.")
    commands = (e for e in found.entries if isinstance(e, AuditCall) and e.command and e.started)
    if wanted.paths and (unknown := sum(call.reads is None for call in commands)):
        count = formatting.counted(unknown, "command")
        tell(f"Reads were not recorded for {count}. --record-reads records them.", "dim")


def _folder_of(log: Path) -> Path:
    """Return the session's folder or project if the current folder is in it, or else that one."""
    summary = summarise(lead_of(log))
    names = (summary.workspace, summary.worktree_of) if summary else ()
    folders = (Path(decode_path(name)) for name in names if name)
    return next((folder for folder in folders if workspace().is_relative_to(folder)), workspace())


def _show(entries: Sequence[AuditEntry]) -> None:
    by_day = groupby(
        entries, lambda entry: (entry.session, formatting.local_time("%Y-%m-%d", entry.ts))
    )
    for (session, day), group in by_day:
        shown = [e for e in group if not isinstance(e, AuditRequest) or e.failure]
        if not shown:
            continue
        first = shown[0]
        heading = (
            one_line(f"Task {first.task} ({first.role}), subagent") if first.task else "Session"
        )
        inherited = " (inherited by a fork)" if any(entry.inherited for entry in shown) else ""
        say(f"{heading} {session}, {day}{inherited}", "bold")
        for entry in shown:
            label, text, severity = audit_text.headline(entry)
            style = None if severity == "info" else formatting.SEVERITY_STYLES[severity]
            style = "bold" if isinstance(entry, AuditPrompt) else style
            mark = one_line(f"[{entry.task}]") + " " if entry.task else ""
            if entry.abandoned:
                mark += "(abandoned) "
            clock = formatting.local_time("%H:%M:%S", entry.ts)
            opening = f"{entry.seq:>6}  {clock}  {label:<8} {mark}{text}"
            say(opening, "dim" if entry.abandoned else style)
            if details := [f"{_INDENT}{line}" for line in audit_text.details(entry)]:
                say("\n".join(details), "dim" if entry.abandoned else None)
        say()
