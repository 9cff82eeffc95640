"""What a tool is, and what it has to work with."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from refold.events.log.journal import Journal
from refold.events.store.home import Home
from refold.events.types import Outcome
from refold.events.values import Image, ToolCall, ToolSpec
from refold.runtime.permissions.gate import Gate
from refold.runtime.permissions.questions import Approver
from refold.runtime.project.config import ProjectConfig
from refold.runtime.project.keys import Keys
from refold.runtime.project.settings import Settings
from refold.runtime.session.checkpointer import Checkpointer, OnWait
from refold.runtime.tools.jobs import Jobs
from refold.sandbox.exec import Sandbox

if TYPE_CHECKING:
    import httpx

    from refold.runtime.features.search.code_index import CodeIndex

Work = Callable[[], Awaitable[None]]
TEXT, NUMBER, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


class SubagentContext(NamedTuple):
    """What a session needs to start subagents. A subagent has none."""

    project_config: ProjectConfig
    environment: Mapping[str, str]
    transport: "httpx.AsyncBaseTransport | None"
    approver: Approver | None
    on_wait: OnWait
    leave_plan_mode: Callable[[], None]
    ask_guards: Callable[[ToolCall], Awaitable[None]]  # Raises if a hook would stop the call.


@dataclass(frozen=True)
class ToolContext:
    journal: Journal
    home: Home
    workspace: Path
    sandbox: Sandbox
    checkpoints: Checkpointer
    settings: Settings
    keys: Keys
    approver: Approver | None = None
    subagent_context: SubagentContext | None = None
    added: dict[str, "Tool"] = field(default_factory=dict)  # Those on offer that are not our own.
    closing: ExitStack = field(default_factory=ExitStack)  # What ends with the session.

    @cached_property
    def gate(self) -> Gate:
        return Gate(self.journal, self.workspace, self.settings, self.checkpoints, self.approver)

    @cached_property
    def jobs(self) -> Jobs:
        return Jobs(self.journal, self.checkpoints)

    @cached_property
    def code_index(self) -> "CodeIndex":
        from refold.runtime.features.search.code_index import CodeIndex

        index = CodeIndex(self.workspace, self.home, self.settings, self.keys, self.hidden_paths)
        return self.closing.enter_context(index)

    def hidden_paths(self) -> list[Path]:
        """The workspace may itself lie inside a hidden folder, and is then an exception to it."""
        hidden = self.sandbox.hidden_paths(self.gate.access)
        return [path for path in hidden if path not in self.workspace.parents]


@dataclass
class ActiveCall:
    """One call. Its tool fills in the result as it goes, so an interrupt keeps what is known."""

    id: str
    tool: str
    outcome: Outcome = "ok"
    exit_code: int | None = None
    notes: list[str] = field(default_factory=list)
    output: str = ""
    images: list[Image] = field(default_factory=list)


@dataclass(frozen=True)
class Tool:
    spec: ToolSpec
    arguments: type  # A Struct. Calls that do not fit it go back to the model as errors.
    run: Callable[[ToolContext, ActiveCall, Any], Awaitable[None]]
    # It changes nothing, so it may run beside others, in a task of its own. The runner logs its
    # start, and `run` only fills in the call: it appends no event.
    read_only: bool = False
    shows_files: bool = False  # The model has then seen those that its arguments name.
    # For an added tool, which the gate judges by name alone: why `auto` asks, or "" if it does not.
    asks: str | None = None


def schema(required: list[str], **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}
