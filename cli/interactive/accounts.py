"""Models and their keys: /model, /effort, /login, and a first run without a key."""

import os
import time
from typing import TYPE_CHECKING, get_args

import msgspec

from refold.cli.arguments import home
from refold.cli.interactive.ink import label
from refold.cli.interactive.screen import Menu, Option
from refold.cli.wording import words
from refold.events.errors import UsageError
from refold.events.values import Effort
from refold.runtime import ModelChoice, settings
from refold.runtime.accounts.keys import Keys
from refold.runtime.providers import catalog
from refold.runtime.providers.prices import prices_at
from refold.runtime.providers.rows import Provider

if TYPE_CHECKING:
    from refold.cli.interactive.desk import Desk

EFFORTS: tuple[Effort, ...] = get_args(Effort)


async def with_a_key(desk: "Desk", choice: ModelChoice) -> ModelChoice | None:
    """The choice for a new session, once it has a key. None if the user gives up."""
    while True:
        loaded = settings.load(home().folder, os.environ)
        keys = Keys(os.environ, desk.launch.workspace, home(), loaded)
        named = choice.model or catalog.default_model(loaded, keys.has)
        wanted = catalog.provider_named(named.partition("/")[0].strip(), loaded)
        if keys.has(wanted.name) or not wanted.needs_key:
            return choice
        rows = [row for row in catalog.providers(loaded).values() if row.needs_key]
        rows.sort(key=lambda row: row.name != wanted.name)
        options = [_provider(row, keys) for row in rows]
        options.insert(1, Option("Watch the demo", "needs no key or network"))
        title = (
            f"Welcome to refold. There is no key for {label(wanted.title)} yet: choose a provider"
        )
        if (chosen := await desk.screen.choose(Menu(title, options, searchable=True))) is None:
            return None
        if chosen == 1:
            await desk.refold("demo")
            continue
        row = rows[max(chosen - 1, 0)]
        has_key = keys.has(row.name) or await desk.refold("login", row.name) == 0
        if has_key and row.name != wanted.name:
            model_id = "" if row.models else await desk.screen.ask(f"Which model of {row.name}?")
            choice = ModelChoice(model=f"{row.name}/{model_id or ''}", effort=choice.effort)


async def login(desk: "Desk", argument: str) -> None:
    session, name = desk.session, argument
    if not name:
        rows = [row for row in catalog.providers(session.settings).values() if row.needs_key]
        options = [_provider(row, session.models.keys) for row in rows]
        chosen = await desk.screen.choose(Menu("Log in to", options, searchable=True))
        if chosen is None:
            return
        name = rows[chosen].name
    name = catalog.provider_named(name, session.settings).name
    if await desk.reopen_after("login", name) and name != session.models.model.provider:
        desk.transcript.note(f"/model {name} switches to it.")


async def logout(desk: "Desk", argument: str) -> None:
    await desk.reopen_after("logout", "--", *argument.split())


async def model(desk: "Desk", argument: str) -> None:
    session, current = desk.session, desk.session.models.model
    if not argument:
        desk.transcript.note(f"Now: {words.model(current)}")
        names = list(dict.fromkeys([current.name, *model_names(desk)]))
        options = [Option(label(name), _about(desk, name)) for name in names]
        menu = Menu("Switch to (/login adds providers)", options, searchable=True)
        if (chosen := await desk.screen.choose(menu)) is None:
            return
        argument = names[chosen]
    session.switch(ModelChoice(model=argument))
    _keep(desk, "model", session.models.model.name)


async def effort(desk: "Desk", argument: str) -> None:
    if not argument:
        now = EFFORTS.index(desk.session.models.model.effort)
        menu = Menu("How much should the model reason?", list(map(Option, EFFORTS)), now)
        if (chosen := await desk.screen.choose(menu)) is None:
            return
        argument = EFFORTS[chosen]
    if argument not in EFFORTS:
        raise UsageError(f"the effort is one of: {', '.join(EFFORTS)}")
    desk.session.switch(msgspec.convert({"effort": argument}, ModelChoice))
    _keep(desk, "effort", argument)


def model_names(desk: "Desk") -> list[str]:
    """Those that can be used at once."""
    rows = catalog.providers(desk.session.settings).values()
    keys = desk.session.models.keys
    usable = (row for row in rows if keys.has(row.name) or not row.needs_key)
    return [f"{row.name}/{model_id}" for row in usable for model_id in row.models]


def _keep(desk: "Desk", setting: str, value: str) -> None:
    from refold.runtime import settings_file

    session = desk.session
    desk.transcript.note(f"Using {words.model(session.models.model)}.")
    settings_file.save(session.home.folder, setting, value)
    if session.settings.sources.get(setting) == (variable := f"REFOLD_{setting.upper()}"):
        desk.transcript.note(f"New sessions go by {variable} until you unset it.", "yellow")


def _provider(row: Provider, keys: Keys) -> Option:
    needs = "sign in" if row.sign_in else "paste a key"
    return Option(
        label(row.title), label(f"{row.name}: {'has a key' if keys.has(row.name) else needs}")
    )


def _usd(price: float) -> str:
    return f"${price:.2f}" if round(price, 2) == price else f"${price:g}"


def _about(desk: "Desk", name: str) -> str:
    loaded = desk.session.settings
    profile = catalog.choose(ModelChoice(model=name), settings=loaded)
    prices = prices_at(catalog.providers(loaded), profile, time.time())
    price = f" · {_usd(prices.input)} in, {_usd(prices.output)} out" if prices else ""
    return f"{profile.window // 1000:,}k{price}" + (" · images" if profile.vision else "")
