"""The text being typed: its pastes, its history and its completions."""

import os
import re
from collections.abc import Callable, Sequence

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory

from refold.cli.terminal.screen import Completion

_LONG_LINES, _LONG_CHARS = 10, 2000
_PLACEHOLDER = re.compile(r"\[Pasted #\d+: [\d,]+ \w+\]")
_IMAGE = re.compile(r"""['"]?(/[^\0\n]{1,1000}\.(?:png|jpe?g|gif|webp))['"]? ?""", re.IGNORECASE)


class Draft:
    def __init__(self, complete: Callable[[str], list[Completion]]) -> None:
        self.buffer = Buffer(history=InMemoryHistory(), on_text_changed=self._changed)
        self.completions: list[Completion] = []
        self.selected = 0
        self._complete = complete
        self._pastes: dict[str, str] = {}

    @property
    def text(self) -> str:
        """The draft, with each paste placeholder expanded."""
        return _PLACEHOLDER.sub(lambda m: self._pastes.get(m[0], m[0]), self.buffer.text)

    def take(self) -> str:
        """Clear the draft, add it to the history and return it."""
        text = self.text
        self.buffer.reset(append_to_history=True)
        self.completions = []
        return text

    def set(self, text: str) -> None:
        self.buffer.document = Document(text)
        self.completions = []

    def offer(self, text: str) -> None:
        self.set("\n".join(filter(None, (self._collapsed(text), self.buffer.text))))

    def paste(self, text: str) -> None:
        if (image := _IMAGE.fullmatch(text)) and os.path.isfile(image[1].replace("\\", "")):
            text = f" @{text.strip()} "  # A file that was dropped on the terminal.
        self.buffer.insert_text(self._collapsed(re.sub(r"\r\n?", "\n", text)))
        self.completions = []

    def backspace(self) -> None:
        """Delete one character, or a whole paste placeholder."""
        before = self.buffer.document.text_before_cursor
        whole = next((name for name in self._pastes if before.endswith(name)), " ")
        self.buffer.delete_before_cursor(len(whole))

    def remember(self, prompts: Sequence[str]) -> None:
        typed = self.buffer.history.get_strings()
        self.buffer.history = InMemoryHistory([*map(self._collapsed, prompts), *typed])
        self.buffer.reset(self.buffer.document)

    def move(self, step: int) -> None:
        """Move through the completions if there are any, or else the lines and the history."""
        if self.completions:
            self.selected = (self.selected + step) % len(self.completions)
            return
        if step < 0:
            self.buffer.auto_up()
        else:
            self.buffer.auto_down()
        self.completions = []

    def accept_completion(self) -> Completion:
        chosen = self.completions[self.selected]
        self.buffer.delete_before_cursor(chosen.replaces)
        self.buffer.insert_text(chosen.text)
        return chosen

    def suggest(self) -> None:
        """Update the completions. One that the user has moved to stays selected."""
        chosen = self.completions[self.selected] if self.selected and self.completions else None
        self.completions = self._complete(self.buffer.document.text_before_cursor)
        self.selected = self.completions.index(chosen) if chosen in self.completions else 0

    def _changed(self, _: Buffer) -> None:
        self.selected = 0
        self.suggest()

    def _collapsed(self, text: str) -> str:
        lines = text.rstrip("\n").count("\n") + 1
        if lines <= _LONG_LINES and len(text) <= _LONG_CHARS:
            return text
        size = f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters"
        placeholder = f"[Pasted #{len(self._pastes) + 1}: {size}]"
        self._pastes[placeholder] = text
        return placeholder
