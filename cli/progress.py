"""A run's progress on stderr, read from its events."""

import time

import anyio

from refold.cli.output import STDERR, is_terminal, one_line, show_status, tell
from refold.cli.present import call_text, formatting
from refold.cli.present.notices import Notices
from refold.events import types as ev
from refold.events.state import State
from refold.runtime.loop.decide import retry_wait_s

_QUIET_S = 15  # Without a terminal, a wait is reported this often.
_FAILURE_LINES = 4
_HAVE_OWN_EVENTS = ("edit", "plan", "delegate")


class ProgressPrinter:
    def __init__(self) -> None:
        self._activity = ""
        self._since = time.monotonic()
        self._notices = Notices()
        self._printed = self._detail = ""
        self._answered = False

    def __call__(self, event: ev.Event, line: bytes, state: State) -> None:
        self._detail = ""
        for notice in self._notices.about(event, state):
            tell(*notice)
        match event:
            case ev.ModelRequested():
                self._doing("waiting for the model")
            case ev.ModelDelta():
                self._doing("thinking" if event.reasoning else "writing")
            case ev.ModelReplied():
                turn = state.conversation.turn
                self._answered = not (event.calls or (turn and turn.compaction))
                if event.calls and event.text.strip():
                    tell(event.text.strip())
            case ev.ModelFailed() if turn := state.conversation.turn:
                if event.kind not in ("overflow", "interrupted") and retry_wait_s(turn) is not None:
                    self._doing("waiting to try again")
            case ev.HookStarted():
                self._doing(f"running a {event.hook} hook")
            case ev.AccessSet():
                tell(f"Access: {formatting.access(event.access)}", "dim")
            case ev.ApprovalDecided(decision="denied"):
                tell(f"Denied {one_line(event.asked, 200)}", "yellow")
            case ev.JobStarted():
                tell(f"  goes on in the background, as job {event.job}", "dim")
            case ev.ToolStarted(tool="write_stdin", command=str(command)):
                tell(f"… {one_line(command, 200)}", "dim")
                self._doing("running")
            case ev.ToolStarted(command=None) if call_text.kind(event.tool) not in _HAVE_OWN_EVENTS:
                tell(one_line(_last_started(state), 200), "cyan")
                self._doing("running")
            case ev.ToolStarted(command=str(command)):
                tell(f"$ {one_line(command, 200)}", "cyan")
                self._doing("running")
            case ev.ToolOutput():
                self._printed = (self._printed + event.text)[-2000:]
            case ev.PatchApplied():
                tell("\n".join(map(formatting.patched, event.files)), "green")
            case ev.PlanUpdated():
                tell("\n".join(formatting.plan(event.steps)), "dim")
            case ev.TasksPlanned():
                tell("\n".join(map(formatting.task, event.tasks)), "cyan")
                self._doing("subagents are working")
            case ev.TaskStarted():
                tell(f"[{event.task}] started, as session {event.session}", "dim")
            case ev.TaskStepped() if event.calls or event.failed:
                tell(f"[{event.task}] {one_line(formatting.doing(event), 200)}", "dim")
            case ev.ToolFinished():
                self._finished(event)
            case ev.TurnEnded():
                self._doing("")
                show_status("")
                access = state.authority.access
                is_planning = access is not None and access.permission == "plan"
                if is_planning and self._answered and event.reason == "done":
                    tell(_how_to_accept(state), "yellow")

    def waiting(self, what: str) -> None:
        """Say what is taking time. Safe from any thread, since `show_waits` does the writing."""
        activity, _, self._detail = what.partition(": ")
        self._doing(activity)

    async def show_waits(self) -> None:
        """Runs until cancelled."""
        live, told = is_terminal(STDERR), 0.0
        while True:
            await anyio.sleep(0.5)
            now = time.monotonic()
            waited_s = now - self._since
            if not self._activity or waited_s < 1:
                continue
            status = f"{self._activity}… {waited_s:.0f} s {self._detail}".rstrip()
            if live:
                show_status(status)
            elif now - told >= _QUIET_S and (self._detail or waited_s >= _QUIET_S):
                told = now
                tell(status)

    def _finished(self, event: ev.ToolFinished) -> None:
        printed = self._printed + event.output[-2000:]
        self._printed = ""
        if event.outcome == "running":
            return
        if event.outcome != "ok":
            lines = [text for text in printed.splitlines() if text.strip()][-_FAILURE_LINES:]
            for text in lines:
                tell(f"  {one_line(text, 160)}", "dim")
            if event.exit_code is not None:
                tell(f"  {formatting.outcome(event)}", "red")
        if event.note and (event.outcome != "ok" or event.exit_code is not None):
            tell(f"  {one_line(event.note, 600)}", "yellow")

    def _doing(self, activity: str) -> None:
        if activity != self._activity:
            self._activity = activity
            self._since = time.monotonic()


def _last_started(state: State) -> str:
    conversation = state.conversation
    assert conversation.step
    call = conversation.step.open_calls[len(conversation.started) - 1]
    return call_text.title(call)


def _how_to_accept(state: State) -> str:
    mode = state.authority.before_plan or "auto"
    return (
        "Plan mode changed nothing. To carry out the plan: "
        f'refold --resume {state.session} --permission {mode} -p "Go ahead"'
    )
