"""`eval`: measures models on a file of tasks."""

from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import click
import msgspec

from refold.cli.arguments import json_option, workspace
from refold.cli.options import amount, eval_options, trial_choices
from refold.cli.output import one_line, say, say_json, tell, waiting
from refold.cli.present import eval_text, formatting
from refold.cli.tables import table
from refold.events.errors import UsageError

if TYPE_CHECKING:
    from refold.runtime.evals.evaluation import Evaluation
    from refold.runtime.evals.trial import Run


@click.command("eval")
@click.argument("tasks", required=False)
@click.option("--examples", is_flag=True, help="Run the five tasks that come with refold.")
@click.option(
    "--repeats", type=click.IntRange(1), default=1, metavar="N", help="Runs of each task."
)
@click.option("--jobs", type=int, default=4, metavar="N", help="Runs at a time. Default: 4.")
@click.option("--html", metavar="FILE", help="Write a report, with a view of each run beside it.")
@click.option("--fresh", is_flag=True, help="Also repeat the runs that already finished.")
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT or auto.")
@click.option("--send-keys", is_flag=True, help="Send your keys to Ray's workers, unencrypted.")
@eval_options
@click.option("--max-steps", type=int, callback=amount, metavar="N", help="Replies, for each run.")
@click.option("--max-run-cost", type=float, callback=amount, metavar="USD", help="For each run.")
@click.option("--max-cost", type=float, callback=amount, metavar="USD", help="For all runs.")
@json_option
def evaluate(
    tasks: str | None, examples: bool, html: str | None, as_json: bool, **options: Any
) -> int:
    """Measure models on a file of tasks.

    Repeat --model, --effort or --harness to compare them on the same tasks. Run it again to
    resume after an interruption. Exits 0 if every run was judged, whether it passed or failed.
    TASKS is TOML, with one such table for each task:

    \b
      [[task]]
      name = "leap-year"
      folder = "calendar"        # From this file. Add commit = "..." for a commit's files.
      prompt = "Fix February."
      check = "pytest -q"
    """
    from refold.cli.html.evaluation import EvalPage
    from refold.runtime import trials

    def progress(run: "Run", done: int, total: int) -> None:
        tell(f"[{done}/{total}] {_label(run)}: {run.outcome} after {run.seconds:.1f} s", "dim")

    if (tasks is not None) == examples:
        raise UsageError("name a task file, or use --examples")
    if options["trust"]:
        raise UsageError("--trust does not apply: a task's own settings can only restrict it")
    if options["send_keys"] and options["ray"] is None:
        raise UsageError("--send-keys goes with --ray")
    report = None if html is None else EvalPage(workspace() / html)
    efforts, harnesses = options.pop("effort"), options.pop("harness")
    choices, access = trial_choices(options["models"] or [None], options)
    work = partial(
        trials.evaluate,
        trials.EXAMPLES if tasks is None else tasks,
        choices,
        workspace=workspace(),
        efforts=efforts,
        harnesses=harnesses,
        access=access,
        limits=trials.Limits(
            max_steps=options["max_steps"],
            max_cost=options["max_run_cost"],
            timeout_s=options["timeout_s"],
        ),
        leave_out=(report.page, report.views) if report else (),
        on_run=progress,
        **{n: options[n] for n in ("repeats", "jobs", "max_cost", "fresh", "ray", "send_keys")},
    )
    try:
        with waiting("evaluating"):
            evaluation = anyio.run(work)
    except KeyboardInterrupt:
        tell(
            "refold: interrupted. Finished runs are kept: the same command does the rest", "yellow"
        )
        raise
    if as_json:
        caveats = eval_text.caveats(evaluation.runs)
        say_json(msgspec.structs.asdict(evaluation) | {"caveats": caveats})
    else:
        _show(evaluation)
    if report:
        report.write(evaluation)
        tell(f"The report is {report.page}")
    if evaluation.reused:
        reused = formatting.counted(evaluation.reused, "run")
        tell(f"{reused} had finished before. --fresh repeats them.")
    if errors := sum(score.errors for score in evaluation.scores):
        tell(
            f"{formatting.counted(errors, 'run')} not judged. The same command tries again.",
            "yellow",
        )
    return 3 if evaluation.out_of_money else int(errors > 0)


def _show(evaluation: "Evaluation") -> None:
    rows = [(_task(run), run.label, *eval_text.run_row(run)) for run in evaluation.runs]
    headings = ("task", "model", *eval_text.RUN_HEADINGS)
    say(table([headings, *rows], labels=3, repeated=2))
    remarked: dict[str, list[Run]] = {}
    for run in evaluation.runs:
        for remark in eval_text.remarks(run):
            remarked.setdefault(remark, []).append(run)
    for remark, (first, *rest) in remarked.items():
        others = f" and {formatting.counted(len(rest), 'other run')}" if rest else ""
        say(f"{_label(first)}{others}: {remark}", "yellow")
    say()
    scores = map(eval_text.score_row, evaluation.scores)
    say(table([eval_text.SCORE_HEADINGS, *scores]))
    say(evaluation.method, "dim")
    if evaluation.differences:
        differences = map(eval_text.difference_row, evaluation.differences)
        say()
        say(table([eval_text.DIFFERENCE_HEADINGS, *differences], labels=2))
        say(evaluation.paired_method, "dim")
    for caveat in eval_text.caveats(evaluation.runs):
        say(caveat, "yellow")


def _label(run: "Run") -> str:
    return f"{_task(run)}, {run.label}"


def _task(run: "Run") -> str:
    return one_line(run.task) + (f" #{run.repeat}" if run.repeat > 1 else "")
