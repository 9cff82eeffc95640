"""The slash commands. A new one is a row of COMMANDS: help and completion follow from it."""

import os
import shlex
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from rich.text import Text

from refold.cli.terminal import blocks
from refold.cli.terminal.slash import accounts, context, history, lookup, mcp, modes, sessions, team
from refold.events.errors import UsageError

if TYPE_CHECKING:
    from refold.cli.terminal.app import TerminalApp

Run = Callable[["TerminalApp", str], Awaitable[None]]  # Is given what follows the name.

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


class SlashCommand(NamedTuple):
    name: str
    summary: str
    run: Run
    takes: str = ""  # With none, an argument is refused.
    aliases: tuple[str, ...] = ()
    mid_turn: bool = False  # It also works while the agent does.
    values: Callable[["TerminalApp"], Iterable[str]] = lambda app: ()  # To complete its argument.


def subcommand(name: str, *, of_session: bool = True) -> Run:
    """The headless command itself, with its flags."""

    async def run(app: "TerminalApp", argument: str) -> None:
        try:
            flags = shlex.split(argument)
        except ValueError as error:
            raise UsageError(f"cannot read that: {str(error).lower()}") from None
        session = [app.session.id] if of_session else []
        await app.refold(name, *session, *flags)

    return run


def prompt(text: str) -> Run:
    async def run(app: "TerminalApp", argument: str) -> None:
        app.say(f"{text}\n\n{argument}".strip())

    return run


async def _export(app: "TerminalApp", argument: str) -> None:
    if argument.startswith("-"):
        raise UsageError("give a file's name that ends in .html, .md or .refold")
    kinds = {"md": ("export", "--markdown"), "refold": ("export",)}
    command = kinds.get(argument.rpartition(".")[2].lower(), ("view",))
    output = ["-o", os.path.expanduser(argument)] if argument else []
    await app.refold(*command, app.session.id, *output)


async def _help(app: "TerminalApp", argument: str) -> None:
    named = ((f"/{each.name} {each.takes}".rstrip(), each.summary) for each in COMMANDS)
    width = app.screen.width
    app.transcript.show([*blocks.table(named, width), Text(), *blocks.table(KEYS, width)])


async def _quit(app: "TerminalApp", argument: str) -> None:
    app.leave()


# fmt: off
COMMANDS = (
    SlashCommand("help", "List the commands and keys", _help, aliases=("?",), mid_turn=True),
    SlashCommand("rewind", "Go back to before any prompt, and edit it", history.rewind, "[TURN]"),
    SlashCommand("undo", "Take back the last turn, and keep your own edits", history.undo),
    SlashCommand("redo", "Take back the last undo or rewind", history.redo),
    SlashCommand("tree", "Go to any turn, on any branch", history.tree),
    SlashCommand("checkpoints", "Go to any call that changed files", history.checkpoints),
    SlashCommand("diff", "Show what the agent changed", subcommand("diff"), "[PATH]",
                 mid_turn=True),
    SlashCommand("search", "Find code by what it does, or by its name", lookup.search, "QUERY"),
    SlashCommand("graph", "Show a name's definitions, callers and subclasses", lookup.graph,
                 "NAME"),
    SlashCommand("model", "Switch the model, and save it as the default", accounts.model, "[NAME]",
                 mid_turn=True, values=accounts.model_names),
    SlashCommand("effort", "Set how much the model reasons", accounts.effort, "[LEVEL]",
                 mid_turn=True, values=lambda app: accounts.EFFORTS),
    SlashCommand("permissions", "Set when you are asked, and revoke grants", modes.permissions,
                 "[MODE]",
                 mid_turn=True, values=lambda app: (*modes.CHOICES, *modes.ADDITIONS)),
    SlashCommand("plan", "Draft a graph of tasks to accept; or toggle plan mode", modes.plan,
                 "[TASK]",
                 mid_turn=True),
    SlashCommand("team", "Like /plan, with a reviewer for each change", team.order, "TASK",
                 mid_turn=True),
    SlashCommand("budget", "Allow this much more: $2, or 50 steps", modes.budget, "[LIMIT]",
                 mid_turn=True),
    SlashCommand("jobs", "List and stop background commands", modes.jobs, mid_turn=True),
    SlashCommand("mcp", "Show MCP servers, their logs and prompts; restart one", mcp.mcp,
                 "[ACTION]",
                 mid_turn=True, values=mcp.arguments),
    SlashCommand("status", "Show the model, access, tokens and cost", subcommand("status"),
                 "[FLAGS]",
                 aliases=("cost", "usage"), mid_turn=True),
    SlashCommand("context", "Show what fills the window", context.context, mid_turn=True),
    SlashCommand("compact", "Replace older history with a summary", context.compact, "[FOCUS]"),
    SlashCommand("exclude", "Take one item out of the context", context.exclude, "EVENT"),
    SlashCommand("save", "Remember a fact: here, or with --user everywhere", lookup.save, "TEXT",
                 mid_turn=True, values=lambda app: ("--user", "--always")),
    SlashCommand("memory", "List, search or forget saved facts", lookup.memory, "[ACTION]",
                 mid_turn=True, values=lambda app: ("search", "forget")),
    SlashCommand("new", "Start a new session", sessions.new, aliases=("clear",)),
    SlashCommand("resume", "Change to another session", sessions.resume, "[ID]"),
    SlashCommand("fork", "Go on in a copy of this session", sessions.fork, "[POINT]"),
    SlashCommand("name", "Name this session", sessions.name, "[NAME]", mid_turn=True),
    # Written while a command runs, the file would count as the agent's, and an undo would take it.
    SlashCommand("export", "Write it as .html, .md or .refold", _export, "[FILE]"),
    SlashCommand("audit", "List what ran, and who allowed it", subcommand("audit"), "[FLAGS]",
                 mid_turn=True),
    SlashCommand("log", "List this session's events", subcommand("log"), "[FLAGS]", mid_turn=True),
    SlashCommand("init", "Draft an AGENTS.md for this project", prompt(_INIT), "[FOCUS]"),
    SlashCommand("review", "Review the uncommitted changes", prompt(_REVIEW), "[FOCUS]"),
    SlashCommand("login", "Keep a provider's key", accounts.login, "[PROVIDER]"),
    SlashCommand("logout", "Forget a provider's key", accounts.logout, "[PROVIDER]"),
    SlashCommand("trust", "Show this project's own settings, and let them act", sessions.trust),
    SlashCommand("doctor", "Check the sandbox, keys and settings",
                 subcommand("doctor", of_session=False), "[FLAGS]"),
    SlashCommand("quit", "Leave. The session is saved", _quit, aliases=("exit",), mid_turn=True),
)
# fmt: on
BY_NAME = {name: command for command in COMMANDS for name in (command.name, *command.aliases)}
