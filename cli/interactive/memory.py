"""/save and /memory."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refold.cli.interactive.desk import Desk


async def save(desk: "Desk", argument: str) -> None:
    _answer(desk, "save", argument)


async def memory(desk: "Desk", argument: str) -> None:
    _answer(desk, "memory", argument)


def _answer(desk: "Desk", name: str, argument: str) -> None:
    from refold.cli.wording.memory_words import slash

    desk.transcript.quote(slash(name, argument, desk.session.memories))
