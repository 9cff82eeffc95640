"""The slash commands. A new one is a row of COMMANDS: help and completion follow from it."""

import os
import shlex
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from rich.text import Text

from refold.cli.interactive import (
    accounts,
    blocks,
    lookup,
    mcp,
    modes,
    sessions,
    team,
    travel,
    window,
)
from refold.events.errors import UsageError

if TYPE_CHECKING:
    from refold.cli.interactive.desk import Desk

Run = Callable[["Desk", str], Awaitable[None]]  # Is given what follows the name.

_INIT = """\
Write an AGENTS.md for this project, or improve the one that is there. Read the project first. \
Give a coding agent what it cannot guess: the exact commands to build, test and lint, how to run \
one test, the layout, and the conventions that differ from the usual. Check each command that you \
can. Keep it under 60 lines."""
_REVIEW = """\
Review the uncommitted changes, or the latest commit if there are none. Change nothing. Look for \
bugs, lost data, security holes and missing tests, and read the code around each change. List \
what you find, the worst first, each with its file and line. If you find nothing, say so."""
KEYS = (
    ("Enter", "Send. While the agent works, steer it after the running call"),
    ("Alt-Enter", "While the agent works, send when the turn ends. Up takes it back"),
    ("Ctrl-J", "A new line. So is \\ then Enter"),
    ("Esc, Ctrl-C", "Stop the turn"),
    ("Esc Esc", "Rewind"),
    ("Shift-Tab", "Switch among the modes auto, plan and ask"),
    ("Up, Ctrl-R", "Earlier prompts, and a search of them"),
    ("Ctrl-O", "Unfold reasoning and long output"),
    ("Ctrl-G", "Edit the draft in $EDITOR"),
    ("Ctrl-V", "Attach the clipboard's image"),
    ("Ctrl-D", "Leave"),
    ("@path", "Name a file, or attach an image"),
    ("!command", "Run it yourself, unsandboxed. !! hides it from the model"),
)


class Command(NamedTuple):
    name: str
    summary: str
    run: Run
    takes: str = ""  # With none, an argument is refused.
    aliases: tuple[str, ...] = ()
    mid_turn: bool = False  # It also works while the agent does.
    values: Callable[["Desk"], Iterable[str]] = lambda desk: ()  # To complete its argument.


def subcommand(name: str, *, of_session: bool = True) -> Run:
    """The headless command itself, with its flags."""

    async def run(desk: "Desk", argument: str) -> None:
        try:
            flags = shlex.split(argument)
        except ValueError as error:
            raise UsageError(f"cannot read that: {str(error).lower()}") from None
        session = [desk.session.id] if of_session else []
        await desk.refold(name, *session, *flags)

    return run


def prompt(text: str) -> Run:
    async def run(desk: "Desk", argument: str) -> None:
        desk.say(f"{text}\n\n{argument}".strip())

    return run


async def _export(desk: "Desk", argument: str) -> None:
    if argument.startswith("-"):
        raise UsageError("give a file's name that ends in .html, .md or .refold")
    kinds = {"md": ("export", "--markdown"), "refold": ("export",)}
    command = kinds.get(argument.rpartition(".")[2].lower(), ("view",))
    output = ["-o", os.path.expanduser(argument)] if argument else []
    await desk.refold(*command, desk.session.id, *output)


async def _help(desk: "Desk", argument: str) -> None:
    named = ((f"/{each.name} {each.takes}".rstrip(), each.summary) for each in COMMANDS)
    width = desk.screen.width
    desk.transcript.show([*blocks.table(named, width), Text(), *blocks.table(KEYS, width)])


async def _quit(desk: "Desk", argument: str) -> None:
    desk.leave()


