"""What a tool is, and what it has to work with."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from refold.events.log.journal import Journal
from refold.events.store.home import Home
from refold.events.types import Outcome
from refold.events.values import Image, ToolCall, ToolSpec
from refold.runtime.checkpointer import Checkpointer, OnWait
from refold.runtime.config.settings import Settings
from refold.runtime.permissions.gate import Gate
from refold.runtime.permissions.questions import Approver
from refold.runtime.project import grants
from refold.runtime.project.config import ProjectConfig
from refold.runtime.project.keys import Keys
from refold.runtime.tools.jobs import Jobs
from refold.runtime.tools.schema import json_schema
from refold.sandbox.exec import Sandbox

if TYPE_CHECKING:
    import httpx

    from refold.runtime.features.search.code_index import CodeIndex

Work = Callable[[], Awaitable[None]]
ToolKind = Literal["read", "search", "fetch", "edit", "execute", "plan", "delegate", "other"]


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
        save = partial(grants.save, self.settings)
        return Gate(
            self.journal, self.workspace, self.settings, self.checkpoints, self.approver, save
        )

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
    stale: bool = False


@dataclass(frozen=True)
class Tool:
    """A tool that the model can call, and all that the rest of refold needs to know about it."""

    name: str
    description: str
    arguments: type  # A Struct. A call that does not fit it goes back to the model as an error.
    run: Callable[[ToolContext, ActiveCall, Any], Awaitable[None]]
    _: KW_ONLY
    kind: ToolKind = "other"  # Interfaces use it to decide how to show a call.
    title: Callable[[Any], str] | None = None  # Describes a call to the user, from its arguments.
    # The names that Claude Code's hooks use for this tool, main name first, and for its arguments.
    claude_names: tuple[str, ...] = ()
    claude_arguments: Mapping[str, str] = field(default_factory=dict)
    # A read-only tool may run in parallel with others. The runner logs its start, and `run` must
    # not append events.
    read_only: bool = False
    shows_files: bool = False  # After a call, the model has seen the files named in its arguments.
    freeform: bool = False  # It takes raw text as `input` if the provider supports that.
    # For an external tool: the reason that `auto` mode asks before a call, or "" if it does not.
    asks: str | None = None
    parameters: dict[str, Any] | None = None  # An external tool's own JSON schema.

    @cached_property
    def spec(self) -> ToolSpec:
        """The definition that is sent to the model."""
        return ToolSpec(
            name=self.name,
            description=self.description,
            parameters=json_schema(self.arguments) if self.parameters is None else self.parameters,
            freeform=self.freeform,
        )

    def parse(self, call: ToolCall) -> Any:
        """Return the arguments of a call. Raises ValueError or RecursionError for invalid ones."""
        if call.freeform:
            return msgspec.convert({"input": call.arguments}, self.arguments)
        return msgspec.json.decode(call.arguments or "{}", type=self.arguments)
