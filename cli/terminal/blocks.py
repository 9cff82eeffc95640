"""How a prompt, a call, a diff and a plan look."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat

from rich.text import Text

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.terminal.markdown_stream import highlighted
from refold.cli.terminal.styled_text import ACCENT, cropped, paragraphs, printed, safe, wrapped
from refold.events import types as ev
from refold.events.files import encode_path
from refold.events.history import ToolResult
from refold.events.values import PlanStep, ToolCall

OUTPUT_ROWS = 5
OWN = Text("! ", "bold magenta")
_COMMAND_ROWS, _DIFF_ROWS, _PROMPT_ROWS, _OWN_ROWS = 6, 30, 16, 60
_DRAWN_ROWS = 200
_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_FILE = re.compile(r"^diff --git (.*)", re.MULTILINE)
_USUAL = ("diff ", "index ", "--- ", "+++ ", "deleted file ", "new file mode 100644")
_LONG = ("input", "tasks")  # Arguments that are shown in their own way.
_SIGNS = {"+": "green", "-": "red"}
_STEPS = {"completed": ("✓", "dim"), "in_progress": ("▸", f"bold {ACCENT}"), "pending": ("○", "")}
_DOTS = {"ok": "green", "running": ACCENT, "failed": "red", "timed_out": "red"}


class Folding:
    """Cuts long things short, unless `is_open`, and knows whether it has."""

    def __init__(self, *, is_open: bool = False) -> None:
        self.is_open = is_open
        self.has_cut = False

    def fold(self, rows: Iterable[Text], most: int, margin: str, *, tail: int = 0) -> list[Text]:
        rows = list(rows)
        if self.is_open or len(rows) <= most + 1:
            return rows
        self.has_cut = True
        gap = Text(f"{margin}… {len(rows) - most:,} more lines (Ctrl-O)", "dim")
        return [*rows[: most - tail], gap, *rows[len(rows) - tail :]]


def prompt(message: ev.UserMessage, width: int, folding: Folding) -> list[Text]:
    rows = typed(message.text, width)
    images = [safe(f"  [image: {image.name}]", "dim") for image in message.images]
    return folding.fold(rows, _PROMPT_ROWS, "  ", tail=4) + images


def typed(text: str, width: int) -> list[Text]:
    return paragraphs(text, width, "bold", Text("› ", f"bold {ACCENT}"))


def command(text: str, first: Text | str = "  ", sign: str = "$ ") -> list[Text]:
    """Never broken into lines by us, so that what is approved or copied is what runs."""
    head, *rest = highlighted(text, "bash")
    return [Text.assemble(first, (sign, "dim"), head), *(Text("    ") + row for row in rest)]


def heading(
    call: ToolCall, ran: str | None, colour: str, width: int, folding: Folding
) -> list[Text]:
    dot, arguments = Text("● ", colour), call.given
    if isinstance(text := ran or arguments.get("cmd"), str):
        return folding.fold(command(text, dot), _COMMAND_ROWS, "    ")
    given = " ".join(f"{key}={value!r}" for key, value in arguments.items() if key not in _LONG)
    row = Text.assemble(dot, safe(one_line(call.name), "bold"), " ", safe(one_line(given), "dim"))
    return [cropped(row, width)]


def called(
    call: ToolCall, ran: str | None, result: ToolResult, width: int, folding: Folding
) -> list[Text]:
    finished = result.finished
    rows = heading(call, ran, _DOTS.get(finished.outcome, "yellow"), width, folding)
    rows += output(formatting.output(result.printed), width, folding)
    if finished.outcome == "running":
        return [*rows, Text("  └ left running in the background (/jobs)", "dim")]
    if finished.outcome == "ok" and not finished.note:
        return rows
    style = {"failed": "red", "ok": "dim"}.get(finished.outcome, "yellow")
    # A note speaks to the model. Of a turn that was stopped, it tells the user nothing new.
    note = "" if finished.outcome in ("interrupted", "not_run") else finished.note
    verdict = ": ".join(filter(None, (formatting.outcome(finished), note)))
    return rows + folding.fold(paragraphs(verdict, width, style, Text("  └ ", "dim")), 6, "    ")


def own(ran: str, finished: ev.UserCommandFinished, width: int, folding: Folding) -> list[Text]:
    """The user ran it to read its output, so much more of that is shown."""
    rows = (safe(f"  {line}") for line in printed(finished.output))
    shown = command(ran, OWN, "") + folding.fold(rows, _OWN_ROWS, "  ", tail=_OWN_ROWS // 2)
    if finished.exit_code != 0:
        shown.append(Text(f"  └ {formatting.describe(finished)}", "red"))
    return shown


def output(text: str, width: int, folding: Folding) -> list[Text]:
    lines = printed(text)
    rows = (safe(f"  │ {line}", "dim") for line in lines)
    shown = folding.fold(rows, OUTPUT_ROWS, "  │ ", tail=OUTPUT_ROWS - 1)
    if folding.is_open:
        return shown
    folding.has_cut |= any(row.cell_len >= width for row in shown)
    return [cropped(row, width) for row in shown]


def edited(path: str, patch: str, width: int, folding: Folding) -> list[Text]:
    most = OUTPUT_ROWS if _verb(patch) == "Deleted" else _DIFF_ROWS
    rows: Iterable[Text] = _diff(patch, width)
    if not folding.is_open and (lines := _hunks(patch).count("\n")) > _DRAWN_ROWS:
        rows = chain(islice(rows, most), repeat(Text(), lines - most))  # The rest is only counted.
    return [file_title(path, patch), *folding.fold(rows, most, "       ")]


def proposed(patches: str, width: int) -> Iterator[Text]:
    """All of a diff of any number of files."""
    _, *parts = _FILE.split(patches)
    for names, patch in zip(parts[::2], parts[1::2], strict=True):
        # It is one path twice, quoted as git does.
        name = names[len(names) // 2 + 1 :].strip('"').removeprefix("b/")
        path = encode_path(os.fsdecode(codecs.escape_decode(name.encode())[0]))
        verb = {"Edited": "Edit", "Added": "Add", "Deleted": "Delete"}[_verb(patch)]
        yield file_title(path, patch, Text(f"  {verb} ", "bold"))
        yield from _diff(patch.removeprefix("\n"), width)


def file_title(path: str, patch: str, lead: Text | None = None) -> Text:
    body = _hunks(patch)
    added, removed = body.count("\n+"), body.count("\n-")
    counts = (
        (f" +{added:,}" if added else "", "green"),
        (f" -{removed:,}" if removed else "", "red"),
    )
    lead = lead or Text.assemble(("● ", "green"), (f"{_verb(patch)} ", "bold"))
    return Text.assemble(lead, safe(formatting.name(path)), *counts)


def _verb(patch: str) -> str:
    is_new, is_gone = "\nnew file mode" in patch, "\ndeleted file mode" in patch
    return "Edited" if is_new == is_gone else "Added" if is_new else "Deleted"


def _hunks(patch: str) -> str:
    return patch.partition("\n@@")[2]


def _diff(patch: str, width: int) -> Iterator[Text]:
    """One file's unified diff, with line numbers."""
    old = new = hunks = 0
    for line in patch.removesuffix("\n").split("\n") if patch else ():
        if hunk := _HUNK.match(line):
            if hunks:
                yield Text("     ⋮", "dim")
            old, new, hunks = int(hunk[1]), int(hunk[2]), hunks + 1
        elif not hunks or not line.startswith((" ", "+", "-")):
            if line.startswith("diff "):  # A file that became a link has two headers.
                hunks = 0
            if not line.startswith(_USUAL):
                yield safe(f"  {'Not text' if line.startswith('Binary ') else line}", "dim")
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
    """Names in a column, and what goes with each beside it."""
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
