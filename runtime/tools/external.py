"""What a session adds to refold's own tools: Python functions, and MCP servers' tools."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.values import ToolSpec
from refold.runtime.config.settings import Settings
from refold.runtime.project.instruction_reader import as_note
from refold.runtime.project.keys import Keys
from refold.runtime.project.trust import Project
from refold.runtime.tools import builtin_tool
from refold.runtime.tools.tool import Tool

if TYPE_CHECKING:
    from refold.runtime.features.mcp.config import McpServer
    from refold.runtime.features.mcp.servers import Servers


class ExternalTools:
    def __init__(
        self,
        project: Project,
        settings: Settings,
        keys: Keys,
        given: "Mapping[str, McpServer]",
        *,
        configured: bool,
    ) -> None:
        self._project, self._given, self._configured = project, given, configured
        self._servers: Servers | None = None
        self._functions: dict[str, Tool] = {}
        self._is_stale = True
        self.use(settings, keys)

    @property
    def servers(self) -> "Servers":
        from refold.runtime.features.mcp.servers import find

        if self._servers is None or self._is_stale:
            settings, earlier = self._settings if self._configured else None, self._servers or ()
            self._servers = find(self._project, settings, self._keys, self._given, earlier)
            self._is_stale = False
        return self._servers

    def use(self, settings: Settings, keys: Keys) -> None:
        """They change when the user trusts the project, which may bring more servers."""
        self._settings, self._keys, self._is_stale = settings, keys, True

    def add(self, function: Callable[..., Any], **options: Any) -> None:
        from refold.runtime.tools.functions import function_tool

        tool = function_tool(function, **options)
        if tool.spec.name in self._functions or builtin_tool(tool.name):
            raise UsageError(f"there is already a tool {tool.spec.name}. Give this one a `name`")
        self._functions[tool.spec.name] = tool

    def offered(self, access: Access, logged: Collection[ToolSpec]) -> dict[str, Tool]:
        """No sandbox holds these back, so plan mode hides all that may write."""
        every = dict(sorted(self._functions.items())) | self.servers.tools(logged)
        planning = access.permission == "plan"
        return {name: tool for name, tool in every.items() if tool.read_only or not planning}

    def notes(self, access: Access, standing_notes: Collection[str]) -> dict[str, str]:
        """For the model, by topic."""
        text = (
            None
            if access.permission == "plan"
            else self.servers.instructions("mcp" in standing_notes)
        )
        if text is None or not (text or "mcp" in standing_notes):
            return {}
        return {"mcp": as_note(text) or "No MCP server has instructions any more."}

    async def aclose(self) -> None:
        if self._servers:
            await self._servers.aclose()
