"""Draws prompts, calls, diffs and plans as rows of styled text."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat

from rich.text import Text

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.present.diffs import FileDiff
from refold.cli.present.event_text import describe
from refold.cli.present.records import Call
from refold.cli.terminal.markdown_stream import highlighted
from refold.cli.terminal.styled_text import ACCENT, cropped, paragraphs, printed, safe, wrapped
from refold.events import types as ev
from refold.events.files import encode_path
from refold.events.history import ToolResult
from refold.events.team import Team
from refold.events.values import PlanStep

OUTPUT_ROWS = 5
USER_MARK = Text("! ", "bold magenta")
_COMMAND_ROWS, _DIFF_ROWS, _PROMPT_ROWS, _USER_OUTPUT_ROWS = 6, 30, 16, 60
_DRAWN_ROWS = 200
_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_FILE = re.compile(r"^diff --git (.*)", re.MULTILINE)
_UNSHOWN_HEADERS = ("diff ", "index ", "--- ", "+++ ", "deleted file ", "new file mode 100644")
_SIGNS = {"+": "green", "-": "red"}
_STEPS = {"completed": ("✓", "dim"), "in_progress": ("▸", f"bold {ACCENT}"), "pending": ("○", "")}
_PROPOSED = {"added": "Add", "deleted": "Delete", "modified": "Edit"}
_DONE = {"added": "Added", "deleted": "Deleted", "modified": "Edited"}


class Folding:
    """Shortens long blocks unless `is_open` is set, and records whether it did."""

    def __init__(self, *, is_open: bool = False) -> None:
        self.is_open = is_open
        self.was_shortened = False

    def fold(self, rows: Iterable[Text], most: int, margin: str, *, tail: int = 0) -> list[Text]:
        rows = list(rows)
        if self.is_open or len(rows) <= most + 1:
            return rows
        self.was_shortened = True
        gap = Text(f"{margin}… {len(rows) - most:,} more lines (Ctrl-O)", "dim")
        return [*rows[: most - tail], gap, *rows[len(rows) - tail :]]


def prompt(message: ev.UserMessage, width: int, folding: Folding) -> list[Text]:
    rows = typed(message.text, width)
    images = [safe(f"  [image: {image.name}]", "dim") for image in message.images]
    return folding.fold(rows, _PROMPT_ROWS, "  ", tail=4) + images


def typed(text: str, width: int) -> list[Text]:
    return paragraphs(text, width, "bold", Text("› ", f"bold {ACCENT}"))


def command(text: str, first: Text | str = "  ", sign: str = "$ ") -> list[Text]:
    """Draw a command without wrapping it, so that what is approved or copied is what runs."""
    head, *rest = highlighted(text, "bash")
    return [Text.assemble(first, (sign, "dim"), head), *(Text("    ") + row for row in rest)]


def heading(call: Call, colour: str, width: int, folding: Folding) -> list[Text]:
    dot = Text("● ", colour)
    if call.command is not None:
        return folding.fold(command(call.command, dot), _COMMAND_ROWS, "    ")
    verb, _, rest = one_line(call.title, 200).partition(" ")
    return [cropped(Text.assemble(dot, safe(verb, "bold"), " ", safe(rest)), width)]


def finished_call(call: Call, result: ToolResult, width: int, folding: Folding) -> list[Text]:
    """Draw a call with its output, how it ended and the files that it changed."""
    finished = result.finished
    colour = formatting.SEVERITY_STYLES[call.severity]
    rows = heading(call, ACCENT if finished.outcome == "running" else colour, width, folding)
    rows += _output(formatting.output(call.printed), width, folding)
    if finished.outcome == "running":
        rows.append(Text("  └ left running in the background (/jobs)", "dim"))
    elif finished.outcome != "ok" or finished.note:
        # The note is written for the model. After an interrupt, it tells the user nothing new.
        note = "" if finished.outcome in ("interrupted", "not_run") else finished.note
        ending = ": ".join(filter(None, (formatting.outcome(finished), note)))
        style = "dim" if finished.outcome == "ok" else colour
        rows += folding.fold(paragraphs(ending, width, style, Text("  └ ", "dim")), 6, "    ")
    changed = (safe(f"    {formatting.change(change)}", "yellow") for change in call.side_effects)
    return rows + folding.fold(changed, OUTPUT_ROWS, "    ")


def user_command(
    text: str, finished: ev.UserCommandFinished, width: int, folding: Folding
) -> list[Text]:
    """Draw a `!` command. The user ran it to read its output, so more of that is shown."""
    rows = (safe(f"  {line}") for line in printed(finished.output))
    shown = command(text, USER_MARK, "")
    shown += folding.fold(rows, _USER_OUTPUT_ROWS, "  ", tail=_USER_OUTPUT_ROWS // 2)
    if finished.exit_code != 0:
        shown.append(Text(f"  └ {describe(finished)}", "red"))
    return shown


def subagents(team: Team, news: Mapping[str, str], width: int) -> list[Text]:
    """Draw a line for each subagent that is working, and one that counts the finished tasks."""
    rows = [
        Text.assemble(
            ("  ▸ ", ACCENT), safe(f"{name} ({started.role}) "), safe(news.get(name, ""), "dim")
        )
        for name, started in team.started.items()
        if name not in team.finished and started.seq > team.planned.seq
    ]
    tasks = team.planned.tasks
    ended = sum(task.id in team.finished for task in tasks)
    rows.append(Text(f"  {ended} of {formatting.counted(len(tasks), 'task')} ended", "dim"))
    return [cropped(row, width) for row in rows]


def _output(text: str, width: int, folding: Folding) -> list[Text]:
    lines = printed(text)
    rows = (safe(f"  │ {line}", "dim") for line in lines)
    shown = folding.fold(rows, OUTPUT_ROWS, "  │ ", tail=OUTPUT_ROWS - 1)
    if folding.is_open:
        return shown
    folding.was_shortened |= any(row.cell_len >= width for row in shown)
    return [cropped(row, width) for row in shown]


def edited(diff: FileDiff, width: int, folding: Folding) -> list[Text]:
    most = OUTPUT_ROWS if diff.status == "deleted" else _DIFF_ROWS
    rows: Iterable[Text] = _diff(diff.patch, width)
    if not folding.is_open and (lines := diff.hunks.count("\n") + 1) > _DRAWN_ROWS:
        rows = chain(islice(rows, most), repeat(Text(), lines - most))  # The rest is only counted.
    return [file_title(diff), *folding.fold(rows, most, "       ")]


def proposed(patches: str, width: int) -> Iterator[Text]:
    """Draw a diff of any number of files in full, for approval."""
    _, *parts = _FILE.split(patches)
    for names, patch in zip(parts[::2], parts[1::2], strict=True):
        # The header has the same path twice, with git's quoting.
        name = names[len(names) // 2 + 1 :].strip('"').removeprefix("b/")
        path = encode_path(os.fsdecode(codecs.escape_decode(name.encode())[0]))
        diff = FileDiff.parse(path, patch)
        yield file_title(diff, Text(f"  {_PROPOSED[diff.status]} ", "bold"))
        yield from _diff(patch.removeprefix("\n"), width)


def file_title(diff: FileDiff, lead: Text | None = None) -> Text:
    return Text.assemble(
        lead or Text.assemble(("● ", "green"), (f"{_DONE[diff.status]} ", "bold")),
        safe(formatting.name(diff.path)),
        (f" +{diff.added:,}" if diff.added else "", "green"),
        (f" -{diff.removed:,}" if diff.removed else "", "red"),
    )


def _diff(patch: str, width: int) -> Iterator[Text]:
    """Draw one file's unified diff with line numbers."""
    old = new = hunks = 0
    for line in patch.removesuffix("\n").split("\n") if patch else ():
        if hunk := _HUNK.match(line):
            if hunks:
                yield Text("     ⋮", "dim")
            old, new, hunks = int(hunk[1]), int(hunk[2]), hunks + 1
        elif not hunks or not line.startswith((" ", "+", "-")):
            if line.startswith("diff "):  # A file that became a link has two headers.
                hunks = 0
            if not line.startswith(_UNSHOWN_HEADERS):
                yield safe(f"  {'Binary file' if line.startswith('Binary ') else line}", "dim")
        else:
            sign, style = line[:1], _SIGNS.get(line[:1], "")
            margin = Text.assemble(
                (f"{old if sign == '-' else new:>6} ", "dim"), (sign, style), " "
            )
            yield from wrapped(safe(line[1:].removesuffix("\r"), style), width, margin)
            old, new = old + (sign != "+"), new + (sign != "-")


def plan(steps: Sequence[PlanStep], width: int) -> list[Text]:
    done = sum(step.status == "completed" for step in steps)
    rows = [Text.assemble(("● ", ACCENT), ("Plan", "bold"), (f" {done} of {len(steps)}", "dim"))]
    for step in steps:
        mark, style = _STEPS[step.status]
        rows += wrapped(safe(step.step, style), width, Text(f"  {mark} ", style))
    return rows


def table(rows: Iterable[tuple[str, str]], width: int) -> list[Text]:
    """Draw names in one column and their descriptions in a second one."""
    pairs = [(safe(name, ACCENT), safe(value)) for name, value in rows]
    column = min(max((name.cell_len for name, _ in pairs), default=0) + 2, width // 3)
    drawn: list[Text] = []
    for name, value in pairs:
        if name.cell_len >= column:
            drawn += [*wrapped(name, width), *wrapped(value, width, " " * (column + 2))]
        else:
            drawn += wrapped(
                value, width, Text.assemble("  ", name, " " * (column - name.cell_len))
            )
    return drawn
