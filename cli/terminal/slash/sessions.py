"""Commands that open, switch and close sessions."""

import os
from contextlib import suppress
from functools import partial
from typing import Annotated

import anyio
from msgspec import Struct
from msgspec.structs import asdict
from rich.text import Text

from refold.cli.actions.arguments import Flag, parse
from refold.cli.arguments import home
from refold.cli.present import formatting
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.entries import Entry
from refold.cli.terminal.session_picker import pick
from refold.cli.terminal.styled_text import ACCENT, safe, wrapped
from refold.events import VERSION
from refold.events.errors import RefoldError, UsageError
from refold.runtime import AccessChoice, ModelChoice, Session
from refold.runtime.sharing import gc

FORK_USAGE = "[POINT] [--into DIR]"


class _ForkArguments(Struct, frozen=True):
    at: str | None = None
    into: Annotated[str, Flag("Build that point's files in this new folder.", "DIR")] = ""


async def new(app: TerminalApp, argument: str, *, worktree: bool = False) -> None:
    model = app.session.models.model
    access = AccessChoice(**asdict(app.session.access))
    address = model.base_url if model.usual_url else None
    choice = ModelChoice(
        model=model.name, base_url=address, transport=model.wire, effort=model.effort
    )
    if await app.confirm_close():
        await switch_to(app, None, choice, access, trust=app.is_trusted, worktree=worktree)
        apply_limits(app)


async def new_in_worktree(app: TerminalApp, argument: str) -> None:
    await new(app, argument, worktree=True)


async def resume(app: TerminalApp, argument: str) -> None:
    named = argument or await pick(app.screen, app.session.project.root, app.session.id)
    if named and home().find(named, app.session.workspace) == app.session.path:
        raise UsageError("that is this session")
    if named and await app.confirm_close():
        await switch_to(app, named, ModelChoice(), AccessChoice(), trust=False)


async def fork(app: TerminalApp, argument: str) -> None:
    parent, given = app.session, parse(_ForkArguments, argument, "/fork", FORK_USAGE)
    into = parent.workspace / os.path.expanduser(given.into) if given.into else None
    if await app.confirm_close():
        with app.waiting("Copying"), anyio.CancelScope(shield=True):
            made = await anyio.to_thread.run_sync(partial(parent.fork, given.at, into=into))
        trust, recap = app.is_trusted and not into, bool(given.at)
        await switch_to(app, made.session, ModelChoice(), AccessChoice(), trust=trust, recap=recap)
        app.transcript.inherited_jobs = {job.id for job in app.session.state.jobs}
        files = "It works in its own folder" if into else "No file changed"
        app.transcript.note(f"This is a copy. {files}. /resume {parent.id} goes back.")
        if made.left_out:
            paths = formatting.uncovered_list(made.left_out)
            app.transcript.note(f"Not in the log, so not created: {paths}", "yellow")


async def name(app: TerminalApp, argument: str) -> None:
    given = argument or await app.screen.ask("A name for this session", app.session.state.name)
    if given:
        app.session.rename(given)
        app.transcript.note(f"This session is now called {app.session.state.name}.")


async def trust(app: TerminalApp, argument: str) -> None:
    await app.reopen_after("trust")


async def close(app: TerminalApp, *, is_exiting: bool = False) -> None:
    """Close the session, and delete it if the user never used it."""
    if not app.is_open:
        return
    session = app.session
    await app.close_session()
    if app.is_blank:
        with suppress(RefoldError, OSError):
            gc.delete(session.path, session.home)
    elif is_exiting:
        app.transcript.note(f"Continue with: refold --resume {session.id}")
        if session.project.is_worktree:
            app.transcript.note(f"Bring its work into the project with: refold merge {session.id}")


async def switch_to(
    app: TerminalApp,
    resume: str | None,
    choice: ModelChoice,
    access: AccessChoice,
    *,
    trust: bool,
    recap: bool = True,
    worktree: bool = False,
) -> None:
    """Open a session and close the current one, which stays open if the opening fails."""
    with app.waiting("Opening the session"), anyio.CancelScope(shield=True):
        opener = partial(app.new_session, resume, choice, access, trust, worktree)
        session = await anyio.to_thread.run_sync(opener)
        try:
            await close(app)
        finally:
            app.use(session, is_blank=resume is None)
    history = list(app.transcript.entries)
    _greet(app, session, is_new=resume is None)
    if resume and recap:
        with app.waiting("Loading the conversation"), anyio.CancelScope(shield=True):
            await app.transcript.scrollback.add_many(history)
    if session.state.conversation.turn:
        cut_off = "Its last turn was cut off. Nothing is run again. Send a message to continue."
        app.transcript.note(cut_off, "yellow")
    app.unqueue()


def _greet(app: TerminalApp, session: Session, *, is_new: bool) -> None:
    about = f" {VERSION} · {formatting.folder(session.project.root)}"
    if session.project.is_worktree:
        about += " · in a worktree, until /merge"
    if not is_new:
        about += f" · session {session.id}"
    title = Text.assemble(("refold", f"bold {ACCENT}"), safe(about, "dim"))
    hints = Text("Esc Esc rewinds · Ctrl-O shows every detail · /help for the rest", "dim")
    lines = [title, hints] if is_new else [title]
    entry = Entry(lambda width: [row for line in lines for row in wrapped(line, width)])
    app.transcript.scrollback.add(entry)
    app.transcript.notes((warning, "yellow") for warning in session.project.new_warnings())


def apply_limits(app: TerminalApp) -> None:
    options = app.launch.options
    app.session.limit(max_steps=options["max_steps"], max_cost=options["max_cost"])
    if check := options.pop("until", None):  # It applies to the first session only.
        app.session.until(check)
