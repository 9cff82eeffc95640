"""Commands that choose the model and its effort."""

import time
from typing import get_args

import msgspec

from refold.cli.present import formatting
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label
from refold.events.errors import UsageError
from refold.events.values import Effort
from refold.runtime import ModelChoice
from refold.runtime.providers import catalog
from refold.runtime.providers.prices import prices_at

EFFORTS: tuple[Effort, ...] = get_args(Effort)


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
    elif argument not in catalog.providers(session.settings) and "/" not in argument:
        argument = _with_provider(app, argument)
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


def _with_provider(app: TerminalApp, model_id: str) -> str:
    """Name the provider of a bare model id: the current one, or else one that has a key."""
    owners = [name for name in model_names(app) if name.partition("/")[2] == model_id]
    own = f"{app.session.models.model.provider}/{model_id}"
    return own if own in owners else next(iter(owners), model_id)


def _save_default(app: TerminalApp, setting: str, value: str) -> None:
    from refold.runtime.project import settings_file

    session = app.session
    app.transcript.note(f"Using {formatting.model(session.models.model)}.")
    settings_file.save(session.home.folder, setting, value)
    if session.settings.sources.get(setting) == (variable := f"REFOLD_{setting.upper()}"):
        app.transcript.note(f"New sessions use {variable} until you unset it.", "yellow")


def _usd(price: float) -> str:
    return f"${price:.2f}" if round(price, 2) == price else f"${price:g}"


def _about(app: TerminalApp, name: str) -> str:
    loaded = app.session.settings
    profile = catalog.choose(ModelChoice(model=name), settings=loaded)
    prices = prices_at(catalog.providers(loaded), profile, time.time())
    price = f" · {_usd(prices.input)} in, {_usd(prices.output)} out" if prices else ""
    return f"{profile.window // 1000:,}k{price}" + (" · images" if profile.vision else "")
