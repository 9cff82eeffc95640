"""The interface between the screen and the rest of the terminal.

This loads before the first key can be typed, so it must import very little.
"""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

IntentKind = Literal[
    "send", "follow_up", "take_back", "rewind", "recall", "unfold", "next_mode", "attach", "leave"
]


class LaunchOptions(NamedTuple):
    """What the command line asked for."""

    workspace: Path
    prompt: str
    resume: str | None  # An empty string lets the user pick a session.
    options: dict[str, Any]


class Intent(NamedTuple):
    kind: IntentKind
    text: str = ""


class Option(NamedTuple):
    label: str
    detail: str = ""


class Menu(NamedTuple):
    title: str
    options: Sequence[Option]
    selected: int = 0
    searchable: bool = False
    unrequested: bool = False  # The user did not open it, so it must not take the draft's keys.


class Completion(NamedTuple):
    option: Option
    replaces: int  # The number of characters before the cursor that `text` replaces.
    text: str
    sends: bool = False  # Enter sends it at once.


class View:
    """Supplies what a screen draws. This empty base class is used until a session is open.

    All text that reaches a screen is safe to print: its only escape sequences are our colours.
    """

    @property
    def is_working(self) -> bool:
        return False

    @property
    def has_queued(self) -> bool:
        return False

    def live(self) -> list[str]:
        """Return the rows that are still changing. They are drawn above the draft."""
        return []

    def footer(self) -> str:
        return ""

    def completions(self, typed: str) -> list[Completion]:
        return []

    def stop(self) -> None:
        pass


class Screen(Protocol):
    view: View
    echoes: bool  # True if typed text stays on the screen.
    intents: asyncio.Queue[Intent]

    @property
    def width(self) -> int: ...

    @property
    def unsent(self) -> str:
        """The draft, which would be lost on exit."""

    def shown(self) -> AbstractAsyncContextManager[None]:
        """Take over the terminal, and always restore it afterwards."""

    def suspended(self) -> AbstractAsyncContextManager[None]:
        """Hand the terminal to another program. Output is held until it ends."""

    def print(self, lines: Sequence[str]) -> None:
        """Print finished output, which is never redrawn."""

    def refresh(self) -> None: ...

    def ring(self) -> None:
        """Ring the terminal bell."""

    def offer(self, text: str) -> None:
        """Put text before the draft, for editing."""

    def insert(self, text: str) -> None:
        """Insert text at the cursor."""

    def suggest(self) -> None:
        """Ask for completions again."""

    def remember(self, prompts: Sequence[str]) -> None:
        """Add earlier prompts, oldest first, to the history of the arrow keys."""

    async def choose(self, menu: Menu) -> int | None:
        """Show a menu, and return the chosen index, or None if the user cancels."""

    async def ask(self, title: str, default: str = "") -> str | None: ...
