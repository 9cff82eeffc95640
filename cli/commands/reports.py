"""`sessions`, `log` and `status`: read-only reports."""

import os
from itertools import islice

import click
from msgspec.structs import replace

from refold.cli.arguments import home, json_option, log_named, project, session_argument, workspace
from refold.cli.output import one_line, say, say_json, say_lines, tell, waiting, write
from refold.cli.present import formatting, session_text
from refold.cli.present.event_text import EventLine, describe
from refold.cli.present.tree import rows_of
from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.files import shown_path
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import subagents
from refold.events.reducer import reduce_session
from refold.events.state import State
from refold.events.store.home import SessionSummary, summarise
from refold.events.views.timeline import point_named
from refold.events.views.usage import CacheUse, Ledger, unanswered_request

_DETAIL = (ev.ModelDelta, ev.ToolOutput, ev.PatchStarted, ev.RollbackStarted)


@click.command()
@click.option("--all", "everywhere", is_flag=True, help="List the sessions of every folder.")
@click.option("-n", "--limit", type=click.IntRange(1), help="Only the latest N.", metavar="N")
@click.option("--subagents", "with_team", is_flag=True, help="Also list their subagents.")
@click.option(
    "--search",
    metavar="TEXT",
    help="Only those with these words in one turn's prompt, answers, commands or paths.",
)
@json_option
@waiting("reading the logs")
def sessions(
    everywhere: bool, limit: int | None, with_team: bool, search: str | None, as_json: bool
) -> None:
    """List this folder's sessions, the latest first, or search them."""
    if search is not None:
        if with_team:
            raise UsageError("--search does not look in subagents. Leave out --subagents")
        _search(search, limit, everywhere=everywhere, as_json=as_json)
        return
    found = list(islice(home().summaries(None if everywhere else project()), limit))
    count = formatting.counted(len(found), "session")
    if with_team:
        leads = found
        found = _with_subagents(found, strays=everywhere and not limit)
        count += f" and {formatting.counted(len(found) - len(leads), 'subagent')}"
    if as_json:
        say_json(found)
        return
    for summary in found:
        say(session_text.row_of(summary, with_folder=everywhere))
    if found:
        total = formatting.size(sum(summary.size for summary in found))
        tell(f"{count}, {total}, in {home().sessions}", "dim")
    else:
        tell("No sessions." if everywhere else "No sessions here. --all lists every folder's.")


def _search(text: str, limit: int | None, *, everywhere: bool, as_json: bool) -> None:
    from refold.runtime import search_sessions

    found = search_sessions(text, None if everywhere else workspace(), limit=limit)
    if as_json:
        say_json(found)
    elif found:
        say_lines(session_text.search_results(found, with_folder=everywhere))
    else:
        tell("No session has that." + " --all searches every folder's." * (not everywhere))


def _with_subagents(leads: list[SessionSummary], *, strays: bool) -> list[SessionSummary]:
    """List each subagent once, below its parent. `strays` adds those with no listed parent."""
    everyone = filter(None, map(summarise, home().logs()))
    rest = {summary.session: summary for summary in everyone if summary.parent}
    listed, found = {lead.session for lead in leads}, []
    for lead in leads:
        found.append(lead)
        for member in subagents(home().log_path(lead.session)):
            own = rest.get(member.session)
            if own and (own.parent == lead.session or own.parent not in listed):
                title = f"[{member.task}] {member.role}: {rest.pop(own.session).title}"
                found.append(replace(own, title=title))
    return found + (list(rest.values()) if strays else [])


@click.command()
@session_argument
@click.option("--all", "everything", is_flag=True, help="Also deltas and pieces of output.")
@click.option("--tree", "as_tree", is_flag=True, help="Show the turns, on every branch.")
@click.option("--at", metavar="SEQ", help="Show one event in full, such as a summary.")
@click.option("--json", "as_json", is_flag=True, help="Print the log's own lines.")
@waiting("reading the log")
def log(session: str, everything: bool, as_tree: bool, at: str | None, as_json: bool) -> None:
    """Show a session's events, one to a line.

    SESSION is an id, the start of one, `last` (the default) or a log's path.
    """
    path = log_named(session)
    reader = LogReader(path)
    if as_tree:
        _show_tree(reader.state(), as_json)
    elif at is not None:
        seq = point_named(at, reader.state(), reader.seq)
        event, line = next(islice(LogReader(path).with_lines(), seq - 1, None))
        if as_json:
            write(line)
        else:
            say(describe(event))
    elif as_json:
        for _, line in reader.with_lines():
            write(line)
    else:
        show_events(reader, everything=everything)
    if reader.torn:
        tell(f"The last {len(reader.torn)} bytes are not a whole event.", "yellow")


