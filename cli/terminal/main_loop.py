"""The terminal's main loop: reads what the user asks for, and passes it to the right handler."""

import asyncio
import importlib
import os
import re
import signal
import threading
from contextlib import suppress
from functools import partial

from refold.cli.arguments import home
from refold.cli.options import choices
from refold.cli.terminal.app import TerminalApp
from refold.cli.terminal.dashboard import Dashboard
from refold.cli.terminal.inputs import Inputs, earlier_prompts
from refold.cli.terminal.screen import Intent, LaunchOptions, Screen
from refold.cli.terminal.session_picker import pick
from refold.cli.terminal.slash import history, login, modes, sessions
from refold.cli.terminal.slash.registry import BY_NAME, command_named
from refold.events.errors import UsageError
from refold.runtime.concurrency import background_tasks
from refold.runtime.session.feature import command_in

_DRAFT_POLL_S = 0.5
_SLASH = re.compile(r"/([\w?:.-]*)(?:\s+(.*))?", re.DOTALL)  # A path like /usr/bin does not match.


async def run(screen: Screen, launch: LaunchOptions) -> int:
    """Serve the user until they exit, and return the exit code."""
    app = TerminalApp(screen, launch, Dashboard)
    inputs = Inputs(app)
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: app.report(context.get("exception")))
    threading.excepthook = lambda hook: loop.call_soon_threadsafe(app.report, hook.exc_value)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, app.on_signal, number)
    try:
        with app.lifetime:
            if await _open_first_session(app, inputs):
                async with background_tasks(partial(_connect_while_typing, app)):
                    await _serve(app, inputs)
    finally:
        inputs.close()
        try:
            await sessions.close(app, is_exiting=True)
        finally:
            if unsent := screen.unsent.strip():
                app.transcript.quote(f"Not sent:\n{unsent}")
    return app.exit_code


async def _open_first_session(app: TerminalApp, inputs: Inputs) -> bool:
    """Open the session that the command line asked for. Return False if the user cancels."""
    launch = app.launch
    resume = launch.resume
    choice, access = choices(launch.options)
    if resume == "" and (resume := await pick(app.screen, launch.workspace, None)) is None:
        return False
    if resume is None:
        if (usable := await login.ensure_key(app, choice)) is None:
            return False
        choice = usable
    inputs.remember(await asyncio.to_thread(earlier_prompts, home(), launch.workspace))
    trust = launch.options["trust"]
    await sessions.switch_to(
        app, resume, choice, access, trust=trust, worktree=launch.options["worktree"]
    )
    app.trusted_folder = app.session.project.root if trust else None
    sessions.apply_limits(app)
    threading.Thread(target=_preload_http_client, daemon=True).start()
    return True


def _preload_http_client() -> None:
    """Load the HTTP client while the user types, so that the first request does not wait."""
    for module in ("refold.runtime.providers.client", "anyio._core._sockets"):
        importlib.import_module(module)
    from refold.runtime.providers.network import certificates

    with suppress(UsageError):  # The first request reports this error.
        certificates(os.environ)


async def _connect_while_typing(app: TerminalApp) -> None:
    """Open the connection to the provider while a prompt is being typed."""
    draft = ""
    while True:
        await asyncio.sleep(_DRAFT_POLL_S)
        before, draft = draft, app.screen.unsent.strip()
        if app.is_open and draft not in ("", before) and not draft.startswith(("/", "!", "！")):
            await app.session.warm_up()


async def _serve(app: TerminalApp, inputs: Inputs) -> None:
    if app.launch.prompt:
        app.send(app.launch.prompt)
    while True:
        app.screen.refresh()
        intent = await app.screen.intents.get()
        # After an error the text returns to the draft, unless it is only a command's name.
        is_bare = intent.text.startswith("/") and intent.text[1:].strip() in BY_NAME
        with app.reporting_errors(unsent="" if is_bare else intent.text):
            if app.write_failed and intent.kind != "leave":
                await app.reopen()  # A log accepts no more events after a failed write.
            await _handle(app, inputs, intent)


async def _handle(app: TerminalApp, inputs: Inputs, intent: Intent) -> None:
    match intent.kind:
        case "send" | "follow_up":
            text = intent.text.strip("\n").rstrip()
            inputs.sent.append(text)
            await _submit(app, text, follow_up=intent.kind == "follow_up")
        case "take_back":
            app.unqueue()
        case "rewind":
            await history.rewind(app, "")
        case "recall":
            await inputs.search_history()
        case "attach":
            await inputs.attach_clipboard()
        case "background":
            if app.is_open:
                app.session.background()
        case "next_mode":
            modes.next_mode(app)
        case "leave":
            app.exit()


async def _submit(app: TerminalApp, text: str, *, follow_up: bool) -> None:
    """Treat the text as a slash command, a shell command or a prompt."""
    slash = _SLASH.fullmatch(text)
    if slash and slash[2] and command_in(text, app.session.features.plugins):
        app.send(text)
    elif slash and (slash[1].lower() in BY_NAME or not app.needs_own_turn(text)):
        await _run_slash_command(app, slash[1].lower(), slash[2] or "")
    elif text.startswith(("!", "！")):
        if not (command := text[1:].lstrip("!！").strip()):
            raise UsageError("put a command after the !, as in: !git status")
        private, show = text[1] in "!！", app.transcript.own_output
        app.start(lambda: app.session.run_own(command, show, private=private), unsent=text)
    else:
        app.send(text, follow_up=follow_up)


async def _run_slash_command(app: TerminalApp, name: str, argument: str) -> None:
    command = command_named(app, name)
    if not command.mid_turn:
        app.check_idle(f"/{command.name}")
    if argument and not command.usage:
        raise UsageError(f"/{command.name} takes no arguments")
    typed = app.session.project.keys.secrets.mask(f"/{command.name} {argument}")
    app.transcript.echo(typed)
    await command.run(app, argument)
