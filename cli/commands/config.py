"""`config` and `completion`: show and change the settings, and set up shell completion."""

import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from refold.cli.arguments import home, json_option, workspace
from refold.cli.options import COMPLETION_VARIABLE
from refold.cli.output import say, say_json, tell
from refold.events.errors import UsageError

if TYPE_CHECKING:
    from refold.runtime.config.settings import Settings

_VALUE_COLUMN = 24


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def config(ctx: click.Context, as_json: bool) -> None:
    """Show each setting and where it came from, or change one.

    Flags and a resumed session's own choices override these. Keys are never shown.
    """
    if ctx.invoked_subcommand:
        return
    from refold.runtime.config.settings import DEFAULT
    from refold.runtime.history.log import load_project

    settings = load_project(home(), workspace(), os.environ).settings
    mask = _masker(settings)
    entries = [(mask(name), mask(value), source) for name, value, source in settings.entries()]
    if as_json:
        say_json({name: {"value": value, "source": source} for name, value, source in entries})
    else:
        width = max(len(name) for name, _, _ in entries)
        for name, value, source in entries:
            row = f"{name:<{width}}  {_shown(value):<{_VALUE_COLUMN}}  {source}"
            say(row, "dim" if source == DEFAULT else None)
        tell(f"`refold config set NAME VALUE` changes {settings.path}", "dim")
    for warning in settings.warnings:
        tell(mask(warning), "yellow")


@config.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("words", metavar="VALUE...", nargs=-1, required=True)
def set_value(name: str, words: tuple[str, ...]) -> None:
    """Save a setting, keeping the file's comments. A list takes several values.

    \b
    refold config set effort high
    refold config set rules.deny 'run(git push *)' 'read(secrets)'
    """
    from refold.runtime.config.settings import FILE_NAME, Settings, Values
    from refold.runtime.project import settings_file

    path = home().folder / FILE_NAME
    # Do not load the file: the user may be correcting an invalid setting in it.
    if _masker(Settings(Values(), path))([name, *words]) != [name, *words]:
        raise UsageError("that looks like a secret, which settings do not hold. Use `refold login`")
    value = settings_file.value_from(name, words)
    settings_file.save(home().folder, name, value)
    say(f"{name} = {_shown(value)} in {path}")
    _warn_if_overridden(name)


@config.command()
@click.argument("name")
def unset(name: str) -> None:
    """Remove a setting from the file, so that its default applies."""
    from refold.runtime.config import settings
    from refold.runtime.project import settings_file

    path = home().folder / settings.FILE_NAME
    if settings_file.save(home().folder, name, None):
        say(f"Removed {name} from {path}")
    else:
        settings.check_name(settings_file.names_in(name)[0])
        say(f"{name} is not set in {path}")
    _warn_if_overridden(name)


def _shown(value: Any) -> str:
    return "(not set)" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _masker(settings: "Settings") -> Callable[[Any], Any]:
    from refold.runtime.project.keys import Keys

    secrets = Keys(os.environ, workspace(), home(), settings).secrets.with_patterns()

    def mask(value: Any) -> Any:
        match value:
            case str():
                return secrets.mask(value)
            case list() | tuple():
                return list(map(mask, value))
            case dict():
                return {name: mask(item) for name, item in value.items()}
        return value

    return mask


def _warn_if_overridden(name: str) -> None:
    if os.environ.get(variable := f"REFOLD_{name.upper()}", "").strip():
        tell(f"{variable} is set, and is used instead until you unset it.", "yellow")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that completes refold's command line.

    \b
    bash, zsh: eval "$(refold completion bash)"
    fish:      refold completion fish | source
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    say(completer(ctx.find_root().command, {}, "refold", COMPLETION_VARIABLE).source())
