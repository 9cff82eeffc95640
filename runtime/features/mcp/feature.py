"""Adds the tools and instructions of MCP servers to a session."""

from collections.abc import Iterable, Mapping

from refold.events.types import Warned
from refold.runtime.config.settings import McpServer
from refold.runtime.features.mcp.servers import Servers, find
from refold.runtime.project.instruction_reader import as_note
from refold.runtime.project.project import Project
from refold.runtime.session.feature import Feature
from refold.runtime.session.session import Session
from refold.runtime.tools.tool import Tool


class McpFeature(Feature):
    def __init__(self, session: Session, given: Mapping[str, McpServer], configured: bool) -> None:
        self._session, self._given, self._configured = session, given, configured
        self._servers = Servers({}, [])
        self._found_for: Project | None = None

    @property
    def servers(self) -> Servers:
        # The project changes when the user trusts it, and may then have more servers.
        if (project := self._session.project) is not self._found_for:
            self._servers = find(project, self._given, self._servers, configured=self._configured)
            self._found_for = project
        return self._servers

    def external_tools(self) -> Iterable[Tool]:
        return self.servers.tools(self._session.state.tools).values()

    def notes(self) -> Mapping[str, str]:
        if self._session.access.permission == "plan":
            return {}
        was_told = "mcp" in self._session.state.conversation.standing_notes
        text = self.servers.instructions(was_told)
        if text is None or not (text or was_told):
            return {}
        return {"mcp": as_note(text) or "No MCP server has instructions any more."}

    async def before_prompt(self, prompt: str) -> bool:
        session = self._session
        with session.interruptible():
            await self.servers.start(session.on_wait)
        session.refresh_tools()
        for text in self.servers.new_problems():
            session.journal.append(Warned(text=text))
        return True

    async def aclose(self) -> None:
        await self._servers.aclose()
