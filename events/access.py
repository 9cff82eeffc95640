"""What a session may do, and when the user is asked."""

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
    writable: tuple[str, ...] = ()  # These two may start with ~, or from the workspace.
    hidden: tuple[str, ...] = ()
    harness: Harness = "minimal"
    web: bool = False
    record_reads: bool = False
