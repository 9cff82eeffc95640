"""What other agents' settings forbid, where refold has no rule or setting that says the same."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from operator import add
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple


class McpPattern(Struct, frozen=True, rename="camel"):
    """An entry of Claude Code's `allowedMcpServers` or `deniedMcpServers`."""

    server_name: str | None = None
    server_command: tuple[str, ...] | None = None
    server_url: str | None = None

    def matches(self, name: str, command: Sequence[str], url: str) -> bool:
        if self.server_url is not None:
            pattern = self.server_url.lower().rstrip("/")
            return bool(url) and any(fnmatchcase(url.lower(), pattern + end) for end in ("", "/*"))
        return name == self.server_name or tuple(command) == self.server_command


class Restrictions(Struct, frozen=True, kw_only=True):
    hidden: tuple[str, ...] = ()  # Paths or patterns.
    read_only: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # Patterns for the names of those that commands must not get.
    hosts: tuple[tuple[str, str], ...] = ()  # Each denied host, and the file that denies it.
    full_mode: tuple[str, ...] = ()  # The files that forbid the permission mode `full`.
    skills: tuple[str, ...] = ()  # Patterns for the names of skills.
    roles: tuple[str, ...] = ()  # Patterns for the names of subagent roles.
    mcp_denied: tuple[McpPattern, ...] = ()
    mcp_allowed: tuple[tuple[McpPattern, ...], ...] = ()  # A server must be on each of these lists.

    def __add__(self, other: Self) -> Self:
        sums = map(add, astuple(self), astuple(other))
        return type(self)(**dict(zip(self.__struct_fields__, sums, strict=True)))

    def allows_mcp_server(self, name: str, command: Sequence[str], url: str) -> bool:
        if any(each.matches(name, command, url) for each in self.mcp_denied):
            return False
        for allowed in self.mcp_allowed:
            # Any server can take any name, so a list with commands or URLs goes by those.
            exact = [each for each in allowed if (each.server_url if url else each.server_command)]
            if not any(each.matches(name, command, url) for each in exact or allowed):
                return False
        return True
