"""The transcript viewer: the whole conversation on the full screen, with search and folding."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from prompt_toolkit.application import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI, AnyFormattedText
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import (
    BufferControl,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.processors import BeforeInput

from refold.cli.output import plain
from refold.cli.terminal import clipboard
from refold.cli.terminal.device import Output, colour_depth
from refold.cli.terminal.dialog import fitted
from refold.cli.terminal.pager import Pager
from refold.cli.terminal.screen import Screen
from refold.cli.terminal.styled_text import painted
from refold.cli.terminal.transcript import Transcript
from refold.events.errors import RefoldError

_HINTS = (
    *("q close", "/ search", "Tab select", "Enter open", "a open all"),
    *("[ ] prompts", "y copy", "n N next match", "g G ends"),
)
_REFRESH_S = 0.25


class Viewer:
    """Handles the keys and the status line. `Pager` decides which rows are on the screen."""

    def __init__(self, screen: Screen, transcript: Transcript) -> None:
        self._screen, self._transcript = screen, transcript
        self._pager = Pager(transcript.entries)
        self._query = Buffer(multiline=False)
        self._is_typing = False
        self._message = ""
        self._task: asyncio.Task[None] | None = None
        self._page = Window(FormattedTextControl(self._rows, focusable=True, show_cursor=False))
        typing = Condition(lambda: self._is_typing)
        field = Window(BufferControl(self._query, [BeforeInput(" Search: ")]), height=1)
        status = Window(FormattedTextControl(self._status), height=1, style="reverse")
        rows = [ConditionalContainer(field, typing), ConditionalContainer(status, ~typing)]
        self._app: Application[None] = Application(
            Layout(HSplit([self._page, *rows]), self._page),
            key_bindings=self._bindings(typing),
            output=Output(),
            full_screen=True,
            color_depth=colour_depth(),
            include_default_pygments_style=False,
            terminal_size_polling_interval=None,
        )
        self._app.ttimeoutlen = self._app.timeoutlen = 0.05

    async def run(self) -> None:
        async with self._screen.suspended():
            await self._app.run_async(
                lambda: self._start(self._follow()),
                handle_sigint=False,
                set_exception_handler=False,
            )

    async def _follow(self) -> None:
        """Redraw when the conversation, which goes on in the background, has changed."""
        seen = None
        while True:
            last = self._transcript.entries[-1:]
            now = [(entry, entry.source) for entry in last], self._screen.is_asking
            if seen != (seen := now):
                self._app.invalidate()
            await asyncio.sleep(_REFRESH_S)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._app.create_background_task(work)

    def _rows(self) -> AnyFormattedText:
        size = self._app.output.get_size()
        return ANSI("\n".join(painted(self._pager.page(size.columns, max(size.rows - 1, 1)))))

    def _status(self) -> AnyFormattedText:
        width = self._app.output.get_size().columns
        place = "turn {} of {}".format(*self._pager.turn)
        state = "A question is waiting" if self._screen.is_asking else place
        parts = [f" {self._message or state}"]
        for hint in _HINTS:
            if len(" · ".join([*parts, hint])) < width:
                parts.append(hint)
        return fitted(plain(" · ".join(parts)), width).ljust(width)

    def _bindings(self, typing: Condition) -> KeyBindings:
        pager, bindings = self._pager, KeyBindings()
        actions: dict[tuple[str, ...], Callable[[], object]] = {
            ("q", "escape", "c-o", "c-c"): lambda: self._app.is_done or self._app.exit(),
            ("up", "k", "c-p"): lambda: pager.scroll(-1),
            ("down", "j", "c-n"): lambda: pager.scroll(1),
            ("pageup", "b", "c-b"): lambda: pager.scroll(1 - pager.height),
            ("pagedown", " ", "c-f"): lambda: pager.scroll(pager.height - 1),
            ("u", "c-u"): lambda: pager.scroll(-pager.height // 2),
            ("d", "c-d"): lambda: pager.scroll(pager.height // 2),
            ("g", "home"): pager.go_to_start,
            ("G", "end"): pager.go_to_end,
            ("[",): lambda: pager.go_to_prompt(-1),
            ("]",): lambda: pager.go_to_prompt(1),
            ("tab", "right"): lambda: pager.select(1),
            ("s-tab", "left"): lambda: pager.select(-1),
            ("enter", "o"): pager.toggle,
            ("a",): pager.toggle_all,
            ("/", "?"): lambda: self._set_typing(True),
            ("n",): lambda: self._search(-1),
            ("N",): lambda: self._search(1),
            ("y",): lambda: self._start(self._copy()),
        }
        for keys, action in actions.items():
            for key in keys:
                bindings.add(key, filter=~typing)(self._handler(action))
        for key in ("escape", "c-c"):
            bindings.add(key, filter=typing)(self._handler(lambda: self._set_typing(False)))
        bindings.add("enter", filter=typing)(self._handler(self._accept_query))
        return bindings

    def _handler(self, action: Callable[[], object]) -> Callable[[KeyPressEvent], None]:
        def handle(event: KeyPressEvent) -> None:
            self._message = ""
            if self._task:
                self._task.cancel()  # Any key stops a search.
            action()

        return handle

    def _set_typing(self, is_typing: bool) -> None:
        self._is_typing = is_typing
        self._query.reset()
        self._app.layout.focus(self._query if is_typing else self._page)

    def _accept_query(self) -> None:
        self._pager.set_query(self._query.text)
        self._set_typing(False)
        self._search(-1)

    def _search(self, step: int) -> None:
        async def search() -> None:
            self._message = await self._pager.find(step)
            self._app.invalidate()

        self._message = "Searching"
        self._task = self._app.create_background_task(search())

    async def _copy(self) -> None:
        try:
            self._message = await clipboard.copy(self._screen, self._pager.selected_text)
        except RefoldError as error:
            self._message = str(error)
        self._app.invalidate()
