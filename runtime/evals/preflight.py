"""Settling the models and their access, so that what cannot work is refused before any run."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.store.home import Home
from refold.events.values import Model
from refold.runtime.config.settings import Settings
from refold.runtime.evals.trial import Contender
from refold.runtime.permissions import modes
from refold.runtime.permissions.judge import Judge
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.project.keys import Keys
from refold.runtime.providers import catalog
from refold.runtime.providers.catalog import ModelChoice
from refold.runtime.providers.prices import prices_at
from refold.sandbox.exec.network.hosts import parse_host
from refold.sandbox.exec.paths import Paths


def contenders(
    named: Sequence[str | ModelChoice],
    settings: Settings,
    current: Model | None,
    *,
    capped: bool,
    images: bool = False,
) -> list[Contender]:
    """`current` is the model of the session that they go on from. `capped`: cost is limited."""
    rows, found = catalog.providers(settings), []
    choices = [ModelChoice(model=each) if isinstance(each, str) else each for each in named]
    for choice in choices:
        if not (choice.model or "").strip():
            raise UsageError("a model's name is empty. `refold models` lists them")
        # Else only the models of the session's own provider would keep its effort.
        effort = choice.effort or (current.effort if current else None)
        model = catalog.choose(replace(choice, effort=effort), current, settings)
        if images and not model.vision:
            raise UsageError(f"{model.name} cannot see the prompt's images. Name another model")
        row, own = rows[model.provider], catalog.at_usual_address(model).base_url
        is_listed = row.listing(model.id) is not row.unlisted
        # A server of the user's, or one that routes to many, may have any model.
        if row.models and not (is_listed or row.reports_cost) and model.base_url == own:
            raise UsageError(
                f"{model.name} is not a model that refold knows: `refold models` lists them. If it "
                f'is new, add [providers.{row.name}.models."{model.id}"] to {settings.path}'
            )
        if capped and not (row.reports_cost or prices_at(rows, model, time.time())):
            raise UsageError(
                f"a cost limit cannot be kept, since the price of {model.name} is unknown. "
                f"Add its prices to {settings.path}, or use --max-steps"
            )
        exact = ModelChoice(
            model=model.name, base_url=model.base_url, transport=model.wire, effort=model.effort
        )
        found.append(
            Contender(model.name, None if model.base_url == own else model.base_url, exact)
        )
    at_given_address = [each for each in found if each.choice.base_url == choices[0].base_url]
    if len(set(map(_provider, at_given_address))) > 1:
        raise UsageError(
            "--base-url would get the keys of several providers. "
            f"Give each provider its own base_url in {settings.path}"
        )
    return found


def key_variables(chosen: Iterable[Contender], keys: Keys, settings: Settings) -> dict[str, str]:
    """The keys as the user has them here. In the environment, they outrank any task's .env."""
    found = {}
    for name in map(_provider, chosen):
        row, key = catalog.provider_named(name, settings), keys.for_provider(name)
        if row.key_variables and not row.sign_in:
            found[row.key_variables[0]] = key
    return found


def confined(
    choice: AccessChoice, access: Access, home: Home, places: Iterable[Path]
) -> AccessChoice:
    """`access` is what `choice` comes to. `places` are kept from commands, by absolute path.

    Without a sandbox a run could write the real project, so only the choice itself can lift it.
    """
    for host in access.allow_hosts:
        parse_host(host)
    if choice.sandbox == "danger-full-access":
        return choice
    if access.sandbox == "danger-full-access":
        choice = replace(choice, sandbox="workspace-write", network=choice.network is not False)
    # The home is hidden anyway. Once a path is named, not even `full` may leave the sandbox.
    return replace(choice, hidden=(*choice.hidden, *map(str, (home.folder, *places))))


def for_the_check(choice: AccessChoice) -> Access:
    """A check may be someone else's, so it gets only what the user gave this very command."""
    is_unconfined = choice.sandbox == "danger-full-access"
    return Access(
        sandbox="danger-full-access" if is_unconfined else "workspace-write",
        network=bool(choice.network),
        allow_hosts=choice.allow_hosts,
        writable=choice.writable,
    )


def hidden_in(
    folder: Path, access: Access, settings: Settings, home: Home, environment: Mapping[str, str]
) -> tuple[list[Path], tuple[Path, ...]]:
    """What a session in `folder` would not see: the paths that the user named, and all of them."""
    access = modes.in_force(access, Judge(settings, folder).hidden)
    paths = Paths(folder, home.folder, environment)
    named = [path for name in access.hidden for path in paths.targets(name)]
    return named, paths.hidden(access)


def key_files(*folders: Path) -> list[Path]:
    """Not every backend can show a .env without its keys."""
    return [file for folder in dict.fromkeys(folders) if (file := folder / ".env").is_file()]


def _provider(contender: Contender) -> str:
    return contender.name.partition("/")[0]
