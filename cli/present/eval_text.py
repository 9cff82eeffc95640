"""Formats the runs and scores of `compare` and `eval` as rows of text."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.tables import Row
from refold.events.values import Usage
from refold.events.views.usage import hit_rate

if TYPE_CHECKING:
    from refold.runtime.evals.scores import Difference, Score
    from refold.runtime.evals.trial import Run


RUN_HEADINGS = ("check", "time", "tokens in", "cached", "tokens out", "cost", "lines", "session")
SCORE_HEADINGS = (
    *("model", "passed", "success", "95% interval", "errors", "median time"),
    *("tokens in", "cached", "tokens out", "cost", "unrelated", "approvals"),
)
DIFFERENCE_HEADINGS = ("model", "against", "tasks", "better", "worse", "difference", "p")
UNKNOWN = "-"
_DIFFERENT_TASKS = (
    "Because of errors, the models were judged on different tasks. Do not compare their rates."
)


def run_row(run: "Run") -> Row:
    return (
        run.outcome,
        f"{run.seconds:.1f} s",
        *_spending(run.usage, run.cost),
        f"+{run.added} -{run.removed}",
        run.session or UNKNOWN,
    )


def score_row(score: "Score") -> Row:
    return (
        score.label,
        f"{score.passed}/{score.passed + score.failed}",
        UNKNOWN if score.success is None else f"{score.success:.0%}",
        "{:.0%} to {:.0%}".format(*score.interval) if score.interval else UNKNOWN,
        str(score.errors),
        UNKNOWN if score.median_seconds is None else f"{score.median_seconds:.1f} s",
        *_spending(score.usage, score.cost),
        UNKNOWN if score.unrelated is None else str(score.unrelated),
        str(score.approvals),
    )


def difference_row(found: "Difference") -> Row:
    p_value = found.p_value
    return (
        found.contender,
        found.baseline,
        *map(str, (found.tasks, found.better, found.worse)),
        UNKNOWN if found.difference is None else f"{found.difference * 100:+.0f} points",
        UNKNOWN if p_value is None else "<0.001" if p_value < 0.001 else f"{p_value:.3f}",
    )


def remarks(run: "Run") -> Iterator[str]:
    if run.why:
        yield one_line(run.why, 300)
    if run.tests_changed:
        restored = ", which were restored" if run.task else ""
        yield f"changed tests{restored}: {formatting.names(run.tests_changed)}"
    if run.unrelated:
        yield f"unrelated changes: {formatting.names(run.unrelated)}"
    if run.approvals:
        approvals = formatting.counted(run.approvals, "approval")
        yield f"was denied {approvals}, because there was no user to ask"


def caveats(runs: "Sequence[Run]") -> list[str]:
    """Return the reasons why the figures may mislead."""
    names: dict[str, dict[str, None]] = {}
    judged: dict[str, set[str]] = {}
    for run in runs:
        if run.outcome != "error":
            judged.setdefault(run.label, set()).add(run.task)
        if run.address:
            names.setdefault(run.address, {})[run.model] = None
    uneven = len(set(map(frozenset, judged.values()))) > 1
    found = [
        f"The figures for {', '.join(models)} come from the server at {address}. "
        "If that server is scripted, they say nothing about a model's quality."
        for address, models in names.items()
    ]
    return [_DIFFERENT_TASKS, *found] if uneven else found


def _spending(usage: Usage, cost: float | None) -> Row:
    cached = UNKNOWN if (rate := hit_rate(usage)) is None else f"{rate:.0%}"
    price = "unknown" if cost is None else f"${cost:.4f}"
    return f"{usage.input:,}", cached, f"{usage.output:,}", price
