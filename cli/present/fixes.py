"""Words the fix of an error for the interface that shows it."""

from typing import Literal

from refold.events.errors import Command, RefoldError

Interface = Literal["shell", "terminal", "editor"]

# A command that an interface does not list keeps its command-line spelling. `{}` is its arguments.
_IN_SESSION = {
    "undo": "/undo",
    "redo": "/redo",
    "revert": "`/revert {}`",
    "compact": "/compact",
    "--continue": "a new message",
}
_SPELLINGS: dict[Interface, dict[str, str]] = {
    "shell": {},
    "terminal": {
        **_IN_SESSION,
        "login": "/login {}",
        "log": "/log",
        "exclude": "/exclude",
        "models": "/model",
        "grants": "/permissions",
        "--model": "/model {}",
        "--allow-host": "`/permissions allow-host {}`",
        "--sandbox": "`/permissions {}`",
        "--max-steps": "`/budget 50`",
        "--max-cost": "`/budget $2`",
        "--git": '"Files, conversation and git"',
        "--keep": '"Keep a path"',
        "--uncertain": '"Include the job\'s changes"',
    },
    "editor": {
        **_IN_SESSION,
        "--model": "the model menu",
        "--git": "`/undo git`",
        "--force": "`/undo force`",
        "--uncertain": "`/undo uncertain`",
    },
}


def spell(interface: Interface, *parts: str | Command) -> str:
    """Join the parts of a sentence, spelling each command the way `interface` offers it."""
    spellings = _SPELLINGS[interface]
    return "".join(
        spellings[part.name].format(part.arguments).rstrip()
        if isinstance(part, Command) and part.name in spellings
        else str(part)
        for part in parts
    )


def error_text(error: BaseException, interface: Interface) -> str:
    """Return the cause of an error, followed by its fix as `interface` words it."""
    if isinstance(error, RefoldError) and error.fix:
        return f"{error.cause}. {spell(interface, *error.fix)}"
    return str(error)
