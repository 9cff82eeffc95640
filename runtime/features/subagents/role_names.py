"""List the roles that a session's tasks may have."""

from fnmatch import fnmatchcase
from typing import Literal, get_args

from refold.events.values import Role
from refold.runtime.session.session import Session

_CLAUDE_NAMES = {"explorer": "explore", "implementer": "general-purpose"}


def offered_roles(session: Session) -> dict[str, Literal["", "reader", "writer"]]:
    """Return the built-in roles that no rule denies, then the user's own, with their kinds."""
    denied = session.project.layers.restrictions.roles
    offered: dict[str, Literal["", "reader", "writer"]] = {
        name: ""
        for name in get_args(Role)
        if not any(fnmatchcase(n, p) for n in (name, _CLAUDE_NAMES.get(name, name)) for p in denied)
    }
    for name, role in session.instructions.roles.items():
        offered[name] = "writer" if role.writes else "reader"
    return offered
