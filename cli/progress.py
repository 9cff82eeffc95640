"""Prints a run's progress to stderr."""

import time

import anyio

from refold.cli.output import STDERR, is_terminal, one_line, show_status, tell
from refold.cli.present import formatting
from refold.cli.present import records as view
from refold.cli.present.presenter import Presenter
from refold.events.history import ToolResult
from refold.events.state import State
from refold.events.types import Event

_QUIET_S = 15  # Without a terminal, a wait is reported this often.
_FAILURE_LINES = 4


class ProgressPrinter:
    """A session listener that prints a few plain lines for each thing that happens."""

    def __init__(self) -> None:
        self._presenter = Presenter()
        self._activity = self._detail = ""
        self._since = time.monotonic()

    def __call__(self, event: Event, line: bytes, state: State) -> None:
        self._detail = ""
        for record in self._presenter.present(event, state):
            self._draw(record)

    def _draw(self, record: view.Record) -> None:
        match record:
            case view.Activity():
                self._set_activity(record.text)
                if not record.text:
                    show_status("")
            case view.Notice() | view.Progress():
                tell(record.text, formatting.SEVERITY_STYLES[record.severity])
            case view.Reply() if record.step.reply.calls and record.step.reply.text.strip():
                tell(record.step.reply.text.strip())  # Only the final answer goes to stdout.
            case view.Call(result=ToolResult() as result):
                _print_result(result)
            case view.Call(command=str(command)) if record.kind == "execute":
                sign, style = ("…", "dim") if record.continues_job else ("$", "cyan")
                tell(f"{sign} {one_line(command, 200)}", style)
            case view.Call() if record.kind not in ("edit", "plan", "delegate"):
                tell(one_line(record.title, 200), "cyan")
            case view.Approval(allowed=False):
                tell(f"Denied {one_line(record.subject, 200)}", "yellow")
            case view.Plan():
                tell("\n".join(formatting.plan(record.steps)), "dim")
            case view.Tasks() if not record.news:
                tell("\n".join(map(formatting.task, record.planned.tasks)), "cyan")

    def waiting(self, what: str) -> None:
        """Record what is taking time. Any thread may call this, as `show_waits` does the output."""
        activity, _, self._detail = what.partition(": ")
        self._set_activity(activity)

    async def show_waits(self) -> None:
        """Show the current activity whenever it takes long. Runs until it is cancelled."""
        is_live, reported_at = is_terminal(STDERR), 0.0
        while True:
            await anyio.sleep(0.5)
            now = time.monotonic()
            waited_s = now - self._since
            if not self._activity or waited_s < 1:
                continue
            status = f"{self._activity}… {waited_s:.0f} s {self._detail}".rstrip()
            if is_live:
                show_status(status)
            elif now - reported_at >= _QUIET_S and (self._detail or waited_s >= _QUIET_S):
                reported_at = now
                tell(status)

    def _set_activity(self, activity: str) -> None:
        if activity != self._activity:
            self._activity = activity
            self._since = time.monotonic()


def _print_result(result: ToolResult) -> None:
    finished = result.finished
    if finished.outcome == "running":
        return
    if finished.outcome != "ok":
        end = (result.printed.head + result.printed.tail)[-4000:]
        for line in [line for line in end.splitlines() if line.strip()][-_FAILURE_LINES:]:
            tell(f"  {one_line(line, 160)}", "dim")
        if finished.exit_code is not None:
            tell(f"  {formatting.outcome(finished)}", "red")
    if finished.note and (finished.outcome != "ok" or finished.exit_code is not None):
        tell(f"  {one_line(finished.note, 600)}", "yellow")
