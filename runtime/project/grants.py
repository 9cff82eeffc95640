"""Save and revoke the allow rules that approvals create: for a session, a project or all."""

from collections.abc import Sequence

from refold.events.errors import Command, UsageError
from refold.events.log.journal import Journal
from refold.events.types import GrantRevoked
from refold.runtime.config import settings as loading
from refold.runtime.config.settings import Settings
from refold.runtime.project import project_grants


def save(settings: Settings, rules: Sequence[str], scope: str) -> None:
    if scope == "always":
        _store(settings, list(dict.fromkeys((*saved(settings), *rules))))
    elif settings.root:
        project_grants.update(settings.path.parent, settings.root, lambda old: (*old, *rules))
    else:
        raise UsageError("the project's settings could not be read")


def saved(settings: Settings) -> tuple[str, ...]:
    """Read the rules for all projects again, since another session may have changed them."""
    return loading.load(settings.path.parent, {}).values.rules.allow


def saved_for_project(settings: Settings) -> tuple[str, ...]:
    return project_grants.read(settings.path.parent, settings.root) if settings.root else ()


def revoke(rule: str, settings: Settings, journal: Journal | None) -> None:
    """Remove a rule wherever it is saved, and from the session of `journal` if that has it."""
    everywhere, here = saved(settings), saved_for_project(settings)
    if not journal and rule not in (*everywhere, *here):
        raise UsageError(f"there is no grant {rule[:200]!r}", Command("grants"), " lists them")
    if rule in everywhere:
        _store(settings, [other for other in everywhere if other != rule])
    if settings.root and rule in here:
        home = settings.path.parent
        project_grants.update(home, settings.root, lambda old: (r for r in old if r != rule))
    if journal:
        journal.append(GrantRevoked(rule=rule))
        journal.sync()


def _store(settings: Settings, rules: list[str]) -> None:
    from refold.runtime.project import settings_file

    settings_file.save(settings.path.parent, "rules.allow", rules)
