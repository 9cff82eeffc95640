"""What `compare` and `eval` share: their flags, and their runs and scores as rows of text."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from refold.cli import words
from refold.cli.options import access_options, choices, model_settings, together
from refold.cli.subject import listed
from refold.cli.terminal import STDOUT, is_terminal, one_line, plain
from refold.events.usage import hit_rate
from refold.events.values import Usage

if TYPE_CHECKING:
    from refold.runtime import AccessChoice, ModelChoice
    from refold.runtime.trials import Run, Score

Row = Sequence[str]

RUN_HEADINGS = ("check", "time", "tokens in", "cached", "tokens out", "cost", "lines", "session")
SCORE_HEADINGS = (
    *("model", "passed", "success", "95% interval", "errors", "median time"),
    *("tokens in", "cached", "tokens out", "cost", "unrelated", "approvals"),
)
UNKNOWN = "-"
_UNEVEN = (
    "Because of errors, the models were judged on different tasks. Do not compare their rates."
)

trial_options: Callable[[Any], Any] = together(
    click.option(
        "--model", "models", multiple=True, metavar="PROVIDER[/MODEL]", help="Give one for each."
    ),
    model_settings,
    access_options,
    click.option(
        "--timeout",
        "timeout_s",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="Stop a model after this long. Default: 1800.",
    ),
)


def chosen(
    models: Sequence[str | None], options: dict[str, Any]
) -> "tuple[list[ModelChoice], AccessChoice]":
    return [choices(options | {"model": name})[0] for name in models], choices(options)[1]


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
        score.model,
        f"{score.passed}/{score.passed + score.failed}",
        UNKNOWN if score.success is None else f"{score.success:.0%}",
        "{:.0%} to {:.0%}".format(*score.interval) if score.interval else UNKNOWN,
        str(score.errors),
        UNKNOWN if score.median_seconds is None else f"{score.median_seconds:.1f} s",
        *_spending(score.usage, score.cost),
        UNKNOWN if score.unrelated is None else str(score.unrelated),
        str(score.approvals),
    )


def remarks(run: "Run") -> Iterator[str]:
    if run.why:
        yield one_line(run.why, 300)
    if run.tests_changed:
        put_back = ", which were put back" * bool(run.task)
        yield f"changed tests{put_back}: {listed(run.tests_changed)}"
    if run.unrelated:
        yield f"unrelated changes: {listed(run.unrelated)}"
    if run.approvals:
        yield f"was denied {words.counted(run.approvals, 'approval')}, as nobody could be asked"


def caveats(runs: "Sequence[Run]") -> list[str]:
    """Why the figures may mislead. A script or a proxy can answer under any model's name."""
    names: dict[str, dict[str, None]] = {}
    judged: dict[str, set[str]] = {}
    for run in runs:
        if run.outcome != "error":
            judged.setdefault(run.model, set()).add(run.task)
        if run.address:
            names.setdefault(run.address, {})[run.model] = None
    uneven = len(set(map(frozenset, judged.values()))) > 1
    return [_UNEVEN] * uneven + [
        f"The figures for {', '.join(models)} are of whatever answers at {address}. "
        "If that is scripted, they say nothing of a model's quality."
        for address, models in names.items()
    ]


def table(rows: Sequence[Row], *, labels: int = 1, repeated: int = 1) -> str:
    """The first `labels` columns are set left, and the others right.

    What does not fit a terminal goes on in a table below, which has the first `repeated` again.
    """
    from rich.cells import cell_len

    room = shutil.get_terminal_size().columns if is_terminal(STDOUT) else math.inf
    columns = []
    for number, column in enumerate(zip(*rows, strict=True)):
        cells = [plain(" ".join(cell.split())) for cell in column]
        width = max(map(cell_len, cells))
        gaps = ((cell, " " * (width - cell_len(cell))) for cell in cells)
        columns.append([cell + gap if number < labels else gap + cell for cell, gap in gaps])
    parts = [columns[: repeated + 1]]
    for more in columns[repeated + 1 :]:
        if cell_len("  ".join(each[0] for each in (*parts[-1], more))) > room:
            parts.append(columns[:repeated])
        parts[-1].append(more)
    return "\n\n".join("\n".join(map("  ".join, zip(*part, strict=True))) for part in parts)


def _spending(usage: Usage, cost: float | None) -> Row:
    cached = UNKNOWN if (rate := hit_rate(usage)) is None else f"{rate:.0%}"
    price = "unknown" if cost is None else f"${cost:.4f}"
    return f"{usage.input:,}", cached, f"{usage.output:,}", price
