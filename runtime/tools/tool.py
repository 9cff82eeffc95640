"""What a tool is, and what it has to work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from refold.events.home import Home
from refold.events.journal import Journal
from refold.events.types import Outcome
from refold.events.values import ToolSpec
from refold.runtime.checkpointer import Checkpointer
from refold.runtime.keys import Keys
from refold.runtime.settings import Settings
from refold.sandbox.commands import Sandbox


@dataclass(frozen=True)
class Bench:
    journal: Journal
    home: Home
    workspace: Path
    sandbox: Sandbox
    checkpoints: Checkpointer
    settings: Settings
    keys: Keys


@dataclass
class Call:
    """One call. Its tool fills in the result as it goes, so an interrupt keeps what is known."""

    id: str
    outcome: Outcome = "ok"
    exit_code: int | None = None
    notes: list[str] = field(default_factory=list)
    output: str = ""


@dataclass(frozen=True)
class Tool:
    spec: ToolSpec
    arguments: type  # A Struct. Calls that do not fit it go back to the model as errors.
    run: Callable[[Bench, Call, Any], Awaitable[None]]
    # It changes nothing, so it may run beside others, in a task of its own. The runner logs its
    # start, and `run` only fills in the call: it appends no event.
    read_only: bool = False


def schema(required: list[str], **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required}
