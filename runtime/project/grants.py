"""Save and revoke the allow rules that approvals create, in the settings or in a session's log."""

from collections.abc import Sequence

from refold.events.errors import Command, UsageError
from refold.events.log.journal import Journal
from refold.events.types import GrantRevoked
from refold.runtime.config import settings as loading
from refold.runtime.config.settings import Settings


def save(settings: Settings, rules: Sequence[str]) -> None:
    _store(settings, list(dict.fromkeys((*saved(settings), *rules))))


def saved(settings: Settings) -> tuple[str, ...]:
    """Read the saved allow rules again, since another session may have changed them."""
    return loading.load(settings.path.parent, {}).values.rules.allow


def revoke(rule: str, settings: Settings, journal: Journal | None) -> None:
    """Remove a rule from the settings, and from the session of `journal` if that has it."""
    allowed = saved(settings)
    if rule in allowed:
        _store(settings, [other for other in allowed if other != rule])
    elif not journal:
        raise UsageError(f"there is no grant {rule[:200]!r}", Command("grants"), " lists them")
    if journal:
        journal.append(GrantRevoked(rule=rule))
        journal.sync()


def _store(settings: Settings, rules: list[str]) -> None:
    from refold.runtime.project import settings_file

    settings_file.save(settings.path.parent, "rules.allow", rules)