def show_events(reader: LogReader, *, everything: bool = False) -> None:
    for event in reader:
        is_revert = isinstance(event, ev.RollbackStarted) and event.reverted
        if everything or is_revert or not isinstance(event, _DETAIL):
            line, clock = EventLine(event), formatting.local_time("%H:%M:%S", event.ts)
            text = f"{event.seq:>5}  {clock}  {line.type:<16} {one_line(line.text)}"
            style = None if line.severity == "info" else formatting.SEVERITY_STYLES[line.severity]
            say(text.rstrip(), "bold" if isinstance(event, ev.UserMessage) else style)


def _show_tree(state: State, as_json: bool) -> None:
    rows = [(row, row.node, describe(row.node.mark)) for row in rows_of(state)]
    if as_json:
        say_json(
            [
                {"seq": node.mark.seq, "parent": row.parent, "end": node.end}
                | {"current": node.is_current, "label": row.label, "text": text}
                for row, node, text in rows
            ]
        )
        return
    for row, node, text in rows:
        line = f"{node.end:>5}  {row.lines} {row.label}  {one_line(text, 80)}"
        say(line, None if node.is_current else "dim")
    tell("● is the current branch. `refold rollback --to NUMBER` goes to a row's end.", "dim")


@click.command()
@session_argument
@json_option
@waiting("reading the log")
def status(session: str, as_json: bool) -> None:
    """Show a session's model, access, context, tokens and cost."""
    from refold.runtime.config import settings
    from refold.runtime.providers.cache_savings import cache_use

    ledger = Ledger()
    reader = LogReader(log_named(session), on_event=ledger)
    state = reader.state()
    if lost := unanswered_request(reader.path):
        state = reduce_session(state, lost)
    conversation, spent, model = state.conversation, state.spent, state.model
    access = state.authority.access
    cache = cache_use(ledger.since_fork, settings.load(home().folder, os.environ))
    team = [
        {"task": each.task, "role": each.role, "session": each.session}
        | {"outcome": each.ends[-1].outcome if each.ends else "unfinished"}
        for each in subagents(reader.path)
    ]
    if as_json:
        say_json(
            {
                "session": reader.path.stem,
                "workspace": state.workspace,
                "model": model,
                "access": access,
                "idle": conversation.turn is None,
                "turns": len(conversation.prompts),
                "steps": spent.steps,
                "context": {"used": conversation.tokens, "window": state.window},
                "usage": spent.usage,
                "cost": spent.known_cost,
                "cache": cache,
                "plan": conversation.plan,
                "parent": state.parent or None,
                "subagents": team,
                "events": reader.seq,
                "head": reader.chain.head,
            }
        )
        return
    activity = "a turn is open: running, or cut off" if conversation.turn else "idle"
    turns = formatting.counted(len(conversation.prompts), "turn")
    counts = f"{turns}, {formatting.counted(spent.steps, 'step')}"
    share = conversation.tokens / max(state.window, 1)
    rows = {
        "session": f"{reader.path.stem} ({activity}), {counts}",
        "parent": state.parent and f"{state.parent}, whose totals include this subagent's",
        "workspace": shown_path(state.workspace),
        "model": formatting.model(model),
        "access": formatting.access(access) if access else "as the settings say when it is resumed",
        "context": f"{conversation.tokens:,} of {state.window:,} tokens ({share:.0%})",
        "used": formatting.tokens(spent.usage),
        "cache": _cache_text(cache),
        "cost": formatting.cost(spent),
        "plan": f"\n{'':<11}".join(formatting.plan(conversation.plan)),
        "subagents": f"\n{'':<11}".join(
            one_line("{session}  [{task}] {role}: {outcome}".format_map(each)) for each in team
        ),
        "log": (
            f"{reader.path} ({formatting.counted(reader.seq, 'event')}, "
            f"{formatting.size(reader.size)})"
        ),
        "head": reader.chain.head,
        "note": state.too_new and f"this refold cannot continue it: {state.too_new}",
    }
    for name, value in rows.items():
        if value:
            say(f"{name:<11}{value}")


def _cache_text(cache: CacheUse) -> str:
    if cache.latest is None or cache.overall is None:
        return ""
    rates = f"{cache.latest:.0%} of the latest request, {cache.overall:.0%} overall"
    if cache.saved is None:
        return f"{rates}; the saving is unknown"
    if cache.saved < 0:
        return f"{rates}; writing to it has cost ${-cache.saved:.4f} more than it saved"
    return f"{rates}; it saved ${cache.saved:.4f}"