# fmt: off
COMMANDS = (
    Command("help", "List the commands and keys", _help, aliases=("?",), mid_turn=True),
    Command("rewind", "Go back to before any prompt, and edit it", travel.rewind, "[TURN]"),
    Command("undo", "Take back the last turn, and keep your own edits", travel.undo),
    Command("redo", "Take back the last undo or rewind", travel.redo),
    Command("tree", "Go to any turn, on any branch", travel.tree),
    Command("checkpoints", "Go to any call that changed files", travel.checkpoints),
    Command("diff", "Show what the agent changed", subcommand("diff"), "[PATH]", mid_turn=True),
    Command("search", "Find code by what it does, or by its name", lookup.search, "QUERY"),
    Command("graph", "Show a name's definitions, callers and subclasses", lookup.graph, "NAME"),
    Command("model", "Switch the model, and save it as the default", accounts.model, "[NAME]",
            mid_turn=True, values=accounts.model_names),
    Command("effort", "Set how much the model reasons", accounts.effort, "[LEVEL]",
            mid_turn=True, values=lambda desk: accounts.EFFORTS),
    Command("permissions", "Set when you are asked, and revoke grants", modes.permissions, "[MODE]",
            mid_turn=True, values=lambda desk: (*modes.CHOICES, *modes.ADDITIONS)),
    Command("plan", "Draft a graph of tasks to accept; or toggle plan mode", modes.plan, "[TASK]",
            mid_turn=True),
    Command("team", "Like /plan, with a reviewer for each change", team.order, "TASK",
            mid_turn=True),
    Command("budget", "Allow this much more: $2, or 50 steps", modes.budget, "[LIMIT]",
            mid_turn=True),
    Command("jobs", "List and stop background commands", modes.jobs, mid_turn=True),
    Command("mcp", "Show MCP servers, their logs and prompts; restart one", mcp.mcp, "[ACTION]",
            mid_turn=True, values=mcp.arguments),
    Command("status", "Show the model, access, tokens and cost", subcommand("status"), "[FLAGS]",
            aliases=("cost", "usage"), mid_turn=True),
    Command("context", "Show what fills the window", window.context, mid_turn=True),
    Command("compact", "Replace older history with a summary", window.compact, "[FOCUS]"),
    Command("exclude", "Take one item out of the context", window.exclude, "EVENT"),
    Command("save", "Remember a fact: here, or with --user everywhere", lookup.save, "TEXT",
            mid_turn=True, values=lambda desk: ("--user", "--always")),
    Command("memory", "List, search or forget saved facts", lookup.memory, "[ACTION]",
            mid_turn=True, values=lambda desk: ("search", "forget")),
    Command("new", "Start a new session", sessions.new, aliases=("clear",)),
    Command("resume", "Change to another session", sessions.resume, "[ID]"),
    Command("fork", "Go on in a copy of this session", sessions.fork, "[POINT]"),
    Command("name", "Name this session", sessions.name, "[NAME]", mid_turn=True),
    # Written while a command runs, the file would count as the agent's, and an undo would take it.
    Command("export", "Write it as .html, .md or .refold", _export, "[FILE]"),
    Command("audit", "List what ran, and who allowed it", subcommand("audit"), "[FLAGS]",
            mid_turn=True),
    Command("log", "List this session's events", subcommand("log"), "[FLAGS]", mid_turn=True),
    Command("init", "Draft an AGENTS.md for this project", prompt(_INIT), "[FOCUS]"),
    Command("review", "Review the uncommitted changes", prompt(_REVIEW), "[FOCUS]"),
    Command("login", "Keep a provider's key", accounts.login, "[PROVIDER]"),
    Command("logout", "Forget a provider's key", accounts.logout, "[PROVIDER]"),
    Command("trust", "Show this project's own settings, and let them act", sessions.trust),
    Command("doctor", "Check the sandbox, keys and settings",
            subcommand("doctor", of_session=False), "[FLAGS]"),
    Command("quit", "Leave. The session is saved", _quit, aliases=("exit",), mid_turn=True),
)
# fmt: on
BY_NAME = {name: command for command in COMMANDS for name in (command.name, *command.aliases)}
