"""Every event. A tag is on disk for good; a class name is not. docs/events.md is the reference."""

from typing import Literal

from msgspec import Struct

from refold.events.files import FileChange
from refold.events.values import Confinement as Confinement
from refold.events.values import (
    Model,
    Part,
    PlanStep,
    Quote,
    Reasoning,
    Stored,
    Text,
    ToolCall,
    ToolSpec,
    Usage,
)
from refold.events.values import PatchedFile as PatchedFile

Stop = Literal["end", "length", "refused"]
FailureKind = Literal[
    "auth", "quota", "overflow", "bad_request", "rate_limit", "server", "network", "empty"
]
Outcome = Literal["ok", "failed", "refused", "timed_out", "interrupted", "not_run", "unknown"]
Ending = Literal["done", "failed", "budget", "interrupted", "crashed"]


class Fact(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    """What all events share. The log fills in both fields."""

    seq: int = 0  # The line number.
    ts: int = 0  # Milliseconds since 1970, UTC.


class SessionStarted(Fact, frozen=True, kw_only=True, tag="session_started"):
    format: int
    version: str
    session: str
    workspace: str
    model: Model
    instructions: str
    tools: tuple[ToolSpec, ...]


class SessionResumed(Fact, frozen=True, kw_only=True, tag="session_resumed"):
    """A new process took over. A turn that is still open died with the old one."""

    format: int
    version: str
    workspace: str
    torn: Stored | None = None  # The half-written line that was set aside.


class ModelSwitched(Fact, frozen=True, kw_only=True, tag="model_switched"):
    model: Model


class BudgetSet(Fact, frozen=True, kw_only=True, tag="budget_set"):
    """What may be spent from here on."""

    max_steps: int | None = None
    max_cost: float | None = None


class InputQueued(Fact, frozen=True, kw_only=True, tag="input_queued"):
    """Text typed in the middle of a turn, waiting for a place where it may go."""

    text: str


class UserMessage(Fact, frozen=True, kw_only=True, tag="user_message"):
    text: str
    queued: int | None = None  # The `input_queued` that this delivers.


class ContextAdded(Fact, frozen=True, kw_only=True, tag="context_added"):
    """Something that refold tells the model. Appended, so that the cached prefix survives."""

    topic: str
    text: str


class ModelRequested(Fact, frozen=True, kw_only=True, tag="model_requested"):
    """The body is that of request `base` without its tail, then `parts`, then `tail`."""

    sha256: str
    size: int
    base: int | None = None
    parts: tuple[str | Quote, ...] = ()
    tail: str


class ModelDelta(Fact, frozen=True, kw_only=True, tag="model_delta"):
    """The pieces that arrived within 50 ms, each as it came."""

    reasoning: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    calls: dict[int, tuple[str, ...]] = {}  # Arguments, by index in the stream.


class ModelReplied(Fact, frozen=True, kw_only=True, tag="model_replied"):
    parts: tuple[Part, ...]
    stop: Stop
    usage: Usage
    cost: float | None  # US dollars; None when the price is unknown.

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.parts if isinstance(part, ToolCall))


class ModelFailed(Fact, frozen=True, kw_only=True, tag="model_failed"):
    kind: FailureKind
    message: str
    retryable: bool
    status: int | None = None
    retry_after_s: float | None = None
    usage: Usage = Usage()
    cost: float | None = 0.0


class ToolStarted(Fact, frozen=True, kw_only=True, tag="tool_started"):
    call_id: str
    tool: str
    command: str | None = None
    confinement: Confinement | None = None
    git_refs: dict[str, str] = {}  # Before a command that may move them.


class ToolOutput(Fact, frozen=True, kw_only=True, tag="tool_output"):
    """More of the running call's output: `text`, then what was too long and is `stored`."""

    text: str = ""
    stored: Stored | None = None  # Its size counts characters.


class PatchStarted(Fact, frozen=True, kw_only=True, tag="patch_started"):
    """Logged before the first write, so that a kill halfway can be taken back."""

    call_id: str
    changes: tuple[FileChange, ...]


class PatchApplied(Fact, frozen=True, kw_only=True, tag="patch_applied"):
    call_id: str
    files: tuple[PatchedFile, ...]


class PlanUpdated(Fact, frozen=True, kw_only=True, tag="plan_updated"):
    steps: tuple[PlanStep, ...]


class ToolFinished(Fact, frozen=True, kw_only=True, tag="tool_finished"):
    """A call got its one result."""

    call_id: str
    outcome: Outcome
    exit_code: int | None = None
    note: str = ""  # What refold has to say about the call.
    output: str = ""  # What no `tool_output` has logged already.


class TurnInterrupted(Fact, frozen=True, kw_only=True, tag="turn_interrupted"):
    pass


class TurnEnded(Fact, frozen=True, kw_only=True, tag="turn_ended"):
    reason: Ending
    message: str = ""


class EventLost(Fact, frozen=True, kw_only=True, tag="event_lost"):
    """Holds the place of a line that salvage could not save, so later numbers stay right."""


class Salvaged(Fact, frozen=True, kw_only=True, tag="salvaged"):
    """The events before this one were copied out of a damaged log."""

    session: str
    source: str
    damaged_line: int


class Unknown(Fact, frozen=True, kw_only=True, tag="unknown"):
    """An intact line that a later refold wrote. It is read as this, and never written."""

    name: str


Event = (
    SessionStarted
    | SessionResumed
    | ModelSwitched
    | BudgetSet
    | InputQueued
    | UserMessage
    | ContextAdded
    | ModelRequested
    | ModelDelta
    | ModelReplied
    | ModelFailed
    | ToolStarted
    | ToolOutput
    | PatchStarted
    | PatchApplied
    | PlanUpdated
    | ToolFinished
    | TurnInterrupted
    | TurnEnded
    | EventLost
    | Salvaged
    | Unknown
)


def type_of(event: Event) -> str:
    return event.name if isinstance(event, Unknown) else str(event.__struct_config__.tag)
