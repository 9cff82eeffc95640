"""Name what refold does not use in other agents' folders, and tell the user only once."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from refold.events.store.blobs import digest_of
from refold.events.store.home import Home
from refold.runtime.config.config_files import Unsupported
from refold.runtime.project.trust import Trust

_MAX_NAMES = 30
_USED_IN_PROJECTS = {
    ".claude": {"CLAUDE.md", "settings.json", "settings.local.json", "hooks", "rules", "agents"}
    | {"skills", "commands"},
    ".codex": {"config.toml", "hooks.json", "hooks", "rules"},
    ".pi": {"skills", "prompts"},
}
# The user's folders also hold the other agent's own data, so only its settings are named.
_UNUSED_OF_USERS = {
    ".claude": {"plugins", "output-styles", "workflows", "agent-memory", "keybindings.json"},
    ".codex": {"agents", "plugins"},
    ".pi/agent": {"extensions", "settings.json", "models.json", "SYSTEM.md", "APPEND_SYSTEM.md"},
}


def skipped(place: object, names: Sequence[str]) -> Unsupported:
    listed = ", ".join(name[:60] for name in names[:_MAX_NAMES])
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return Unsupported(f"{place}: skipped, as refold does not use them: {listed}{more}")


def unused_entries(trust: Trust) -> Iterator[Unsupported]:
    """Yield a warning for each folder of another agent's that has something unused."""
    settings = b"".join(file.content for file in trust.files.values())
    for name, used in () if trust.workspace == trust.user_folder else _USED_IN_PROJECTS.items():
        rest = (each for each in _entries(trust.workspace / name) if each not in used)
        # A file that the settings name is a hook's script.
        if names := [each for each in rest if os.fsencode(f"{name}/{each}") not in settings]:
            yield skipped(trust.workspace / name, names)
    for name, unused in _UNUSED_OF_USERS.items():
        for folder in trust.user_paths(name):
            if names := [each for each in _entries(folder) if each in unused]:
                yield skipped(folder, names)


def not_told_yet(home: Home, warnings: Iterable[str]) -> list[str]:
    """Return the warnings to show now. One about something unused is returned only once."""
    fresh = []
    for text in warnings:
        if isinstance(text, Unsupported):
            marker = home.folder / "notices" / digest_of(text.encode(errors="replace"))[:32]
            if marker.exists():
                continue
            with suppress(OSError):
                marker.parent.mkdir(exist_ok=True)
                marker.touch()
        fresh.append(text)
    return fresh


def _entries(folder: os.PathLike[str]) -> list[str]:
    with suppress(OSError):
        names = (os.fsencode(name).decode(errors="replace") for name in os.listdir(folder))
        return sorted(name for name in names if not name.startswith("."))
    return []
