"""Holds the state of a menu or question that is on the screen, and draws lists."""

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache

from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.utils import get_cwidth

from refold.cli.terminal.screen import Menu, Option

ACCENT, FAINT = "ansicyan", "dim"
_SEARCH_PAUSE_S = 0.15


class Dialog:
    """The state of an open menu. A menu with no options asks for text."""

    def __init__(self, menu: Menu, *, secret: bool = False) -> None:
        self.menu, self.is_secret = menu, secret
        self.answer: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self.matches = list(range(len(menu.options)))
        self.selected = menu.selected
        self.has_keys = not menu.unrequested
        self.typed = ""  # The key that selected an option. If text follows, it joins the draft.
        self.is_body_printed = False
        self._body = lru_cache(maxsize=1)(menu.body)
        self._preview = menu.preview and lru_cache(0 if menu.is_live else 64)(menu.preview)
        self._searching: asyncio.Task[None] | None = None

    @property
    def has_field(self) -> bool:
        return self.menu.searchable or not self.menu.options

    def body(self, width: int) -> list[str]:
        return [] if self.is_body_printed else self._body(width)

    def preview(self, width: int) -> list[str]:
        if self._preview is None or not self.matches:
            return []
        return self._preview(self.matches[self.selected], width)

    def search(self, query: str, on_more: Callable[[], None]) -> None:
        """Keep the options that have every word of the query, and start the menu's own search."""
        words = query.casefold().split()
        texts = (" ".join(option).casefold() for option in self.menu.options)
        self.matches = [at for at, text in enumerate(texts) if all(w in text for w in words)]
        self.selected = 0
        if self._searching:
            self._searching.cancel()

        async def find_more() -> None:
            await asyncio.sleep(_SEARCH_PAUSE_S)
            found = await self.menu.search(query) if self.menu.search else ()
            self.matches = list(dict.fromkeys((*self.matches, *found)))
            self._forget_previews()
            on_more()

        if self.menu.search:
            self._searching = asyncio.create_task(find_more())

    def _forget_previews(self) -> None:
        if self._preview:
            self._preview.cache_clear()

    def move(self, step: int) -> None:
        self.selected = (self.selected + step) % max(len(self.matches), 1)

    def accept(self) -> None:
        if self.matches or not self.menu.options:
            self.close(self.matches[self.selected] if self.matches else 0)

    def close(self, answer: int | None = None) -> None:
        if self._searching:
            self._searching.cancel()
        if not self.answer.done():
            self.answer.set_result(answer)

    def rows(self, width: int, height: int) -> StyleAndTextTuples:
        options = [self.menu.options[at] for at in self.matches]
        if not options:
            return [(FAINT, "  Nothing matches.")]
        if not self.menu.searchable:
            keyed = zip(self.menu.keys, options, strict=True)
            options = [Option(f"{key}. {option.label}", option.detail) for key, option in keyed]
        return listed(options, self.selected, width, height, is_active=self.has_keys)

    @property
    def hint(self) -> str:
        if not self.has_keys:
            return "Tab to answer · Esc to stop"
        back = "Esc to stop" if self.menu.unrequested else "Esc to cancel"
        if not self.menu.options:
            return f"Enter to confirm · {back}"
        place = f" · {self.selected + 1} of {len(self.matches)}" if len(self.matches) > 8 else ""
        how = "↑↓ or a letter" if self.menu.options[0].key else "↑↓"
        return f"{how} to choose · Enter to confirm · {back}{place}"


def listed(
    options: Sequence[Option], selected: int, width: int, height: int, *, is_active: bool = True
) -> StyleAndTextTuples:
    """Draw at most `height` options, centred on the selected one."""
    first = max(0, min(selected - height // 2, len(options) - height))
    shown = options[first : first + height]
    details = max(get_cwidth(option.detail) for option in shown)
    room = max(width - 5 - details, width // 2) if details else width - 3
    column = min(max(get_cwidth(option.label) for option in shown), room)
    parts: StyleAndTextTuples = []
    for index, option in enumerate(shown, first):
        is_chosen = is_active and index == selected
        style = f"bold {ACCENT}" if is_chosen else "" if is_active else FAINT
        label = fitted(option.label, column)
        gap = " " * (column + 2 - get_cwidth(label))
        parts += [(style, f"{'›' if is_chosen else ' '} {label}"), ("", gap)]
        parts += [(FAINT, fitted(option.detail, width - column - 5)), ("", "\n")]
    return parts[:-1]


def rows_needed(text: str, width: int, most: int) -> int:
    """Count the rows for text and the cursor. prompt_toolkit miscounts wrapped wide characters."""
    rows = 0
    for line in text.split("\n", most):
        rows, used = rows + 1, 0
        for cells in map(get_cwidth, line[: width * most].expandtabs(4) + " "):
            if (used := used + cells) > width:
                rows, used = rows + 1, cells
    return min(rows, most)


def fitted(text: str, width: int) -> str:
    if get_cwidth(text) <= width:
        return text
    text = text[: max(width, 0)]
    while text and get_cwidth(text) >= width:
        text = text[:-1]
    return f"{text}…" if text else ""
