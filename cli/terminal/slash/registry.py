"""The terminal's slash commands: every action, and the commands that need the terminal itself."""

import os
import shlex
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple, get_args

from rich.text import Text

from refold.cli.actions.action import Action, Group, Invocation, Prompt
from refold.cli.actions.context import prompt_action
from refold.cli.actions.history import REDO, UNDO
from refold.cli.actions.table import ACTIONS
from refold.cli.terminal import blocks
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.slash import accounts, context, history, mcp, modes, sessions
from refold.events.errors import UsageError
from refold.runtime.project.skills import Skill

Handler = Callable[[TerminalApp, str], Awaitable[None]]  # It gets the text after the name.

_INIT = """\
Write an AGENTS.md for this project, or improve the one that is there. Read the project first. \
Give a coding agent what it cannot guess: the exact commands to build, test and lint, how to run \
one test, the layout, and the conventions that differ from the usual. Check each command that you \
can. Keep it under 60 lines."""
_REVIEW = """\
Review the uncommitted changes, or the latest commit if there are none. Change nothing. Look for \
bugs, lost data, security holes and missing tests, and read the code around each change. List \
what you find, the worst first, each with its file and line. If you find nothing, say so."""
_KEYS = (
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
    run: Handler
    usage: str = ""  # If it is empty, the command refuses arguments.
    aliases: tuple[str, ...] = ()
    mid_turn: bool = False  # It may run while the agent works.
    values: Callable[[TerminalApp], Iterable[str]] = lambda app: ()  # Completes its argument.


def callable_skills(app: TerminalApp) -> dict[str, Skill]:
    """Return the skills that can be run as /name. A command with the same name hides a skill."""
    found = app.session.instructions.skills.items()
    return {name: skill for name, skill in found if skill.for_user and name not in BY_NAME}


def _from_action(action: Action[Any, Any]) -> SlashCommand:
    async def run(app: TerminalApp, text: str) -> None:
        session, arguments = app.session, action.parse(text)
        if action.calls_model:
            app.start(lambda: action.run(session, arguments))
            return
        with app.waiting(action.activity) if action.activity else nullcontext():
            result = await action.run(session, arguments)
            app.files_may_have_changed = True
            lines = action.describe(result, Invocation(session, arguments, "terminal"))
            if isinstance(result, Prompt):
                app.send(result.text)
            elif action.verbatim:
                app.transcript.quote("\n".join(line for line, _ in lines))
            else:
                app.transcript.notes(lines)

    command = SlashCommand(action.name, action.summary, run, action.usage)
    return command._replace(mid_turn=action.mid_turn, values=lambda app: action.suggestions)


def _subcommand(name: str, *, of_session: bool = True) -> Handler:
    """Return a handler that runs `refold NAME` with the flags that the user typed."""

    async def run(app: TerminalApp, argument: str) -> None:
        try:
            flags = shlex.split(argument)
        except ValueError as error:
            raise UsageError(f"cannot parse the arguments: {str(error).lower()}") from None
        session = [app.session.id] if of_session else []
        await app.run_subcommand(name, *session, *flags)

    return run


async def _export(app: TerminalApp, argument: str) -> None:
    if argument.startswith("-"):
        raise UsageError("give a file name that ends in .html, .md or .refold")
    kinds = {"md": ("export", "--markdown"), "refold": ("export",)}
    command = kinds.get(argument.rpartition(".")[2].lower(), ("view",))
    output = ["-o", os.path.expanduser(argument)] if argument else []
    await app.run_subcommand(*command, app.session.id, *output)


async def _help(app: TerminalApp, argument: str) -> None:
    sections = {
        group: [(f"/{each.name} {each.usage}".rstrip(), each.summary) for each in commands]
        for group, commands in _GROUPS.items()
    }
    for title, rows in (*sections.items(), ("Keys", _KEYS)):
        app.transcript.show([Text(f"  {title}", "bold"), *blocks.table(rows, app.screen.width)])


async def _quit(app: TerminalApp, argument: str) -> None:
    app.exit()


# A row with the name of an action replaces that action's command, to add menus to it.
# fmt: off
_TERMINAL_ONLY: dict[Group, tuple[SlashCommand, ...]] = {
    "General": (
        SlashCommand("help", "List the commands and keys", _help, aliases=("?",), mid_turn=True),
        SlashCommand("quit", "Exit. The session is saved", _quit, aliases=("exit",), mid_turn=True),
    ),
    "Go back": (
        SlashCommand("rewind", "Go back to before any prompt, and edit it", history.rewind,
                     "[TURN]"),
        SlashCommand("undo", UNDO.summary, history.undo),
        SlashCommand("redo", REDO.summary, history.redo),
        SlashCommand("tree", "Go to any turn, on any branch", history.tree),
        SlashCommand("checkpoints", "Go to any call that changed files", history.checkpoints),
    ),
    "Model and permissions": (
        SlashCommand("model", "Switch the model, and save it as the default", accounts.model,
                     "[NAME]", mid_turn=True, values=accounts.model_names),
        SlashCommand("effort", "Set how much the model reasons", accounts.effort, "[LEVEL]",
                     mid_turn=True, values=lambda app: accounts.EFFORTS),
        SlashCommand("permissions", "Set when you are asked, and revoke grants", modes.permissions,
                     "[MODE]", mid_turn=True,
                     values=lambda app: (*modes.CHOICES, *modes.ADDITIONS)),
        SlashCommand("budget", "Allow this much more: $2, or 50 steps", modes.budget, "[LIMIT]",
                     mid_turn=True),
    ),
    "Work on the project": (
        _from_action(prompt_action("init", "Draft an AGENTS.md for this project", f"{_INIT}\n\n",
                                   usage="[FOCUS]")),
        _from_action(prompt_action("review", "Review the uncommitted changes", f"{_REVIEW}\n\n",
                                   usage="[FOCUS]")),
        SlashCommand("plan", "Draft a graph of tasks to accept, or toggle plan mode", modes.plan,
                     "[TASK]", mid_turn=True),
        SlashCommand("jobs", "List and stop background commands", modes.jobs, mid_turn=True),
    ),
    "See what happened": (
        SlashCommand("diff", "Show what the agent changed", _subcommand("diff"), "[PATH]",
                     mid_turn=True),
        SlashCommand("status", "Show the model, access, tokens and cost", _subcommand("status"),
                     "[FLAGS]", aliases=("cost", "usage"), mid_turn=True),
        SlashCommand("audit", "List what ran, and who allowed it", _subcommand("audit"), "[FLAGS]",
                     mid_turn=True),
        SlashCommand("log", "List this session's events", _subcommand("log"), "[FLAGS]",
                     mid_turn=True),
    ),
    "Context and memory": (
        SlashCommand("context", "Show what fills the context window", context.context,
                     mid_turn=True),
    ),
    "Sessions": (
        SlashCommand("new", "Start a new session", sessions.new, aliases=("clear",)),
        SlashCommand("resume", "Switch to another session", sessions.resume, "[ID]"),
        SlashCommand("fork", "Continue in a copy of this session", sessions.fork, "[POINT]"),
        SlashCommand("name", "Name this session", sessions.name, "[NAME]", mid_turn=True),
        # Not during a turn: the file could count as the agent's, and an undo would delete it.
        SlashCommand("export", "Save this session as .html, .md or .refold", _export, "[FILE]"),
    ),
    "Set up": (
        SlashCommand("login", "Save an API key", accounts.login, "[PROVIDER]"),
        SlashCommand("logout", "Remove a saved API key", accounts.logout, "[PROVIDER]"),
        SlashCommand("mcp", "Show MCP servers, their logs and prompts; restart one", mcp.mcp,
                     "[ACTION]", mid_turn=True, values=mcp.arguments),
        SlashCommand("trust", "Review and trust this project's own settings", sessions.trust),
        SlashCommand("doctor", "Check the sandbox, keys and settings",
                     _subcommand("doctor", of_session=False), "[FLAGS]"),
    ),
}
# fmt: on


def _commands_in(group: Group) -> list[SlashCommand]:
    own = _TERMINAL_ONLY.get(group, ())
    replaced = {command.name for command in own}
    actions = (each for each in ACTIONS.values() if each.group == group)
    return [*own, *(_from_action(each) for each in actions if each.name not in replaced)]


_GROUPS: dict[str, list[SlashCommand]] = {group: _commands_in(group) for group in get_args(Group)}
COMMANDS = tuple(command for commands in _GROUPS.values() for command in commands)
BY_NAME = {name: command for command in COMMANDS for name in (command.name, *command.aliases)}
