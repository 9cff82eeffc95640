"""Commands for models and API keys, and the first run without a key."""

import os
import time
from typing import get_args

import msgspec

from refold.cli.arguments import home
from refold.cli.present import formatting
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label
from refold.events.errors import UsageError
from refold.events.values import Effort
from refold.runtime import ModelChoice
from refold.runtime.config import settings
from refold.runtime.project.keys import Keys
from refold.runtime.providers import catalog
from refold.runtime.providers.definitions import Provider
from refold.runtime.providers.prices import prices_at

EFFORTS: tuple[Effort, ...] = get_args(Effort)


async def ensure_key(app: TerminalApp, choice: ModelChoice) -> ModelChoice | None:
    """Return a model choice that has a key, asking for one if needed. None means cancelled."""
    while True:
        loaded = settings.load(home().folder, os.environ)
        keys = Keys(os.environ, app.launch.workspace, home(), loaded)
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
        if (chosen := await app.screen.choose(Menu(title, options, searchable=True))) is None:
            return None
        if chosen == 1:
            await app.run_subcommand("demo")
            continue
        row = rows[max(chosen - 1, 0)]
        has_key = keys.has(row.name) or await app.run_subcommand("login", row.name) == 0
        if has_key and row.name != wanted.name:
            model_id = "" if row.models else await app.screen.ask(f"Which model of {row.name}?")
            choice = ModelChoice(model=f"{row.name}/{model_id or ''}", effort=choice.effort)


async def login(app: TerminalApp, argument: str) -> None:
    session, name = app.session, argument
    if not name:
        rows = [row for row in catalog.providers(session.settings).values() if row.needs_key]
        options = [_provider(row, session.project.keys) for row in rows]
        chosen = await app.screen.choose(Menu("Log in to", options, searchable=True))
        if chosen is None:
            return
        name = rows[chosen].name
    name = catalog.provider_named(name, session.settings).name
    if await app.reopen_after("login", name) and name != session.models.model.provider:
        app.transcript.note(f"/model {name} switches to it.")


async def logout(app: TerminalApp, argument: str) -> None:
    await app.reopen_after("logout", "--", *argument.split())


async def model(app: TerminalApp, argument: str) -> None:
    session, current = app.session, app.session.models.model
    if not argument:
        app.transcript.note(f"Now: {formatting.model(current)}")
        names = list(dict.fromkeys([current.name, *model_names(app)]))
        options = [Option(label(name), _about(app, name)) for name in names]
        menu = Menu("Switch to (/login adds providers)", options, searchable=True)
        if (chosen := await app.screen.choose(menu)) is None:
            return
        argument = names[chosen]
    session.switch(ModelChoice(model=argument))
    _save_default(app, "model", session.models.model.name)


async def effort(app: TerminalApp, argument: str) -> None:
    if not argument:
        now = EFFORTS.index(app.session.models.model.effort)
        menu = Menu("How much should the model reason?", list(map(Option, EFFORTS)), now)
        if (chosen := await app.screen.choose(menu)) is None:
            return
        argument = EFFORTS[chosen]
    if argument not in EFFORTS:
        raise UsageError(f"the effort is one of: {', '.join(EFFORTS)}")
    app.session.switch(msgspec.convert({"effort": argument}, ModelChoice))
    _save_default(app, "effort", argument)


def model_names(app: TerminalApp) -> list[str]:
    """List the models whose provider has a key or needs none."""
    rows = catalog.providers(app.session.settings).values()
    keys = app.session.project.keys
    usable = (row for row in rows if keys.has(row.name) or not row.needs_key)
    return [f"{row.name}/{model_id}" for row in usable for model_id in row.models]


def _save_default(app: TerminalApp, setting: str, value: str) -> None:
    from refold.runtime.project import settings_file

    session = app.session
    app.transcript.note(f"Using {formatting.model(session.models.model)}.")
    settings_file.save(session.home.folder, setting, value)
    if session.settings.sources.get(setting) == (variable := f"REFOLD_{setting.upper()}"):
        app.transcript.note(f"New sessions use {variable} until you unset it.", "yellow")


def _provider(row: Provider, keys: Keys) -> Option:
    needs = "sign in" if row.sign_in else "paste a key"
    return Option(
        label(row.title), label(f"{row.name}: {'has a key' if keys.has(row.name) else needs}")
    )


def _usd(price: float) -> str:
    return f"${price:.2f}" if round(price, 2) == price else f"${price:g}"


def _about(app: TerminalApp, name: str) -> str:
    loaded = app.session.settings
    profile = catalog.choose(ModelChoice(model=name), settings=loaded)
    prices = prices_at(catalog.providers(loaded), profile, time.time())
    price = f" · {_usd(prices.input)} in, {_usd(prices.output)} out" if prices else ""
    return f"{profile.window // 1000:,}k{price}" + (" · images" if profile.vision else "")
