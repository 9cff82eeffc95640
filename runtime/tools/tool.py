"""The definition of a tool, and the context in which it runs."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from refold.events.log.journal import Journal
from refold.events.store.home import Home
from refold.events.types import Outcome, Yielded
from refold.events.values import Image, ToolCall, ToolSpec, Trace
from refold.runtime.checkpointer import Checkpointer
from refold.runtime.permissions.gate import Gate
from refold.runtime.tools.jobs import Jobs
from refold.runtime.tools.schema import json_schema
from refold.sandbox.exec import Sandbox

Work = Callable[[], Awaitable[None]]
ToolKind = Literal["read", "search", "fetch", "edit", "execute", "plan", "delegate", "other"]


class ToolContext(msgspec.Struct, frozen=True):
    """What a tool works with."""

    journal: Journal
    home: Home
    workspace: Path
    sandbox: Sandbox
    checkpoints: Checkpointer
    gate: Gate
    jobs: Jobs

    def hidden_paths(self) -> list[Path]:
        """Return the paths hidden from the model, except folders that contain the workspace."""
        hidden = self.sandbox.hidden_paths(self.gate.access)
        return [path for path in hidden if path not in self.workspace.parents]


class ActiveCall(msgspec.Struct):
    """A running call. Its tool fills in the result gradually, so an interrupt keeps that part."""

    id: str
    tool: str
    outcome: Outcome = "ok"
    exit_code: int | None = None
    notes: list[str] = []
    output: str = ""
    images: list[Image] = []
    stale: bool = False
    trace: Trace | None = None
    yielded: Yielded = ""
    limit: int = 0


async def _unbound(context: ToolContext, call: ActiveCall, arguments: Any) -> None:
    raise AssertionError(f"the feature that offers {call.tool} must give it a `run`")


class Tool(msgspec.Struct, frozen=True, dict=True):
    """A tool that the model can call, and all that the rest of refold needs to know about it."""

    name: str
    description: str
    arguments: type  # A Struct. A call that does not fit it goes back to the model as an error.
    run: Callable[[ToolContext, ActiveCall, Any], Awaitable[None]] = _unbound
    kind: ToolKind = "other"  # Interfaces use it to decide how to show a call.
    title: Callable[[Any], str] | None = None  # Describes a call to the user, from its arguments.
    # The names that Claude Code's hooks use for this tool, main name first, and for its arguments.
    claude_names: tuple[str, ...] = ()
    claude_arguments: Mapping[str, str] = {}
    # A read-only tool may run in parallel with others. The runner logs its start, and `run` must
    # not append events.
    read_only: bool = False
    shows_files: bool = False  # After a call, the model has seen the files named in its arguments.
    freeform: bool = False  # It takes raw text as `input` if the provider supports that.
    # For an external tool: the reason that `auto` mode asks before a call, or "" if it does not.
    asks: str | None = None
    parameters: dict[str, Any] | None = None  # An external tool's own JSON schema.
    # Completes the result of a call whose process died. File changes are recovered without it.
    recover: Callable[[ActiveCall], Awaitable[None]] | None = None

    @cached_property
    def spec(self) -> ToolSpec:
        """The definition that is sent to the model."""
        return ToolSpec(
            name=self.name,
            description=self.description,
            parameters=json_schema(self.arguments) if self.parameters is None else self.parameters,
            freeform=self.freeform,
        )

    @property
    def is_external(self) -> bool:
        return self.parameters is not None

    @cached_property
    def accepted(self) -> dict[str, Any]:
        """The schema of all that it accepts, which may be more than it advertises."""
        return (
            json_schema(self.arguments, whole=True) if self.parameters is None else self.parameters
        )

    def parse(self, call: ToolCall) -> Any:
        """Return the arguments of a call. Raises ValueError or RecursionError for invalid ones."""
        if call.freeform:
            return msgspec.convert({"input": call.arguments}, self.arguments)
        return msgspec.json.decode(call.arguments or "{}", type=self.arguments)
