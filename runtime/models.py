"""A session's side that faces the provider: which model, with which key."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from refold.events import types as ev
from refold.events.home import Home
from refold.events.journal import Journal
from refold.events.state import State
from refold.runtime import opening
from refold.runtime.caller import ModelCaller
from refold.runtime.keys import Keys
from refold.runtime.providers.catalog import ModelChoice, choose
from refold.runtime.settings import Settings

if TYPE_CHECKING:
    import httpx


class Models:
    """Logs nothing until `log_changes`, so that a choice which cannot work leaves no trace."""

    def __init__(
        self,
        home: Home,
        workspace: Path,
        settings: Settings,
        environment: Mapping[str, str],
        choice: ModelChoice,
        resumed: State | None,
    ) -> None:
        self._settings = settings
        self.keys = Keys(environment, workspace)
        self.model = choose(choice, resumed.model if resumed else None)

    def attach(self, journal: Journal, transport: "httpx.AsyncBaseTransport | None") -> None:
        self._journal = journal
        journal.secrets = self.keys.secrets
        self.caller = ModelCaller(
            journal, self.keys, self._settings.values.stall_timeout, transport
        )

    def check_key(self) -> None:
        self.keys.for_provider(self.model.provider)

    def switch(self, choice: ModelChoice) -> None:
        """Raises, and keeps the current model, if the new one cannot work."""
        model = choose(choice, self.model)
        self.keys.for_provider(model.provider)
        self.model = model

    def log_changes(self) -> None:
        opening.switch_to(self._journal, self.model)

    def message(self, prompt: str) -> ev.UserMessage:
        return ev.UserMessage(text=prompt)

    async def aclose(self) -> None:
        await self.caller.aclose()
