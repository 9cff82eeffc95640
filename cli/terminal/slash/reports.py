"""Commands that run one of refold's subcommands, and put its report into the transcript."""

import os
import re
import shlex
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial

from rich.text import Text

from refold.cli.present.diffs import FileDiff
from refold.cli.terminal import diff_rows, entries, external_programs
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.entries import Entry
from refold.cli.terminal.styled_text import wrapped
from refold.events.errors import UsageError

_DIFF_ROWS = 400
_COLUMNS = re.compile(r".*  (?=\S)")  # A line up to the start of its last column.


def subcommand(
    name: str, *, of_session: bool = True
) -> Callable[[TerminalApp, str], Awaitable[None]]:
    """Return a handler that runs `refold NAME` with the flags that the user typed."""

    async def run(app: TerminalApp, argument: str) -> None:
        try:
            flags = shlex.split(argument)
        except ValueError as error:
            raise UsageError(f"cannot parse the arguments: {str(error).lower()}") from None
        await _report(app, name, *[app.session.id] * of_session, *flags)

    return run


async def export(app: TerminalApp, argument: str) -> None:
    if argument.startswith("-"):
        raise UsageError("give a file name that ends in .html, .md or .refold")
    kinds = {"md": ("export", "--markdown"), "refold": ("export",)}
    command = kinds.get(argument.rpartition(".")[2].lower(), ("view",))
    output = ["-o", os.path.expanduser(argument)] if argument else []
    await _report(app, *command, app.session.id, *output)


async def _report(app: TerminalApp, *arguments: str) -> None:
    workspace, width = app.existing_workspace(), app.screen.width
    with app.waiting("Running"):
        report, remarks = await external_programs.refold_report(workspace, arguments, width - 3)
        if arguments[0] == "diff" and (files := list(diff_rows.files_in(_plain(report)))):
            shown = list(map(_diff_entry, files))
        else:
            lines = report.rstrip().split("\n") if report.strip() else []
            shown = [Entry(partial(_rows, lines))]
        await app.transcript.add_many(shown)
        app.transcript.notes((line, "yellow") for line in remarks.splitlines())


def _diff_entry(diff: FileDiff) -> Entry:
    return entries.edit(lambda: diff, most=_DIFF_ROWS)


def _plain(report: str) -> str:
    return re.sub(r"\x1b\[\d+m", "", report)


def _rows(lines: Sequence[str], width: int) -> Iterator[Text]:
    """Wrap the lines of a report between words, and keep each in its last column."""
    for line in map(Text.from_ansi, lines):
        columns = _COLUMNS.match(line.plain[: width // 2])
        start = columns.end() if columns else 0
        margin = Text.assemble("  ", line[:start])
        yield from wrapped(line[start:], width, margin, " " * margin.cell_len + "  ")
