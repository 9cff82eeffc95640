"""Plays a recorded session in the terminal, for `replay --watch` and `replay --step`."""

import sys
import time
from collections.abc import Iterator

from refold.cli.output import one_line, plain, say, tell, write
from refold.cli.present import formatting
from refold.cli.present import records as view
from refold.cli.present.event_text import EventLine
from refold.cli.present.presenter import Presenter
from refold.events import types as ev
from refold.events.log.reader import LogReader
from refold.events.reducer import reduce
from refold.events.state import State
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.replay.run import intent
from refold.runtime.loop.decide import decide

_LONGEST_IDLE_S = 1.0  # Pauses between turns are shortened to this.


def play(recording: Recording, speed: float) -> None:
    """Show a session with its original timing, made faster by `speed`."""
    presenter, screen = Presenter(), _Screen()
    previous_ts, is_idle = None, True
    for event, state in _with_states(recording):
        pause_s = max(0, event.ts - (previous_ts or event.ts)) / 1000
        if is_idle or isinstance(event, ev.SessionResumed | ev.Forked | ev.Imported):
            pause_s = min(pause_s, _LONGEST_IDLE_S)
        time.sleep(min(pause_s / speed, 86_400))
        for record in presenter.present(event, state):
            screen.draw(record)
        previous_ts, is_idle = event.ts, not state.conversation.turn
    screen.end_line()


def step(recording: Recording) -> None:
    """Show one event for each line of input. When the input ends, show all the rest."""
    tell("Enter shows the next event, a number runs to that event, and q quits.", "dim")
    until = 0
    for event, state in _with_states(recording):
        line = EventLine(event)
        say(f"{event.seq:>5}  {line.type:<16} {one_line(line.text, 200)}")
        if event.seq > 1 and not isinstance(event, ev.ModelDelta):
            say(f"{'':>7}{_describe_state(state)}", "dim")
        if event.seq >= until:
            typed = sys.stdin.buffer.readline(100).strip().lower() if sys.stdin else b""
            if typed.startswith(b"q"):
                return
            until = int(typed) if typed.isdigit() else 0


def _with_states(recording: Recording) -> Iterator[tuple[ev.Event, State]]:
    """Yield every event, including deltas, with the state after it."""
    steps, state = recording.steps(), None
    for event in LogReader(recording.path):
        if state is None:
            state = reduce(None, event)
        elif not isinstance(event, ev.ModelDelta):
            if (following := next(steps, None)) is None:
                return  # The session is still running, and its log has grown since it was read.
            state = following[2]
        yield event, state


def _describe_state(state: State) -> str:
    conversation = state.conversation
    if conversation.running:
        coming = f"{conversation.running.started.tool} is running"
    else:
        coming = f"next: {intent(decide(state))}"
    facts = [
        f"turn {len(conversation.prompts)}",
        formatting.counted(len(conversation.history), "item"),
        f"{conversation.tokens:,} tokens",
        formatting.cost(state.spent),
        conversation.step and formatting.counted(len(conversation.step.open_calls), "open call"),
        conversation.queued and f"{len(conversation.queued)} queued",
        coming,
    ]
    return ", ".join(str(fact) for fact in facts if fact)


class _Screen:
    def __init__(self) -> None:
        self._channel = ""  # The kind of text that is streaming.
        self._mid_line = False
        self._open_call = ""  # The call whose heading was printed last, until it finishes.

    def draw(self, record: view.Record) -> None:
        match record:
            case view.Prompt():
                self._line(f"\n> {record.message.text}", "bold")
            case view.Delta():
                self._stream("thinking", record.reasoning)
                self._stream("answer", record.text)
            case view.Reply():
                self._stream("answer", record.unstreamed.text)
                self.end_line()
            case view.Call(result=None):
                # Calls that ran in parallel are shown in turn, each above its own output.
                if not self._open_call:
                    self._heading(record)
            case view.Output():
                self._heading(record.call)
                self._stream("output", record.text)
            case view.Call() if record.result:
                finished = record.result.finished
                self._heading(record)
                self._stream("output", finished.output)
                if finished.outcome != "ok":
                    self._line(f"{formatting.outcome(finished)} {finished.note}".rstrip(), "red")
                self.end_line()
                self._open_call = ""
            case EventLine():
                self._line(f"[{record.type}] {one_line(record.text, 300)}", "dim")

    def _heading(self, call: view.Call) -> None:
        if call.id != self._open_call:
            self._open_call = call.id
            is_command = call.command and call.kind == "execute" and not call.continues_job
            self._line(f"$ {call.command}" if is_command else one_line(call.title, 300), "cyan")

    def end_line(self) -> None:
        if self._mid_line:
            say()
        self._channel = ""
        self._mid_line = False

    def _line(self, text: str, style: str) -> None:
        self.end_line()
        say(text, style)

    def _stream(self, channel: str, text: str) -> None:
        if not text:
            return
        if channel != self._channel:
            thought = self._channel == "thinking"
            self.end_line()
            if thought or channel == "thinking":
                say(f"[{channel}]", "dim")
        write(plain(text).encode(sys.getfilesystemencoding(), "replace"))
        self._channel = channel
        self._mid_line = not text.endswith("\n")
