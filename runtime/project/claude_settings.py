"""Read the keys of Claude Code's settings files, other than permission rules and hooks."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from refold.events.errors import UsageError
from refold.runtime.config.config_files import SettingsFile
from refold.runtime.config.restrictions import McpPattern, Restrictions

# These would move refold's sandbox or its own data.
_NOT_SETTABLE = r"HOME|TMPDIR|REFOLD_\w*"
_RESTRICTS = (  # A word that may begin a denial, unless an empty list follows it.
    r'(?i)(?:den[yi]|disa(?:llow|ble)|"ask)(?!\w*"\s*:\s*\[\s*\])'
    r"|allowedMcp|PreToolUse|UserPromptSubmit|beforeTool"
)
_READ_ELSEWHERE = {"$schema", "permissions", "hooks", "disableAllHooks", "disabledMcpjsonServers"}
_READ_ELSEWHERE |= {"enabledPlugins"}


class _Files(Struct, rename="camel"):
    deny_read: tuple[str, ...] = ()
    deny_write: tuple[str, ...] = ()


class _Network(Struct, rename="camel"):
    denied_domains: tuple[str, ...] = ()


class _Credential(Struct):
    path: str = ""
    name: str = ""


class _Credentials(Struct, rename="camel"):
    files: tuple[_Credential, ...] = ()
    env_vars: tuple[_Credential, ...] = ()


class _Sandbox(Struct):
    enabled: Any = None
    filesystem: _Files = field(default_factory=_Files)
    network: _Network = field(default_factory=_Network)
    credentials: _Credentials = field(default_factory=_Credentials)


class _Permissions(Struct, rename="camel"):
    disable_bypass_permissions_mode: str | bool | None = None


class _Restricting(Struct, rename="camel"):
    sandbox: _Sandbox = field(default_factory=_Sandbox)
    permissions: _Permissions = field(default_factory=_Permissions)
    allowed_mcp_servers: tuple[McpPattern, ...] | None = None
    denied_mcp_servers: tuple[McpPattern, ...] = ()


def read(file: SettingsFile, warnings: list[str]) -> dict[str, Any]:
    """Parse a settings file. What is malformed is left out, unless it may be a denial."""
    try:
        table = _without_nulls(file.json())
    except UsageError as error:
        text = file.content.replace(b"\0", b"").decode(errors="replace").rstrip()
        if re.search(_RESTRICTS, text) or not text.endswith("}"):  # It may have been cut off.
            raise
        warnings.append(f"{error}. The file is skipped")
        return {}
    for key in ("permissions", "sandbox", "hooks"):
        if not isinstance(table.get(key, {}), dict) and not re.search(_RESTRICTS, str(table[key])):
            warnings.append(f"{file.place_of(key)}: {key} must be an object. It is skipped")
            del table[key]
    return table


def restrictions(file: SettingsFile, table: Mapping[str, Any], base: Path) -> Restrictions:
    """Return what a file forbids. Relative paths start at `base`. Raises UsageError."""
    given = file.convert(table, _Restricting)
    files, credentials = given.sandbox.filesystem, given.sandbox.credentials
    source = str(file.path)
    unreadable = (*files.deny_read, *(each.path for each in credentials.files))
    no_full_mode = given.permissions.disable_bypass_permissions_mode
    return Restrictions(
        hidden=tuple(_path(name, base) for name in unreadable if name.strip()),
        read_only=tuple(_path(name, base) for name in files.deny_write if name.strip()),
        variables=tuple(each.name.strip() for each in credentials.env_vars),
        hosts=tuple((host.strip(), source) for host in given.sandbox.network.denied_domains),
        full_mode=(source,) if no_full_mode else (),
        mcp_denied=given.denied_mcp_servers,
        mcp_allowed=() if given.allowed_mcp_servers is None else (given.allowed_mcp_servers,),
    )


def has_sandbox(table: Mapping[str, Any]) -> bool:
    """Return whether a file turns on Claude Code's sandbox. `restrictions` has checked it."""
    return table.get("sandbox", {}).get("enabled") is True


def variables(given: object, environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables of an `env` table, and the names of those that are skipped."""
    if not isinstance(given, dict):
        return {}, ["env"]
    found, skipped = {}, []
    for name, value in given.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        is_usable = isinstance(value, str | int | float) and "\0" not in text
        if not is_usable or not re.fullmatch(r"\w+", name) or re.fullmatch(_NOT_SETTABLE, name):
            skipped.append(f"env.{name}")
        else:  # People write "bin:$PATH", which would otherwise leave commands without programs.
            own = environment.get(name, "")
            found[name] = text.replace(f"${{{name}}}", own).replace(f"${name}", own)
    return found, skipped


def unused_keys(table: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys that refold does not use, with dots between the levels."""
    rest = {key: value for key, value in table.items() if key not in {*_READ_ELSEWHERE, "env"}}
    return _unused(rest, _Restricting, "")


def _without_nulls(table: dict[str, Any], depth: int = 3) -> dict[str, Any]:
    return {
        key: _without_nulls(value, depth - 1) if isinstance(value, dict) and depth else value
        for key, value in table.items()
        if value is not None
    }


def _unused(table: Mapping[str, Any], shape: Any, prefix: str) -> Iterator[str]:
    known = dict(zip(shape.__struct_encode_fields__, shape.__annotations__.values(), strict=True))
    for key, value in table.items():
        if key not in known:
            yield prefix + key
        elif isinstance(value, dict):
            yield from _unused(value, known[key], f"{prefix}{key}.")


def _path(name: str, base: Path) -> str:
    """Translate a sandbox path. Unlike in a rule, one leading slash means the root."""
    name = re.sub(r"^//+", "/", name.strip())
    return name if name.startswith(("/", "~")) else os.path.join(glob.escape(str(base)), name)
