"""The `refold` command: its options, its table of subcommands, and its exit codes."""

import gc
import importlib
import os
import re
from pathlib import Path
from typing import Any

import click

from refold.cli.options import (
    COMPLETION_VARIABLE,
    access_options,
    choices,
    limit_options,
    model_options,
    worktree_option,
)
from refold.events import VERSION
from refold.events.errors import RefoldError, UsageError

# The sections of --help. Each maps a subcommand to its module in commands/, imported on use.
SECTIONS = {
    "Set up": {
        "demo": "demo",
        "login": "login",
        "logout": "login",
        "models": "models",
        "config": "config",
        "doctor": "doctor",
        "completion": "config",
    },
    "Go back": {
        "undo": "history",
        "redo": "history",
        "rollback": "history",
        "revert": "revert",
        "fork": "history",
        "merge": "merge",
    },
    "See what happened": {
        "sessions": "reports",
        "status": "reports",
        "log": "reports",
        "diff": "changes",
        "hunks": "revert",
        "show": "revert",
        "blame": "changes",
        "annotate": "annotate",
        "audit": "audit",
        "usage": "usage",
        "view": "sharing",
        "request": "replay",
    },
    "Run it again": {
        "replay": "replay",
        "bisect": "bisect",
        "compare": "compare",
        "eval": "evaluate",
    },
    "Context and search": {
        "compact": "context",
        "exclude": "context",
        "memory": "memory",
        "search": "search",
        "graph": "search",
        "index": "search",
    },
    "Allow and connect": {
        "trust": "trust",
        "grants": "grants",
        "mcp": "mcp",
        "acp": "acp",
    },
    "Share and clean up": {
        "export": "sharing",
        "import": "sharing",
        "sign": "integrity",
        "verify": "integrity",
        "purge": "integrity",
        "salvage": "maintenance",
        "delete": "maintenance",
        "gc": "maintenance",
    },
}
SUBCOMMANDS = {name: module for section in SECTIONS.values() for name, module in section.items()}

_EXAMPLES = """\
Examples:
  refold demo                          see it work, with no key or network
  refold                               work in this folder, interactively
  refold --resume                      pick an earlier session
  refold -p "fix the failing test"     one prompt, for scripts
  pytest 2>&1 | refold -p "why?" -     add piped text to the prompt
  refold --continue -p "now the docs"  continue, even after a crash
  refold log last                      see what happened
  refold undo                          take back the last turn, keep your edits

`refold COMMAND --help` describes each command.
Exit codes: 0 done, 1 failed, 2 bad usage, 3 limit reached, 130 interrupted.
Sessions are kept in $REFOLD_HOME (default ~/.refold)."""


