"""A run's progress on stderr, read from its events."""

import time
from contextlib import suppress

import anyio

from refold.cli import words
from refold.cli.terminal import STDERR, is_terminal, one_line, tell, write
from refold.events import types as ev
from refold.events.state import State
from refold.runtime.decide import MAX_ATTEMPTS, retry_wait_s

_QUIET_S = 15  # Without a terminal, a wait is reported this often.
_FAILURE_LINES = 4


class Progress:
    def __init__(self) -> None:
        self._activity, self._since = "", time.monotonic()
        self._status_shown = False
        self._printed = ""

    def __call__(self, event: ev.Event, line: bytes, state: State) -> None:
        match event:
            case ev.ModelRequested():
                self._doing("waiting for the model")
            case ev.ModelDelta():
                self._doing("thinking" if event.reasoning else "writing")
            case ev.ModelReplied() if event.calls and event.text.strip():
                self._show(event.text.strip())
            case ev.ModelFailed() if turn := state.conversation.turn:
                if (wait_s := retry_wait_s(turn)) is not None:
                    attempt = f"attempt {len(turn.failures) + 1} of {MAX_ATTEMPTS}"
                    reason = one_line(event.message, 300)
                    self._show(f"{reason}; {attempt} in {wait_s:.1f} s", "yellow")
                    self._doing("waiting to try again")
            case ev.ToolStarted(command=str(command)):
                self._show(f"$ {one_line(command, 200)}", "cyan")
                self._doing("running")
            case ev.ToolOutput():
                self._printed = (self._printed + event.text)[-2000:]
            case ev.PatchApplied():
                self._show("\n".join(map(words.patched, event.files)), "green")
            case ev.PlanUpdated():
                self._show("\n".join(words.plan(event.steps)), "dim")
            case ev.ToolFinished():
                self._finished(event)
            case ev.SessionResumed() if event.torn:
                self._show(
                    f"The log's last line was torn. Its {event.torn.size} bytes were set aside "
                    f"as blob {event.torn.blob[:12]}; every whole event is kept.",
                    "yellow",
                )
            case ev.ContextAdded():
                self._show(event.text, "yellow")
            case ev.TurnEnded():
                self._doing("")
                self._clear_status()

    async def show_waits(self) -> None:
        """Runs until cancelled."""
        live = is_terminal(STDERR)
        while True:
            await anyio.sleep(0.5 if live else _QUIET_S)
            waited_s = time.monotonic() - self._since
            if self._activity and waited_s >= (1 if live else _QUIET_S / 2):
                status = f"{self._activity}… {waited_s:.0f} s"
                if live:
                    self._status(status)
                else:
                    tell(status)

    def _finished(self, event: ev.ToolFinished) -> None:
        printed, self._printed = self._printed + event.output[-2000:], ""
        if event.outcome != "ok":
            lines = [text for text in printed.splitlines() if text.strip()][-_FAILURE_LINES:]
            for text in lines:
                self._show(f"  {one_line(text, 160)}", "dim")
            if event.exit_code is not None:
                self._show(f"  {words.outcome(event)}", "red")
        if event.note and (event.outcome != "ok" or event.exit_code is not None):
            self._show(f"  {one_line(event.note, 600)}", "yellow")

    def _doing(self, activity: str) -> None:
        if activity != self._activity:
            self._activity, self._since = activity, time.monotonic()

    def _show(self, text: str, style: str | None = None) -> None:
        self._clear_status()
        tell(text, style)

    def _clear_status(self) -> None:
        if self._status_shown:
            self._status("")

    def _status(self, text: str) -> None:
        self._status_shown = bool(text)
        with suppress(OSError):
            write(f"\r\x1b[K{text}".encode(), STDERR)
