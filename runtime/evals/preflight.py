"""Resolve the models, keys, access and files of a run, so that errors come before any cost."""

import os
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.files import FileState, encode_path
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
from refold.sandbox.copies.workspace_copy import scan_folder
from refold.sandbox.exec.network.hosts import parse_host
from refold.sandbox.exec.paths import Paths
from refold.sandbox.files.transaction import split_path
from refold.sandbox.git.dulwich_adapter import find_commit, read_tree
from refold.sandbox.git.repository import Repository

_FOLDER = FileState(mode=0o755)


def choose_models(
    named: Sequence[str | ModelChoice],
    settings: Settings,
    current: Model | None,
    *,
    capped: bool,
    images: bool = False,
) -> list[Contender]:
    """Resolve model names, and reject those that cannot run.

    `current` is the model of the session being compared. `capped` means that there is a cost limit.
    """
    rows, found = catalog.providers(settings), []
    choices = [ModelChoice(model=each) if isinstance(each, str) else each for each in named]
    for choice in choices:
        if not (choice.model or "").strip():
            raise UsageError("a model's name is empty. `refold models` lists them")
        # Give every model the session's effort, not only those of the session's provider.
        effort = choice.effort or (current.effort if current else None)
        model = catalog.choose(replace(choice, effort=effort), current, settings)
        if images and not model.vision:
            raise UsageError(f"{model.name} cannot see the prompt's images. Name another model")
        row, own = rows[model.provider], catalog.at_usual_address(model).base_url
        is_listed = row.knows(model.id)
        # A custom server or a router may offer any model.
        if row.models and not (is_listed or row.reports_cost) and model.base_url == own:
            raise UsageError(
                f"{model.name} is not a model that refold knows: `refold models` lists them. If it "
                f'is new, add [providers.{row.name}.models."{model.id}"] to {settings.path}'
            )
        if capped and not (row.reports_cost or prices_at(rows, model, time.time())):
            raise UsageError(
                f"a cost limit cannot be enforced, because the price of {model.name} is unknown. "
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
    """Return the user's keys as environment variables, which override any task's .env."""
    found = {}
    for name in map(_provider, chosen):
        row, key = catalog.provider_named(name, settings), keys.for_provider(name)
        if row.key_variables and not row.sign_in:
            found[row.key_variables[0]] = key
    return found


def confine(
    choice: AccessChoice, access: Access, home: Home, places: Iterable[Path]
) -> AccessChoice:
    """Make `choice` sandboxed, and hide the absolute paths `places`.

    `access` is the result of applying `choice`. An unsandboxed run could write the real project, so
    only an explicit `choice` can turn the sandbox off.
    """
    for host in access.allow_hosts:
        parse_host(host)
    if choice.sandbox == "danger-full-access":
        return choice
    if access.sandbox == "danger-full-access":
        choice = replace(choice, sandbox="workspace-write", network=choice.network is not False)
    # Naming any hidden path also stops the `full` permission mode from leaving the sandbox.
    return replace(choice, hidden=(*choice.hidden, *map(str, (home.folder, *places))))


def check_access(choice: AccessChoice) -> Access:
    """Return a check's access. It may be someone else's command, so only flags can widen it."""
    is_unconfined = choice.sandbox == "danger-full-access"
    return Access(
        sandbox="danger-full-access" if is_unconfined else "workspace-write",
        network=bool(choice.network),
        allow_hosts=choice.allow_hosts,
        writable=choice.writable,
    )


def hidden_paths(
    folder: Path, access: Access, settings: Settings, home: Home, environment: Mapping[str, str]
) -> tuple[list[Path], tuple[Path, ...]]:
    """Return the paths hidden in `folder`: those that the user named, and all of them."""
    access = modes.in_force(access, Judge(settings, folder).hidden)
    paths = Paths(folder, home.folder, environment)
    named = sorted(paths.named(access.hidden))
    return named, paths.hidden(access)


def key_files(*folders: Path) -> list[Path]:
    """Return the .env files to hide. Some sandbox backends cannot filter keys out of them."""
    return [file for folder in dict.fromkeys(folders) if (file := folder / ".env").is_file()]


def _provider(contender: Contender) -> str:
    return contender.name.partition("/")[0]


def folder_files(folder: Path, home: Home) -> dict[str, FileState]:
    """Store a folder's current files, and return their states."""
    inventory = scan_folder(folder, home)
    if "over the cap" in inventory.uncovered.values():
        raise UsageError(f"folder: {folder} is larger than checkpoints cover")
    return inventory.files


def answer_paths(folder: Path) -> tuple[Path, ...]:
    """Return the folder and its git directory, which may be elsewhere. Both may hold answers."""
    history = Repository.containing(folder).common_dir.resolve()
    return (folder, history) if history.exists() else (folder,)


def known_commit(folder: Path, commit: str | None) -> str:
    """Return the commit's full id, or an empty string if this repository does not have it."""
    return (commit and find_commit(folder, commit)) or ""


def commit_files(folder: Path, name: str, home: Home) -> tuple[dict[str, FileState], str]:
    """Store a folder's files as a commit has them. Return their states and the commit's full id."""
    if not Repository.containing(folder).git_dir.exists():
        raise UsageError(f"commit: {folder} is not in a git repository")
    if not (commit := find_commit(folder, name)):
        top = Repository.containing(folder).top
        raise UsageError(f"commit: {name[:60]!r} names no commit in {top}")
    files: dict[str, FileState] = {}
    with home.blobs.batch() as put:
        try:
            for path, mode, content in read_tree(folder, commit):
                split_path(path)
                if stat.S_ISLNK(mode):
                    files[path] = FileState(link=encode_path(os.fsdecode(content)))
                elif stat.S_ISREG(mode):
                    files[path] = FileState(put(content), 0o755 if mode & 0o100 else 0o644)
                else:  # A submodule stays empty, as in a new clone.
                    files[path] = _FOLDER
        except KeyError:
            raise UsageError(f"commit: {name[:60]!r} is missing all or part of {folder}") from None
    return files, commit
