"""The interactive terminal: a reader of a session's events, and a caller of its API.

screen.py is the border. On one side are the keyboard and the display (inline_screen.py, or
line_screen.py on a dumb terminal), which know nothing of sessions. On the other are app.py, which
carries out what the user asks, and transcript.py, which turns events into text.

slash/ has the slash commands.
"""

import asyncio
import gc
import importlib
import os
import sys

from refold.cli.terminal.screen import LaunchOptions, Screen

__all__ = ["LaunchOptions", "run"]


def run(launch: LaunchOptions) -> int:
    """Returns the exit code."""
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
        # The prompt already takes keys. All that knows about sessions loads behind it.
        app = await asyncio.to_thread(importlib.import_module, "refold.cli.terminal.app")
        gc.freeze()
        gc.enable()
        code: int = await app.TerminalApp(screen, launch).work()
    return code
