"""`bisect`: finds the step at which a command starts to fail."""

import os
import shlex
import signal
from typing import TYPE_CHECKING, Any

import click

from refold.cli.arguments import json_option, log_named, session_argument, typed_from
from refold.cli.commands.changes import SelectedSession, call_of, show_patches
from refold.cli.output import one_line, say, say_json, tell, waiting
from refold.cli.present import formatting
from refold.events.errors import UsageError
from refold.events.files import decode_path
from refold.events.state import snapshot_at

if TYPE_CHECKING:
    from refold.runtime.history.bisect import Bisection, BisectStep
    from refold.runtime.history.origin import Origin

_OUTPUT_LINES = 15
_CANNOT_RUN = (126, 127)  # The shell's codes for "not executable" and "not found".
_NOT_FOUND = {
    "nothing_changed": "No file changed on this session's branch, so there is nothing to try.",
    "always_fails": "The command fails from the start, and at every step that was tried.",
    "fixed": "The command fails from the start, and passes at the end. No step broke it.",
    "never_fails": "The command passes at every step that was tried, the last one included. "
    "Edits made since the session's last call are not in its log.",
}


class _EndsWithCommand(click.Command):
    """Takes everything after `--` as the command, so that the session can be left out."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.allow_extra_args = cut == len(args)  # Report the missing `--` instead.
        rest = super().parse_args(ctx, args[:cut])
        given = args[cut + 1 :]
        if not "".join(given).strip():
            ctx.fail("Give a command after `--`, as in: refold bisect last -- pytest -x.")
        ctx.params["command"] = given[0] if len(given) == 1 else shlex.join(given)
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND"]


@click.command(cls=_EndsWithCommand)
@session_argument
@click.option("--link", "links", multiple=True, metavar="DIR", help="Link DIR, read-only.")
@click.option(
    "--timeout",
    "timeout_s",
    type=float,
    default=600,
    metavar="SECONDS",
    help="A run that takes longer fails. Default: 600.",
)
@json_option
@waiting("bisecting")
def bisect(
    session: str, links: tuple[str, ...], timeout_s: float, as_json: bool, command: str
) -> int:
    """Find the step at which a command starts to fail.

    It runs on the recorded files in a temporary folder, sandboxed and offline. .git and ignored
    folders are not in the log: link what the command needs, as in --link .venv.

    Exits 0 if it finds the step, and 1 if there is none.
    """
    import anyio

    if not 0 < timeout_s < 10**6:
        raise UsageError("--timeout must be above 0 and below a million seconds")
    selected = SelectedSession(log_named(session))
    base = typed_from(selected.folder)
    linked = [os.path.relpath(base / link, selected.folder) for link in links]
    for ending in (signal.SIGTERM, signal.SIGHUP):  # Clean up as after Ctrl-C.
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    found = anyio.run(_search, selected, linked, command, timeout_s)

    lacking = [
        gap
        for gap in found.uncovered
        if gap.reason != "refold's own" and decode_path(gap.path) not in linked
    ]
    if lacking:
        tell(
            f"Not in the log, so not there (--link adds one): {formatting.uncovered_list(lacking)}",
            "yellow",
        )
    if found.trials and all(trial.exit_code in _CANNOT_RUN for trial in found.trials):
        reason = one_line(found.trials[-1].output[-300:], 300)
        raise UsageError(f"the command could not be run at any step that was tried: {reason}")
    step = _culprit(selected, found)
    if as_json:
        say_json({"outcome": found.outcome, "step": step, "trials": found.trials})
    elif step:
        _show_culprit(selected, step, found)
    else:
        say(_NOT_FOUND[found.outcome])
        if found.outcome == "always_fails":
            _show_output(found.trials[0])
    return 0 if step else 1


async def _search(
    selected: SelectedSession, linked: list[str], command: str, timeout_s: float
) -> "Bisection":
    from refold.runtime.history.bisect import Bisector
    from refold.runtime.history.scratch_copy import open_scratch

    def report(trial: "BisectStep") -> None:
        verdict = "times out" if trial.timed_out else f"fails (exit {trial.exit_code})"
        tell(f"  {'passes' if trial.passed else verdict}", "dim")

    hidden = access.hidden if (access := selected.state.authority.access) else ()
    async with open_scratch(selected.home, selected.folder, os.environ, linked, hidden) as scratch:
        bisector = Bisector(
            selected.state,
            selected.home,
            selected.folder,
            scratch,
            command=command,
            workdir=selected.inside("."),
            timeout_s=timeout_s,
            on_start=lambda seq: tell(f"running on the files of event {seq}…", "dim"),
            on_trial=report,
        )
        if steps := bisector.steps[1:]:
            tell(
                f"Searching {formatting.counted(len(steps), 'step')} in a temporary folder. "
                ".git and ignored folders are not in the log."
            )
        return await bisector.run()


def _culprit(selected: SelectedSession, found: "Bisection") -> dict[str, Any] | None:
    from refold.runtime.history.later_work import reverted_paths
    from refold.runtime.history.origin import origins

    if not (found.good and found.bad):
        return None
    origin = origins(selected.state).get(found.bad.seq)
    by = "user" if not origin else "revert" if origin.tool == "revert" else "agent"
    by = "uncertain" if found.bad.cause in ("uncertain", "shared") else by
    can_roll_back = by in ("agent", "revert") and not selected.state.parent
    reverts = reverted_paths(selected.state).get(found.bad.seq, {})
    is_reverted = reverts and all(c.path in reverts for c in found.bad.changes if c.is_of_a_file)
    ignored = selected.ignored(found.changes, found.good.seq)
    changes = [change for change in found.changes if change.path not in ignored]
    return {
        "seq": found.bad.seq,
        "by": by,
        "turn": len(snapshot_at(selected.state, found.bad.seq).conversation.prompts),
        "origin": origin,
        "last_good": found.good.seq,
        # A rollback keeps any change that is not certainly the agent's.
        "rollback_to": origin.seq - 1 if origin and can_roll_back else None,
        "revert_call": origin.seq if origin and can_roll_back and not is_reverted else None,
        "reverted_at": max(reverts.values()) if is_reverted else None,
        "files": list(selected.files(changes, selected.home.blobs)),
        "ignored": sorted(ignored),
    }


def _show_culprit(selected: SelectedSession, step: dict[str, Any], found: "Bisection") -> None:
    origin: Origin | None = step["origin"]
    if step["by"] == "revert":
        say(f"The command starts to fail with the revert at event {step['seq']}.", "bold")
    elif origin:
        say(f"The command starts to fail in turn {origin.turn}: {one_line(origin.prompt)}", "bold")
        say(f"{origin.model}, {call_of(origin)}")
    else:
        say("The command starts to fail after an edit of yours, not the agent's.", "bold")
        say(f"It was noticed at event {step['seq']}, in turn {step['turn']}.")
    if step["by"] == "uncertain":
        say("Whether that call or you made this change is uncertain.", "yellow")
    say()
    show_patches(step["files"])
    if step["ignored"]:
        say(f"Changed, but ignored and so not shown: {formatting.names(step['ignored'])}", "yellow")
    _show_output(next(trial for trial in found.trials if trial.seq == step["seq"]))
    if step["rollback_to"]:
        rollback = f"refold rollback {selected.name} --to {step['rollback_to']}"
        before = "that call, and all its tasks" if origin and origin.task else "it"
        if step["reverted_at"]:
            say(f"\nThat change has since been reverted, at event {step['reverted_at']}.")
        else:
            revert = f"refold revert {selected.name} --call {step['revert_call']}"
            say(f"\nTo take back only that change, and keep later work: {revert}")
        say(f"To go back to just before {before}: {rollback}")
    else:
        fork = f"refold fork {selected.name} --at {step['last_good']} --into DIR"
        why = "" if selected.state.parent else "A rollback would keep this change. "
        say(f"\n{why}To get the files that passed: {fork}")


def _show_output(trial: "BisectStep") -> None:
    if lines := trial.output.rstrip().splitlines()[-_OUTPUT_LINES:]:
        say("\nThe end of its output:")
        say("\n".join(f"  {line[:300]}" for line in lines), "dim")
