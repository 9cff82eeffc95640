"""Formats the report of a replay, for the terminal and for pytest."""

from collections.abc import Iterator

from refold.cli.output import Line
from refold.cli.present.formatting import DIFF_STYLES, counted, size
from refold.runtime.history.replay.report import SERIOUS, Kind, ReplayReport

_HEADINGS: dict[Kind, str] = {
    "decision": "A different decision",
    "result": "A different result",
    "files": "Different files",
    "log": "An incomplete log",
    "wording": "Only the wording differs",
    "output": "Only the output differs",
}
_DIFF_LINES = 200
_LINE_CHARS = 2000


def report_lines(report: ReplayReport) -> Iterator[Line]:
    for each in report.translations:
        remarks = []
        if not each.extends:
            remarks.append("new prefix")
        if not each.fits:
            remarks.append("larger than the context window, so it would be compacted first")
        if each.task:
            remarks.append(f"task {each.task}")
        row = (
            f"{each.seq:>5}  {each.model} ({each.wire})  {size(each.size):>7}  {', '.join(remarks)}"
        )
        yield row.rstrip(), None
    if report.translations:
        yield f"Rendered {counted(len(report.translations), 'request')}; none was sent.", "bold"
    for found in report.differences:
        more = f" (the first of {found.count:,})" if found.count > 1 else ""
        place = f" at event {found.seq}" if found.seq else ""
        if found.subagent:
            place += f" of task {found.task} (subagent {found.subagent})"
        heading = f"{_HEADINGS[found.kind]}{place}{more}: {found.summary}"
        yield heading, "red" if found.kind in SERIOUS else "yellow"
        lines = list(diff_lines(found.diff))
        yield from ((text[:_LINE_CHARS], style) for text, style in lines[:_DIFF_LINES])
        if lines[_DIFF_LINES:] or any(text[_LINE_CHARS:] for text, _ in lines):
            yield "… `refold replay --json` has the whole diff.", "dim"
        yield "", None
    yield from ((note, "yellow") for note in report.notes)
    compared = [counted(report.decisions, "decision"), counted(report.requests, "request")]
    if report.calls is not None:
        compared.append(f"{counted(report.calls, 'call')} run again")
    if report.subagents:
        compared.append(f"with {counted(report.subagents, 'subagent')}")
    if report.differences:
        total = counted(sum(found.count for found in report.differences), "difference")
        yield f"{total} in {', '.join(compared)}.", "bold"
    elif report.decisions or report.calls:
        yield f"Same as recorded: {', '.join(compared)}.", "green"
    else:
        yield "There is nothing to compare.", "bold"


def diff_lines(diff: str) -> Iterator[Line]:
    lines = diff.removesuffix("\n").split("\n") if diff else ()
    return ((line, DIFF_STYLES.get(line[:1])) for line in lines)
