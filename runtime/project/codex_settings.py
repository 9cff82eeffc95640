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


class _Profile(Struct):
    extends: str = ""
    filesystem: dict[str, str | int | dict[str, str]] = {}


class _Environment(Struct):
    exclude: tuple[str, ...] = ()


class _Config(Struct):
    default_permissions: str = ""
    permissions: dict[str, _Profile] = {}
    shell_environment_policy: _Environment = field(default_factory=_Environment)
    mcp_servers: Any = None  # The MCP feature reads these.
    projects: Any = None  # Codex's own record of trust.


def read_config(file: SettingsFile) -> tuple[Restrictions, list[str]]:
    """Return what a `config.toml` forbids, and its unused keys."""
    try:
        table = table_of(file.text, file.path)
        config = file.convert(table, _Config)
    except UsageError:
        if re.search(rb"default_permissions|shell_environment_policy", file.content):
            raise
        return Restrictions(), []  # It is reported with its MCP servers.
    hidden, name, profiles = [], config.default_permissions, dict(config.permissions)
    while profile := profiles.pop(name, None):
        for place, access in profile.filesystem.items():
            base = "." if place in (":workspace_roots", ":project_roots") else place
            inside = access if isinstance(access, dict) else {"": access}
            denied = (os.path.join(base, k) for k, v in inside.items() if v in ("deny", "none"))
            hidden += [path for path in denied if not path.startswith(":")]
        name = profile.extends
    restrictions = Restrictions(
        hidden=tuple(hidden), variables=config.shell_environment_policy.exclude
    )
    return restrictions, [key for key in table if key not in _Config.__struct_fields__]


def read_rules(file: SettingsFile) -> Rules:
    """Return a file's restrictions, or raise UsageError if one cannot be understood.

    Allow rules are skipped, since in Codex they let a command leave the sandbox.
    """
    lists: dict[str, list[str]] = {"deny": [], "ask": []}
    text, line = file.text, 1
    if not any(decision in text for decision in _LISTS):
        return Rules()
    try:
        for statement in ast.parse(text).body:
            line = statement.lineno
            if not any(repr(decision) in ast.unparse(statement) for decision in _LISTS):
                continue
            match statement:
                case ast.Expr(ast.Call(ast.Name("prefix_rule"), [], keywords)):
                    given = {each.arg: ast.literal_eval(each.value) for each in keywords}
                    if name := _LISTS.get(given.get("decision", "allow")):
                        lists[name] += _rules(given["pattern"])
                case _:
                    raise ValueError
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or line
        raise UsageError(
            f"{file.path}, line {line}: refold cannot enforce this rule",
            'Write it as prefix_rule(pattern=["git", "push"], decision="forbidden")',
        ) from None
    return Rules(deny=tuple(lists["deny"]), ask=tuple(lists["ask"]))


def _rules(pattern: Any) -> list[str]:
    choices = ([word] if isinstance(word, str) else word for word in pattern)
    forms = list(islice(product(*choices), _MAX_FORMS + 1))
    if not (isinstance(pattern, list) and pattern and len(forms) <= _MAX_FORMS):
        raise ValueError
    return [f"run({shlex.join(map(glob.escape, words))} *)" for words in forms]
