"""The terminal's slash commands: every action, and the commands that need the terminal itself."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from difflib import get_close_matches
from typing import Any, NamedTuple, get_args

from rich.text import Text

from refold.cli.actions.action import Action, Group, Invocation, Prompt
from refold.cli.actions.context import prompt_action
from refold.cli.actions.history import REDO, UNDO
from refold.cli.actions.revert import REVERT
from refold.cli.actions.table import ACTIONS
from refold.cli.terminal import blocks
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.slash import (
    context,
    history,
    login,
    mcp,
    models,
    modes,
    reading,
    revert,
    sessions,
)
from refold.cli.terminal.slash.help import DETAILS, KEYS
from refold.cli.terminal.slash.jobs import jobs
from refold.cli.terminal.slash.reports import export, subcommand
from refold.cli.terminal.styled_text import paragraphs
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
_HELP_COLUMN = 24


class SlashCommand(NamedTuple):
    name: str
    summary: str
    run: Handler
    usage: str = ""  # If it is empty, the command refuses arguments.
    aliases: tuple[str, ...] = ()
    mid_turn: bool = False  # It may run while the agent works.
    values: Callable[[TerminalApp], Iterable[str]] = lambda app: ()  # Completes its argument.

    @property
    def synopsis(self) -> str:
        return f"/{self.name} {self.usage}".rstrip()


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


def command_named(app: TerminalApp, name: str) -> SlashCommand:
    if name not in BY_NAME:
        near = get_close_matches(name, [*BY_NAME, *callable_skills(app)], n=1)
        fix = f"Did you mean /{near[0]}?" if near else "/help lists them."
        raise UsageError(f"there is no command /{name[:40]}", fix)
    return BY_NAME[name]


async def _help(app: TerminalApp, argument: str) -> None:
    name = argument.strip().removeprefix("/").lower()
    if not name:
        for group, commands in _GROUPS.items():
            _show_help(app, group, "", [(each.synopsis, each.summary) for each in commands])
    if name in ("", "keys"):
        _show_help(app, "Keys", name and DETAILS["keys"][0], KEYS)
        app.transcript.note("/help COMMAND explains one command, with examples.")
    elif skill := callable_skills(app).get(name):
        _show_help(app, f"/{name}", f"A skill. {skill.description}", ())
    else:
        command = command_named(app, name)
        details, examples = DETAILS.get(command.name, ("", ()))
        aliases = "".join(f" Also /{alias}." for alias in command.aliases)
        _show_help(app, command.synopsis, f"{command.summary}. {details}{aliases}", examples)


def _show_help(app: TerminalApp, title: str, text: str, rows: Sequence[tuple[str, str]]) -> None:
    def draw(width: int) -> Iterator[Text]:
        yield from paragraphs(title, width, "bold")
        yield from paragraphs(text, width) if text else ()
        # The groups of commands share one column width.
        column = _HELP_COLUMN if title in _GROUPS else max((len(n) + 2 for n, _ in rows), default=0)
        yield from blocks.table(rows, width, column)

    app.transcript.show(draw)


async def _keys(app: TerminalApp, argument: str) -> None:
    from refold.runtime.project import settings_file

    if argument not in ("vi", "emacs"):
        raise UsageError("write /keys vi or /keys emacs", "`/help keys` lists refold's own keys")
    settings_file.save(app.session.home.folder, "vi_keys", argument == "vi")
    app.screen.use_vi_keys(argument == "vi")
    app.transcript.note(f"The draft now uses {argument} keys. This is saved as the default.")


async def _quit(app: TerminalApp, argument: str) -> None:
    app.exit()


# A row with the name of an action replaces that action's command, to add menus to it.
# fmt: off
_TERMINAL_ONLY: dict[Group, tuple[SlashCommand, ...]] = {
    "General": (
        SlashCommand("help", "List the commands and keys, or explain one", _help, "[COMMAND]",
                     aliases=("?",), mid_turn=True, values=lambda app: BY_NAME),
        SlashCommand("quit", "Exit. The session is saved", _quit, aliases=("exit",), mid_turn=True),
    ),
    "Go back": (
        SlashCommand("rewind", "Go back to before any prompt, and edit it", history.rewind,
                     "[TURN]"),
        SlashCommand("undo", UNDO.summary, history.undo),
        SlashCommand("redo", REDO.summary, history.redo),
        SlashCommand("revert", REVERT.summary, revert.run, "[TURN]"),
        SlashCommand("tree", "Go to any turn, on any branch", history.tree),
        SlashCommand("checkpoints", "Go to any call that changed files", history.checkpoints),
    ),
    "Model and permissions": (
        SlashCommand("model", "Switch the model, and save it as the default", models.model,
                     "[NAME]", mid_turn=True, values=models.model_names),
        SlashCommand("effort", "Set how much the model reasons", models.effort, "[LEVEL]",
                     mid_turn=True, values=lambda app: models.EFFORTS),
        SlashCommand("permissions", "Set when you are asked, and revoke grants", modes.permissions,
                     "[MODE]", mid_turn=True,
                     values=lambda app: (*modes.CHOICES, *modes.ADDITIONS)),
        SlashCommand("budget", "Limit spending: $2, 50 (steps) or off", modes.budget, "[LIMIT]",
                     mid_turn=True, values=lambda app: ("off",)),
    ),
    "Work on the project": (
        _from_action(prompt_action("init", "Draft an AGENTS.md for this project", f"{_INIT}\n\n",
                                   usage="[FOCUS]")),
        _from_action(prompt_action("review", "Review the uncommitted changes", f"{_REVIEW}\n\n",
                                   usage="[FOCUS]")),
        SlashCommand("plan", "Draft a graph of tasks to accept, or toggle plan mode", modes.plan,
                     "[TASK]", mid_turn=True),
        SlashCommand("jobs", "Watch and stop background commands", jobs, mid_turn=True),
    ),
    "See what happened": (
        SlashCommand("transcript", "Read and search the whole session (Ctrl-O)", reading.transcript,
                     mid_turn=True),
        SlashCommand("copy", "Copy the last answer, or a code block", reading.copy, "[code|N]",
                     mid_turn=True, values=lambda app: ("code",)),
        SlashCommand("diff", "Show what the agent changed", subcommand("diff"), "[PATH]",
                     mid_turn=True),
        SlashCommand("status", "Show the model, access, tokens and cost", subcommand("status"),
                     "[FLAGS]", aliases=("cost", "usage"), mid_turn=True),
        SlashCommand("audit", "List what ran, and who allowed it", subcommand("audit"), "[FLAGS]",
                     mid_turn=True),
        SlashCommand("log", "List this session's events", subcommand("log"), "[FLAGS]",
                     mid_turn=True),
    ),
    "Context and memory": (
        SlashCommand("context", "Show what fills the context window", context.context,
                     mid_turn=True),
    ),
    "Sessions": (
        SlashCommand("new", "Start a new session", sessions.new, aliases=("clear",)),
        SlashCommand("worktree", "Start a new session in a copy of the project",
                     sessions.new_in_worktree),
        SlashCommand("resume", "Switch to another session", sessions.resume, "[ID]"),
        SlashCommand("fork", "Continue in a copy of this session", sessions.fork,
                     sessions.FORK_USAGE),
        SlashCommand("name", "Name this session", sessions.name, "[NAME]", mid_turn=True),
        # Not during a turn: the file could count as the agent's, and an undo would delete it.
        SlashCommand("export", "Save this session as .html, .md or .refold", export, "[FILE]"),
    ),
    "Set up": (
        SlashCommand("login", "Save an API key", login.login, "[PROVIDER]"),
        SlashCommand("logout", "Remove a saved API key", login.logout, "[PROVIDER]"),
        SlashCommand("mcp", "Show MCP servers, their logs and prompts; restart one", mcp.mcp,
                     "[ACTION]", mid_turn=True, values=mcp.arguments),
        SlashCommand("keys", "Edit the draft with vi or Emacs keys", _keys, "vi|emacs",
                     mid_turn=True, values=lambda app: ("vi", "emacs")),
        SlashCommand("trust", "Review and trust this project's own settings", sessions.trust),
        SlashCommand("doctor", "Check the sandbox, keys and settings",
                     subcommand("doctor", of_session=False), "[FLAGS]"),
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
BY_NAME: dict[str, SlashCommand] = {
    name: command for command in COMMANDS for name in (command.name, *command.aliases)
}
