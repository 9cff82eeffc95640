"""The entries of a transcript. Each can be drawn at any width, and a folded one can be opened.

Creating an entry costs almost nothing. The work is done when it is first drawn or opened.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import TypeVar

from rich.text import Text

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.present.call_text import Lookup, ending_of, lookups_of, title_of
from refold.cli.present.diffs import FileDiff
from refold.cli.present.records import Call
from refold.cli.terminal import blocks, diff_rows
from refold.cli.terminal.markdown_stream import markdown
from refold.cli.terminal.styled_text import ACCENT, cropped, paragraphs, printed, safe, wrapped
from refold.events.types import UserMessage

T = TypeVar("T")
Draw = Callable[[int], Iterable[Text]]  # It is given the width.

_USER_OUTPUT_ROWS = 60
_DIFF_ROWS, _DELETION_ROWS, _CHANGE_ROWS, _ENDING_ROWS, _PROMPT_LINES = 40, 3, 5, 6, 16
_PART_LINES, _LONGEST_LINE = 100, 2000


@dataclass(eq=False)
class Entry:
    draw: Draw
    _: KW_ONLY
    source: str | None = None  # Its text as it was written, for searching and copying.
    # Returns what the viewer shows when it is opened. Long text comes in several parts, so that
    # only those on the screen have to be drawn.
    open: "Callable[[], list[Entry]] | None" = None
    lookups: Callable[[], list[Lookup]] = list  # If there are any, the scrollback only lists them.
    starts_turn: bool = False
    is_for_viewer: bool = False  # The scrollback leaves it out.

    @property
    def text(self) -> str:
        if self.source is not None:
            return self.source
        return "\n".join(row.plain.rstrip() for row in self.draw(_LONGEST_LINE))


def prompt(message: UserMessage, *, starts_turn: bool) -> Entry:
    images = [safe(f"  [image: {image.name}]", "dim") for image in message.images]
    lines = _short_lines(message.text.strip("\n").split("\n"))
    if (hidden := len(lines) - _PROMPT_LINES) <= 1:
        whole = partial(blocks.typed, message.text)
        return Entry(lambda w: whole(w) + images, source=message.text, starts_turn=starts_turn)

    def rows(lines: Sequence[str], width: int, *, is_start: bool = False) -> list[Text]:
        return blocks.typed("\n".join(lines), width, is_start=is_start)

    def draw(width: int) -> list[Text]:
        start = rows(lines[: _PROMPT_LINES - 4], width, is_start=True)
        return [*start, blocks.more(hidden, "  "), *rows(lines[-4:], width), *images]

    def parts() -> list[Entry]:
        return [Entry(partial(rows, lines[:1], is_start=True)), *_parts(lines[1:], rows)]

    return Entry(draw, source=message.text, open=parts, starts_turn=starts_turn)


def answer(text: str) -> Entry:
    return Entry(partial(markdown, text), source=text)


def aside(title: str, text: str, *, is_for_viewer: bool = True) -> Entry:
    """Return one faint line that opens into a longer text, such as the model's reasoning."""

    def draw(width: int) -> list[Text]:
        return [cropped(safe(f"  {title}: {one_line(text, width)}", "dim italic"), width)]

    def rows(lines: Sequence[str], width: int) -> Iterator[Text]:
        return (row for line in lines for row in wrapped(safe(line, "dim italic"), width))

    def parts() -> list[Entry]:
        return _parts(_short_lines(f"{title}:\n{text.strip()}".split("\n")), rows)

    return Entry(draw, source=text, open=parts, is_for_viewer=is_for_viewer)


