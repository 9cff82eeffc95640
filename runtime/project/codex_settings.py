"""Read what Codex's `.rules` files and `config.toml` forbid.

The rules are Starlark, whose syntax is a subset of Python's. They are parsed and never run.
"""

import ast
import glob
import os
import re
import shlex
from itertools import islice, product
from typing import Any

from msgspec import Struct, field

from refold.events.errors import UsageError
from refold.runtime.config.config_files import SettingsFile
from refold.runtime.config.restrictions import Restrictions
from refold.runtime.config.settings import Rules, table_of

_MAX_FORMS = 1000  # For one rule, whose words may each have alternatives.
_LISTS = {"forbidden": "deny", "prompt": "ask"}
_RESTRICTING = (*_LISTS, "deny")


class _Network(Struct):
    domains: dict[str, str] = {}


class _Profile(Struct):
    extends: str = ""
    network: _Network = field(default_factory=_Network)
    filesystem: dict[str, str | int | dict[str, str]] = {}


class _Environment(Struct):
    exclude: tuple[str, ...] = ()


class _Config(Struct):
    default_permissions: str = ""
    permissions: dict[str, _Profile] = {}
    shell_environment_policy: _Environment = field(default_factory=_Environment)
    hooks: dict[str, Any] = {}
    mcp_servers: Any = None  # The MCP feature reads these.
    projects: Any = None  # Codex's own record of trust.


def read_config(file: SettingsFile) -> tuple[Restrictions, dict[str, Any], list[str]]:
    """Return what a `config.toml` forbids, its table of hooks, and its unused keys."""
    try:
        table = table_of(file.text, file.path)
        config = file.convert(table, _Config)
    except UsageError:
        if re.search(rb"default_permissions|shell_environment_policy|PreToolUse", file.content):
            raise
        return Restrictions(), {}, []  # It is reported with its MCP servers.
    hidden, name, profiles = [], config.default_permissions, dict(config.permissions)
    hosts: list[str] = []
    while profile := profiles.pop(name, None):
        hosts += (host for host, access in profile.network.domains.items() if access == "deny")
        for place, access in profile.filesystem.items():
            base = "." if place in (":workspace_roots", ":project_roots") else place
            inside = access if isinstance(access, dict) else {"": access}
            denied = (os.path.join(base, k) for k, v in inside.items() if v in ("deny", "none"))
            hidden += [path for path in denied if not path.startswith(":")]
        name = profile.extends
    restrictions = Restrictions(
        hidden=tuple(hidden),
        variables=config.shell_environment_policy.exclude,
        hosts=_hosts(hosts, file),
    )
    # The table also has Codex's own record of the hooks that the user has reviewed.
    hooks = {event: groups for event, groups in config.hooks.items() if isinstance(groups, list)}
    return restrictions, hooks, [key for key in table if key not in _Config.__struct_fields__]


def read_rules(file: SettingsFile) -> tuple[Rules, Restrictions]:
    """Return a file's restrictions, or raise UsageError if one cannot be understood.

    Allow rules are skipped, since in Codex they let a command leave the sandbox.
    """
    lists: dict[str, list[str]] = {"deny": [], "ask": []}
    text, line = file.text, 1
    hosts: list[str] = []
    if not any(decision in text for decision in _RESTRICTING):
        return Rules(), Restrictions()
    try:
        for statement in ast.parse(text).body:
            line = statement.lineno
            if not any(repr(decision) in ast.unparse(statement) for decision in _RESTRICTING):
                continue
            match statement:
                case ast.Expr(ast.Call(ast.Name("prefix_rule"), [], keywords)):
                    given = {each.arg: ast.literal_eval(each.value) for each in keywords}
                    if name := _LISTS.get(given.get("decision", "allow")):
                        lists[name] += _rules(given["pattern"])
                case ast.Expr(ast.Call(ast.Name("network_rule"), [], keywords)):
                    given = {each.arg: ast.literal_eval(each.value) for each in keywords}
                    # refold asks before any command uses the network, which covers "prompt".
                    if given["decision"] in ("deny", "forbidden"):
                        hosts.append(str(given["host"]))
                case _:
                    raise ValueError
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or line
        raise UsageError(
            f"{file.path}, line {line}: refold cannot enforce this rule",
            'Write it as prefix_rule(pattern=["git", "push"], decision="forbidden")',
        ) from None
    rules = Rules(deny=tuple(lists["deny"]), ask=tuple(lists["ask"]))
    return rules, Restrictions(hosts=_hosts(hosts, file))


def _hosts(patterns: list[str], file: SettingsFile) -> tuple[tuple[str, str], ...]:
    """Translate denied hosts. `**.example.com` means that host and its subdomains."""
    forms = ((p[1:], p[3:]) if p.startswith("**.") else (p,) for p in map(str.strip, patterns))
    return tuple((host, str(file.path)) for each in forms for host in each)


def _rules(pattern: Any) -> list[str]:
    choices = ([word] if isinstance(word, str) else word for word in pattern)
    forms = list(islice(product(*choices), _MAX_FORMS + 1))
    if not (isinstance(pattern, list) and pattern and len(forms) <= _MAX_FORMS):
        raise ValueError
    return [f"run({shlex.join(map(glob.escape, words))} *)" for words in forms]
