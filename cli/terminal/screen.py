"""The interface between the screen and the rest of the terminal.

This loads before the first key can be typed, so it must import very little.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

IntentKind = Literal[
    "send",
    "follow_up",
    "take_back",
    "rewind",
    "recall",
    "next_mode",
    "attach",
    "background",
    "leave",
]

REDRAWN_ROWS = 500  # Enough to fill a screen again at a much smaller width.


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
    key: str = ""  # The letter that selects it. Without one, it is selected by its position.


class Menu(NamedTuple):
    title: str
    options: Sequence[Option]
    selected: int = 0
    searchable: bool = False
    unrequested: bool = False  # The user did not open it, so it must not take the draft's keys.
    # What the menu is about, for a given width. It is drawn above the title and disappears with the
    # menu. If it is too tall for that, it is printed, and `on_printed` is called.
    body: Callable[[int], list[str]] = lambda width: []
    on_printed: Callable[[], object] = lambda: None
    preview: Callable[[int, int], list[str]] | None = None  # For an option's index and a width.
    is_live: bool = False  # The preview changes while the menu is open.
    # Finds more options for a query than those whose own text matches it.
    search: Callable[[str], Awaitable[Sequence[int]]] | None = None

    @property
    def keys(self) -> list[str]:
        """The key that selects each option."""
        return [option.key or str(number) for number, option in enumerate(self.options, 1)]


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

    def footer(self) -> list[str]:
        return []

    def title(self) -> str:
        """Return the title of the terminal's window."""
        return ""

    def completions(self, typed: str) -> list[Completion]:
        return []

    def stop(self) -> None:
        pass

    async def open_transcript(self) -> None:
        """Show the transcript viewer until the user closes it."""


class Screen(Protocol):
    view: View
    echoes: bool  # True if typed text stays on the screen.
    intents: asyncio.Queue[Intent]
    on_resize: Callable[[], None]  # Called after the width has changed.

    @property
    def width(self) -> int: ...

    @property
    def is_asking(self) -> bool:
        """Whether a menu or a question is waiting for an answer."""

    @property
    def unsent(self) -> str:
        """The draft, which would be lost on exit."""

    def shown(self) -> AbstractAsyncContextManager[None]:
        """Take over the terminal, and always restore it afterwards."""

    def suspended(self) -> AbstractAsyncContextManager[None]:
        """Hand the terminal to another program. Output is held until it ends."""

    def print(self, lines: Sequence[str]) -> None:
        """Print finished output, which scrolls up like any program's."""

    def replace(self, lines: Sequence[str]) -> None:
        """Draw the output on the screen again. `lines` are the end of it, at the new width."""

    def send(self, sequence: str) -> None:
        """Write an escape sequence that draws nothing."""

    def use_vi_keys(self, is_on: bool) -> None: ...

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

    async def ask(self, title: str, default: str = "", *, secret: bool = False) -> str | None:
        """Ask for a line of text. A `secret` is never shown."""
