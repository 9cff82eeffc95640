"""Adds the tools and instructions of MCP servers to a session."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from refold.events.types import Warned
from refold.runtime.config.settings import McpServer
from refold.runtime.features.mcp.config import Configuration
from refold.runtime.project.instruction_reader import as_note
from refold.runtime.project.project import Project
from refold.runtime.session.feature import Feature
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import Tool

if TYPE_CHECKING:
    from refold.runtime.features.mcp.servers import Servers


class McpFeature(Feature):
    def __init__(self, session: Session, given: Mapping[str, McpServer], configured: bool) -> None:
        self._session, self._given, self._configured = session, given, configured
        self._servers: Servers | None = None
        self._read_for: Project | None = None

    @property
    def servers(self) -> "Servers":
        from refold.runtime.features.mcp.servers import Servers

        return self._find() or Servers({}, [])

    def external_tools(self) -> Iterable[Tool]:
        servers = self._find()
        return servers.tools(self._session.state.tools).values() if servers else ()

    def notes(self) -> Mapping[str, str]:
        if self._session.access.permission == "plan":
            return {}
        was_told = "mcp" in self._session.state.conversation.standing_notes
        text = servers.instructions(was_told) if (servers := self._find()) else ""
        if text is None or not (text or was_told):
            return {}
        return {"mcp": as_note(text) or "No MCP server has instructions any more."}

    async def before_prompt(self, prompt: str) -> bool:
        if servers := self._find():
            session = self._session
            with session.interruptible():
                await servers.start(session.on_wait)
            session.refresh_tools()
            for text in servers.new_problems():
                session.journal.append(Warned(text=text))
        return True

    async def aclose(self) -> None:
        if self._servers:
            await self._servers.aclose()

    def _find(self) -> "Servers | None":
        """Return the servers, or None if none is configured, in which case no more is imported."""
        # The project changes when the user trusts it, and may then have more servers.
        if (project := self._session.project) is not self._read_for:
            found = Configuration.of(project, self._given, configured=self._configured)
            if found.entries or found.problems:
                from refold.runtime.features.mcp.servers import find

                self._servers = find(project, found, self._servers or ())
            self._read_for = project
        return self._servers
