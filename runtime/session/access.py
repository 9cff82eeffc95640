"""Choosing and checking a session's access: its permission mode, sandbox and network."""

from refold.events.access import Access
from refold.events.errors import Command, UsageError
from refold.events.files import some_paths
from refold.runtime.permissions import modes
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.project.project import Project
from refold.sandbox.exec import Sandbox
from refold.sandbox.exec.network.hosts import parse_host


def choose_access(
    choice: AccessChoice | Access, current: Access | None, project: Project, sandbox: Sandbox
) -> Access:
    """Apply a choice to the current access, or to the settings. A whole `Access` replaces it.

    A new writable path must exist. Paths in the settings are not checked, because a settings file
    may be shared between machines.
    """
    if isinstance(choice, Access):
        return choice
    for name in choice.writable:
        if not (current and name in current.writable) and not sandbox.exists(name):
            raise UsageError(f"cannot make {name} writable: it does not exist", "Create it first")
    return modes.choose(choice, current, project.settings.values)


def check_access(access: Access, project: Project, sandbox: Sandbox) -> None:
    """Raise UsageError if commands could not run with this access."""
    for host in access.allow_hosts:
        parse_host(host)
    if access.writable:
        sandbox.writable_paths(access)
    access = modes.in_force(access, project.always_hidden)
    if access.hidden and access.sandbox == "danger-full-access":
        raise UsageError(
            f"without a sandbox, {some_paths(access.hidden)} cannot be hidden from commands",
            "Use ",
            Command("--sandbox", "workspace-write"),
            ", and allow the network and other folders as needed",
        )
