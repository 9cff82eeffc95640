"""Renders an eval as one page without scripts, which links to each run's page."""

import html
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from refold.cli.arguments import home
from refold.cli.html.render import is_unrelated_file, page_of, read_session, static_page
from refold.cli.output import plain, tell, waiting
from refold.cli.present import eval_text, formatting
from refold.events.errors import RefoldError, UsageError
from refold.runtime.sharing.export import replacing

if TYPE_CHECKING:
    from refold.runtime.evals.evaluation import Evaluation
    from refold.runtime.evals.trial import Run

_ORDER = ("failed", "error", "unchecked", "passed")
_OUTPUT_LINES, _OUTPUT_WIDTH = 8, 300


class EvalPage:
    """The report of an eval. Create it before the runs, so that a bad path fails early."""

    def __init__(self, page: Path) -> None:
        if is_unrelated_file(page):
            raise UsageError(f"{page} exists, and is not an earlier report. Name another file")
        self.page = page
        self.views = page.with_name(f"{page.stem}-runs")
        if not page.parent.is_dir() or page.resolve().is_relative_to(home().folder):
            raise UsageError(f"cannot write {page}: its folder is missing or in refold's home")
        if self.views.exists() and not self.views.is_dir():
            raise UsageError(
                f"{self.views} must be a folder for the runs' pages. Name another file"
            )

    def write(self, evaluation: "Evaluation") -> None:
        self.views.mkdir(exist_ok=True)
        ordered = sorted(evaluation.runs, key=lambda run: _ORDER.index(run.outcome))
        with waiting("drawing the runs"):
            runs = [
                f'<section id="{outcome}">{"".join(map(self._run, group))}</section>'
                for outcome, group in groupby(ordered, lambda run: run.outcome)
            ]
        counts = Counter(run.outcome for run in ordered)
        words = {name: f"{count:,} {name}" for name, count in counts.items()}
        if "error" in words:
            words["error"] = formatting.counted(counts["error"], "error")
        tally = (f'<a class="{name}" href="#{name}">{text}</a>' for name, text in words.items())
        body = (
            f'<h1>refold eval</h1><p class="tally">{", ".join(tally)}</p>',
            *(f'<p class="caveat">{_text(text)}</p>' for text in eval_text.caveats(ordered)),
            _table(eval_text.SCORE_HEADINGS, map(eval_text.score_row, evaluation.scores)),
            f'<p class="faint">{_text(evaluation.method)}</p><h2>Runs</h2>',
            *runs,
        )
        with replacing(self.page, self.views, home()) as file:
            file.write(static_page("refold eval", "\n".join(body)))

    def _run(self, run: "Run") -> str:
        """Write a run's own page, and return its card: the outcome and its reason come first."""
        check, link = _with_run(None, run), ""
        if run.session:
            try:
                check, link = self._write_view(run, run.session)
            except RefoldError as error:  # Still write the report if one run's page fails.
                tell(f"refold: {error}", "yellow")
        figures = list(zip(eval_text.RUN_HEADINGS, eval_text.run_row(run), strict=True))[1:]
        # The output comes from the run's page, so it is redacted.
        ending = check["output"].split("\n")[-_OUTPUT_LINES:] if run.outcome != "passed" else []
        output = "\n".join(line[:_OUTPUT_WIDTH] for line in ending)
        return "".join(
            (
                f'<article class="{run.outcome}"><h3><b>{run.outcome}</b> ',
                f"{_text(check['subject'])}</h3>",
                *(f"<p>{_text(reason)}</p>" for reason in check["reasons"]),
                output and f"<pre>{_text(output)}</pre>",
                '<p class="faint">',
                *(f"<span>{_text(f'{name} {value}')}</span> " for name, value in figures),
                f"{link}</p></article>",
            )
        )

    def _write_view(self, run: "Run", session: str) -> tuple[dict[str, Any], str]:
        log, view = home().log_path(session), self.views / f"{session}.html"
        data = read_session(log, redact=True)
        check = data["summary"]["check"] = _with_run(data["summary"]["check"], run)
        with replacing(view, log, home()) as file:
            file.write(page_of(data))
        address = quote(bytes(view.relative_to(self.page.parent)))
        return check, f'<a href="./{address}">Open the run</a>'


def _with_run(check: dict[str, Any] | None, run: "Run") -> dict[str, Any]:
    """Add what only the eval knows to the check in a run's log."""
    return {
        "outcome": run.outcome,
        "subject": f"{run.task}, {run.model}" + f", repeat {run.repeat}" * (run.repeat > 1),
        "reasons": [*(check["reasons"] if check else ()), *eval_text.remarks(run)],
        "output": check["output"] if check else "",
    }


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table. Each cell has its heading too, which a narrow screen shows beside it."""
    head = "".join(f"<th>{_text(heading)}</th>" for heading in headings)
    body = (
        "".join(
            f'<td data-heading="{_text(heading)}">{_text(cell)}</td>'
            for heading, cell in zip(headings, row, strict=True)
        )
        for row in rows
    )
    lines = (f"<tr>{row}</tr>" for row in body)
    return "\n".join((f"<table><thead><tr>{head}</tr></thead>", *lines, "</table>"))


def _text(text: str) -> str:
    return html.escape(plain(text))
