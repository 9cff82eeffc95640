"""Parses and matches allowed hosts: `example.com` or `*.example.com`, with an optional `:port`."""

import ipaddress
import re
from collections.abc import Callable, Iterable

from refold.events.errors import UsageError

AUTHORITY = (
    r"(?P<authority>(?P<host>[A-Za-z0-9_.-]{1,254}|\[[0-9A-Fa-f:.]{2,45}\])"
    r"(?::(?P<port>[0-9]{1,5}))?)"
)

OnConnection = Callable[[str, str, int, bool], None]  # Tag, host, port, and whether allowed.


def parse_host(pattern: str) -> tuple[str, int | None]:
    text = pattern.strip().lower()
    match = re.fullmatch(rf"(\*\.)?{AUTHORITY}", text)
    name = match["host"].strip("[]").removesuffix(".") if match else ""
    if not match or "" in name.split("."):
        raise UsageError(
            f"cannot allow the host {pattern!r}: write it like a.org, *.a.org or a.org:443"
        )
    return (match[1] or "") + name, int(match["port"]) if match["port"] else None


def allows(patterns: Iterable[str], host: str, port: int | None) -> bool:
    """Return whether a host is allowed. If `port` is None, any allowed port counts."""
    return any(
        _fits(host, name) and (port is None or only_port in (None, port))
        for name, only_port in map(parse_host, patterns)
    )


def is_local_name(host: str) -> bool:
    """Return whether the name shows where it leads, without trusting a name server."""
    return host.rpartition(".")[2] == "localhost" or _is_address(host)


def is_loopback_name(host: str) -> bool:
    """Return whether the name means this machine, whatever a name server says."""
    if _is_address(host):
        return ipaddress.ip_address(host).is_loopback
    return host.rpartition(".")[2] == "localhost"


def _fits(host: str, name: str) -> bool:
    if name.startswith("*."):
        return host.endswith(name[1:]) and not _is_address(host)
    return host == name


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
