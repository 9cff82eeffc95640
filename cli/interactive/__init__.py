"""The interactive terminal: a reader of a session's events, and a caller of its API.

screen.py is the border. On one side are the keyboard and the display (inline.py, or lines.py on a
dumb terminal), which know nothing of sessions. On the other are desk.py, which carries out what
the user asks, and transcript.py, which turns events into text.

commands.py lists the slash commands. They are carried out by accounts.py, lookup.py, mcp.py,
modes.py, sessions.py, team.py, travel.py and window.py.
"""

import asyncio
import gc
import importlib
import os
import sys

from refold.cli.interactive.screen import Launch, Screen

__all__ = ["Launch", "run"]


def run(launch: Launch) -> int:
    """Returns the exit code."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return asyncio.run(_run(launch))


async def _run(launch: Launch) -> int:
    screen: Screen
    if os.environ.get("TERM", "dumb") in ("dumb", "unknown"):
        from refold.cli.interactive.lines import LineScreen

        screen = LineScreen()
    else:
        from refold.cli.interactive.inline import InlineScreen

        screen = InlineScreen()
    async with screen.shown():
        # The prompt already takes keys. All that knows about sessions loads behind it.
        desk = await asyncio.to_thread(importlib.import_module, "refold.cli.interactive.desk")
        gc.freeze()
        gc.enable()
        code: int = await desk.Desk(screen, launch).work()
    return code
