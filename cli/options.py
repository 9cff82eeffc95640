"""The flags that choose a session's model, its access and its limits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from refold.runtime import AccessChoice, ModelChoice

COMPLETION_VARIABLE = "_REFOLD_COMPLETE"  # A shell sets it to ask for completions.

F = TypeVar("F", bound=Callable[..., Any])


def amount(ctx: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < 10**9:
        raise click.BadParameter("it must be a number from 0 up")
    return value


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    """Combine click decorators into one, keeping their order in --help."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _one_of(flag: str, choices: str, help: str, *, multiple: bool = False) -> Callable[[F], F]:
    help += " Repeat to compare." * multiple
    return click.option(flag, type=click.Choice(choices.split()), help=help, multiple=multiple)


_effort = partial(_one_of, "--effort", "off low high max", "How much the model reasons.")
_harness = partial(
    _one_of,
    "--harness",
    "minimal safe bash",
    "The model's tools. safe adds some that read and search. bash is only a shell.",
)
_address: Callable[[Any], Any] = together(
    click.option("--base-url", metavar="URL", help="Use this address. The session remembers it."),
    _one_of("--transport", "responses chat messages", "The API format to use."),
)
model_options: Callable[[Any], Any] = together(
    click.option("--model", metavar="PROVIDER[/MODEL]", help="`refold models` lists them."),
    _address,
    _effort(),
)
_access: Callable[[Any], Any] = together(
    _one_of(
        "--permission",
        "plan ask auto full",
        "When you are asked. Default: auto. full never asks: a command that requests it gets "
        "the network, or leaves the sandbox.",
    ),
    _one_of(
        "--sandbox",
        "read-only workspace-write danger-full-access",
        "What commands can reach. Default: workspace-write.",
    ),
    click.option("--network/--no-network", default=None, help="Let commands use the network."),
    click.option(
        "--allow-host", "allow_hosts", multiple=True, metavar="HOST", help="Allow only this host."
    ),
    click.option("--writable", multiple=True, metavar="DIR", help="Let commands write here too."),
    click.option("--hide", "hidden", multiple=True, metavar="PATH", help="Hide from every tool."),
    click.option("--web/--no-web", default=None, help="Give the model web search and fetch."),
    click.option(
        "--record-reads/--no-record-reads",
        default=None,
        help="Also record which project files commands read, for `audit`.",
    ),
    click.option("--trust", is_flag=True, help="Trust this project's settings for this run."),
)
access_options: Callable[[Any], Any] = together(_access, _harness())
worktree_option: Callable[[Any], Any] = click.option(
    "--worktree", is_flag=True, help="Work in a copy of the project. `refold merge` brings it back."
)
limit_options: Callable[[Any], Any] = together(
    click.option(
        "--max-steps", type=int, callback=amount, metavar="N", help="Stop after N replies."
    ),
    click.option(
        "--max-cost", type=float, callback=amount, metavar="USD", help="Stop at this cost."
    ),
)
_trial: Callable[[Any], Any] = together(
    click.option(
        "--model",
        "models",
        multiple=True,
        metavar="PROVIDER[/MODEL]",
        help="Repeat for each model.",
    ),
    _address,
    _access,
    click.option(
        "--timeout",
        "timeout_s",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="Stop a model after this long. Default: 1800.",
    ),
)
trial_options: Callable[[Any], Any] = together(_trial, _effort(), _harness())
eval_options: Callable[[Any], Any] = together(
    _trial, _effort(multiple=True), _harness(multiple=True)
)


def choices(options: dict[str, Any]) -> "tuple[ModelChoice, AccessChoice]":
    from refold.runtime import AccessChoice, ModelChoice

    def given(fields: tuple[str, ...]) -> dict[str, Any]:
        return {name: options[name] for name in fields if name in options}

    return (
        ModelChoice(**given(ModelChoice.__struct_fields__)),
        AccessChoice(**given(AccessChoice.__struct_fields__)),
    )


def trial_choices(
    models: Sequence[str | None], options: dict[str, Any]
) -> "tuple[list[ModelChoice], AccessChoice]":
    return [choices(options | {"model": name})[0] for name in models], choices(options)[1]
