"""Merge the settings of a folder: the user's, other agents', and the project's on top."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from refold.events.errors import UsageError
from refold.runtime.config import settings as loading
from refold.runtime.config.config_files import SettingsFile, read_file
from refold.runtime.config.settings import Rules, Settings, Values
from refold.runtime.permissions.rules import from_settings
from refold.runtime.project.trust import Trust
from refold.runtime.providers.catalog import default_model
from refold.sandbox.exec.network.hosts import parse_host

if TYPE_CHECKING:
    from refold.runtime.config.hook_settings import Hook

_CONFIG = ".refold/config.toml"
_USERS = (".claude/settings.json", ".claude/settings.local.json", ".dscode/hooks.json")
_PROJECTS = (*_USERS, ".refold/hooks.json")
_APART = ("rules", "mcp_servers")  # These are merged separately.
_ADDED_UP = ("allow_hosts", "writable", "hidden")


class Layers(Struct, frozen=True):
    """The merged settings, with the hooks and what is known about their sources."""

    settings: Settings
    hooks: "tuple[Hook, ...]" = ()
    allowed_by: dict[str, str] = {}  # The file of each allow rule that is not in config.toml.
    withheld: frozenset[str] = frozenset()  # Project files that would do more if trusted.

    def check_revocable(self, rule: str) -> None:
        if file := self.allowed_by.get(rule):
            raise UsageError(f"{rule} comes from {file}. Take it out there")


def load(trust: Trust, environment: Mapping[str, str]) -> Layers:
    """Merge all settings. Raise for any error that could drop a deny rule, even if untrusted."""
    if trust.error:
        raise trust.error
    stack = _Stack(trust, loading.load(trust.home.folder, environment))
    for file in _users(trust):
        stack.add_json(file, file.path.parent, trusted=True)
    stack.add_project(trust.files, trusted=trust.trusted)
    if not trust.trusted:
        # The other files define MCP servers.
        stack.withheld |= trust.files.keys() - {_CONFIG, *_PROJECTS}
        if earlier := trust.files_last_trusted:
            stack.keep_guards_of(earlier)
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


def _users(trust: Trust) -> Iterator[SettingsFile]:
    paths = [trust.user_folder / name for name in _USERS] if trust.user_folder else []
    return filter(None, map(read_file, (*paths, trust.home.folder / "hooks.json")))


class _Stack:
    def __init__(self, trust: Trust, settings: Settings) -> None:
        self._trust, self._settings = trust, settings
        self.withheld: set[str] = set()
        self._hooks: list[Hook] = []
        self._allowed_by: dict[str, str] = {}
        self._values, self._sources = asdict(settings.values), dict(settings.sources)
        self._rules = {name: list(rules) for name, rules in asdict(settings.values.rules).items()}
        self._warnings = list(settings.warnings)
        self._other_files: dict[tuple[str, ...], list[str]] = {}
        self._unreadable: list[str] = []  # The patterns of `read` rules.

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

        told = len(self._warnings)
        self.add_project(files, trusted=False)
        for file in (file for name, file in files.items() if name in _PROJECTS):
            hooks = read_hooks(file, file.json().get("hooks") or {}, [])
            self._hooks += (hook for hook in hooks if hook.event in GUARDS)
        del self._warnings[told:]
        now = self._trust.files
        self.withheld |= {n for n in (*files, *now) if files.get(n) != now.get(n)}

    def add_json(self, file: SettingsFile, base: Path, *, trusted: bool) -> bool:
        """Add a JSON settings file. Return whether it has anything that needs trust."""
        table, allows = file.json(), False
        if permissions := table.get("permissions"):
            from refold.runtime.project.claude_rules import translate

            found = translate(file, permissions, base)
            self._warnings += found.warnings
            reads = [r for r in (*found.rules.deny, *found.rules.ask) if r.startswith("read(")]
            self._unreadable += (rule[5:-1] for rule in reads)
            if reads:
                self._sources.setdefault("hidden", str(file.path))
            rest = {
                k: tuple(r for r in v if r not in reads) for k, v in asdict(found.rules).items()
            }
            allows = self._add_rules(Rules(**rest), file, trusted)
        if trusted and table.get("disableAllHooks") is True:
            table.pop("hooks", None)
        if trusted and table.get("hooks"):
            from refold.runtime.config.hook_settings import read_hooks

            self._hooks += read_hooks(file, table["hooks"], self._warnings)
        return allows or bool(table.get("hooks"))

    def finish(self) -> Layers:
        trust = self._trust
        if self._unreadable:
            from refold.runtime.project.hidden_paths import hidden_by

            found = hidden_by(self._unreadable, trust.workspace, trust.user_folder, self._warnings)
            self._values["hidden"] = tuple(dict.fromkeys((*self._values["hidden"], *sorted(found))))
        rules = Rules(**{name: tuple(dict.fromkeys(each)) for name, each in self._rules.items()})
        settings = replace(
            self._settings,
            values=replace(Values(**self._values), rules=rules),
            sources=self._sources,
            other_files=self._other_files,
            warnings=tuple(dict.fromkeys(self._warnings)),
        )
        hooks = () if settings.values.hooks == "off" else tuple(self._hooks)
        return Layers(settings, hooks, self._allowed_by, frozenset(self.withheld))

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


def _merged(name: str, users: Any, projects: Any) -> Any:
    if name in _ADDED_UP:
        return tuple(dict.fromkeys((*users, *projects)))
    return users | projects if isinstance(users, dict) else projects
