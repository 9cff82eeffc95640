"""Choosing and checking a session's access: its permission mode, sandbox and network."""

from refold.events.access import Access
from refold.events.errors import Command, UsageError
from refold.events.files import some_paths
from refold.runtime.config.restrictions import Restrictions
from refold.runtime.permissions import modes
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.project.project import Project
from refold.sandbox.exec import Sandbox
from refold.sandbox.exec.network.hosts import allows, parse_host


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
    _check_restrictions(access, project.layers.restrictions)
    access = modes.in_force(access, project.always_hidden)
    if access.hidden and access.sandbox == "danger-full-access":
        raise UsageError(
            f"without a sandbox, {some_paths(access.hidden)} cannot be hidden from commands",
            "Use ",
            Command("--sandbox", "workspace-write"),
            ", and allow the network and other folders as needed",
        )


def _check_restrictions(access: Access, restrictions: Restrictions) -> None:
    """Refuse the modes in which a denial of another agent's settings could not be enforced."""
    is_unconfined = access.sandbox == "danger-full-access"
    if restrictions.full_mode and access.permission == "full":
        why = f"{restrictions.full_mode[0]} forbids working without approvals"
        raise UsageError(why, "Use ", Command("--permission", "auto"))
    if restrictions.read_only and is_unconfined:
        why = f"without a sandbox, {some_paths(restrictions.read_only)} cannot be kept read-only"
        raise UsageError(why, "Use ", Command("--sandbox", "workspace-write"))
    for host, source in restrictions.hosts:
        if is_unconfined or access.network or any(_overlap(host, a) for a in access.allow_hosts):
            raise UsageError(
                f"{source} denies the host {host}, which commands could reach with these options",
                "Keep the sandbox, and name only the hosts that you need with ",
                Command("--allow-host", "HOST"),
            )


def _overlap(denied: str, allowed: str) -> bool:
    if denied == "*":
        return True
    pairs = ((denied, allowed), (allowed, denied))
    return any(allows([one], parse_host(other)[0], None) for one, other in pairs)
