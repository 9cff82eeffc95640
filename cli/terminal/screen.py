"""What the two sides of the terminal know of each other.

This loads before the first key can be typed, so it imports next to nothing.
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
    resume: str | None  # Empty: the user picks.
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
    unbidden: bool = False  # It appears by itself, so it must not take keys meant for the draft.


class Completion(NamedTuple):
    option: Option
    replaces: int  # This many characters before the caret,
    text: str  # with this.
    sends: bool = False  # Enter sends it at once.


class View:
    """What a screen asks while it draws. This one stands in until a session is open.

    All text that reaches a screen is safe to print: its only escape sequences are our colours.
    """

    @property
    def is_working(self) -> bool:
        return False

    @property
    def has_queued(self) -> bool:
        return False

    def live(self) -> list[str]:
        """What is still changing, shown between the finished output and the draft."""
        return []

    def footer(self) -> str:
        return ""

    def completions(self, typed: str) -> list[Completion]:
        return []

    def stop(self) -> None:
        pass


class Screen(Protocol):
    view: View
    echoes: bool  # What the user types stays on it.
    intents: asyncio.Queue[Intent]

    @property
    def width(self) -> int: ...

    @property
    def unsent(self) -> str:
        """The draft, which leaving would lose."""

    def shown(self) -> AbstractAsyncContextManager[None]:
        """Takes the terminal, and gives it back as it was, whatever happens."""

    def suspended(self) -> AbstractAsyncContextManager[None]:
        """Another program has the terminal. What is printed meanwhile waits."""

    def print(self, lines: Sequence[str]) -> None:
        """Finished output: written once, and never touched again."""

    def refresh(self) -> None: ...

    def ring(self) -> None:
        """Call a user who may be looking elsewhere."""

    def offer(self, text: str) -> None:
        """Put text before the draft, for editing."""

    def insert(self, text: str) -> None:
        """Put text at the caret."""

    def suggest(self) -> None:
        """Ask for completions again."""

    def remember(self, prompts: Sequence[str]) -> None:
        """Earlier prompts for the arrow keys, the oldest first."""

    async def choose(self, menu: Menu) -> int | None:
        """The index of an option, or None if the user backs out."""

    async def ask(self, title: str, default: str = "") -> str | None: ...
