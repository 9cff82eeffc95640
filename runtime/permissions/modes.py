"""Chooses a session's access, and describes it to the model."""

from msgspec import Struct
from msgspec.structs import asdict, replace

from refold.events.access import Access, Harness, Permission, SandboxMode
from refold.events.files import some_paths
from refold.events.state import State
from refold.runtime.config.settings import Values

USUAL = "Access is as usual again: you may edit the project, and commands have no network."
_PERMISSIONS = {
    "plan": "Plan mode: change nothing. Patches are refused, and commands cannot write. "
    "Investigate, then end with a concrete plan, which the user may accept.",
    "ask": "The user is asked before each command and patch, so make few, clear calls.",
    "full": "Nothing needs the user's approval, not even network or outside_sandbox.",
}
_SANDBOXES = {
    "read-only": "The project is read-only: patches are refused, and commands cannot write it.",
    "danger-full-access": "There is no sandbox: commands can write anywhere and use the network.",
}


class AccessChoice(Struct, frozen=True, kw_only=True):
    """The access that the user asked for. A field that is None or empty changes nothing."""

    permission: Permission | None = None
    sandbox: SandboxMode | None = None
    network: bool | None = None
    # This and `writable` are added to the settings' lists, and replace the session's own.
    allow_hosts: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()  # These are added to the session's hidden paths.
    harness: Harness | None = None
    web: bool | None = None
    record_reads: bool | None = None


def choose(choice: AccessChoice, own: Access | None, settings: Values) -> Access:
    """Take each field from the choice, or else the session's access, or else the settings.

    The settings' hidden paths are added later, by `in_force`.
    """
    usual = Access(**{name: getattr(settings, name) for name in Access.__struct_fields__})
    access = own or replace(usual, hidden=())
    given = {name: value for name, value in asdict(choice).items() if value not in (None, ())}
    for name, base in (("allow_hosts", usual), ("writable", usual), ("hidden", access)):
        if name in given:
            given[name] = tuple(dict.fromkeys((*getattr(base, name), *given[name])))
    # Turning the network off also drops all hosts except those named in this choice.
    if choice.network is False:
        given["allow_hosts"] = choice.allow_hosts
    return replace(access, **given)


def in_force(access: Access, always_hidden: tuple[str, ...]) -> Access:
    """Return the access that tools and the sandbox enforce."""
    return replace(
        access,
        sandbox="read-only" if access.permission == "plan" else access.sandbox,
        hidden=tuple(dict.fromkeys(access.hidden + always_hidden)),
    )


def permission_after_plan(state: State, settings: Values) -> Permission:
    earlier = state.authority.before_plan or settings.permission
    return "auto" if earlier == "plan" else earlier


def for_the_model(access: Access) -> str:
    """Describe how the access in force differs from the default. Return "" if it does not."""
    notes = [_PERMISSIONS.get(access.permission)]
    if access.permission != "plan":
        notes.append(_SANDBOXES.get(access.sandbox))
    if access.network:
        notes.append("Commands can use the network.")
    elif access.allow_hosts:
        notes.append(f"Commands can reach, through a proxy: {some_paths(access.allow_hosts)}.")
    if access.writable and access.sandbox == "workspace-write":
        notes.append(f"Commands, but not patches, can also write: {some_paths(access.writable)}.")
    if access.hidden:
        # A project's pattern may match the user's files elsewhere, so do not reveal their names.
        names = ("paths outside the workspace" if n.startswith("/") else n for n in access.hidden)
        notes.append(f"The user has hidden from you: {some_paths([*dict.fromkeys(names)])}.")
    return "\n".join(filter(None, notes))
