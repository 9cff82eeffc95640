"""The interactive terminal.

screen.py defines the interface between its two halves. One half handles the keyboard and the
display, and knows nothing about sessions: inline_screen.py, or line_screen.py on a dumb terminal.
In the other half, main_loop.py dispatches the user's input, slash/ has the slash commands, app.py
holds the open session, and transcript.py draws the conversation.
"""

import asyncio
import gc
import importlib
import os
import sys

from refold.cli.terminal.screen import LaunchOptions, Screen

__all__ = ["LaunchOptions", "run"]


def run(launch: LaunchOptions) -> int:
    """Run the terminal, and return the exit code."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return asyncio.run(_run(launch))


async def _run(launch: LaunchOptions) -> int:
    screen: Screen
    if os.environ.get("TERM", "dumb") in ("dumb", "unknown"):
        from refold.cli.terminal.line_screen import LineScreen

        screen = LineScreen()
    else:
        from refold.cli.terminal.inline_screen import InlineScreen

        screen = InlineScreen()
    async with screen.shown():
        # The user can already type while the rest of the program is imported.
        main = await asyncio.to_thread(importlib.import_module, "refold.cli.terminal.main_loop")
        gc.freeze()
        gc.enable()
        code: int = await main.run(screen, launch)
    return code
