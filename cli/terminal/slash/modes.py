"""Commands for what the agent may do and spend: /permissions, /plan and /budget."""

import re

from refold.cli.present import formatting
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.screen import Menu, Option
from refold.cli.terminal.styled_text import label
from refold.events.access import Permission
from refold.events.errors import UsageError
from refold.events.types import BudgetSet
from refold.runtime import AccessChoice
from refold.runtime.permissions.modes import permission_after_plan
from refold.runtime.project.grants import saved, saved_for_project

CHOICES = {
    "auto": (AccessChoice(permission="auto"), "ask only for what undo cannot take back"),
    "ask": (AccessChoice(permission="ask"), "ask before each command and patch"),
    "plan": (AccessChoice(permission="plan"), "change nothing, and propose a plan"),
    "full": (AccessChoice(permission="full"), "never ask, not even to leave the sandbox"),
    "network": (AccessChoice(network=True), "let commands use the network"),
    "no-network": (AccessChoice(network=False), "keep commands off the network"),
    "read-only": (AccessChoice(sandbox="read-only"), "commands and patches cannot write"),
    "workspace-write": (AccessChoice(sandbox="workspace-write"), "they can write the project"),
}
ADDITIONS = {"allow-host": "HOST", "writable": "DIR"}
# The order of Shift-Tab. It never selects `full`, which is too risky for a single key.
_NEXT: dict[Permission, Permission] = {"auto": "plan", "plan": "ask", "ask": "auto", "full": "auto"}
_LIMIT = re.compile(r"(?P<usd>\$) *(\d{1,6}(?:\.\d+)?|\.\d+)|(\d{1,8})(?: *steps?)?", re.ASCII)


def next_mode(app: TerminalApp) -> None:
    app.session.set_access(AccessChoice(permission=_NEXT[app.session.access.permission]))


async def permissions(app: TerminalApp, argument: str) -> None:
    session, access = app.session, app.session.access
    if not argument:
        reach = "network" if access.network else "" if access.allow_hosts else "no-network"
        needless = (access.sandbox, reach)
        names, grants = [name for name in CHOICES if name not in needless], session.grants
        options = [Option(name, CHOICES[name][1]) for name in names]
        options += [Option(label(f"revoke {rule}"), _scope_of(app, rule)) for rule in grants]
        menu = Menu(
            label(f"Now: {formatting.access(access)}"), options, names.index(access.permission)
        )
        if (chosen := await app.screen.choose(menu)) is None:
            return
        if chosen >= len(names):
            session.revoke(rule := grants[chosen - len(names)])
            app.transcript.note(f"Revoked {rule}")
            return
        argument = names[chosen]
    # Accept the flag spelling too, because the model may suggest that one.
    match argument.removeprefix("--").split(maxsplit=1):
        case [name] | ["permission" | "sandbox", name] if name in CHOICES:
            _set(app, CHOICES[name][0])
        case ["allow-host", host]:
            _set(app, AccessChoice(allow_hosts=(*access.allow_hosts, host)))
        case ["writable", folder]:
            _set(app, AccessChoice(writable=(*access.writable, folder)))
        case _:
            known = (*CHOICES, *map(" ".join, ADDITIONS.items()))
            raise UsageError(f"/permissions takes one of: {', '.join(known)}")


async def plan(app: TerminalApp, argument: str) -> None:
    session = app.session
    if session.access.permission == "plan" and not argument:
        earlier = permission_after_plan(session.state, session.settings.values)
        _set(app, AccessChoice(permission=earlier))
    else:
        _set(app, AccessChoice(permission="plan"))
    if argument:
        app.send(f"/plan {argument}")


async def budget(app: TerminalApp, argument: str) -> None:
    if limit := _LIMIT.fullmatch(argument):
        app.session.limit(
            max_cost=float(limit[2]) if limit["usd"] else None,
            max_steps=None if limit["usd"] else int(limit[3]),
        )
    elif argument.lower() in ("off", "none"):
        app.session.journal.append(BudgetSet())
    elif argument:
        raise UsageError("write `/budget $2` for dollars, `/budget 50` for steps, or `/budget off`")
    allowed, spent, left = app.session.state.budget, app.session.state.spent, []
    if allowed.steps is not None:
        left.append(formatting.counted(max(allowed.steps - spent.steps, 0), "step"))
    if allowed.cost is not None:
        left.append(f"${max(allowed.cost - spent.cost, 0):.2f}")
    unlimited = "There is no limit. `/budget $2` or `/budget 50` (steps) sets one."
    app.transcript.note(f"Left to spend: {' and '.join(left)}." if left else unlimited)


def _scope_of(app: TerminalApp, rule: str) -> str:
    session = app.session
    if rule in saved(session.settings):
        return "allowed in all projects"
    if rule in saved_for_project(session.settings):
        return "allowed in this project"
    if rule in session.state.authority.grants:
        return "allowed for this session"
    return "allowed by a settings file"


def _set(app: TerminalApp, choice: AccessChoice) -> None:
    app.session.set_access(choice)
    app.transcript.note(f"Access: {formatting.access(app.session.access)}")
