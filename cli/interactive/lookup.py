"""What is known of the project: /search, /graph, /save and /memory."""

from typing import TYPE_CHECKING

from refold.cli.commands.search import in_session

if TYPE_CHECKING:
    from refold.cli.interactive.desk import Desk


async def search(desk: "Desk", argument: str) -> None:
    await _show(desk, "search", argument)


async def graph(desk: "Desk", argument: str) -> None:
    await _show(desk, "graph", argument)


async def save(desk: "Desk", argument: str) -> None:
    _remember(desk, "save", argument)


async def memory(desk: "Desk", argument: str) -> None:
    _remember(desk, "memory", argument)


async def _show(desk: "Desk", command: str, argument: str) -> None:
    with desk.waiting("Searching"):
        desk.transcript.notes((await in_session(desk.session, command, argument)).lines())


def _remember(desk: "Desk", command: str, argument: str) -> None:
    from refold.cli.wording.memory_words import slash

    desk.transcript.quote(slash(command, argument, desk.session.memories))
