"""`models`: lists models with their prices, and sets the default."""

import os
import time
from typing import TYPE_CHECKING, Any

import click

from refold.cli.arguments import home, json_option, workspace
from refold.cli.output import say, say_json, tell
from refold.cli.tables import aligned

if TYPE_CHECKING:
    from refold.runtime.config.settings import Settings
    from refold.runtime.project.keys import Keys
    from refold.runtime.providers.definitions import Provider
    from refold.runtime.providers.model_list import ServedModel

_HEADINGS = ("", "model", "window", "images", "input", "cached", "output", "")


@click.group(invoke_without_command=True)
@click.option("--all", "everything", is_flag=True, help="Also the providers that have no key.")
@json_option
@click.pass_context
def models(ctx: click.Context, everything: bool, as_json: bool) -> None:
    """List the usable models, with their windows and prices."""
    if ctx.invoked_subcommand:
        return
    from refold.runtime.config.settings import load
    from refold.runtime.project.keys import Keys
    from refold.runtime.providers import catalog

    settings = load(home().folder, os.environ)
    keys = Keys(os.environ, workspace(), home(), settings)
    rows = catalog.providers(settings)
    choice = catalog.ModelChoice(model=catalog.default_model(settings, keys.has))
    default = catalog.choose(choice, settings=settings)
    keyed = [name for name, row in rows.items() if row.needs_key and keys.has(name)]
    keyless = [name for name, row in rows.items() if not row.needs_key]
    own = [name for name in keyless if name in settings.values.providers]
    wanted = {*rows} if everything else {*keyed, *own, default.provider}
    found = []
    for name, row in rows.items():
        if name not in wanted:
            continue
        model_ids = list(row.models)
        if name == default.provider and default.id not in model_ids:
            model_ids.append(default.id)
        for model_id in model_ids:
            marks = {
                "usable": name in keyed + keyless,
                "default": f"{name}/{model_id}" == default.name,
            }
            found.append(_entry(row, model_id, settings) | marks)
    if as_json:
        say_json(found)
        return
    _show(found)
    if others := [name for name in rows if name not in wanted and name not in keyless]:
        tell(f"Others need a key: {', '.join(others)}. --all lists their models.", "dim")
    tell(f"These need none: {', '.join(keyless)}. Any id works, as in --model ollama/qwen3.", "dim")


@models.command("list")
@click.argument("provider")
@json_option
def list_served(provider: str, as_json: bool) -> None:
    """Ask a provider's server which models it has."""
    import anyio

    from refold.runtime.config.settings import load
    from refold.runtime.project.keys import Keys
    from refold.runtime.providers import catalog

    settings = load(home().folder, os.environ)
    row = catalog.provider_named(provider, settings)
    keys = Keys(os.environ, workspace(), home(), settings)
    found = []
    for served in anyio.run(_served_models, row, settings, keys):
        entry = _entry(row, served.id, settings) | {"usable": True, "default": False}
        if row.listing(served.id).limits_assumed:
            entry["window"] = served.window or entry["window"]
            entry["max_output"] = min(entry["max_output"], served.max_output or entry["window"])
        found.append(entry)
    if as_json:
        say_json(found)
    else:
        _show(found)


async def _served_models(
    row: "Provider", settings: "Settings", keys: "Keys"
) -> list["ServedModel"]:
    from contextlib import aclosing

    from refold.events.errors import RefoldError
    from refold.runtime.providers.catalog import ModelChoice, choose
    from refold.runtime.providers.client import ProviderClient
    from refold.runtime.providers.failures import Failure
    from refold.runtime.providers.model_list import served_models

    model = choose(ModelChoice(model=f"{row.name}/any"), settings=settings)
    identity = await keys.identity(row.name, model.wire)
    async with aclosing(ProviderClient(settings.values.stall_timeout, None, os.environ)) as client:
        try:
            return await served_models(client, model, identity)
        except Failure as failure:
            said = keys.secrets.mask(failure.message)
            raise RefoldError(f"{row.name} did not list its models: {said}") from None


@models.command()
@click.argument("model", metavar="PROVIDER[/MODEL]")
def use(model: str) -> None:
    """Save the model that new sessions start with."""
    from msgspec.structs import replace

    from refold.runtime.config.settings import load
    from refold.runtime.project import settings_file
    from refold.runtime.project.keys import Keys
    from refold.runtime.providers import catalog

    loaded = load(home().folder, os.environ)
    settings = replace(loaded, values=replace(loaded.values, model=None))  # It is being replaced.
    provider = catalog.provider_named(model.partition("/")[0].strip(), settings)
    chosen = catalog.choose(catalog.ModelChoice(model=model), settings=settings)
    Keys(os.environ, workspace(), home(), settings).for_provider(provider.name)
    settings_file.save(home().folder, "model", chosen.name)
    say(f"New sessions use {chosen.name}.")
    if chosen.limits_assumed:
        tell(f"It is not listed, so its window is taken to be {chosen.window:,} tokens.", "yellow")
    if loaded.sources.get("model") == "REFOLD_MODEL":
        tell("REFOLD_MODEL is set, and is used instead until you unset it.", "yellow")


def _entry(row: "Provider", model_id: str, settings: "Settings") -> dict[str, Any]:
    from refold.runtime.providers.catalog import ModelChoice, choose
    from refold.runtime.providers.prices import prices_at

    model = choose(ModelChoice(model=f"{row.name}/{model_id}"), settings=settings)
    tariff = row.listing(model_id).tariff
    prices = prices_at({row.name: row}, model, time.time())
    return {
        "model": model.name,
        "window": model.window,
        "max_output": model.max_output,
        "vision": model.vision,
        "prices": prices,
        "prices_as_of": (tariff and tariff.as_of) or None,
        "off_peak": bool(tariff and prices != tariff.prices),
        "dearer_above": tariff.long_prompts[0][0] if tariff and tariff.long_prompts else None,
        "reports_cost": row.reports_cost,
        "needs": row.key_variables[0] if row.key_variables else "sign-in" if row.sign_in else None,
    }


def _show(entries: list[dict[str, Any]]) -> None:
    table = [_HEADINGS, *map(_cells, entries)]
    for cells, line in zip(table, aligned(table, "<<><>>><"), strict=True):
        say(line, "bold" if cells[0] else None)
    dates = sorted({entry["prices_as_of"] for entry in entries} - {None})
    dated = f", from the lists of {' and '.join(dates)}" if dates else ""
    tell(f"US dollars for a million tokens{dated}.", "dim")
    tell("* is the default; `refold models use NAME` changes it.", "dim")


def _cells(entry: dict[str, Any]) -> tuple[str, ...]:
    prices, above = entry["prices"], entry["dearer_above"]
    amounts = (prices.input, prices.cache_read, prices.output) if prices else ()
    notes = {
        f"needs {entry['needs']}": not entry["usable"],
        "off-peak now": entry["off_peak"],
        f"more above {above or 0:,}": above and above < entry["window"],
        "cost as billed": entry["reports_cost"] and not prices,
        "price unknown": not (entry["reports_cost"] or prices),
    }
    return (
        "*" if entry["default"] else "",
        entry["model"],
        f"{entry['window']:,}",
        "yes" if entry["vision"] else "no",
        *([f"{amount:g}" for amount in amounts] or ["?", "?", "?"]),
        ", ".join(note for note, applies in notes.items() if applies),
    )
