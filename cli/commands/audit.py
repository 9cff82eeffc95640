"""`audit`: what ran, what changed, who allowed it, and what it cost."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from itertools import groupby

import click

from refold.cli.arguments import home, json_option, log_named, project, workspace
from refold.cli.output import one_line, say, say_json, tell
from refold.cli.present import call_text, formatting
from refold.cli.spinner import waiting
from refold.events.errors import UsageError
from refold.events.types import ApprovalDecided, GrantRevoked
from refold.events.views import audit as audited
from refold.events.views.audit import (
    AuditCall,
    AuditEntry,
    AuditPrompt,
    AuditRequest,
    AuditRollback,
    Edit,
    File,
    ModelChosen,
    Permission,
)

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AUTHORS = {
    "agent": "by the agent",
    "user": "by you, or another program",
    "uncertain": "by the agent or by you",
    "rollback": "by the rollback",
}
_INDENT = " " * 27


def _moment_ms(ctx: click.Context, option: click.Parameter, text: str | None) -> int | None:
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
    help="Only what changed this file, folder or pattern.",
)
@click.option("--since", callback=_moment_ms, metavar="TIME", help="A date, or an age such as 2h.")
@click.option("--until", callback=_moment_ms, metavar="TIME", help="Only before this.")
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
        raise UsageError("--all is every session of this folder. Use it, or name one session")
    wanted = audited.Filter(tools, [_in_workspace(path) for path in paths], since, until)
    with ExitStack() as stack:
        with waiting("reading"):
            if everything:
                logs = [home().log_path(one.session) for one in home().summaries(project())]
            else:
                logs = [stack.enter_context(opened(log_named(session or "last"), home()))[0]]
            found = audited.audit(logs)
        _report(found, wanted, with_parents=everything, as_json=as_json)
        for problem in found.problems[:-1]:
            tell(f"refold: {problem}", "red")
        if found.problems:
            raise found.problems[-1]


def _report(
    found: audited.Audit, wanted: audited.Filter, *, with_parents: bool, as_json: bool
) -> None:
    entries = list(wanted.select(found.entries))
    # What a fork inherited is its parent's spending.
    paid = [e for e in entries if isinstance(e, AuditRequest) and (with_parents or not e.inherited)]
    if as_json:
        spent = audited.spent_on(paid)
        totals = {"steps": spent.steps, "usage": spent.usage, "cost": spent.known_cost}
        say_json({"entries": entries, **totals, "problems": list(map(str, found.problems))})
    elif entries:
        _show(entries)
        _show_totals(entries, paid)
    elif found.entries or not found.problems:
        tell("Nothing matches." if found.entries else "No sessions here.")


def _in_workspace(path: str) -> str:
    return os.path.relpath(workspace() / path, workspace())


def _show(entries: Sequence[AuditEntry]) -> None:
    by_day = groupby(
        entries, lambda entry: (entry.session, formatting.local_time("%Y-%m-%d", entry.ts))
    )
    for (session, day), group in by_day:
        shown = [e for e in group if not isinstance(e, AuditRequest) or e.failure]
        if not shown:
            continue
        first = shown[0]
        whose = one_line(f"Task {first.task} ({first.role}), subagent") if first.task else "Session"
        inherited = " (inherited by a fork)" if any(entry.inherited for entry in shown) else ""
        say(f"{whose} {session}, {day}{inherited}", "bold")
        for entry in shown:
            kind, text, style = _headline(entry)
            mark = one_line(f"[{entry.task}]") + " " if entry.task else ""
            if entry.abandoned:
                mark += "(abandoned) "
            clock = formatting.local_time("%H:%M:%S", entry.ts)
            opening = f"{entry.seq:>6}  {clock}  {kind:<8} {mark}{text}"
            say(opening, "dim" if entry.abandoned else style)
            if details := [f"{_INDENT}{line}" for line in _details(entry)]:
                say("\n".join(details), "dim" if entry.abandoned else None)
        say()


def _headline(entry: AuditEntry) -> tuple[str, str, str | None]:
    match entry:
        case AuditPrompt():
            return "prompt", f"turn {entry.turn}: {one_line(entry.text)}", "bold"
        case AuditCall():
            kind = "yours" if entry.tool == "user" else "command" if entry.command else "call"
            return kind, one_line(_result(entry), 200), None if entry.outcome == "ok" else "red"
        case AuditRollback():
            only = f", {entry.scope} only" if entry.scope != "both" else ""
            return entry.move, f"to event {entry.to}{only}", "yellow"
        case ModelChosen():
            return "model", one_line(formatting.model(entry.model), 300), None
        case Permission(event=event):
            revoked = "revoked " if isinstance(event, GrantRevoked) else ""
            return "access", revoked + one_line(formatting.describe(event), 300), "yellow"
        case AuditRequest():
            return "request", f"failed: {entry.failure}", "red"
    assert isinstance(entry, Edit)
    return "edit", "while no call ran", None


def _result(call: AuditCall) -> str:
    result = call_text.outcome(call)
    if not call.command:
        return f"{call.tool}: {result}"
    if not call.started:
        return f"{result}, never started"
    took = "" if call.duration_ms is None else f" in {call.duration_ms / 1000:.1f} s"
    hook = f"{call.tool}: " if call.tool.endswith(" hook") else ""
    job = "" if call.job is None else f", job {call.job}"
    return f"{hook}{result}{took}{job} ({call_text.confinement(call.confinement)})"


def _details(entry: AuditEntry) -> Iterator[str]:
    if isinstance(entry, AuditPrompt):
        yield from (f"recalled {line}" for line in entry.recalled)
    if not isinstance(entry, AuditCall):
        yield from map(_file, entry.files)
        return
    # In full, and each line marked, so that no line of a command can pass for an entry.
    is_shown = entry.tool != "update_plan" and not (entry.files and entry.confinement is None)
    given = entry.command or (entry.arguments if is_shown or entry.tool == "adopt" else None)
    if given:
        first, *rest = given.split("\n")
        yield f"$ {first}" if entry.command else f"with {first}"
        yield from (f"> {line}" for line in rest)
    yield from call_text.permissions(entry)
    yield from (_file(file) + (", in its copy" if entry.task else "") for file in entry.files)
    yield from call_text.traces(entry)


def _file(file: File) -> str:
    return f"{formatting.change(file.change)}  {_AUTHORS[file.by]}"


def _show_totals(entries: Sequence[AuditEntry], paid: Sequence[AuditRequest]) -> None:
    calls = [entry for entry in entries if isinstance(entry, AuditCall)]
    ran = [call for call in calls if call.started and call.command]
    online = sum(bool(call.confinement and call.confinement.network) for call in ran)
    unknown = sum(call.confinement is None for call in ran)
    hosts = {f"{c.host}:{c.port}" for call in calls for c in call.connections if c.allowed}
    changed = {file.path for call in calls if not call.task for file in call.files}
    answers = [entry.event for entry in entries if isinstance(entry, Permission)]
    answers += [approval for call in calls for approval in call.approvals]
    decisions = [answer.decision for answer in answers if isinstance(answer, ApprovalDecided)]
    web = sum(call.started and call_text.kind(call.tool) == "fetch" for call in calls)
    network = f"open to {formatting.counted(online, 'command')}"
    if unknown:
        network += f", not recorded for {unknown:,}"
    if hosts:
        network += f"; reached {', '.join(sorted(hosts))}"
    if web:
        network += f"; {formatting.counted(web, 'web call')}"
    rows = [
        ("commands", f"{len(ran):,} run, {sum(c.outcome != 'ok' for c in ran):,} did not succeed"),
        ("files", f"{formatting.counted(len(changed), 'path')} changed by calls"),
        ("approvals", f"{decisions.count('allowed')} allowed, {decisions.count('denied')} denied"),
        ("network", network),
    ]
    by_model = defaultdict(list)
    for request in paid:
        by_model[" at ".join(filter(None, (request.model, request.base_url)))].append(request)
    for name, requests in by_model.items():
        spent = audited.spent_on(requests)
        count = formatting.counted(len(requests), "request")
        rows += [
            ("model", name),
            ("", f"{count}, {formatting.tokens(spent.usage)}, {formatting.cost(spent)}"),
        ]
    if paid:
        rows.append(("cost", formatting.cost(audited.spent_on(paid))))
    for name, text in rows:
        say(f"{name:<11}{' '.join(text.split())}")
