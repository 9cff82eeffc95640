"""Draws prompts, commands, plans and tables as rows of styled text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.cells import cell_len
from rich.text import Text

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.present.call_text import Lookup, title_of
from refold.cli.present.records import Call
from refold.cli.terminal import theme
from refold.cli.terminal.styled_text import ACCENT, cropped, paragraphs, safe, tinted, wrapped
from refold.cli.terminal.syntax import highlighted
from refold.events.team import Team
from refold.events.values import PlanStep

USER_MARK = Text("! ", "bold magenta")
GUTTER = Text("  │ ", "dim")
COMMAND_ROWS = 6
FOLD_HINT = "(Ctrl-O)"
_CONTINUED = Text("  ↪ ", "dim")
_LOOKUP_ROWS, _OUTPUT_ROWS, _FAILURE_ROWS = 2, 3, 10
_STEPS = {"completed": ("✓", "dim"), "in_progress": ("▸", f"bold {ACCENT}"), "pending": ("○", "")}


def more(count: int, margin: Text | str) -> Text:
    return Text.assemble(margin, (f"… {formatting.counted(count, 'more line')} {FOLD_HINT}", "dim"))


def folded(rows: list[Text], most: int, margin: str, *, tail: int = 0) -> list[Text]:
    """Keep about `most` rows, of which `tail` come from the end."""
    if len(rows) <= most + 1:
        return rows
    return [*rows[: most - tail], more(len(rows) - most, margin), *rows[len(rows) - tail :]]


def typed(text: str, width: int, *, is_start: bool = True) -> list[Text]:
    mark = Text("› " if is_start else "  ", f"bold {ACCENT}")
    return tinted(paragraphs(text, width, "bold", mark), theme.tints.get("prompt", ""), width)


def command(text: str, width: int, first: Text | str = "  ", sign: str = "$ ") -> list[Text]:
    """Draw a command. A wrapped line is marked, so that it is not mistaken for a new command."""
    head, *rest = highlighted(text, "bash")
    rows = wrapped(head, width, Text.assemble(first, (sign, "dim")), _CONTINUED)
    return rows + [row for line in rest for row in wrapped(line, width, "    ", _CONTINUED)]


def heading(call: Call, colour: str, width: int) -> list[Text]:
    dot = Text("● ", colour)
    if call.command is not None and not call.continues_job:
        return command(call.command, width, dot)
    verb, _, rest = title_of(call).partition(" ")
    return wrapped(Text.assemble(safe(verb, "bold"), " ", safe(rest)), width, dot)


def job(title: str, colour: str, text: str, width: int) -> list[Text]:
    """Draw what happened to a job, and its command."""
    rows = [Text.assemble(("● ", colour), (title, "bold")), *command(text, width)]
    return folded(rows, COMMAND_ROWS, "    ")


def output(lines: Sequence[str], width: int, *, has_failed: bool) -> list[Text]:
    """Draw the last lines of some output, cut off at the right edge. A failure stands out."""
    most, style = (_FAILURE_ROWS, "") if has_failed else (_OUTPUT_ROWS, "dim")
    gutter = Text("  │ ", "red") if has_failed else GUTTER
    shown = lines if len(lines) <= most + 1 else lines[-most:]
    rows = [cropped(Text.assemble(gutter, safe(line[: width * 2], style)), width) for line in shown]
    return [more(len(lines) - most, gutter), *rows] if len(shown) < len(lines) else rows


def explored(
    lookups: Iterable[Lookup], calls: int, width: int, colour: str = "green"
) -> list[Text]:
    """Summarise a run of reads and searches, with a line or two for each kind."""
    subjects: dict[str, dict[str, None]] = {}
    for verb, subject in lookups:
        subjects.setdefault(verb, {})[one_line(subject, max(width - 24, 20))] = None
    about = f" · {formatting.counted(calls, 'call')} {FOLD_HINT}"
    rows = [cropped(Text.assemble(("● ", colour), ("Explored", "bold"), (about, "dim")), width)]
    for verb, names in subjects.items():
        margin = safe(f"  {verb:<7}", ACCENT)
        room = (width - margin.cell_len) * _LOOKUP_ROWS - 30
        shown: list[str] = []
        for name in names:
            if (room := room - cell_len(name) - 2) < 0 and shown:
                break
            shown.append(name)
        rest = f" and {len(names) - len(shown):,} more" if len(shown) < len(names) else ""
        rows += wrapped(Text.assemble(safe(", ".join(shown)), (rest, "dim")), width, margin)
    return rows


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


def plan(steps: Sequence[PlanStep], width: int) -> list[Text]:
    done = sum(step.status == "completed" for step in steps)
    rows = [Text.assemble(("● ", ACCENT), ("Plan", "bold"), (f" {done} of {len(steps)}", "dim"))]
    for step in steps:
        mark, style = _STEPS[step.status]
        rows += wrapped(safe(step.step, style), width, Text(f"  {mark} ", style))
    return rows


def table(rows: Iterable[tuple[str, str]], width: int, column: int) -> Iterator[Text]:
    """Draw names in a column of the given width, and their descriptions beside them."""
    column = min(column, width // 3)
    for name, value in ((safe(name, ACCENT), safe(value)) for name, value in rows):
        if name.cell_len >= column:
            yield from (*wrapped(name, width), *wrapped(value, width, " " * (column + 2)))
        else:
            margin = Text.assemble("  ", name, " " * (column - name.cell_len))
            yield from wrapped(value, width, margin)
