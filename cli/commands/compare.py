"""`compare`: runs several models from one point of a session, and adopts one result."""

import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import click
import msgspec

from refold.cli.arguments import POINTS, home, json_option, log_named, workspace
from refold.cli.options import amount, trial_choices, trial_options
from refold.cli.output import can_ask, choose_number, one_line, say, say_json, tell, waiting
from refold.cli.present import eval_text, formatting
from refold.cli.progress import ProgressPrinter
from refold.cli.tables import table
from refold.events.errors import RefoldError, UsageError
from refold.runtime import Session

if TYPE_CHECKING:
    from refold.runtime.evals.comparison import Comparison
    from refold.runtime.evals.trial import Run
    from refold.runtime.history.adoption import Adoption

_OUTPUT_LINES = 10


@click.command(epilog=POINTS)
@click.argument("session", required=False)
@click.option("--at", metavar="POINT", help="Default: before the last prompt; with --prompt, now.")
@click.option("--prompt", metavar="TEXT", help="Default: the prompt that followed that point.")
@click.option("--check", metavar="COMMAND", help="Runs on each result, sandboxed. 0 is a pass.")
@click.option("--check-timeout", type=float, default=600, metavar="SECONDS", help="Default: 600.")
@click.option(
    "--adopt",
    metavar="MODEL|RUN",
    help="Adopt this --model's work, unless its check fails. With no --model, an earlier run's.",
)
@trial_options
@click.option("--max-steps", type=int, callback=amount, metavar="N", help="Replies per model.")
@click.option(
    "--max-cost", type=float, callback=amount, metavar="USD", help="Split between models."
)
@json_option
def compare(
    session: str | None, models: tuple[str, ...], adopt: str | None, as_json: bool, **options: Any
) -> int:
    """Give several models one prompt, from any point of a session.

    Each works side by side in its own copy of that point's files. Yours change only if you adopt a
    result, and `refold undo` takes that back.

    \b
      refold compare last --model deepseek --model openai --check "pytest -q"
      refold compare --adopt RUN
    """
    if adopt is not None and not models:
        earlier = _adopt(adopt, None if session is None else log_named(session))
        if as_json:
            say_json({"adoption": earlier})
        return _conclude(earlier, quiet=as_json)
    log = log_named(session or "last")
    if adopt is not None and models.count(adopt) != 1:
        raise UsageError(f"--adopt takes one of the models, once: {', '.join(models)}")
    if adopt is not None and not home().keeps(log):
        raise UsageError(f"{log} is only read. `refold fork` makes a copy that can adopt a result")

    compared = _compare(log, models, options)
    runs, wanted, adoption = compared.runs, None, None
    if not as_json:
        _show(compared)
    if adopt is not None:
        wanted = runs[models.index(adopt)]
    elif not as_json and can_ask() and home().keeps(log) and any(run.changed for run in runs):
        number = choose_number("Adopt which? Enter for none", len(runs))
        if number and (picked := runs[number - 1].session):
            return _conclude(_adopt(picked, log), quiet=False)
    try:
        if wanted and wanted.session and wanted.outcome in ("passed", "unchecked"):
            adoption = _adopt(wanted.session, log)
    finally:
        if as_json:
            extras = {"caveats": eval_text.caveats(runs), "adoption": adoption}
            say_json(msgspec.structs.asdict(compared) | extras)
    if adoption:
        return _conclude(adoption, quiet=as_json)
    if wanted:
        message = f"nothing was adopted: {adopt} did not pass."
        if wanted.changed:
            message += f" To adopt it anyway: refold compare --adopt {wanted.session}"
        raise RefoldError(message)
    tell("To see a run: refold diff SESSION. To adopt it: refold compare --adopt SESSION", "dim")
    return int(any(run.outcome == "error" for run in runs))


def _compare(log: Path, models: tuple[str, ...], options: dict[str, Any]) -> "Comparison":
    from refold.runtime import trials

    def report(run: "Run") -> None:
        # Name the session, so that its work can be found if the other runs are interrupted.
        where = f", in {run.session}" if run.session else ""
        tell(f"{run.model}: {run.outcome} after {run.seconds:.1f} s{where}", "dim")

    choices, access = trial_choices(models, options)
    total = options["max_cost"]
    work = partial(
        trials.compare,
        str(log),
        choices,
        workspace=workspace(),
        at=options["at"],
        prompt=options["prompt"],
        check=options["check"],
        check_timeout_s=options["check_timeout"],
        access=access,
        limits=trials.Limits(
            max_steps=options["max_steps"],
            max_cost=total and total / max(len(models), 1),
            timeout_s=options["timeout_s"],
        ),
        trust=options["trust"],
        on_run=report,
    )
    with waiting("comparing"):
        return anyio.run(work)


def _show(compared: "Comparison") -> None:
    numbered = list(enumerate(compared.runs, 1))
    say(f"From event {compared.at} of {compared.session}: {one_line(compared.prompt, 70)}", "bold")
    rows = [(str(number), run.model, *eval_text.run_row(run)) for number, run in numbered]
    say(table([("", "model", *eval_text.RUN_HEADINGS), *rows], labels=3, repeated=2))
    for number, run in numbered:
        for remark in eval_text.remarks(run):
            say(f"{number}  {run.model}: {remark}", "yellow")
        if run.outcome == "failed" and (lines := run.check_output.rstrip().splitlines()):
            say(f"\nThe end of the check on {number}, {run.model}:")
            say("\n".join(f"  {line[:300]}" for line in lines[-_OUTPUT_LINES:]), "dim")
    for caveat in eval_text.caveats(compared.runs):
        say(caveat, "yellow")


def _adopt(run: str, parent: Path | None) -> "Adoption":
    from refold.runtime.history.adoption import fork_in

    if run.strip() == "last":
        raise UsageError("--adopt takes the session of a run, from the table's last column")
    into = str(parent) if parent else fork_in(log_named(run))[1].parent

    async def work() -> "Adoption":
        progress = ProgressPrinter()
        async with Session(workspace(), resume=into, on_wait=progress.waiting) as opened:
            return await opened.adopt(run)

    # Ignore Ctrl-C from here on, or the user might think that no file changed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with waiting("adopting"):
            return anyio.run(work)
    except UsageError:
        raise
    except RefoldError as error:  # Usually the session is open in another process.
        raise RefoldError(error.cause, f"To try again: refold compare --adopt {run}") from error


def _conclude(adoption: "Adoption", *, quiet: bool) -> int:
    for conflict in adoption.conflicts:
        tell(f"conflict: {formatting.name(conflict.path)}: {conflict.reason}", "red")
    if adoption.conflicts:
        raise RefoldError(
            "nothing was written. Undo the conflicting changes, by hand or with `refold rollback`, "
            f"and then: refold compare --adopt {adoption.run}"
        )
    if adoption.left_out:
        tell(
            f"Never stored, so not adopted: {formatting.uncovered_list(adoption.left_out)}",
            "yellow",
        )
    if quiet:
        return 0
    for change in adoption.changes:
        say(formatting.change(change))
    if adoption.changes:
        instead = ", in place of the earlier work on that prompt" if adoption.replaced else ""
        say(f"Adopted the work of {adoption.model}{instead}. `refold undo` takes this back.")
    else:
        say(f"Nothing to change: your files are as {adoption.model} would have them.")
    return 0
