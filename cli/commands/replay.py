"""`replay` and `request`: offline commands that write nothing to the project."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from refold.cli.arguments import home, json_option, log_named, session_argument, workspace
from refold.cli.output import STDOUT, one_line, say, say_json, say_lines, tell, waiting, write
from refold.events.errors import UsageError
from refold.events.store.blobs import digest_of

if TYPE_CHECKING:
    from refold.events.types import ModelRequested
    from refold.runtime.history.replay.recording import Recording

_model_option = click.option(
    "--model", metavar="PROVIDER[/MODEL]", help="Render for this model instead. Nothing is sent."
)
_transport_option = click.option(
    "--transport",
    type=click.Choice(["responses", "chat", "messages"]),
    help="Render for this API instead.",
)


@click.command()
@session_argument
@click.option("--exec", "execute", is_flag=True, help="Also run its commands and patches again.")
@click.option(
    "--link",
    "links",
    multiple=True,
    metavar="PATH",
    help="With --exec, link what the log lacks, such as .venv. It is only read.",
)
@click.option("--strict", is_flag=True, help="Also exit 1 if only wording or output differs.")
@_model_option
@_transport_option
@click.option("--watch", is_flag=True, help="Play it in the terminal instead.")
@click.option("--speed", type=float, metavar="N", help="Watch at N times the recorded pace.")
@click.option("--step", is_flag=True, help="Watch one event at a time, with the state.")
@json_option
def replay(
    session: str,
    execute: bool,
    links: tuple[str, ...],
    strict: bool,
    watch: bool,
    speed: float | None,
    step: bool,
    as_json: bool,
    **choice: Any,
) -> int:
    """Replay a session offline, and show the first difference.

    SESSION is an id, `last` (the default), a log or an export. It needs no key or network.
    --exec works in a temporary folder, sandboxed. Exits 1 if a decision, an exit code or a
    file differs.
    """
    from refold.cli.present.replay_text import report_lines
    from refold.runtime import ModelChoice
    from refold.runtime.history.replay import run

    if links and not execute:
        raise UsageError("--link goes with --exec")
    if watch or step or speed is not None:
        if execute or strict or as_json or any(choice.values()):
            raise UsageError("--watch only plays the recording. It takes --speed or --step")
        return _watch(log_named(session), 1.0 if speed is None else speed, step)
    with waiting("replaying"):
        report = run.replay(
            log_named(session),
            home(),
            workspace(),
            execute=execute,
            links=links,
            choice=ModelChoice(**choice) if any(choice.values()) else None,
            on_call=lambda seq, command: tell(f"{seq:>5}  {one_line(command)}", "dim"),
        )
    passed = report.passes(strict=strict)
    if as_json:
        say_json({"passed": passed, **msgspec.to_builtins(report)})
    else:
        say_lines(report_lines(report))
    return 0 if passed else 1


@click.command()
@session_argument
@click.option(
    "--at",
    metavar="POINT",
    help="A model_requested event's number, or turn:N for that turn's first. Default: the last.",
)
@click.option("--diff", is_flag=True, help="Show what changed since the request before, and why.")
@_model_option
@_transport_option
@json_option
def request(session: str, at: str | None, diff: bool, as_json: bool, **choice: Any) -> None:
    """Print the exact bytes that the model was sent.

    They are rebuilt from the log alone, so an upgrade of refold never changes them.
    """
    from refold.runtime import ModelChoice
    from refold.runtime.config.settings import load
    from refold.runtime.history.archive import opened
    from refold.runtime.history.replay import requests
    from refold.runtime.history.replay.recording import Recording
    from refold.runtime.loop.render import render

    is_translated = any(choice.values())
    if diff and is_translated:
        raise UsageError("--diff compares what was sent, so it takes no --model or --transport")
    with opened(log_named(session), home()) as (path, blobs):
        with waiting("reading the log"):
            recording = Recording(path, blobs)
            asked = requests.request_at(recording, at)
        if asked.redacted:
            tell("Text in this request was redacted later, so it is not exactly as sent.", "yellow")
        if diff:
            _show_change(recording, asked, as_json)
            return
        if is_translated:
            state = requests.state_before(recording, asked)
            settings = load(home().folder, os.environ)
            body = render(requests.with_model(state, ModelChoice(**choice), settings), blobs)
        else:
            body = requests.body_of(recording, asked)
    if as_json:
        facts = {"seq": asked.seq, "size": len(body), "sha256": digest_of(body)}
        say_json(facts | {"redacted": asked.redacted, "body": body.decode()})
        return
    # JSON leaves some control characters unescaped, and a terminal would obey them.
    if os.isatty(STDOUT):
        say(body.decode())
    else:
        write(body)


def _show_change(recording: "Recording", asked: "ModelRequested", as_json: bool) -> None:
    from refold.cli.present.replay_text import diff_lines
    from refold.runtime.history.replay.requests import change_from_previous

    change = change_from_previous(recording, asked)
    if as_json:
        say_json(change)
        return
    say_lines(diff_lines(change.diff))
    shared = f"{change.shared:,} of its {asked.size:,} bytes"
    if change.previous is None:
        say(f"Request {change.seq} is the session's first.", "bold")
        return
    if change.extends:
        say(f"Request {change.seq} extends {change.previous}: {shared} are the same.", "bold")
        return
    why = "; ".join(change.reasons)
    say(f"Request {change.seq} breaks the prefix after {shared}: {why}.", "yellow")


def _watch(source: Path, speed: float, step: bool) -> int:
    from refold.cli.commands import watch
    from refold.runtime.history.archive import opened
    from refold.runtime.history.replay.recording import Recording

    if not speed > 0:
        raise UsageError("--speed must be more than 0")
    with opened(source, home()) as (path, blobs):
        recording = Recording(path, blobs)
        if step:
            watch.step(recording)
        else:
            watch.play(recording, speed)
    return 0
