"""`sessions`, `log` and `status`: they read, and never write."""

import time
from itertools import islice

import click

from refold.cli import words
from refold.cli.arguments import folded, home, json_option, log_named, session_argument, workspace
from refold.cli.terminal import one_line, say, say_json, tell, write
from refold.events import types as ev
from refold.events.files import decode_path
from refold.events.reader import LogReader

_STYLES = {"user_message": "bold", "model_failed": "red", "patch_applied": "green"}
_DETAIL = (ev.ModelDelta, ev.ToolOutput, ev.PatchStarted)


@click.command()
@click.option("--all", "everywhere", is_flag=True, help="Every folder's, not just this one's.")
@click.option("-n", "--limit", type=click.IntRange(1), help="Only the latest N.", metavar="N")
@json_option
def sessions(everywhere: bool, limit: int | None, as_json: bool) -> None:
    """List this folder's sessions, the latest first."""
    found = list(islice(home().summaries(None if everywhere else workspace()), limit))
    if as_json:
        return say_json(found)
    for summary in found:
        updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.updated))
        place = f"{decode_path(summary.workspace)}  " if everywhere and summary.workspace else ""
        title = one_line(summary.title, 70) if summary.workspace else "(damaged)"
        say(f"{summary.session}  {updated}  {words.size(summary.size):>7}  {place}{title}")
    if found:
        total = words.size(sum(summary.size for summary in found))
        tell(f"{words.counted(len(found), 'session')}, {total}, in {home().sessions}", "dim")
    else:
        tell("No sessions." if everywhere else "No sessions here. --all lists every folder's.")
    return None


@click.command()
@session_argument
@click.option("--all", "everything", is_flag=True, help="Also deltas and pieces of output.")
@click.option("--json", "as_json", is_flag=True, help="Print the log's own lines.")
def log(session: str, everything: bool, as_json: bool) -> None:
    """Show a session's events, one to a line.

    SESSION is an id, the start of one, `last` (the default) or a log's path.
    """
    reader = LogReader(log_named(session))
    if as_json:
        for _, line in reader.with_lines():
            write(line)
    else:
        show_events(reader, everything=everything)
    if reader.torn:
        tell(f"The last {len(reader.torn)} bytes are not a whole event.", "yellow")


def show_events(reader: LogReader, *, everything: bool = False) -> None:
    for event in reader:
        if everything or not isinstance(event, _DETAIL):
            kind = ev.type_of(event)
            clock = time.strftime("%H:%M:%S", time.localtime(event.ts // 1000 % 2**33))
            text = f"{event.seq:>5}  {clock}  {kind:<16} {one_line(words.describe(event))}"
            say(text.rstrip(), _STYLES.get(kind))


@click.command()
@session_argument
@json_option
def status(session: str, as_json: bool) -> None:
    """Show a session's model, context, tokens and cost."""
    reader = LogReader(log_named(session))
    state = folded(reader)
    talk, spent, model = state.conversation, state.spent, state.model
    if as_json:
        return say_json(
            {
                "session": reader.path.stem,
                "workspace": state.workspace,
                "model": model,
                "idle": talk.turn is None,
                "turns": len(talk.prompts),
                "steps": spent.steps,
                "context": {"used": talk.tokens, "window": model.window},
                "usage": spent.usage,
                "cost": spent.known_cost,
                "plan": talk.plan,
                "events": reader.seq,
                "head": reader.chain.head,
            }
        )
    activity = "a turn is open: running, or cut off" if talk.turn else "idle"
    counts = f"{words.counted(len(talk.prompts), 'turn')}, {words.counted(spent.steps, 'step')}"
    share = talk.tokens / max(model.window, 1)
    rows = {
        "session": f"{reader.path.stem} ({activity}), {counts}",
        "workspace": decode_path(state.workspace),
        "model": words.model(model),
        "context": f"{talk.tokens:,} of {model.window:,} tokens ({share:.0%})",
        "used": words.tokens(spent.usage),
        "cost": words.cost(spent),
        "plan": f"\n{'':<11}".join(words.plan(talk.plan)),
        "log": f"{reader.path} ({words.counted(reader.seq, 'event')}, {words.size(reader.size)})",
        "head": reader.chain.head,
        "note": state.too_new and f"this refold cannot continue it: {state.too_new}",
    }
    for name, value in rows.items():
        if value:
            say(f"{name:<11}{value}")
    return None
