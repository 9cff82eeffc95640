"""A session's side that faces the workspace: its tools, and what they may do."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from refold.events.access import Permission, SandboxMode
from refold.events.home import Home
from refold.events.journal import Journal
from refold.events.state import State
from refold.events.values import ToolSpec
from refold.runtime.checkpointer import Checkpointer, OnWait
from refold.runtime.keys import Keys
from refold.runtime.settings import Harness, Settings
from refold.runtime.tools import TOOLS
from refold.runtime.tools.runner import ToolRunner
from refold.runtime.tools.tool import Bench
from refold.sandbox.commands import Sandbox


class AccessChoice(Struct, frozen=True, kw_only=True):
    """What the user asked for. None, or nothing, leaves a thing as it is."""

    permission: Permission | None = None
    sandbox: SandboxMode | None = None
    network: bool | None = None
    allow_hosts: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    harness: Harness | None = None
    web: bool | None = None


class Question(Struct, frozen=True, kw_only=True):
    """Something that only the user can allow."""

    call_id: str
    kind: Literal["command", "patch", "leave sandbox", "tool", "plan"]
    subject: str  # All of the command, the diff or the plan.
    why: str
    rule: str | None = None  # What "for the session" and "always" would allow from now on.


class Decision(Struct, frozen=True, kw_only=True):
    allowed: bool
    scope: Literal["once", "session", "always"] = "once"
    reason: str = ""  # For the model.
    command: str | None = None  # To run in place of the model's.


Approver = Callable[[Question], Awaitable[Decision]]


class Workbench:
    """Logs nothing until `log_changes`."""

    def __init__(
        self,
        home: Home,
        workspace: Path,
        session: str,
        settings: Settings,
        keys: Keys,
        choice: AccessChoice,
        resumed: State | None,
    ) -> None:
        self._home, self._workspace, self._settings, self._keys = home, workspace, settings, keys
        backend = settings.values.sandbox_backend
        self._sandbox = Sandbox(workspace, home.folder, session, keys.command_environment, backend)

    def attach(self, journal: Journal, approver: Approver | None, on_wait: OnWait) -> None:
        home, workspace = self._home, self._workspace
        self.checkpoints = Checkpointer(journal, home, workspace, on_wait)
        bench = Bench(
            journal, home, workspace, self._sandbox, self.checkpoints, self._settings, self._keys
        )
        self.runner = ToolRunner(bench)

    @property
    def tool_specs(self) -> tuple[ToolSpec, ...]:
        return tuple(tool.spec for tool in TOOLS.values())

    def log_changes(self) -> None:
        """Log the modes and the tools, where the session has others."""

    def standing_notes(self) -> dict[str, str]:
        """What the model must know now, by topic. Each is appended when it changes."""
        return {}

    async def aclose(self) -> None:
        self.checkpoints.close()
        await self._sandbox.aclose()
