"""A session's side that faces the provider: which model, with which key."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.log.journal import Journal
from refold.events.state import State
from refold.events.store.home import Home
from refold.events.values import Model
from refold.runtime.config.settings import Settings
from refold.runtime.loop.caller import ModelCaller
from refold.runtime.project.keys import Keys
from refold.runtime.providers import catalog
from refold.runtime.providers.catalog import ModelChoice, Provider
from refold.runtime.providers.prices import prices_at
from refold.runtime.tools import images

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
        self._settings, self._workspace, self._environment = settings, workspace, environment
        self._providers = catalog.providers(settings)
        self.keys = Keys(environment, workspace, home, settings)
        self._journal: Journal | None = None
        self._unlogged: Model | None = self._first(choice, resumed.model if resumed else None)

    @property
    def model(self) -> Model:
        """The one that the next request goes to."""
        return self._unlogged or self.caller.model

    @property
    def provider(self) -> Provider:
        return self._providers[self.model.provider]

    def attach(self, journal: Journal, transport: "httpx.AsyncBaseTransport | None") -> None:
        self._journal = journal
        journal.secrets = self.keys.secrets
        stall_s = self._settings.values.stall_timeout
        self.caller = ModelCaller(
            journal, self.keys, self._providers, self._environment, stall_s, transport
        )

    def check_key(self) -> None:
        """Raises if a request could not be sent."""
        self._check(self.model)

    def switch(self, choice: ModelChoice) -> None:
        """Raises, and keeps the current model, if the new one cannot work."""
        model = catalog.choose(choice, self.model, self._settings)
        self._check(model)
        self._unlogged = model

    def log_changes(self) -> None:
        self.caller.switch_to(self.model)
        self._unlogged = None

    def message(self, prompt: str) -> ev.UserMessage:
        assert self._journal, "`attach` comes first"
        attached = images.attach(prompt, self._workspace, self.model, self._journal.blobs)
        return ev.UserMessage(text=prompt, images=attached)

    async def aclose(self) -> None:
        await self.caller.aclose()

    def _first(self, choice: ModelChoice, logged: Model | None) -> Model:
        if choice.model is None and logged is None:
            choice = replace(choice, model=catalog.default_model(self._settings, self.keys.has))
        elif choice.model is None and logged:
            if logged.provider not in self._providers:
                return logged  # It can still be rolled back. `check_key` stops any request.
            # Today's row says where its key may go, whatever the log says.
            choice = replace(choice, model=logged.provider)
        return catalog.choose(choice, logged, self._settings)

    def _check(self, model: Model) -> None:
        provider = catalog.provider_named(model.provider, self._settings)
        self.keys.for_provider(provider.name)
        journal = self._journal
        capped = journal and journal.started and journal.state.budget.cost is not None
        if capped and not (provider.reports_cost or prices_at(self._providers, model, time.time())):
            raise UsageError(
                f"a cost limit cannot be kept, since the price of {model.name} is unknown. "
                f'Add it to {self._settings.path}: [providers.{provider.name}.models."{model.id}"] '
                "and below it, for example, prices = { input = 1.5, output = 6 } (0 if it is free)"
            )
