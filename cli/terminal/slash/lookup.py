"""What is known of the project: /search, /graph, /save and /memory."""

from typing import TYPE_CHECKING

from refold.cli.commands.search import in_session

if TYPE_CHECKING:
    from refold.cli.terminal.app import TerminalApp


async def search(app: "TerminalApp", argument: str) -> None:
    await _show(app, "search", argument)


async def graph(app: "TerminalApp", argument: str) -> None:
    await _show(app, "graph", argument)


async def save(app: "TerminalApp", argument: str) -> None:
    _remember(app, "save", argument)


async def memory(app: "TerminalApp", argument: str) -> None:
    _remember(app, "memory", argument)


async def _show(app: "TerminalApp", command: str, argument: str) -> None:
    with app.waiting("Searching"):
        app.transcript.notes((await in_session(app.session, command, argument)).lines())


def _remember(app: "TerminalApp", command: str, argument: str) -> None:
    from refold.cli.present.memory_text import slash

    app.transcript.quote(slash(command, argument, app.session.memories))
