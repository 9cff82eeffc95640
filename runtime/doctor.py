"""Check an installation, and report each problem together with its fix."""

import os
import shlex
import shutil
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.state import Spent
from refold.events.store.charges import record_charge
from refold.events.store.home import Home
from refold.events.values import Model, ToolSpec
from refold.runtime.config import settings
from refold.runtime.config.config_files import Unsupported
from refold.runtime.config.settings import Settings
from refold.runtime.history import log
from refold.runtime.permissions import modes
from refold.runtime.project import settings_layers
from refold.runtime.project.instructions import Instructions
from refold.runtime.project.keys import Keys
from refold.runtime.project.project import Project
from refold.runtime.providers.catalog import (
    ModelChoice,
    Provider,
    default_model,
    provider_named,
    providers,
)
from refold.runtime.providers.credentials import Credentials
from refold.runtime.session.models import Models
from refold.sandbox.exec import Diagnosis, diagnose
from refold.sandbox.exec.backends.registry import candidates

_LITTLE_SPACE = 200 * 10**6
_PING = ToolSpec(
    name="ping",
    description="Shows that tool calls work.",
    parameters={"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
)


class Problem(Struct, frozen=True):
    area: Literal["settings", "keys", "sandbox", "store"]
    cause: str
    fix: str


class StoreStatus(Struct, frozen=True):
    folder: str
    sessions: int
    log_bytes: int
    blob_bytes: int
    free_bytes: int
    backup_bytes: int
    backup_budget_bytes: int


class DoctorReport(Struct, frozen=True):
    settings_file: str
    settings: dict[str, str]  # The source of each setting that is not a default.
    model: str | None  # The model that a new session would use.
    keys: dict[str, str]  # Where each provider's key is.
    access: Access  # The access that a new session would have.
    sandboxes: list[Diagnosis]
    store: StoreStatus
    problems: list[Problem]


async def examine(home: Home, workspace: Path, environment: Mapping[str, str]) -> DoctorReport:
    """Run all checks, and continue after a problem so that all are reported.

    No provider is called.
    """
    problems: list[Problem] = []
    loaded = _settings(home, workspace, environment, problems)
    model, found, for_commands = None, {}, {"PATH": environment.get("PATH", os.defpath)}
    try:
        keys = Keys(environment, workspace, home, loaded)
        for_commands = keys.command_environment
        found = {name: source for name in providers(loaded) if (source := keys.source(name))}
        model = default_model(loaded, keys.has)
        problems += _key_problems(keys, {*found, model.partition("/")[0]}, loaded)
    except UsageError as error:
        problems.append(Problem("keys", *_cause_and_fix(error)))
    store = _store(home, loaded.values.backup_budget_bytes, problems)
    access = modes.choose(modes.AccessChoice(), None, loaded.values)
    sandboxes = await _sandboxes(home, workspace, for_commands, loaded, access, problems)
    path = str(loaded.path)
    return DoctorReport(path, loaded.sources, model, found, access, sandboxes, store, problems)


def _settings(
    home: Home, workspace: Path, environment: Mapping[str, str], problems: list[Problem]
) -> Settings:
    try:
        project = Project.load(home, workspace, environment)
        settings_layers.check(loaded := project.settings)
    except UsageError as error:
        fix = "Correct it. No session starts until then, and the other checks assume defaults"
        problems.append(Problem("settings", str(error), fix))
        return Settings(settings.Values(), home.folder / settings.FILE_NAME)
    faults = [text for text in loaded.warnings if not isinstance(text, Unsupported)]
    problems += [Problem("settings", text, "Correct or delete that line") for text in faults]
    for text in Instructions(project).warnings[len(loaded.warnings) :]:
        if not isinstance(text, Unsupported):
            problems.append(Problem("settings", *_cause_and_fix(UsageError(text))))
    return loaded


def _key_problems(keys: Keys, names: set[str], loaded: Settings) -> list[Problem]:
    problems = []
    for name in sorted({provider_named(name.strip(), loaded).name for name in names}):
        try:
            keys.for_provider(name)
        except UsageError as error:
            problems.append(Problem("keys", *_cause_and_fix(error)))
    return problems


def _cause_and_fix(error: UsageError) -> tuple[str, str]:
    return error.cause, "".join(
        map(str, error.fix)
    ) or "Correct that, and run `refold doctor` again"


async def _sandboxes(
    home: Home,
    workspace: Path,
    environment: Mapping[str, str],
    loaded: Settings,
    access: Access,
    problems: list[Problem],
) -> list[Diagnosis]:
    values = loaded.values
    access = modes.in_force(access, values.hidden)
    backend, image = values.sandbox_backend, values.sandbox_image
    secrets: Iterable[str] = ()
    with suppress(UsageError):  # It is reported with the keys.
        secrets = Keys(environment, workspace, home, loaded).secrets
    found = await diagnose(
        workspace, home.folder, environment, backend, image=image, access=access, secrets=secrets
    )
    if values.sandbox == "danger-full-access":
        return [replace(each, in_use=False) for each in found]
    if not any(each.in_use for each in found):
        problems += [
            Problem("sandbox", f"commands are refused: {each.problem}", each.fix or "")
            for each in found
            if each.backend in candidates(backend, image)
        ]
    return found


def _store(home: Home, budget: int, problems: list[Problem]) -> StoreStatus:
    folder = home.folder
    existing = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        fix = "Set REFOLD_HOME to a folder of your own"
        problems.append(Problem("store", f"{existing} is not a folder that you can write", fix))
        return StoreStatus(str(folder), 0, 0, 0, 0, 0, budget)
    for path in (folder, Credentials(folder).path):
        if path.exists() and path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            fix = f"Run `chmod go-rwx {shlex.quote(str(path))}`"
            problems.append(Problem("store", f"{path} is open to other users", fix))
    free = shutil.disk_usage(existing).free
    if free < _LITTLE_SPACE:
        fix = "Free some space. `refold delete SESSION` and then `refold gc` free refold's"
        problems.append(Problem("store", f"the disk of {folder} is nearly full", fix))
    sizes = [path.stat().st_size for path in home.logs()]
    blobs, backups = home.blobs.size(), home.backups.size()
    return StoreStatus(str(folder), len(sizes), sum(sizes), blobs, free, backups, budget)


class ModelCheck(Struct, frozen=True):
    model: Model
    provider: Provider
    seconds: float
    spent: Spent
    failure: ev.ModelFailed | None
    called_tool: bool


async def try_provider(
    home: Home, workspace: Path, environment: Mapping[str, str], choice: ModelChoice
) -> ModelCheck:
    """Send one request in the way a session would. No tool runs, and no log is kept."""
    project = Project.load(home, workspace, environment)
    with TemporaryDirectory(prefix="refold-doctor-") as folder:
        scratch = Home(Path(folder))
        with closing(log.open_own(scratch, scratch.new_log_path())) as journal:
            journal.secrets = project.keys.secrets
            models = Models(project, journal, choice)
            models.check_key()
            first = log.first_event(journal.path.stem, Path(), models.model, (_PING,))
            journal.append(replace(first, instructions="This is a test of the connection."))
            journal.append(ev.UserMessage(text='Call the tool ping with the word "hello".'))
            began = time.monotonic()
            try:
                await models.caller.call()
            finally:
                await models.aclose()
            conversation, seconds = journal.state.conversation, time.monotonic() - began
    if (spent := journal.state.spent).usage.input:
        record_charge(home.folder, workspace, models.model.name, spent.known_cost)
    failure = (
        conversation.turn.failures[-1] if conversation.turn and conversation.turn.failures else None
    )
    called = any(call.name == _PING.name for call in conversation.unstarted)
    return ModelCheck(models.model, models.provider, seconds, journal.state.spent, failure, called)
