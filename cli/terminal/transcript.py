"""A session's events as text: what is finished is printed, and the rest is `live`."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile

from rich.text import Text

from refold.cli.output import Line
from refold.cli.present import formatting
from refold.cli.present.notices import Notices
from refold.cli.terminal import blocks
from refold.cli.terminal.blocks import Folding
from refold.cli.terminal.markdown_stream import MarkdownStream, markdown
from refold.cli.terminal.screen import Screen
from refold.cli.terminal.slash.team import Board
from refold.cli.terminal.styled_text import cropped, lines_of, painted, paragraphs, printed, safe
from refold.events import types as ev
from refold.events.errors import BlobError
from refold.events.files import FileChange
from refold.events.history import Item, Step, Summary, ToolResult
from refold.events.state import State
from refold.events.values import ToolCall
from refold.runtime import Session
from refold.runtime.history.unified_diff import file_diff

Block = Callable[[Folding], list[Text]]

_THOUGHT_ROWS = 3
_RECENT_TURNS, _RECENT_ITEMS = 3, 30
_DIFFED_FILES = 20
_TAIL_CHARS = 4000


class Transcript:
    session: Session

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self.activity = ""
        self._is_unfolded = False
        self._folded: list[Block] = []  # Since the latest prompt.
        self._markdown: MarkdownStream | None = None
        self._is_mid_answer = False
        self._owes_blank = False
        self._thought: list[str] = []
        self._asked_at = 0.0
        self._argument_chars = 0
        self._commands: dict[str, str | None] = {}  # What ran, which the user may have edited.
        self.reviewed: str | None = None  # The call whose diff was shown for approval.
        self._notices = Notices("terminal")
        self._board = Board()
        self._own = ""
        self._own_output = ""  # The user's command, while it runs.

    def show(self, rows: Sequence[Text]) -> None:
        """Print a block, with a blank line before it."""
        if rows:
            self._screen.print(["", *painted(rows)])
            self._is_mid_answer = False

    def echo(self, rows: Sequence[Text]) -> None:
        """What the user typed, unless the terminal has shown it by itself."""
        if not self._screen.echoes:
            self.show(rows)

    def waiting(self, what: str) -> None:
        """Safe from any thread."""
        self.activity = what[:1].upper() + what[1:]

    def own_output(self, text: str) -> None:
        self._own_output = (self._own_output + text)[-_TAIL_CHARS:]

    def note(self, text: str, style: str | None = "dim") -> None:
        self.notes([(text, style)])

    def notes(self, lines: Iterable[Line]) -> None:
        width = self._screen.width
        self.show([row for text, style in lines for row in paragraphs(text, width, style or "")])

    def quote(self, text: str) -> None:
        """Word for word, and never broken into lines by us, so that it can be copied."""
        self.show(lines_of(text))

    def error(self, message: str) -> None:
        self.show(paragraphs(message, self._screen.width, "red", Text("✗ ", "red")))

    def foldable(self, block: Block) -> None:
        folding = Folding(is_open=self._is_unfolded)
        self.show(block(folding))
        if folding.has_cut:
            self._folded.append(block)

    def unfold(self) -> None:
        """The scrollback is never redrawn, so what was folded is printed again."""
        self._is_unfolded = not self._is_unfolded
        folded = self._folded
        self._folded = []
        for block in folded:
            self.foldable(block)
        state = "shown in full" if self._is_unfolded else "folded"
        self.note(f"Reasoning and long output are {state} from here on. Ctrl-O changes that.")

    def __call__(self, event: ev.Event, state: State) -> None:
        conversation, width = state.conversation, self._screen.width
        match event:
            case ev.UserMessage():
                self._folded = []
                if not self._screen.echoes:
                    self._item(event, state)
            case ev.ModelRequested():
                self.activity = "Waiting for the model"
                self._asked_at = time.monotonic()
                self._argument_chars = 0
            case ev.ModelDelta() if conversation.turn and conversation.turn.compaction:
                self.activity = "Summarising"
            case ev.ModelDelta():
                self._delta(event, width)
            case ev.ModelReplied() if not (conversation.turn and conversation.turn.compaction):
                self._end_reply(event)
            case ev.ModelFailed() | ev.TurnInterrupted() | ev.TurnEnded():
                self._end_reply()
                self.activity = "Stopping" if isinstance(event, ev.TurnInterrupted) else "Waiting"
            case ev.ToolStarted():
                self.activity = "Running"
                self._commands[event.call_id] = event.command
            case ev.HookStarted():
                self.activity = f"Running a {event.hook} hook"
            case ev.TasksPlanned() if event.call_id != self.reviewed:
                self.notes((formatting.task(task), "") for task in event.tasks)
            case ev.TasksPlanned():
                self.reviewed = None  # Its changes have not been.
            case ev.TaskStarted() | ev.TaskStepped():
                self._board.note(event)
            case ev.PlanUpdated():
                self.show(blocks.plan(event.steps, width))
            case ev.ToolFinished():
                step = conversation.latest_step
                self._call(step, len(step.results) - 1, state)
            case ev.UserCommandStarted():
                self.activity = "Running"
                self._own = event.command
                self._own_output = ""
            case ev.UserCommandFinished():
                own = self._own
                self._own = ""
                self.foldable(lambda folding: blocks.own(own, event, self._screen.width, folding))
        self.notes(self._notices.about(event, state))
        self._screen.refresh()

    def recap(self, state: State) -> None:
        """The last few turns of the current branch."""
        conversation = state.conversation
        prompts = list(conversation.prompts)
        since = prompts[-_RECENT_TURNS].seq if len(prompts) > _RECENT_TURNS else 0
        recent = list(takewhile(lambda item: item.seq >= since, reversed(conversation.history)))
        items = [*recent[:_RECENT_ITEMS][::-1], *filter(None, [conversation.step])]
        if since or len(recent) > _RECENT_ITEMS:
            self.note(
                f"… the end of {formatting.counted(len(prompts), 'turn')}. /export has them all."
            )
        for item in items:
            self._item(item, state)
        if any(step.status != "completed" for step in conversation.plan):
            self.show(blocks.plan(conversation.plan, self._screen.width))

    def live(self, width: int) -> list[Text]:
        conversation, rows = self.session.state.conversation, []
        if self._thought:
            tail = "".join(self._thought[-200:])[-width * _THOUGHT_ROWS * 2 :]
            thinking = paragraphs(" ".join(tail.split()), width, "dim italic")
            rows += [Text(), *thinking[-_THOUGHT_ROWS:]]
        if self._markdown and (preview := self._markdown.preview(width)):
            rows += [*self._gap(), *preview]
        if self._own:
            rows += [Text(), *blocks.command(self._own, blocks.OWN, "")]
            rows += output_tail(self._own_output, width)
        if conversation.step and (running := conversation.running):
            call, ran = conversation.step.open_calls[0], running.started.command
            rows += [Text(), *blocks.heading(call, ran, "dim", width, Folding())]
            rows += output_tail(running.printed.head + running.printed.tail, width)
            rows += (
                self._board.rows(conversation.working_team, width)
                if conversation.working_team
                else []
            )
        return rows

    def _delta(self, event: ev.ModelDelta, width: int) -> None:
        if event.reasoning:
            self.activity = "Thinking"
            self._thought += event.reasoning
        if event.text:
            self.activity = "Writing"
            self._end_thought()
            self._markdown = self._markdown or MarkdownStream()
            self._answer(self._markdown.feed("".join(event.text), width))
        if event.calls:
            self._end_thought()
            self._argument_chars += sum(len(p) for pieces in event.calls.values() for p in pieces)
            self.activity = f"Writing a call, {formatting.size(self._argument_chars)}"

    def _answer(self, rows: Iterable[Text]) -> None:
        """Blank lines wait for what follows them, so that there is never more than one."""
        ready: list[Text] = []
        for row in rows:
            if row.plain.strip() or row.plain.startswith("    "):  # Those in code all count.
                ready += [*self._gap(), row]
                self._is_mid_answer = True
                self._owes_blank = False
            else:
                self._owes_blank = True
        self._screen.print(painted(ready))

    def _gap(self) -> list[Text]:
        """The blank line, if one is due, before the answer's next row."""
        return [Text()] if self._owes_blank or not self._is_mid_answer else []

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
            folding.has_cut = not folding.is_open
            if folding.is_open:
                return paragraphs(f"{title}:\n{thought}", width, "dim italic")
            gist = " ".join(thought[: width * 2].split())
            return [cropped(safe(f"  {title}: {gist}", "dim italic"), width)]

        self.foldable(block)

    def _end_reply(self, reply: ev.ModelReplied | None = None) -> None:
        self._end_thought()
        if self._markdown:
            self._answer(self._markdown.finish(self._screen.width))
        elif reply and reply.text.strip():  # Some servers send the text only at the end.
            self._answer(markdown(reply.text, self._screen.width))
        self._markdown = None
        self._is_mid_answer = False

    def _item(self, item: Item, state: State) -> None:
        match item:
            case ev.UserMessage():
                self.foldable(lambda folding: blocks.prompt(item, self._screen.width, folding))
            case Summary():
                self.note("What came before was compacted. /context shows the summary's size.")
            case Step():
                self._end_reply(item.reply)
                for index in range(len(item.results)):
                    self._call(item, index, state)

    def _call(self, step: Step, index: int, state: State) -> None:
        call, result = step.reply.calls[index], step.results[index]
        ran = self._commands.pop(call.id, None)
        if call.name == "update_plan" and result.finished.outcome == "ok":
            return
        later = takewhile(lambda a: a.checkpoint.seq > step.seq, reversed(state.files.applied))
        own = [a.checkpoint for a in later if a.call is call][::-1]
        patched = [c for each in own if each.cause == "exact" for c in each.changes]
        observed = [c for each in own if each.cause == "observed" for c in each.changes]
        if patched:
            self._patch(patched, is_brief=call.id == self.reviewed)
        if not patched or call.name == "delegate":
            self.foldable(lambda folding: self._result(call, ran, result, observed, folding))

    def _result(
        self,
        call: ToolCall,
        ran: str | None,
        result: ToolResult,
        changes: list[FileChange],
        folding: Folding,
    ) -> list[Text]:
        rows = blocks.called(call, ran, result, self._screen.width, folding)
        changed = (safe(f"    {formatting.change(change)}", "yellow") for change in changes)
        return rows + folding.fold(changed, blocks.OUTPUT_ROWS, "    ")

    def _patch(self, changes: Sequence[FileChange], *, is_brief: bool) -> None:
        files = [c for c in changes if c.is_of_a_file]
        diffs = [(change.path, self._diff(change)) for change in files[:_DIFFED_FILES]]
        if is_brief:
            self.reviewed = None
            self.show([blocks.file_title(*diff) for diff in diffs])
        else:
            for path, diff in diffs:
                self.foldable(partial(self._edited, path, diff))
        if rest := files[_DIFFED_FILES:]:
            self.note(f"… and {formatting.counted(len(rest), 'more file')}. /diff shows them.")

    def _diff(self, change: FileChange) -> str:
        try:
            patch = file_diff(change, self.session.home.blobs, binary=False)
        except BlobError:
            return ""  # An export left the contents out.
        return self.session.models.keys.secrets.mask(patch.decode(errors="replace"))

    def _edited(self, path: str, diff: str, folding: Folding) -> list[Text]:
        return blocks.edited(path, diff, self._screen.width, folding)


def output_tail(text: str, width: int) -> list[Text]:
    lines = printed(text[-_TAIL_CHARS:])[-blocks.OUTPUT_ROWS :]
    return [cropped(safe(f"  │ {line}", "dim"), width) for line in lines]
