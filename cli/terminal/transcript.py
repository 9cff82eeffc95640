"""Turns view records into the entries of the transcript, and draws the work in progress."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from rich.text import Text

from refold.cli.output import Line
from refold.cli.present import formatting
from refold.cli.present import records as view
from refold.cli.present.diffs import FileDiff
from refold.cli.present.event_text import describe
from refold.cli.present.presenter import Presenter, branch_items, branch_records, running_calls
from refold.cli.terminal import blocks, entries
from refold.cli.terminal.entries import Draw, Entry
from refold.cli.terminal.markdown_stream import MarkdownStream, markdown
from refold.cli.terminal.screen import Screen
from refold.cli.terminal.scrollback import Scrollback
from refold.cli.terminal.styled_text import cropped, lines_of, paragraphs, printed, safe
from refold.events import types as ev
from refold.events.errors import BlobError
from refold.events.files import FileChange
from refold.events.history import ToolResult
from refold.events.state import State
from refold.events.views.outputs import WholeOutputs
from refold.runtime import Session
from refold.sandbox.checkpoints.unified_diff import file_diff

_THOUGHT_ROWS, _LIVE_OUTPUT_ROWS = 3, 5
_DIFFED_FILES = 20
_TAIL_CHARS = 4000


class Transcript:
    """The conversation as the terminal shows it."""

    session: Session

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self.scrollback = Scrollback(screen)
        self.entries: list[Entry] = []  # Those of the current branch, for the viewer.
        self.activity = ""
        self.reviewed: str | None = None  # The call whose command, diff or plan has been printed.
        self.stopped_jobs: set[int] = set()  # The user stopped these, so they have not failed.
        self.inherited_jobs: set[int] = set()  # Those of a fork's parent, which reported their end.
        self._answer: _StreamedAnswer | None = None
        self._thought: list[str] = []
        self._presenter = Presenter("terminal")
        self._task_news: dict[str, str] = {}
        self._user_command = ""  # While it runs.
        self._user_output = ""

    def use(self, session: Session) -> None:
        """Switch to a session. Its conversation is loaded for the viewer, but not printed."""
        self.session, self.stopped_jobs, self.inherited_jobs = session, set(), set()
        self._outputs = WholeOutputs(session.path, session.home.blobs)
        self._load(session.state)

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.scrollback.add(entry)

    async def add_many(self, added: Sequence[Entry]) -> None:
        """Add entries that may take long to draw, without keeping the keyboard waiting."""
        self.entries += added
        await self.scrollback.add_many(added)

    def show(self, draw: Draw) -> None:
        """Print rows after a blank line. `draw` is called again whenever the width changes."""
        self.add(Entry(draw))

    def echo(self, text: str) -> None:
        """Print what the user typed, unless the terminal has already echoed it."""
        if not self._screen.echoes:
            self.show(partial(blocks.typed, text))

    def waiting(self, what: str) -> None:
        """Set the activity on the status line. Any thread may call this."""
        self.activity = what[:1].upper() + what[1:]

    def own_output(self, text: str) -> None:
        """Add output from the command that the user is running with `!`."""
        self._user_output = (self._user_output + text)[-_TAIL_CHARS:]

    def note(self, text: str, style: str | None = "dim") -> None:
        self.notes([(text, style)])

    def notes(self, lines: Iterable[Line]) -> None:
        if listed := list(lines):
            self.add(_notes(listed))

    def quote(self, text: str) -> None:
        """Print text without wrapping it, so that it can be copied exactly."""
        self.show(lambda width: lines_of(text))

    def error(self, message: str) -> None:
        self.show(lambda width: paragraphs(message, width, "red", Text("✗ ", "red")))

    def diff_of(self, change: FileChange) -> FileDiff:
        try:
            patch = file_diff(change, self.session.home.blobs, binary=False)
        except BlobError:
            patch = b""  # An export left the contents out.
        masked = self.session.project.keys.secrets.mask(patch.decode(errors="replace"))
        return FileDiff.parse(change.path, masked)

    def __call__(self, event: ev.Event, state: State) -> None:
        if isinstance(event, ev.RolledBack) and event.scope != "files":
            self._load(state)
        records = self._presenter.present(event, state)
        for record in () if isinstance(event, ev.JobEnded) else records:
            self._follow(record)
        if isinstance(event, ev.JobEnded):
            self._job_ended(event)
        elif isinstance(event, ev.Compacted):
            self.add(entries.aside("Summary of the earlier turns", event.summary))
        elif isinstance(event, ev.ApprovalDecided) and event.scope == "session" and event.reason:
            self.note(f"{event.reason}. It is allowed for this session only.", "red")
        elif isinstance(event, ev.TurnEnded):
            self.scrollback.flush()
        self._screen.refresh()

    def live(self, width: int) -> list[Text]:
        """Return the rows for work in progress, which are redrawn until that work ends."""
        state, rows = self.session.state, self.scrollback.live(width)
        if self._thought:
            tail = "".join(self._thought[-200:])[-width * _THOUGHT_ROWS * 2 :]
            thinking = paragraphs(" ".join(tail.split()), width, "dim italic")
            rows += [Text(), *thinking[-_THOUGHT_ROWS:]]
        if self._answer:
            rows += self._answer.stream.preview(width)
        if self._user_command:
            rows += [Text(), *blocks.command(self._user_command, width, blocks.USER_MARK, "")]
            rows += output_tail(self._user_output, width)
        for call in running_calls(state):
            heading = blocks.heading(call, "dim", width)
            rows += [Text(), *blocks.folded(heading, blocks.COMMAND_ROWS, "    ")]
            rows += output_tail(self._output_so_far(call), width)
        if team := state.conversation.working_team:
            rows += blocks.subagents(team, self._task_news, width)
        return rows

    def _output_so_far(self, call: view.Call) -> str:
        """Of calls that run side by side, only the first logs its output before it ends."""
        jobs = (job for job in self.session.context.jobs.foreground if job.command == call.command)
        logged = call.printed.head + call.printed.tail
        return logged or next((job.output.recent(_TAIL_CHARS) for job in jobs), "")

    def _job_ended(self, event: ev.JobEnded) -> None:
        name = f"Job {event.job}"
        if event.job in self.inherited_jobs:
            return
        if event.with_refold:
            self.note(f"{name} was stopped, because the session that started it was closed.")
        elif event.job in self.stopped_jobs:
            self.note(f"Stopped job {event.job}.")
        elif event.command:  # Otherwise a call was waiting for it, and has shown its end.
            verb, colour = ("failed", "red") if event.exit_code else ("finished", "green")
            heading = partial(blocks.job, f"{name} {verb}", colour, event.command)
            ending = f"exit {event.exit_code}" if event.exit_code else ""
            self.add(entries.command_result(heading, event.output, ending))
            if event.exit_code and not self._screen.view.is_working:
                self._screen.ring()
        if event.note:
            self.note(event.note, "yellow")

    def _load(self, state: State) -> None:
        items, self.entries = branch_items(state), []
        notes = (item for item in items if isinstance(item, ev.ContextAdded))
        commands = {note.seq for note in notes if note.topic == "user_command"}
        for record in branch_records(state, items):
            if isinstance(record, view.Context) and record.seq in commands:
                # The branch has only the note for the model: a sentence, "$ command" and output.
                _, command, output = f"{record.text}\n\n".split("\n", 2)
                self.entries.append(_user_command(command.removeprefix("$ "), output, ""))
            else:
                self.entries += self._entries(record)
        if any(step.status != "completed" for step in state.conversation.plan):
            self.entries += self._entries(view.Plan(state.conversation.plan))

    def _follow(self, record: view.Record) -> None:
        """Update the work in progress, and add the entries of a record."""
        match record:
            case view.Activity():
                self.waiting(", ".join(filter(None, (record.text or "waiting", record.detail))))
            case view.Delta():
                self._delta(record)
            case view.Reply() | view.CutOff():
                self._end_thought()
                if answer := self._answer:
                    self._answer = None
                    self.scrollback.extend(answer.entry, answer.finish(self._screen.width))
            case view.Tasks():
                self._task_news = record.news
            case view.UserCommand():
                self._user_command = "" if record.finished else record.command
                self._user_output = ""
        for entry in self._entries(record):
            entry.is_for_viewer |= self._screen.echoes and isinstance(record, view.Prompt)
            self.add(entry)

    def _entries(self, record: view.Record) -> Iterator[Entry]:
        """Yield the entries of a record. A live session and a resumed one use the same ones."""
        match record:
            case view.Notice():
                yield _notes([(record.text, formatting.SEVERITY_STYLES[record.severity])])
            case view.Prompt():
                yield entries.prompt(record.message, starts_turn=record.starts_turn)
            case view.Context(is_summary=True):
                yield entries.aside(
                    "Summary of the earlier turns", record.text, is_for_viewer=False
                )
            case view.Context():
                yield entries.aside("Told the model", record.text)
            case view.Reply(unstreamed=unstreamed):
                if unstreamed.reasoning.strip():
                    yield entries.aside("Thought", unstreamed.reasoning)
                if unstreamed.text.strip():
                    yield entries.answer(unstreamed.text)
            case view.Call(result=ToolResult() as result):
                yield from self._call_entries(record, result)
            case view.Plan():
                yield Entry(partial(blocks.plan, record.steps))
            case view.Tasks() if not record.news:
                if not self._was_shown(record.planned.call_id):
                    yield _notes([(formatting.task(task), "") for task in record.planned.tasks])
            case view.UserCommand(command=command, finished=ev.UserCommandFinished() as finished):
                ending = "" if finished.exit_code == 0 else describe(finished)
                yield _user_command(command, finished.output, ending)

    def _call_entries(self, call: view.Call, result: ToolResult) -> Iterator[Entry]:
        if call.kind == "plan" and call.severity == "success":
            return  # The plan itself is an entry.
        was_shown = self._was_shown(call.request.id)
        files = [change for change in call.edits if change.is_of_a_file]
        for index, change in enumerate(files):
            load = partial(self.diff_of, change)
            entry = entries.edit(load, most=0) if was_shown else entries.edit(load)
            entry.is_for_viewer = index >= _DIFFED_FILES
            yield entry
        if rest := len(files[_DIFFED_FILES:]):
            yield _notes([(f"… and {formatting.counted(rest, 'more file')} (Ctrl-O)", "dim")])
        if not files or call.kind == "delegate":
            yield entries.call(call, partial(self._outputs.of, result), was_shown=was_shown)

    def _was_shown(self, call_id: str) -> bool:
        """Tell whether a call was printed for approval. This is true only once."""
        if was_shown := call_id == self.reviewed:
            self.reviewed = None
        return was_shown

    def _delta(self, delta: view.Delta) -> None:
        if delta.reasoning:
            self._thought.append(delta.reasoning)
        if delta.text or delta.has_call:
            self._end_thought()
        if delta.text and (self._answer or delta.text.strip()):
            if not self._answer:
                self._answer = _StreamedAnswer()
                self.entries.append(self._answer.entry)
            rows = self._answer.feed(delta.text, self._screen.width)
            self.scrollback.extend(self._answer.entry, rows)

    def _end_thought(self) -> None:
        if thought := "".join(self._thought).strip():
            self.add(entries.aside("Thought", thought))
        self._thought = []


class _StreamedAnswer:
    """An answer that is still arriving. Its entry draws the rows that are complete."""

    def __init__(self) -> None:
        self.stream = MarkdownStream()
        self.entry = Entry(self._draw, source="")
        self._is_finished = False

    def feed(self, text: str, width: int) -> list[Text]:
        self.entry.source = self.entry.text + text
        return self.stream.feed(text, width)

    def finish(self, width: int) -> list[Text]:
        self._is_finished = True
        return self.feed("\n", width) + self.stream.finish(width)

    def _draw(self, width: int) -> Iterator[Text]:
        return markdown(self.entry.text, width, is_whole=self._is_finished)


def _user_command(command: str, output: str, ending: str) -> Entry:
    heading = partial(blocks.command, command, first=blocks.USER_MARK, sign="")
    return entries.command_result(heading, output, ending, was_asked_for=True)


def _notes(lines: Sequence[Line]) -> Entry:
    return Entry(
        lambda w: (row for text, style in lines for row in paragraphs(text, w, style or ""))
    )


def output_tail(text: str, width: int, most: int = _LIVE_OUTPUT_ROWS) -> list[Text]:
    lines = printed(text[-_TAIL_CHARS:])[-most:]
    return [cropped(safe(f"  │ {line}", "dim"), width) for line in lines]