def call(call: Call, whole_output: Callable[[], str], *, was_shown: bool = False) -> Entry:
    """Return a call with its output, how it ended and the files that it changed.

    If `was_shown`, its whole command has just been printed for approval.
    """
    outcome = call.result.finished.outcome if call.result else "not_run"
    colour = ACCENT if outcome == "running" else formatting.SEVERITY_STYLES[call.severity]
    lookups = cache(lambda: lookups_of(call))

    def ending(width: int) -> list[Text]:
        style = "dim" if outcome in ("ok", "running") else colour
        text = ending_of(call)
        return paragraphs(text, width, style, Text("  └ ", style)) if text else []

    def changes(width: int) -> list[Text]:
        named = (safe(formatting.change(change), "yellow") for change in call.side_effects)
        return [cropped(Text("    ") + name, width) for name in named]

    def draw(width: int) -> list[Text]:
        rows = blocks.heading(call, colour, width)
        rows = blocks.folded(rows, 1 if was_shown else blocks.COMMAND_ROWS, "    ")
        # A team's report is addressed to the model, and each task's end has been shown already.
        lines = [] if call.kind == "delegate" else printed(formatting.output(call.printed))
        if lookups():
            size = Text(f" · {formatting.counted(len(lines), 'line')}", "dim")
            return [*rows[:-1], cropped(rows[-1] + size, width)]
        rows += blocks.output(lines, width, has_failed=call.severity == "error")
        rows += blocks.folded(ending(width), _ENDING_ROWS, "    ")
        return rows + blocks.folded(changes(width), _CHANGE_ROWS, "    ")

    def parts() -> list[Entry]:
        heading = Entry(
            partial(blocks.heading, call, colour), source=call.command or title_of(call)
        )
        return [heading, *_output_parts(whole_output()), Entry(lambda w: ending(w) + changes(w))]

    return Entry(draw, open=parts, lookups=lookups)


def command_result(
    heading: Draw, output: str, ending: str = "", *, was_asked_for: bool = False
) -> Entry:
    """Return the output of a job or of the user's `!` command. `ending` describes a failure."""

    def end(width: int) -> list[Text]:
        return paragraphs(ending, width, "red", Text("  └ ", "red")) if ending else []

    def draw(width: int) -> list[Text]:
        lines = printed(output)
        if was_asked_for:  # The user wants to read it, so much more is shown.
            rows = list(_output_rows(_short_lines(lines), width))
            rows = blocks.folded(rows, _USER_OUTPUT_ROWS, "  │ ", tail=_USER_OUTPUT_ROWS // 2)
        else:
            rows = blocks.output(lines, width, has_failed=bool(ending))
        return [*heading(width), *rows, *end(width)]

    return Entry(draw, open=lambda: [Entry(heading), *_output_parts(output), Entry(end)])


def edit(
    load: Callable[[], FileDiff],
    verbs: dict[str, str] = diff_rows.DONE,
    lead: Text | str = Text("● ", "green"),  # noqa: B008 (never changed)
    most: int = _DIFF_ROWS,
) -> Entry:
    """Return one file's diff, folded to `most` lines."""
    diff = cache(load)
    lines = cache(lambda: diff_rows.lines_of(diff()))

    def title(width: int) -> list[Text]:
        return diff_rows.title(diff(), verbs[diff().status], lead, width)

    def draw(width: int) -> Iterator[Text]:
        limit = min(most, _DELETION_ROWS) if diff().status == "deleted" else most
        shown = lines() if len(lines()) <= limit + bool(limit) else lines()[:limit]
        yield from title(width)
        yield from diff_rows.rows(diff().path, shown, width)
        if most and len(shown) < len(lines()):
            yield blocks.more(len(lines()) - len(shown), " " * 9)

    def parts() -> list[Entry]:
        rows = partial(diff_rows.rows, diff().path)
        return [Entry(title), *_parts(lines(), rows, lambda line: line.sign + line.text)]

    return Entry(draw, open=parts)


def whole(entry: Entry, width: int) -> Iterator[Text]:
    """Draw an entry with nothing folded."""
    return (row for part in (entry.open() if entry.open else [entry]) for row in part.draw(width))


def _output_parts(output: str) -> list[Entry]:
    return _parts(_short_lines(printed(output)), _output_rows)


def _output_rows(lines: Sequence[str], width: int) -> Iterator[Text]:
    gutter = blocks.GUTTER
    return (row for line in lines for row in wrapped(safe(line), width, gutter, gutter))


def _parts(
    lines: Sequence[T],
    draw: Callable[[Sequence[T], int], Iterable[Text]],
    text_of: Callable[[T], str] = str,
) -> list[Entry]:
    chunks = (lines[start : start + _PART_LINES] for start in range(0, len(lines), _PART_LINES))
    return [Entry(partial(draw, each), source="\n".join(map(text_of, each))) for each in chunks]


def _short_lines(lines: Iterable[str]) -> list[str]:
    """Split very long lines, so that the size of a part is limited."""
    step = _LONGEST_LINE
    return [line[at : at + step] for line in lines for at in range(0, len(line) or 1, step)]
