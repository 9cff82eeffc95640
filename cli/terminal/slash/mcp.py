"""/mcp: shows and restarts this session's MCP servers."""

import shlex
from collections.abc import Iterator

from refold.cli.present.mcp_text import lines
from refold.cli.terminal.app import TerminalApp
from refold.events.errors import UsageError

_USAGE = "write /mcp, /mcp logs|restart|login|logout NAME or /mcp prompt NAME PROMPT [KEY=VALUE]..."
_LOG_LINES = 100


async def mcp(app: TerminalApp, argument: str) -> None:
    servers, transcript = app.session.mcp, app.transcript
    try:
        words = shlex.split(argument)
    except ValueError:
        raise UsageError(f"a quote is not closed. Then {_USAGE}") from None
    match words:
        case []:
            if any(server.state == "not started" for server in servers):
                app.check_idle()
                with app.waiting("Starting MCP servers"):
                    await servers.start()
            transcript.notes(lines([server.status for server in servers], servers.problems))
        case ["logs", name]:
            logged = servers[name].log.text.strip().splitlines()[-_LOG_LINES:]
            transcript.quote("\n".join(logged) or "It has written nothing.")
        case ["restart", name]:
            app.check_idle()
            with app.waiting("Starting the MCP server"):
                await servers[name].restart()
            transcript.notes(lines([servers[name].status], []))
        case ["login" | "logout" as verb, name]:
            app.check_idle()
            trust = ["--trust"] if app.session.project.trust.complete else []
            await app.run_subcommand("mcp", verb, *trust, "--", name)
            with app.waiting("Starting the MCP server"):
                await servers[name].restart()
        case ["prompt", name, prompt, *given]:
            app.check_idle()
            text = ""
            with app.waiting("Asking the MCP server"):
                text = await servers[name].prompt(prompt, given)
            if text:  # Let the user read it first, because it could name files to attach.
                app.screen.offer(text)
        case _:
            raise UsageError(_USAGE)


def arguments(app: TerminalApp) -> Iterator[str]:
    for server in app.session.mcp:
        name = shlex.quote(server.entry.name)
        yield from (f"logs {name}", f"restart {name}")
        if server.entry.server and server.entry.server.url:
            yield from (f"login {name}", f"logout {name}")
        yield from (f"prompt {name} {shlex.quote(each.name)}" for each in server.status.prompts)