class Refold(click.Group):
    """A click group that treats its arguments as a prompt, unless they name a subcommand."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _subcommand(cmd_name) if cmd_name in SUBCOMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, SUBCOMMANDS))
        for title, names in SECTIONS.items():
            rows = [
                (name.ljust(width), _subcommand(name).get_short_help_str(200)) for name in names
            ]
            with formatter.section(title):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(f"\n{self.epilog}\n")  # Click would wrap and indent it.

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = list(args)
        for index, word in enumerate(args):
            if word in SUBCOMMANDS:
                break
            if word in ("-p", "--print"):
                # A prompt that starts with a dash, such as a Markdown list, is still a prompt.
                if re.match(r"-[^=]*\s", "".join(args[index + 1 : index + 2])):
                    args += ["--", args.pop(index + 1)]
                return self._parse_prompt(ctx, args)
        if args and not ctx.resilient_parsing:
            loose = self.make_parser(ctx).parse_args(list(args))[1]
            if loose and loose[0] not in SUBCOMMANDS:
                _refuse_a_typo(loose[0])
                return self._parse_prompt(ctx, args)
        return super().parse_args(ctx, args)

    def _parse_prompt(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = True
        ctx.meta["words"] = click.Command.parse_args(self, ctx, args)
        ctx.args = []
        return []


def _subcommand(name: str) -> click.Command:
    module = importlib.import_module(f"refold.cli.commands.{SUBCOMMANDS[name]}")
    found = {each.name: each for each in vars(module).values() if isinstance(each, click.Command)}
    return found[name]


def _refuse_a_typo(word: str) -> None:
    """Refuse a mistyped subcommand, which would otherwise be sent to the model as a prompt."""
    if re.fullmatch(r"[\w-]{1,60}", word, re.ASCII):
        from difflib import get_close_matches

        if near := get_close_matches(word.lower(), [*SUBCOMMANDS, "--help", "--version"], n=1):
            raise UsageError(f"there is no command {word!r}. Did you mean `{near[0]}`?")


def _session_ids(ctx: click.Context, option: click.Parameter, start: str) -> list[str]:
    from refold.cli.arguments import home

    found = home().summaries((ctx.params.get("folder") or Path()).resolve())
    return [summary.session for summary in found if summary.session.startswith(start)]


@click.group(
    "refold",
    cls=Refold,
    invoke_without_command=True,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    subcommand_metavar="[PROMPT] | -p PROMPT | COMMAND [ARGS]...",
)
@click.option(
    "-p",
    "--print",
    "prompt",
    is_flag=False,
    flag_value="",
    metavar="PROMPT",
    help="Work on PROMPT, or on piped input. The answer goes to stdout, progress to stderr.",
)
@click.option(
    "-C",
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Work in DIR. Goes before any command.",
)
@click.option("-c", "--continue", "latest", is_flag=True, help="Resume this folder's last session.")
@click.option(
    "--resume",
    is_flag=False,
    flag_value="",
    metavar="[SESSION]",
    shell_complete=_session_ids,
    help="Resume by id, or by the start of an id. With none, pick from a list.",
)
@worktree_option
@click.option(
    "--mode",
    type=click.Choice(["text", "json"]),
    default="text",
    help="json prints each event as it is logged, then a result line.",
)
@model_options
@access_options
@limit_options
@click.option("--until", metavar="COMMAND", help="Keep working until this command passes.")
@click.version_option(VERSION, "--version", message="refold %(version)s")
@click.pass_context
def refold(ctx: click.Context, /, folder: Path | None, prompt: str | None, **options: Any) -> int:
    """A coding agent whose only state is an append-only log, so that every session resumes.

    It reads, edits and tests in a sandbox that can write only the project and has no network.
    """
    try:
        ctx.obj = (folder or Path()).resolve()
    except FileNotFoundError:
        raise UsageError("the current folder is gone. Change to another, or use -C") from None
    if ctx.invoked_subcommand is None:
        return _work(ctx.obj, prompt, ctx.meta.get("words", []), **options)
    given = [
        option.opts[-1]
        for option in ctx.command.params
        if option.name in options
        and ctx.get_parameter_source(option.name) is click.core.ParameterSource.COMMANDLINE
    ]
    if given:
        raise UsageError(f'{given[0]} goes with a prompt, as in: refold {given[0]} ... -p "..."')
    gc.set_threshold(50_000)  # By default, collecting takes a fifth of the time on a long log.
    gc.enable()
    return 0


def _work(
    workspace: Path,
    prompt: str | None,
    words: list[str],
    *,
    latest: bool,
    resume: str | None,
    **options: Any,
) -> int:
    if latest and resume is not None:
        raise UsageError("--continue and --resume each name a session. Use one of them")
    if options["worktree"] and (latest or resume is not None):
        raise UsageError("--worktree starts a new session. A session resumes in its own worktree")
    prompts = [word for word in (prompt, *words) if word and word != "-"]
    if len(prompts) > 1:
        raise UsageError(f"unexpected {prompts[1][:60]!r}. Put the whole prompt in quotes")
    text = prompts[0] if prompts else ""
    if options["until"] is not None and not options["until"].strip():
        raise UsageError('--until needs a command, as in: refold --until "pytest -q" -p "..."')
    if latest:
        resume = "last"
    if prompt is None:
        return _interactive(workspace, text, resume, options)
    if resume == "":
        raise UsageError("with -p, --resume needs a session. `refold sessions` lists them")
    return _headless(workspace, text, resume, options, wait_for_stdin="-" in (prompt, *words))


def _interactive(workspace: Path, prompt: str, resume: str | None, options: dict[str, Any]) -> int:
    if options["mode"] == "json":
        raise UsageError('--mode json goes with a prompt, as in: refold --mode json -p "..."')
    if not (os.isatty(0) and os.isatty(1)):
        raise UsageError('without a terminal, refold goes with a prompt, as in: refold -p "..."')
    from refold.cli import terminal

    resume = _to_continue(workspace, resume)
    return terminal.run(terminal.LaunchOptions(workspace, prompt, resume, options))


def _to_continue(workspace: Path, resume: str | None) -> str | None:
    if resume != "last":
        return resume
    # These are imported only when needed, because they would delay the terminal's first frame.
    from refold.cli.arguments import home
    from refold.runtime.history.log import session_to_continue

    return session_to_continue(home(), workspace)


def _headless(
    workspace: Path,
    prompt: str,
    resume: str | None,
    options: dict[str, Any],
    *,
    wait_for_stdin: bool,
) -> int:
    import anyio

    from refold.cli.headless import Headless, full_prompt
    from refold.runtime import Answer, Session

    whole = full_prompt(prompt, wait_for_stdin=wait_for_stdin)
    resume = _to_continue(workspace, resume)

    async def work(session: Session) -> Answer:
        session.limit(max_steps=options["max_steps"], max_cost=options["max_cost"])
        session.until(options["until"] or session.state.authority.until)
        return await session.run(whole)

    headless = Headless(
        as_json=options["mode"] == "json", trust=options["trust"], worktree=options["worktree"]
    )
    return anyio.run(headless.run, work, workspace, resume, *choices(options))


def run(arguments: list[str]) -> int:
    """Run a command line and return its exit code. An error is printed as one line."""
    # Fill any closed standard descriptor, or the log could be opened with its number.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        from click.shell_completion import shell_complete

        return shell_complete(refold, {}, "refold", COMPLETION_VARIABLE, instruction)
    try:
        with refold.make_context("refold", arguments) as ctx:
            return int(refold.invoke(ctx) or 0)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "refold"
        message = f"{error.format_message()} See `{path} --help`."
        code = UsageError.exit_code
    except RefoldError as error:
        message, code = str(error), error.exit_code
    except BrokenPipeError:
        return 0  # The reader stopped early, as in `refold log last | head`.
    except OSError as error:
        message, code = str(error), 1
    from refold.cli.output import tell

    tell(f"refold: {message}", "red")
    return code
