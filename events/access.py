"""Defines what a session may do, and when the user is asked."""

from typing import Literal

from msgspec import Struct

Permission = Literal["plan", "ask", "auto", "full"]
SandboxMode = Literal["read-only", "workspace-write", "danger-full-access"]
Harness = Literal["minimal", "safe", "bash"]


class Access(Struct, frozen=True, kw_only=True):
    permission: Permission = "auto"
    sandbox: SandboxMode = "workspace-write"
    network: bool = False
    allow_hosts: tuple[str, ...] = ()
    # These paths and `hidden` may start with ~, or be relative to the workspace.
    writable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    harness: Harness = "minimal"
    web: bool = False
    record_reads: bool = False
