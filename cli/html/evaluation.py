"""Renders an eval as one page without scripts, which links to each run's page."""

import html
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from refold.cli.arguments import home
from refold.cli.html.render import is_unrelated_file, session_page, static_page
from refold.cli.output import plain, tell, waiting
from refold.cli.present import eval_text
from refold.events.errors import RefoldError, UsageError
from refold.runtime.sharing.export import replacing

if TYPE_CHECKING:
    from refold.runtime.evals.evaluation import Evaluation
    from refold.runtime.evals.trial import Run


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
        with waiting("drawing the runs"):
            runs = [self._run(run) for run in evaluation.runs]
        caveats = eval_text.caveats(evaluation.runs)
        scores = (_cells(eval_text.score_row(score)) for score in evaluation.scores)
        body = (
            "<h1>refold eval</h1>",
            *(f'<p class="caveat">{_text(caveat)}</p>' for caveat in caveats),
            _table(eval_text.SCORE_HEADINGS, scores),
            f"<p>{_text(evaluation.method)}</p>",
            _differences(evaluation),
            "<h2>Runs</h2>",
            _table(("task", "repeat", "model", *eval_text.RUN_HEADINGS, "remarks"), runs),
        )
        with replacing(self.page, self.views, home()) as file:
            file.write(static_page("refold eval", "\n".join(body)))

    def _run(self, run: "Run") -> str:
        outcome, *figures, _ = eval_text.run_row(run)
        remarks = "<br>".join(map(_text, eval_text.remarks(run)))
        return (
            f"{_cells((run.task, str(run.repeat), run.label))}"
            f'<td class="{_text(outcome)}">{_text(outcome)}</td>{_cells(figures)}'
            f'<td>{self._link(run.session)}</td><td class="remarks">{remarks}</td>'
        )

    def _link(self, session: str | None) -> str:
        if session is None:
            return eval_text.UNKNOWN
        log = home().log_path(session)
        view = self.views / f"{session}.html"
        try:
            with replacing(view, log, home()) as file:
                file.write(session_page(log, redact=True))
        except RefoldError as error:  # Still write the report if one run's page fails.
            tell(f"refold: {error}", "yellow")
            return _text(session)
        address = quote(bytes(view.relative_to(self.page.parent)))
        return f'<a href="./{address}">{_text(session)}</a>'


def _differences(evaluation: "Evaluation") -> str:
    rows = [_cells(eval_text.difference_row(each)) for each in evaluation.differences]
    table = _table(eval_text.DIFFERENCE_HEADINGS, rows)
    return f"<h2>Differences</h2>{table}<p>{_text(evaluation.paired_method)}</p>" if rows else ""


def _table(headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{_text(heading)}</th>" for heading in headings)
    return "\n".join((f"<table><tr>{head}</tr>", *(f"<tr>{row}</tr>" for row in rows), "</table>"))


def _cells(texts: Iterable[str]) -> str:
    return "".join(f"<td>{_text(text)}</td>" for text in texts)


def _text(text: str) -> str:
    return html.escape(plain(text))
