"""The `doctor` subcommand, which reports what works here and how to fix what does not."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from refold.cli.arguments import home, json_option, workspace
from refold.cli.options import choices, model_options
from refold.cli.output import one_line, say, say_json, waiting
from refold.cli.present import formatting
from refold.events.errors import UsageError

if TYPE_CHECKING:
    from refold.events.types import ModelFailed
    from refold.runtime.doctor import DoctorReport, ModelCheck
    from refold.runtime.providers.catalog import Provider

_NO_CALL = (
    "The model answered without calling the tool, so it cannot do refold's work. Choose a model "
    "that supports tools; a local server may need a flag for them (see docs/providers.md)"
)


@click.command()
@click.option("--provider", metavar="PROVIDER", help="Send it one small request, which is billed.")
@model_options
@json_option
def doctor(provider: str | None, as_json: bool, **options: Any) -> int:
    """Check the set-up, or try a provider.

    The set-up is the sandbox, the keys, the settings and the store.

    Nothing is sent anywhere without --provider or --model. Exits 1 if there is a problem.
    """
    import anyio

    from refold.runtime.doctor import examine, try_provider

    if provider and options["model"]:
        raise UsageError("--provider and --model each name a provider. Use one of them")
    if name := provider or options["model"]:
        choice, _ = choices(options | {"model": name, "effort": options["effort"] or "low"})
        with waiting("Waiting for the reply"):
            trial = anyio.run(try_provider, home(), workspace(), os.environ, choice)
        return _show_trial(trial, as_json)
    if any(options.values()):
        raise UsageError("--base-url, --transport and --effort go with --provider")
    with waiting("Checking"):
        report = anyio.run(examine, home(), workspace(), os.environ)
    if as_json:
        say_json(report)
    else:
        _show_report(report)
    return int(bool(report.problems))


def _show_report(report: "DoctorReport") -> None:
    store = report.store
    sections = {
        "settings": [f"{report.settings_file}: {', '.join(report.settings) or 'nothing is set'}"],
        "model": [report.model or "unknown"],
        "keys": [f"{name}: from {source}" for name, source in report.keys.items()] or ["none"],
        "access": [formatting.access(report.access)],
        "sandbox": list(_sandbox_lines(report)),
        "store": [
            f"{store.folder}: {formatting.counted(store.sessions, 'session')} in "
            f"{formatting.size(store.log_bytes)}, "
            f"and {formatting.size(store.blob_bytes)} of files; "
            f"{formatting.size(store.free_bytes)} free"
        ],
        "backups": [
            f"{formatting.size(store.backup_bytes)} of {formatting.size(store.backup_budget_bytes)}"
            ", for ignored and large files"
        ],
    }
    for name, lines in sections.items():
        say(f"{name:<10}" + f"\n{'':<10}".join(lines))
    for problem in report.problems:
        say(f"\n{'problem':<10}{problem.cause}", "red")
        say(f"{'fix':<10}{problem.fix}")
    if not report.problems:
        say("\nNo problems. `refold doctor --provider NAME` tries a provider.", "green")


def _sandbox_lines(report: "DoctorReport") -> Iterator[str]:
    used = next((each for each in report.sandboxes if each.in_use), None)
    if used is None:
        unconfined = report.access.sandbox == "danger-full-access"
        yield "none: commands can do all that you can" if unconfined else "none works"
    else:
        yield f"{used.backend} is in use"
        yield from (f"  + {text}" for text in used.guarantees)
        yield from (f"  - {text}" for text in used.limits)
    for each in report.sandboxes:
        if each.works and each is not used:
            yield f"{each.backend} works too" if used else f"{each.backend} works"
        elif not each.works:
            yield f"{each.backend} is not available: {one_line(each.problem or '', 120)}"
            # The backends are listed best first.
            if used and each is report.sandboxes[0] and used.backend == "landlock":
                yield f"  It guarantees more. {each.fix}"


def _show_trial(trial: "ModelCheck", as_json: bool) -> int:
    problem = None if trial.called_tool else _NO_CALL
    if trial.failure:
        problem = _failure_text(trial.failure, trial.provider)
    if as_json:
        say_json(
            {"ok": not problem, "problem": problem, "model": trial.model, "seconds": trial.seconds}
            | {"usage": trial.spent.usage, "cost": trial.spent.known_cost}
        )
    else:
        say(formatting.model(trial.model))
        figures = f"{formatting.tokens(trial.spent.usage)} · {formatting.cost(trial.spent)}"
        works = f"It works: the model called a tool. {figures} · {trial.seconds:.1f} s"
        say(problem or works, "red" if problem else "green")
    return int(bool(problem))


def _failure_text(failure: "ModelFailed", provider: "Provider") -> str:
    """Describe a failed test request. Unlike a session's advice, this never suggests resuming."""
    key = " or ".join((*provider.key_variables[:1], f"`refold login {provider.name}`"))
    fixes = {
        "auth": f"Check the key: {key}",
        "quota": "Add credit, or wait for the plan's limit to reset",
        "network": "Check the address, HTTPS_PROXY and SSL_CERT_FILE",
        "bad_request": "Check the model's id, the effort, the transport and the address",
    }
    status = f" with status {failure.status}" if failure.status else ""
    said = one_line(failure.message, 500).rstrip(".")
    return f"It failed{status}: {said}. {fixes.get(failure.kind, 'Try again in a minute')}"
