"""The `/team` command."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refold.cli.terminal.app import TerminalApp


async def order(app: "TerminalApp", argument: str) -> None:
    app.say(f"/team {argument}")
