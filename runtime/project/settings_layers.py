"""Merge the settings of a folder: the user's, other agents', and the project's on top."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from refold.events.errors import UsageError
from refold.runtime.config import settings as loading
from refold.runtime.config.config_files import SettingsFile, Unsupported, read_file
from refold.runtime.config.restrictions import Restrictions
from refold.runtime.config.settings import Rules, Settings, Values
from refold.runtime.permissions.rules import from_settings
from refold.runtime.project import project_grants
from refold.runtime.project.skipped import skipped, unused_entries
from refold.runtime.project.trust import Trust
from refold.runtime.providers.catalog import default_model
from refold.sandbox.exec.network.hosts import parse_host

if TYPE_CHECKING:
    from refold.runtime.config.hook_settings import Hook

MANAGED_FOLDER = Path(  # Where an administrator installs settings for Claude Code.
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
)
_CONFIG = ".refold/config.toml"
_CODEX_CONFIG = ".codex/config.toml"
_CLAUDES = (".claude/settings.json", ".claude/settings.local.json")
_USERS = (*_CLAUDES, ".dscode/hooks.json", ".codex/hooks.json")
_PROJECTS = (*_USERS, ".refold/hooks.json")
_APART = ("rules", "mcp_servers")  # These are merged separately.
_ADDED_UP = ("allow_hosts", "writable", "hidden")


class Layers(Struct, frozen=True):
    """The merged settings, with the hooks and what is known about their sources."""

    settings: Settings
    hooks: "tuple[Hook, ...]" = ()
    allowed_by: dict[str, str] = {}  # The file of each allow rule that is not in config.toml.
    withheld: frozenset[str] = frozenset()  # Project files that would do more if trusted.
    restrictions: Restrictions = Restrictions()
    variables: dict[str, str] = {}  # Those that the settings add to the environment of commands.

    def check_revocable(self, rule: str) -> None:
        if file := self.allowed_by.get(rule):
            raise UsageError(f"{rule} comes from {file}. Take it out there")


def load(trust: Trust, environment: Mapping[str, str]) -> Layers:
    """Merge all settings. Raise for any error that could drop a deny rule, even if untrusted."""
    if trust.error:
        raise trust.error
    stack = _Stack(trust, loading.load(trust.home.folder, environment), environment)
    own = [*trust.user_paths(*_USERS), trust.home.folder / "hooks.json"]
    for file in _read(own):
        stack.add_json(file, file.path.parent, trusted=True)
    if trust.user_folder:  # Moving Claude Code's folder must not drop a denial in the usual one.
        for file in _read({trust.user_folder / name for name in _CLAUDES}.difference(own)):
            stack.add_json(file, file.path.parent, trusted=False)
    stack.add_project(trust.files, trusted=trust.trusted)
    if not trust.trusted:
        # The other files define MCP servers.
        stack.withheld |= trust.files.keys() - {_CONFIG, *_PROJECTS}
        if earlier := trust.files_last_trusted:
            stack.keep_guards_of(earlier)
    for earlier in trust.files_replaced:
        stack.keep_restrictions_of(earlier)
    if os.path.isdir(MANAGED_FOLDER):
        parts = sorted(MANAGED_FOLDER.glob("managed-settings.d/*.json"))
        for file in _read([MANAGED_FOLDER / "managed-settings.json", *parts]):
            stack.add_json(file, trust.workspace, trusted=True)
    *parents, _ = folders = trust.folders
    for folder in parents:
        stack.add_parent(folder)
    codex = dict.fromkeys((*trust.user_paths(".codex"), *(each / ".codex" for each in folders)))
    for folder in filter(os.path.isdir, codex):
        stack.add_codex(folder)
    return stack.finish()


def check(settings: Settings) -> None:
    """Raise UsageError if the providers, rules or hosts in the settings are invalid."""
    default_model(settings, lambda provider: False)
    for name in Rules.__struct_fields__:
        from_settings(settings, name)
    for host in settings.values.allow_hosts:
        try:
            parse_host(host)
        except UsageError as error:
            raise UsageError(f"{settings.place_of('allow_hosts', host)}: {error}") from None


def _read(paths: Iterable[Path]) -> Iterator[SettingsFile]:
    return filter(None, map(read_file, paths))


class _Stack:
    def __init__(self, trust: Trust, settings: Settings, environment: Mapping[str, str]) -> None:
        self._trust, self._settings, self._environment = trust, settings, environment
        self.withheld: set[str] = set()
        self._hooks: list[Hook] = []
        self._plugins: dict[str, tuple[Hook, ...]] = {}  # The hooks of each plugin that is on.
        self._allowed_by: dict[str, str] = {}
        self._values, self._sources = asdict(settings.values), dict(settings.sources)
        self._rules = {name: list(rules) for name, rules in asdict(settings.values.rules).items()}
        self._warnings = list(settings.warnings)
        self._other_files: dict[tuple[str, ...], list[str]] = {}
        self._restrictions = Restrictions()
        self._variables: dict[str, str] = {}
        if granted := project_grants.read(trust.home.folder, trust.workspace):
            self._rules["allow"] += granted
            path = project_grants.path_of(trust.home.folder, trust.workspace)
            self._other_files["rules", "allow"] = [str(path)]

    def add_project(self, files: Mapping[str, SettingsFile], *, trusted: bool) -> None:
        for name, file in files.items():
            if name == _CONFIG:
                has_more = self._add_config(file, trusted)
            else:
                base = self._trust.workspace
                has_more = name in _PROJECTS and self.add_json(file, base, trusted=trusted)
            if has_more and not trusted:
                self.withheld.add(name)

    def keep_guards_of(self, files: Mapping[str, SettingsFile]) -> None:
        """Keep the restrictions last trusted, so that a command gains nothing by editing them."""
        from refold.runtime.config.hook_settings import GUARDS, read_hooks
        from refold.runtime.project import claude_settings

        told = len(self._warnings)
        self.add_project(files, trusted=False)
        for file in (file for name, file in files.items() if name in _PROJECTS):
            table = claude_settings.read(file, [])
            hooks = read_hooks(file, table.get("hooks") or {}, [])
            self._hooks += (hook for hook in hooks if hook.event in GUARDS)
            self._hooks += chain(*self._plugin_hooks(table).values())
        del self._warnings[told:]
        self.withheld |= self._changed_since(files)

    def keep_restrictions_of(self, files: Mapping[str, SettingsFile]) -> None:
        """Keep the restrictions of untrusted files that the agent has since edited."""
        told, withheld, in_force = len(self._warnings), set(self.withheld), self._in_force()
        self.add_project(files, trusted=False)
        del self._warnings[told:]
        self.withheld = withheld
        if self._in_force() != in_force:
            self.withheld |= self._changed_since(files)

    def _in_force(self) -> list[set[Any]]:
        own = self._rules["deny"], self._rules["ask"], self._values["hidden"]
        return [set(each) for each in (*own, *astuple(self._restrictions))]

    def _changed_since(self, files: Mapping[str, SettingsFile]) -> set[str]:
        now = self._trust.files
        return {name for name in (*files, *now) if files.get(name) != now.get(name)}

    def add_json(self, file: SettingsFile, base: Path, *, trusted: bool) -> bool:
        """Add a JSON settings file. Return whether it has anything that needs trust."""
        from refold.runtime.project import claude_settings

        table, allows = claude_settings.read(file, self._warnings), False
        restrictions = claude_settings.restrictions(file, table, base)
        unused = list(claude_settings.unused_keys(table))
        if permissions := table.get("permissions"):
            from refold.runtime.project.claude_rules import translate

            found = translate(file, permissions, base)
            self._warnings += found.warnings
            restrictions += found.restrictions
            if claude_settings.has_sandbox(table):  # Then no command may write them either.
                edits = (rule[5:-1] for rule in found.rules.deny if rule.startswith("edit("))
                restrictions += Restrictions(read_only=tuple(edits))
            unused += found.skipped
            allows = self._add_rules(found.rules, file, trusted)
        self._restrict(restrictions, file)
        variables, unusable = claude_settings.variables(table.get("env") or {}, self._environment)
        if trusted:
            self._variables |= variables
        if unused := unused + unusable:
            self._warnings.append(skipped(file.path, unused))
        if trusted and table.get("disableAllHooks") is True:
            table.pop("hooks", None)
            table.pop("enabledPlugins", None)
        plugins = self._plugin_hooks(table)
        if trusted:
            self._plugins |= plugins
        if trusted and table.get("hooks"):
            from refold.runtime.config.hook_settings import read_hooks

            self._hooks += read_hooks(file, table["hooks"], self._warnings)
        return allows or bool(table.get("hooks") or variables or any(plugins.values()))

    def _plugin_hooks(self, table: Mapping[str, Any]) -> "dict[str, tuple[Hook, ...]]":
        if not table.get("enabledPlugins") or self._values["hooks"] == "off":
            return {}
        from refold.runtime.project import claude_plugins

        return claude_plugins.guards(table["enabledPlugins"], self._trust, self._warnings)

    def add_parent(self, folder: Path) -> None:
        """Add the denials of a folder above the workspace, in the same repository."""
        names = (_CONFIG, *_CLAUDES)
        for file in _read(folder / name for name in names):
            name = str(file.path.relative_to(folder))
            nothing = Settings(Values(), self._settings.path)
            own = _Stack(replace(self._trust, workspace=folder), nothing, self._environment)
            own.add_project({name: file}, trusted=False)
            found = own._restrictions + Restrictions(hidden=own._values["hidden"])
            paths = {"hidden": found.hidden, "read_only": found.read_only}
            moved = {k: tuple(_anchored(each, folder) for each in v) for k, v in paths.items()}
            self._restrict(replace(found, **moved), file)
            rules = {
                kind: tuple(
                    f"{rule[:5]}{_anchored(rule[5:-1].strip(), folder)})"
                    if rule.startswith(("edit(", "read("))
                    else rule
                    for rule in own._rules[kind]
                )
                for kind in ("deny", "ask")
            }
            self._add_rules(Rules(**rules), file, trusted=False)

    def add_codex(self, folder: Path) -> None:
        """Add the denials and hooks in a folder of Codex's."""
        from refold.runtime.project import codex_settings

        for file in _read(sorted(folder.glob("rules/*.rules"))):
            rules, restrictions = codex_settings.read_rules(file)
            self._add_rules(rules, file, trusted=False)
            self._restrict(restrictions, file)
            if b'"allow"' in file.content:
                self._warnings.append(Unsupported(f"{file.path}: its allow rules are skipped"))
        for file in _read([folder / "config.toml"]):
            restrictions, hooks, unused = codex_settings.read_config(file)
            if hooks and self._may_run(file):
                from refold.runtime.config.hook_settings import read_hooks

                self._hooks += read_hooks(file, hooks, self._warnings)
            self._restrict(restrictions, file)
            self._warnings += [skipped(file.path, unused)] if unused else []

    def _may_run(self, file: SettingsFile) -> bool:
        """Return whether a Codex config is the user's own, or is exactly what the user trusted."""
        trust = self._trust
        is_trusted = trust.trusted and trust.files.get(_CODEX_CONFIG) == file
        return is_trusted or file.path in trust.user_paths(_CODEX_CONFIG)

    def _restrict(self, restrictions: Restrictions, file: SettingsFile) -> None:
        """Add restrictions, and the rules that stop a call before the sandbox has to."""
        self._restrictions += restrictions
        if restrictions.hidden:
            self._sources.setdefault("hidden", str(file.path))
        denied = [f"edit({name})" for name in restrictions.read_only]
        denied += ["network(*)"] if restrictions.hosts else []
        self._add_rules(Rules(deny=tuple(denied)), file, trusted=False)

    def finish(self) -> Layers:
        restrictions = self._restrictions
        restrictions = replace(restrictions, read_only=_as_folders(restrictions.read_only))
        hidden = _as_folders(restrictions.hidden)
        self._values["hidden"] = tuple(dict.fromkeys((*self._values["hidden"], *hidden)))
        self._warnings += unused_entries(self._trust)
        rules = Rules(**{name: tuple(dict.fromkeys(each)) for name, each in self._rules.items()})
        settings = replace(
            self._settings,
            values=replace(Values(**self._values), rules=rules),
            root=self._trust.workspace,
            sources=self._sources,
            other_files=self._other_files,
            warnings=tuple(dict.fromkeys(self._warnings)),
        )
        every = chain(self._hooks, *self._plugins.values())
        hooks = () if settings.values.hooks == "off" else tuple(every)
        withheld = frozenset(self.withheld)
        return Layers(settings, hooks, self._allowed_by, withheld, restrictions, self._variables)

    def _add_config(self, file: SettingsFile, trusted: bool) -> bool:
        own = loading.parse(file.text, file.path, {})
        check(replace(own, values=replace(own.values, model=None)))
        self._warnings += own.warnings
        for name, place in own.sources.items():
            is_exported = self._sources.get(name, "").startswith("REFOLD_")
            if (trusted or name == "hidden") and not is_exported and name not in _APART:
                self._values[name] = _merged(name, self._values[name], getattr(own.values, name))
                self._sources[name] = place
        for name in own.values.providers if trusted else ():
            self._other_files["providers", name] = [own.place_of("providers", name)]
        allows = self._add_rules(own.values.rules, file, trusted)
        return allows or bool(own.sources.keys() - {"rules", "hidden"})

    def _add_rules(self, rules: Rules, file: SettingsFile, trusted: bool) -> bool:
        for name, texts in asdict(rules).items():
            if texts and (trusted or name != "allow"):
                self._rules[name] += texts
                self._other_files.setdefault(("rules", name), []).append(str(file.path))
        if trusted:
            self._allowed_by |= dict.fromkeys(rules.allow, str(file.path))
        return bool(rules.allow)


def _as_folders(patterns: Iterable[str]) -> tuple[str, ...]:
    """Replace each pattern for all the contents of a folder with the folder itself."""
    return tuple(re.sub(r"(?<=.)/(\*\*(/\*)?)?$", "", pattern) for pattern in patterns)


def _anchored(pattern: str, folder: Path) -> str:
    """Make a relative pattern start at `folder`."""
    if pattern.startswith(("/", "~")):
        return pattern
    anywhere = "**/" if "/" not in pattern and glob.has_magic(pattern) else ""
    return os.path.normpath(f"{glob.escape(str(folder))}/{anywhere}{pattern}")


def _merged(name: str, users: Any, projects: Any) -> Any:
    if name in _ADDED_UP:
        return tuple(dict.fromkeys((*users, *projects)))
    return users | projects if isinstance(users, dict) else projects
