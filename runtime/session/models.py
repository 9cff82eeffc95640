"""Choosing a session's model, and checking that it can be used."""

import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.log.journal import Journal
from refold.events.state import State
from refold.events.values import Model
from refold.runtime.loop.caller import ModelCaller
from refold.runtime.project.project import Project
from refold.runtime.providers import catalog
from refold.runtime.providers.catalog import ModelChoice, Provider
from refold.runtime.providers.prices import prices_at
from refold.runtime.tools import images

if TYPE_CHECKING:
    import httpx


class Models:
    """Chooses the model. A choice is only logged by `log_changes`, so a bad one leaves no trace."""

    def __init__(
        self,
        project: Project,
        journal: Journal,
        choice: ModelChoice,
        resumed: State | None = None,
        transport: "httpx.AsyncBaseTransport | None" = None,
    ) -> None:
        self._settings, self._root, self._journal = project.settings, project.root, journal
        self._providers, self._keys = catalog.providers(project.settings), project.keys
        self._unlogged: Model | None = self._first(choice, resumed.model if resumed else None)
        stall_s = project.settings.values.stall_timeout
        self.caller = ModelCaller(
            journal, self._keys, self._providers, project.environment, stall_s, transport
        )

    @property
    def model(self) -> Model:
        """The model that the next request goes to."""
        return self._unlogged or self.caller.model

    @property
    def provider(self) -> Provider:
        return self._providers[self.model.provider]

    def check_key(self) -> None:
        """Raise UsageError if a request could not be sent."""
        self._check(self.model)

    def switch(self, choice: ModelChoice) -> None:
        """Choose another model. If it cannot be used, raise and keep the current one."""
        model = catalog.choose(choice, self.model, self._settings)
        self._check(model)
        self._unlogged = model

    def log_changes(self) -> None:
        self.caller.switch_to(self.model)
        self._unlogged = None

    def message(self, prompt: str) -> ev.UserMessage:
        """Build a message with the images that the prompt names as `@path`."""
        attached = images.attach(prompt, self._root, self.model, self._journal.blobs)
        return ev.UserMessage(text=prompt, images=attached)

    async def aclose(self) -> None:
        await self.caller.aclose()

    def _first(self, choice: ModelChoice, logged: Model | None) -> Model:
        if choice.model is None and logged is None:
            choice = replace(choice, model=catalog.default_model(self._settings, self._keys.has))
        elif choice.model is None and logged:
            if logged.provider not in self._providers:
                return logged  # A rollback still works, and `check_key` stops any request.
            # The current settings decide where the key is sent, whatever the log says.
            choice = replace(choice, model=logged.provider)
        return catalog.choose(choice, logged, self._settings)

    def _check(self, model: Model) -> None:
        provider = catalog.provider_named(model.provider, self._settings)
        self._keys.for_provider(provider.name)
        journal = self._journal
        capped = journal.started and journal.state.budget.cost is not None
        if capped and not (provider.reports_cost or prices_at(self._providers, model, time.time())):
            raise UsageError(
                f"a cost limit cannot be kept, since the price of {model.name} is unknown. "
                f'Add it to {self._settings.path}: [providers.{provider.name}.models."{model.id}"] '
                "and below it, for example, prices = { input = 1.5, output = 6 } (0 if it is free)"
            )
