"""Gets a provider's key from the user: on the first run, and with /login."""

import os
from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from refold.cli.arguments import home
from refold.cli.present.advice import provider_error
from refold.cli.present.fixes import error_text
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label
from refold.events.errors import UsageError
from refold.runtime import ModelChoice
from refold.runtime.config import settings
from refold.runtime.project.keys import Keys, check_key
from refold.runtime.providers import catalog
from refold.runtime.providers.definitions import Provider

_CHECK_S = 30
_DEMO = Option("Watch the demo", "needs no key or network")
_WELCOME = (
    "Welcome to refold, a coding agent that can undo its work. "
    "It needs a model, from a provider or on your own computer."
)


async def ensure_key(app: TerminalApp, choice: ModelChoice) -> ModelChoice | None:
    """Return a model choice that can be used, and guide a new user to one. None means cancelled."""
    loaded = settings.load(home().folder, os.environ)
    keys = Keys(os.environ, app.launch.workspace, home(), loaded)
    named = choice.model or catalog.default_model(loaded, keys.has)
    wanted = catalog.provider_named(named.partition("/")[0].strip(), loaded)
    if keys.has(wanted.name) or not wanted.needs_key:
        return choice
    app.transcript.note(_WELCOME, None)
    rows = sorted(catalog.providers(loaded).values(), key=lambda row: row.name != wanted.name)
    while row := await _choose_provider(app, rows, keys, with_demo=True):
        # An address on the command line belongs to the provider that it was given for.
        chosen = replace(choice, model=named)
        if row.name != wanted.name:
            chosen = ModelChoice(model=row.name, effort=choice.effort)
        with app.reporting_errors(is_fatal=False):
            if usable := await _set_up(app, row, chosen, keys):
                if row.name != wanted.name and usable.model:
                    from refold.runtime.project import settings_file

                    settings_file.save(home().folder, "model", usable.model)
                return usable
    variable = f"set {wanted.key_variables[0]}, " if wanted.key_variables else ""
    app.transcript.note(f"No key was saved. Run refold again, {variable}or try `refold demo`.")
    return None


async def login(app: TerminalApp, argument: str) -> None:
    session, current = app.session, app.session.models.model
    rows = [row for row in catalog.providers(session.settings).values() if row.needs_key]
    if argument:
        row: Provider | None = catalog.provider_named(argument, session.settings)
    else:
        row = await _choose_provider(app, rows, session.project.keys, with_demo=False)
    if row is None or not await app.confirm_close():
        return
    choice = ModelChoice(model=row.name)
    if row.name == current.provider:
        choice = ModelChoice(model=current.name, base_url=current.base_url, transport=current.wire)
    if await _log_in(app, row, choice):
        await app.reopen()
        if row.name != current.provider:
            app.transcript.note(f"/model {row.name} switches to it.")


async def logout(app: TerminalApp, argument: str) -> None:
    await app.reopen_after("logout", "--", *argument.split())


async def _choose_provider(
    app: TerminalApp, rows: Sequence[Provider], keys: Keys, *, with_demo: bool
) -> Provider | None:
    def option(row: Provider) -> Option:
        needs = "sign in" if row.sign_in else "API key" if row.needs_key else "no key needed"
        state = "has a key" if keys.has(row.name) else needs
        return Option(label(row.title), label(f"{row.name} · {state}"))

    choices: list[Provider | None] = list(rows)
    if with_demo:
        choices.insert(1, None)
    options = [option(row) if row else _DEMO for row in choices]
    menu = Menu("Choose a provider", options, searchable=True)
    while (chosen := await app.screen.choose(menu)) is not None:
        if row := choices[chosen]:
            return row
        await app.run_subcommand("demo")
    return None


async def _set_up(
    app: TerminalApp, row: Provider, choice: ModelChoice, keys: Keys
) -> ModelChoice | None:
    if not row.models and "/" not in (choice.model or ""):
        if not (model_id := await app.screen.ask(f"Which model of {label(row.title)}?")):
            return None
        choice = replace(choice, model=f"{row.name}/{model_id.strip()}")
    catalog.choose(choice, settings=settings.load(home().folder, os.environ))  # It may be invalid.
    is_ready = keys.has(row.name) or not row.needs_key or await _log_in(app, row, choice)
    return choice if is_ready else None


async def _log_in(app: TerminalApp, row: Provider, choice: ModelChoice) -> bool:
    """Ask for a key, check it and save it. Return whether one was saved."""
    if row.sign_in or not row.key_variables:
        return await app.run_subcommand("login", row.name) == 0
    from refold.cli.actions.login import save_login
    from refold.runtime.providers.credentials import Login
    from refold.runtime.providers.key_pages import KEY_PAGES

    if page := KEY_PAGES.get(row.name):
        app.transcript.note(f"Create a key for {row.title} at {page}", None)
    title = f"Paste your {label(row.title)} API key"
    while (typed := await app.screen.ask(title, secret=True)) is not None:
        if len(words := typed.split()) != 1:
            app.transcript.error("Paste the key alone, without spaces")
            continue
        with app.reporting_errors(is_fatal=False):
            check_key(words[0], "what you pasted")
            if await _is_worth_saving(app, row, choice, words[0]):
                with app.waiting("Saving the key"), anyio.CancelScope(shield=True):
                    new = Login(words[0])
                    lines = await anyio.to_thread.run_sync(save_login, row, new, app.workspace)
                app.transcript.notes(lines)
                return True
    return False


async def _is_worth_saving(app: TerminalApp, row: Provider, choice: ModelChoice, key: str) -> bool:
    """Try the key with one small request. If that proves nothing, let the user decide."""
    from refold.runtime.doctor import try_provider

    environment = {**os.environ, row.key_variables[0]: key}
    problem = "the check was stopped before the provider answered"
    with app.waiting(f"Checking the key with {row.title}"), anyio.move_on_after(_CHECK_S):
        try:
            check = await try_provider(home(), app.workspace, environment, choice)
        except UsageError as error:
            problem = error_text(error, "terminal")
        else:
            if check.failure is None:
                app.transcript.note(f"The key works with {check.model.id}.", "green")
                return True
            problem = provider_error(check.failure, check.model, check.provider).cause
            if check.failure.kind == "auth":
                app.transcript.error(f"{problem}. The key was not saved")
                return False
    app.transcript.error(problem)
    options = [Option("Save it anyway"), Option("Paste a key again")]
    return await app.screen.choose(Menu("The key could not be checked", options)) == 0
