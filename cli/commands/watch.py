"""Playing a recorded session in the terminal."""

import sys
import time
from collections.abc import Iterator

from refold.cli.output import one_line, plain, say, tell, write
from refold.cli.present import formatting
from refold.events import types as ev
from refold.events.log.reader import LogReader
from refold.events.state import Running, State
from refold.runtime.history.replay.compare import intent
from refold.runtime.history.replay.recording import Recording
from refold.runtime.loop.decide import decide

_LONGEST_IDLE_S = 1.0  # Nobody wants to watch the user's lunch break.
_UNSHOWN = ev.ModelRequested | ev.ToolStarted | ev.PatchStarted | ev.RollbackStarted | ev.Checkpoint


def play(recording: Recording, speed: float) -> None:
    screen, clock = _Screen(), None
    for event, state in _with_states(recording):
        pause_s = max(0, event.ts - (clock or event.ts)) / 1000
        if screen.is_idle or isinstance(event, ev.SessionResumed | ev.Forked | ev.Imported):
            pause_s = min(pause_s, _LONGEST_IDLE_S)
        time.sleep(min(pause_s / speed, 86_400))
        screen.show(event)
        screen.announce(state.conversation.running if state else None)
        screen.is_idle = state is not None and not state.conversation.turn
        clock = event.ts
    screen.end_line()


def step(recording: Recording) -> None:
    """Waits for a line of input after each event. When input ends, it runs to the end."""
    tell("Enter shows the next event, a number runs to that event, and q quits.", "dim")
    until = 0
    for event, state in _with_states(recording):
        say(f"{event.seq:>5}  {ev.type_of(event):<16} {one_line(formatting.describe(event), 200)}")
        if state and not isinstance(event, ev.ModelDelta):
            say(f"{'':>7}{_described(state)}", "dim")
        if event.seq >= until:
            typed = sys.stdin.buffer.readline(100).strip().lower() if sys.stdin else b""
            if typed.startswith(b"q"):
                return
            until = int(typed) if typed.isdigit() else 0


def _with_states(recording: Recording) -> Iterator[tuple[ev.Event, State | None]]:
    """Every event, deltas too, with the state after it. The first has none."""
    steps, state = recording.steps(), None
    for event in LogReader(recording.path):
        if event.seq > 1 and not isinstance(event, ev.ModelDelta):
            if (following := next(steps, None)) is None:
                return  # The session is live, and has grown since.
            state = following[2]
        yield event, state


def _described(state: State) -> str:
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
        self.is_idle = True
        self._channel = ""  # What is streaming.
        self._mid_line = False
        self._announced = 0

    def announce(self, running: Running | None) -> None:
        """Calls that ran side by side are shown in turn, each above its own output."""
        if running and (started := running.started).seq != self._announced:
            self._announced = started.seq
            is_new = started.command and started.tool != "write_stdin"
            self._line(f"$ {started.command}" if is_new else started.tool, "cyan")

    def show(self, event: ev.Event) -> None:
        match event:
            case ev.ModelDelta():
                self._stream("thinking", "".join(event.reasoning))
                self._stream("answer", "".join(event.text))
            case ev.ModelReplied():
                if self._channel != "answer":  # A converted session has no deltas.
                    self._stream("answer", event.text)
                self.end_line()
            case ev.UserMessage():
                self._line(f"\n> {event.text}", "bold")
            case ev.ToolOutput():
                gap = f"\n[{event.stored.size:,} characters]\n" if event.stored else ""
                self._stream("output", event.text + gap)
            case ev.ToolFinished():
                self._stream("output", event.output)
                if event.outcome != "ok":
                    self._line(f"{formatting.outcome(event)} {event.note}".rstrip(), "red")
                self.end_line()
            case ev.PatchApplied() | ev.TurnEnded(reason="done"):
                self.end_line()
            case _ if not isinstance(event, _UNSHOWN):
                self._line(
                    f"[{ev.type_of(event)}] {one_line(formatting.describe(event), 300)}", "dim"
                )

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
