"""Find the guard hooks of Claude Code's plugins. Nothing else in a plugin is used."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from refold.runtime.config.config_files import SettingsFile, read_file
from refold.runtime.config.hook_settings import Hook, read_hooks, tool_guards
from refold.runtime.project.trust import Trust

_LIST = ".claude/plugins/installed_plugins.json"
_ROOT = "${CLAUDE_PLUGIN_ROOT}"


class _Installation(Struct, rename="camel"):
    install_path: str = ""
    project_path: str = ""


class _Installed(Struct):
    plugins: dict[str, list[_Installation] | _Installation] = {}


def guards(enabled: object, trust: Trust, warnings: list[str]) -> dict[str, tuple[Hook, ...]]:
    """Return the hooks of each plugin in an `enabledPlugins` table. One that is off has none.

    Raises UsageError if a file cannot be read, since it may have a guard.
    """
    if not isinstance(enabled, dict):
        return {}
    roots = _roots(trust) if any(enabled.values()) else {}
    return {
        name: tuple(_guards_in(roots[name], warnings)) if is_on and name in roots else ()
        for name, is_on in enabled.items()
    }


def _roots(trust: Trust) -> dict[str, Path]:
    """Return each plugin's folder. An installation for this project wins over the user's."""
    roots = {}
    ranks = {"": 1} | dict.fromkeys(map(str, trust.folders), 2)
    for file in filter(None, map(read_file, trust.user_paths(_LIST))):
        for name, found in file.convert(file.json(), _Installed).plugins.items():
            every = found if isinstance(found, list) else [found]
            if usable := [each for each in every if _is_absolute(each.install_path)]:
                best = max(usable, key=lambda each: ranks.get(each.project_path, 0))
                roots[name] = Path(best.install_path)
    return roots


def _is_absolute(name: str) -> bool:
    return name.startswith("/") and "\0" not in name


def _guards_in(root: Path, warnings: list[str]) -> Iterator[Hook]:
    def placed(text: str) -> str:
        return text.replace(_ROOT, str(root))

    for file, table in _tables(root):
        for hook in read_hooks(file, tool_guards(table.get("hooks", table)), warnings):
            args = hook.args and tuple(map(placed, hook.args))
            yield replace(hook, command=placed(hook.command), args=args, plugin_root=str(root))


def _tables(root: Path) -> Iterator[tuple[SettingsFile, dict[str, Any]]]:
    """Yield a plugin's tables of hooks. Its manifest may hold some, or name more files."""
    paths = [root / "hooks/hooks.json"]
    if manifest := read_file(root / ".claude-plugin/plugin.json"):
        given = manifest.json().get("hooks")
        for each in given if isinstance(given, list) else [given]:
            if isinstance(each, dict):
                yield manifest, each
            elif isinstance(each, str) and "\0" not in each:
                paths.append(root / each)
    for file in filter(None, map(read_file, dict.fromkeys(paths))):
        yield file, file.json()
