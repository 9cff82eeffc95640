"""View records: what an interface is given to draw. `presenter.py` makes them from events.

Each interface draws the records that suit it and ignores the others. Text in a record can come
from a model or a tool, so the interface must still make it safe to display.
"""

from contextlib import suppress
from typing import Literal

from msgspec import Struct

from refold.cli.present.event_text import EventLine
from refold.cli.present.formatting import Severity
from refold.events import types as ev
from refold.events.files import FileChange
from refold.events.history import Printed, Step, ToolResult
from refold.events.values import PlanStep, ToolCall
from refold.runtime.features.registry import builtin_tool
from refold.runtime.tools.tool import ToolKind

_OUTCOME_SEVERITIES: dict[ev.Outcome, Severity] = {
    "ok": "success",
    "running": "info",
    "failed": "error",
    "timed_out": "error",
}


class Activity(Struct, frozen=True):
    """What the session is doing now, for a status line. The text is empty when it is idle."""

    text: str
    detail: str = ""


class Notice(Struct, frozen=True):
    """A message that every live interface shows at once."""

    text: str
    severity: Severity = "info"


class Progress(Struct, frozen=True):
    """A line for plain output. The terminal and editors show the same fact in their own way."""

    text: str
    severity: Severity = "info"


class Prompt(Struct, frozen=True):
    """A message from the user."""

    message: ev.UserMessage
    starts_turn: bool  # False if it was typed while a turn was running.


class Context(Struct, frozen=True):
    """Text that refold gave the model: a note, or the summary from a compaction."""

    seq: int
    text: str
    is_summary: bool


class Request(Struct, frozen=True):
    """Says that a request has been sent to the model."""


class Delta(Struct, frozen=True):
    """The next part of a reply that is streaming. A `Reply` or a `CutOff` ends the stream."""

    reasoning: str = ""
    text: str = ""
    has_call: bool = False  # The model is writing a tool call.


class CutOff(Struct, frozen=True):
    """Says that any reply that was streaming will not be completed."""


class Call(Struct, frozen=True):
    """A tool call, joined with what is known so far: its start, output, result and file changes."""

    step: Step
    request: ToolCall
    started: ev.ToolStarted | None = None  # Not known for a call from `branch_records`.
    printed: Printed = Printed()
    result: ToolResult | None = None
    checkpoints: tuple[ev.Checkpoint, ...] = ()  # Only those that are known to be the call's.

    @property
    def id(self) -> str:
        """An id that is unique in the session. Some providers reuse theirs in every reply."""
        return f"{self.step.seq}:{self.request.id}"

    @property
    def kind(self) -> ToolKind:
        """The kind of tool that ran. A command that only wraps a patch runs as an edit."""
        return tool_kind(self.started.tool if self.started else self.request.name)

    @property
    def title(self) -> str:
        """A description in the tool's own words, or else the tool's name and arguments."""
        request = self.request
        if (tool := builtin_tool(request.name)) and tool.title:
            with suppress(ValueError, RecursionError):
                return tool.title(tool.parse(request))
        arguments = (f"{name}={value!r}" for name, value in request.given.items())
        return " ".join([request.name, *arguments])

    @property
    def command(self) -> str | None:
        """The shell command that ran, which the user may have edited, or else the one requested."""
        return (self.started and self.started.command) or self.request.command

    @property
    def continues_job(self) -> bool:
        """Whether the call reads from or writes to a job that is already running `command`."""
        return self.request.name == "write_stdin"

    @property
    def severity(self) -> Severity:
        if self.result is None:
            return "info"
        return _OUTCOME_SEVERITIES.get(self.result.finished.outcome, "warning")

    @property
    def edits(self) -> list[FileChange]:
        """The changes that refold wrote itself, from a patch or from a subagent's work."""
        return [c for each in self.checkpoints if each.cause == "exact" for c in each.changes]

    @property
    def side_effects(self) -> list[FileChange]:
        """The changes that a command or an external tool made."""
        return [c for each in self.checkpoints if each.cause != "exact" for c in each.changes]


class Output(Struct, frozen=True):
    """New output from a call that is still running."""

    call: Call
    text: str


class Reply(Struct, frozen=True):
    """A complete reply from the model."""

    step: Step
    unstreamed: Delta  # The parts that no `Delta` has carried. Some servers do not stream.

    @property
    def calls(self) -> list[Call]:
        return [Call(self.step, request) for request in self.step.calls]


class UserCommand(Struct, frozen=True):
    """A shell command that the user ran with `!`."""

    command: str
    finished: ev.UserCommandFinished | None = None


class Approval(Struct, frozen=True):
    """The answer to a request for permission."""

    subject: str
    allowed: bool
    is_for_call: bool  # False if it is about a plan or about trusting a folder.


class Plan(Struct, frozen=True):
    """The model's new checklist."""

    steps: tuple[PlanStep, ...]


class Tasks(Struct, frozen=True):
    """The tasks of a `delegate` call, with the latest news of each one that has started."""

    call: Call
    planned: ev.TasksPlanned
    news: dict[str, str]  # By task id. It is empty when the tasks are first planned.


class Refresh(Struct, frozen=True):
    """Says that a part of the state has changed, for an interface that keeps it on display."""

    part: Literal["usage", "plan", "settings"]


Record = (
    Activity
    | Notice
    | Progress
    | Prompt
    | Context
    | Request
    | Delta
    | CutOff
    | Reply
    | Call
    | Output
    | UserCommand
    | Approval
    | Plan
    | Tasks
    | Refresh
    | EventLine
)


def tool_kind(name: str) -> ToolKind:
    return tool.kind if (tool := builtin_tool(name)) else "other"
