"""/search and /graph."""

from typing import TYPE_CHECKING

from refold.cli.commands.search import in_session

if TYPE_CHECKING:
    from refold.cli.interactive.desk import Desk


async def search(desk: "Desk", argument: str) -> None:
    await _show(desk, "search", argument)


async def graph(desk: "Desk", argument: str) -> None:
    await _show(desk, "graph", argument)


async def _show(desk: "Desk", command: str, argument: str) -> None:
    with desk.waiting("Searching"):
        desk.transcript.notes((await in_session(desk.session, command, argument)).lines())
