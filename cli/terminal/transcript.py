"""Draws view records in the terminal. Finished parts are printed, and `live` gives the rest."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile

from rich.text import Text

from refold.cli.output import Line
from refold.cli.present import formatting
from refold.cli.present import records as view
from refold.cli.present.diffs import FileDiff
from refold.cli.present.presenter import Presenter, branch_records, running_calls
from refold.cli.terminal import blocks
from refold.cli.terminal.blocks import Folding
from refold.cli.terminal.markdown_stream import MarkdownStream, markdown
from refold.cli.terminal.screen import Screen
from refold.cli.terminal.styled_text import cropped, lines_of, painted, paragraphs, printed, safe
from refold.events.errors import BlobError
from refold.events.files import FileChange
from refold.events.history import ToolResult
from refold.events.state import State
from refold.events.types import Event, UserCommandFinished
from refold.runtime import Session
from refold.sandbox.checkpoints.unified_diff import file_diff

Block = Callable[[Folding], list[Text]]

_THOUGHT_ROWS = 3
_RECENT_TURNS, _RECENT_ITEMS = 3, 30
_DIFFED_FILES = 20
_TAIL_CHARS = 4000


class Transcript:
    """The conversation as the terminal shows it."""

    session: Session

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self.activity = ""
        self._is_unfolded = False
        self._folded: list[Block] = []  # Since the latest prompt.
        self._markdown: MarkdownStream | None = None
        self._is_mid_answer = False
        self._needs_blank = False
        self._thought: list[str] = []
        self._asked_at = 0.0
        self.reviewed: str | None = None  # The call whose diff was shown for approval.
        self._presenter = Presenter("terminal")
        self._task_news: dict[str, str] = {}
        self._user_command = ""  # While it runs.
        self._user_output = ""

    def show(self, rows: Sequence[Text]) -> None:
        """Print a block, with a blank line before it."""
        if rows:
            self._screen.print(["", *painted(rows)])
            self._is_mid_answer = False

    def echo(self, rows: Sequence[Text]) -> None:
        """Print what the user typed, unless the terminal has already echoed it."""
        if not self._screen.echoes:
            self.show(rows)

    def waiting(self, what: str) -> None:
        """Set the activity on the status line. Any thread may call this."""
        self.activity = what[:1].upper() + what[1:]

    def own_output(self, text: str) -> None:
        """Add output from the command that the user is running with `!`."""
        self._user_output = (self._user_output + text)[-_TAIL_CHARS:]

    def note(self, text: str, style: str | None = "dim") -> None:
        self.notes([(text, style)])

    def notes(self, lines: Iterable[Line]) -> None:
        width = self._screen.width
        self.show([row for text, style in lines for row in paragraphs(text, width, style or "")])

    def quote(self, text: str) -> None:
        """Print text without wrapping it, so that it can be copied exactly."""
        self.show(lines_of(text))

    def error(self, message: str) -> None:
        self.show(paragraphs(message, self._screen.width, "red", Text("✗ ", "red")))

    def foldable(self, block: Block) -> None:
        """Print a block. If it was shortened, keep it so that Ctrl-O can print all of it."""
        folding = Folding(is_open=self._is_unfolded)
        self.show(block(folding))
        if folding.was_shortened:
            self._folded.append(block)

    def unfold(self) -> None:
        """Turn folding off or on. Folded blocks are printed again, as scrollback is not redrawn."""
        self._is_unfolded = not self._is_unfolded
        folded = self._folded
        self._folded = []
        for block in folded:
            self.foldable(block)
        state = "shown in full" if self._is_unfolded else "folded"
        self.note(f"Reasoning and long output are {state} from here on. Ctrl-O changes that.")

    def __call__(self, event: Event, state: State) -> None:
        for record in self._presenter.present(event, state):
            if isinstance(record, view.Prompt):
                self._folded = []
                if self._screen.echoes:
                    continue
            self._draw(record)
        self._screen.refresh()

    def recap(self, state: State) -> None:
        """Print the last few turns of the current branch."""
        conversation = state.conversation
        prompts = list(conversation.prompts)
        since = prompts[-_RECENT_TURNS].seq if len(prompts) > _RECENT_TURNS else 0
        recent = list(takewhile(lambda item: item.seq >= since, reversed(conversation.history)))
        items = [*recent[:_RECENT_ITEMS][::-1], *filter(None, [conversation.step])]
        if len(recent) > _RECENT_ITEMS:
            turns = formatting.counted(len(prompts), "turn")
            self.note(f"Showing the last steps of {turns}. /export saves all of them.")
        elif since:
            shown = f"{_RECENT_TURNS} of {len(prompts):,} turns"
            self.note(f"Showing the last {shown}. /export saves all of them.")
        for record in branch_records(state, items):
            self._draw(record)
        if any(step.status != "completed" for step in conversation.plan):
            self._draw(view.Plan(conversation.plan))

    def live(self, width: int) -> list[Text]:
        """Return the rows for work in progress, which are redrawn until that work ends."""
        state, rows = self.session.state, []
        if self._thought:
            tail = "".join(self._thought[-200:])[-width * _THOUGHT_ROWS * 2 :]
            thinking = paragraphs(" ".join(tail.split()), width, "dim italic")
            rows += [Text(), *thinking[-_THOUGHT_ROWS:]]
        if self._markdown and (preview := self._markdown.preview(width)):
            rows += [*self._gap(), *preview]
        if self._user_command:
            rows += [Text(), *blocks.command(self._user_command, blocks.USER_MARK, "")]
            rows += _output_tail(self._user_output, width)
        for call in running_calls(state)[:1]:  # Only the first one logs its output as it runs.
            rows += [Text(), *blocks.heading(call, "dim", width, Folding())]
            rows += _output_tail(call.printed.head + call.printed.tail, width)
        if team := state.conversation.working_team:
            rows += blocks.subagents(team, self._task_news, width)
        return rows

    def _draw(self, record: view.Record) -> None:
        screen = self._screen  # A folded block is drawn again later, at the width of that time.
        match record:
            case view.Activity():
                self.waiting(", ".join(filter(None, (record.text or "waiting", record.detail))))
            case view.Notice():
                self.note(record.text, formatting.SEVERITY_STYLES[record.severity])
            case view.Prompt(message=message):
                self.foldable(lambda folding: blocks.prompt(message, screen.width, folding))
            case view.Context(is_summary=True):
                self.note("Earlier turns were compacted. /context shows the summary's size.")
            case view.Request():
                self._asked_at = time.monotonic()
            case view.Delta():
                self._delta(record)
            case view.Reply():
                self._end_reply(record.unstreamed.text)
            case view.CutOff():
                self._end_reply()
            case view.Call(result=ToolResult() as result):
                self._call(record, result)
            case view.Plan():
                self.show(blocks.plan(record.steps, screen.width))
            case view.Tasks():
                self._tasks(record)
            case view.UserCommand(command=command, finished=UserCommandFinished() as finished):
                self._user_command = ""
                self.foldable(lambda f: blocks.user_command(command, finished, screen.width, f))
            case view.UserCommand():
                self._user_command, self._user_output = record.command, ""

    def _tasks(self, tasks: view.Tasks) -> None:
        self._task_news = tasks.news
        if tasks.news:
            return
        if tasks.planned.call_id == self.reviewed:
            self.reviewed = None  # The user has seen the tasks, but not the changes they will make.
        else:
            self.notes((formatting.task(task), "") for task in tasks.planned.tasks)

    def _delta(self, delta: view.Delta) -> None:
        if delta.reasoning:
            self._thought.append(delta.reasoning)
        if delta.text or delta.has_call:
            self._end_thought()
        if delta.text:
            self._markdown = self._markdown or MarkdownStream()
            self._answer(self._markdown.feed(delta.text, self._screen.width))

    def _answer(self, rows: Iterable[Text]) -> None:
        """Print rows of the answer, with at most one blank line in a row outside code."""
        ready: list[Text] = []
        for row in rows:
            if row.plain.strip() or row.plain.startswith("    "):  # Code keeps its blank lines.
                ready += [*self._gap(), row]
                self._is_mid_answer = True
                self._needs_blank = False
            else:
                self._needs_blank = True
        self._screen.print(painted(ready))

    def _gap(self) -> list[Text]:
        """Return the blank line that goes before the answer's next row, if one is needed."""
        return [Text()] if self._needs_blank or not self._is_mid_answer else []

    def _end_thought(self) -> None:
        thought = "".join(self._thought).strip()
        self._thought = []
        if thought:
            self._reasoning(
                thought, f"Thought for {formatting.duration(time.monotonic() - self._asked_at)}"
            )

    def _reasoning(self, thought: str, title: str) -> None:
        def block(folding: Folding) -> list[Text]:
            width = self._screen.width
            folding.was_shortened = not folding.is_open
            if folding.is_open:
                return paragraphs(f"{title}:\n{thought}", width, "dim italic")
            preview = " ".join(thought[: width * 2].split())
            return [cropped(safe(f"  {title}: {preview}", "dim italic"), width)]

        self.foldable(block)

    def _end_reply(self, unstreamed_text: str = "") -> None:
        self._end_thought()
        if self._markdown:
            self._answer(self._markdown.finish(self._screen.width))
        elif unstreamed_text.strip():
            self._answer(markdown(unstreamed_text, self._screen.width))
        self._markdown = None
        self._is_mid_answer = False

    def _call(self, call: view.Call, result: ToolResult) -> None:
        if call.kind == "plan" and call.severity == "success":
            return  # The plan itself has been printed.
        if edits := call.edits:
            self._edits(edits, titles_only=call.request.id == self.reviewed)
        if not edits or call.kind == "delegate":
            self.foldable(lambda f: blocks.finished_call(call, result, self._screen.width, f))

    def _edits(self, changes: Sequence[FileChange], *, titles_only: bool) -> None:
        files = [change for change in changes if change.is_of_a_file]
        diffs = [self._diff(change) for change in files[:_DIFFED_FILES]]
        if titles_only:
            self.reviewed = None
            self.show([blocks.file_title(diff) for diff in diffs])
        else:
            for diff in diffs:
                self.foldable(partial(self._edited, diff))
        if rest := files[_DIFFED_FILES:]:
            self.note(f"… and {formatting.counted(len(rest), 'more file')}. /diff shows them.")

    def _diff(self, change: FileChange) -> FileDiff:
        try:
            patch = file_diff(change, self.session.home.blobs, binary=False)
        except BlobError:
            patch = b""  # An export left the contents out.
        masked = self.session.project.keys.secrets.mask(patch.decode(errors="replace"))
        return FileDiff.parse(change.path, masked)

    def _edited(self, diff: FileDiff, folding: Folding) -> list[Text]:
        return blocks.edited(diff, self._screen.width, folding)


def _output_tail(text: str, width: int) -> list[Text]:
    lines = printed(text[-_TAIL_CHARS:])[-blocks.OUTPUT_ROWS :]
    return [cropped(safe(f"  │ {line}", "dim"), width) for line in lines]
