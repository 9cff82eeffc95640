"""The screen of an ordinary terminal.

Finished output goes into the terminal's own scrollback. Only the few rows below it are redrawn.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress

from prompt_toolkit.application import Application, in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.enums import EditingMode

from refold.cli.terminal.device import Output, colour_depth, open_input, terminal_size
from refold.cli.terminal.dialog import Dialog
from refold.cli.terminal.draft import Draft
from refold.cli.terminal.inline_layout import InlineLayout
from refold.cli.terminal.keys import Keyboard
from refold.cli.terminal.screen import REDRAWN_ROWS, Intent, Menu, View
from refold.events.errors import RefoldError

_QUIET_S = 0.6  # An unrequested question takes keys only after typing pauses this long.
_SPIN_S = 0.12
_VI_PAUSE_S = 10
_RESIZE_PAUSE_S = 0.06  # While the window is being dragged, nothing is redrawn.
_MOST_FAILED_FRAMES = 2


class InlineScreen:
    echoes = False

    def __init__(self) -> None:
        self.view = View()
        self.intents: asyncio.Queue[Intent] = asyncio.Queue()
        self.draft = Draft(lambda typed: self.view.completions(typed))
        self.dialog: Dialog | None = None
        self._field = Buffer(on_text_changed=self._search)
        self._layout = InlineLayout(self, self._field)
        self._one_dialog = asyncio.Lock()
        self._unprinted: list[str] = []
        self._last_key = 0.0
        self._drawn = asyncio.Event()
        self._unfinished_frames = 0
        self._is_broken = False
        self._handed_to: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.on_resize: Callable[[], None] = lambda: None
        self._resizing: asyncio.TimerHandle | None = None
        self._last_width = self.width
        # The rows right above the draft that refold printed itself, and so may erase.
        self._own_rows: deque[str] = deque(maxlen=REDRAWN_ROWS)
        self._rows_to_erase = 0
        self._divider: list[str] = []
        self._output = Output()
        self._app: Application[None] = Application(
            self._layout.root,
            key_bindings=Keyboard(self).bindings,
            output=self._output,
            input=open_input(),
            color_depth=colour_depth(),
            include_default_pygments_style=False,
            erase_when_done=True,
            terminal_size_polling_interval=None,
            before_render=self._before_frame,
            after_render=self._after_frame,
        )
        self._app.ttimeoutlen = self._app.timeoutlen = 0.05  # Esc must not feel slow.
        self._app.key_processor.after_key_press += self._key_pressed

    @property
    def width(self) -> int:
        return terminal_size().columns

    @property
    def is_asking(self) -> bool:
        return self.dialog is not None

    @property
    def unsent(self) -> str:
        return self.draft.text

    @asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        running = asyncio.create_task(self._take_keys())
        try:
            await self._drawn.wait()
            self._output.ask_for_background()  # Not earlier, or the answer would be echoed.
            yield
        finally:
            self._stop()
            await running
            self._print_finished()
            self._output.show_title("")
            self._output.flush()
        if self._is_broken:
            raise RefoldError("the screen could not be drawn. TERM=dumb gives a plainer one")

    @asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        async with in_terminal():
            self._print_finished()
            self._output.flush()
            try:
                yield
            finally:
                if (
                    asyncio.current_task() is not self._handed_to
                ):  # Those use a screen of their own.
                    self._own_rows.clear()
                self._last_key = time.monotonic()  # A question must not get its last keys.

    def print(self, lines: Sequence[str]) -> None:
        self._unprinted += lines
        self.refresh()

    def replace(self, lines: Sequence[str]) -> None:
        from refold.cli.terminal.redraw import replacement

        own = list(self._own_rows)
        count = min(len(own), max(self._layout.room_above(), 0))
        erased = own[len(own) - count :] + self._unprinted
        divider, rows = replacement(erased, lines, self.width, has_rows_above=count < len(own))
        self._divider, self._unprinted = divider or self._divider, rows
        self._rows_to_erase += count
        self._own_rows.clear()
        if self.dialog:
            self.dialog.is_body_printed = False
        self.refresh()

    def send(self, sequence: str) -> None:
        self._output.write_raw(sequence)
        self._output.flush()

    def use_vi_keys(self, is_on: bool) -> None:
        self._app.editing_mode = EditingMode.VI if is_on else EditingMode.EMACS
        # A command such as `dw` takes two keys, and the user may pause between them.
        self._app.timeoutlen = _VI_PAUSE_S if is_on else self._app.ttimeoutlen

    def refresh(self) -> None:
        self._app.invalidate()

    def ring(self) -> None:
        self.send("\a")

    def offer(self, text: str) -> None:
        self.draft.offer(text)

    def insert(self, text: str) -> None:
        self.draft.paste(text)

    def suggest(self) -> None:
        self.draft.suggest()
        self.refresh()

    def remember(self, prompts: Sequence[str]) -> None:
        self.draft.remember(prompts)
        self.refresh()

    async def choose(self, menu: Menu) -> int | None:
        return await self._show_dialog(Dialog(menu), "")

    async def ask(self, title: str, default: str = "", *, secret: bool = False) -> str | None:
        answer = await self._show_dialog(Dialog(Menu(title, ()), secret=secret), default)
        return None if answer is None else self._field.text

    def flash(self, hint: str, for_s: float) -> None:
        self._layout.flash = hint
        self._layout.flash_until = time.monotonic() + for_s

    def turn_to_draft(self) -> bool:
        """Send keys to the draft. Return False if a menu that the user opened keeps them."""
        if self.dialog and self.dialog.menu.unrequested:
            self.dialog.has_keys = False
        return not self._layout.is_modal()

    def return_to_shell(self) -> None:
        """Stop the process, as Ctrl-Z does. What the shell then prints must never be erased."""
        self._own_rows.clear()
        self._app.suspend_to_background()

    def edit_outside(self) -> None:
        from refold.cli.terminal.external_programs import edited

        async def edit() -> None:
            async with self.suspended():
                text, problem = await edited(self.draft.text)
            self.draft.set(text)
            self.flash(problem, 5)

        self._hand_over(edit)

    def open_transcript(self) -> None:
        self._hand_over(self.view.open_transcript)

    def _hand_over(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Start work that takes the whole terminal, unless some has been started already."""
        if not self._handed_to or self._handed_to.done():
            self._handed_to = self._app.create_background_task(work())

    async def _take_keys(self) -> None:
        try:
            with suppress(EOFError):
                await self._app.run_async(handle_sigint=False, set_exception_handler=False)
        finally:
            self._drawn.set()
            if self.dialog and self._layout.is_modal():  # Nobody is left to answer it.
                self.dialog.close()
            self.intents.put_nowait(Intent("leave"))

    def _stop(self) -> None:
        if self._handed_to:
            self._handed_to.cancel()  # prompt_toolkit would wait for it.
        if self._app.is_running and not self._app.is_done:
            self._app.exit()

    async def _show_dialog(self, dialog: Dialog, text: str) -> int | None:
        async with self._one_dialog:
            self._field.reset(Document(text))
            self.dialog = dialog
            self._last_key = time.monotonic()
            self._focus()
            self.refresh()
            try:
                return await self.dialog.answer
            finally:
                self.dialog = None
                self._focus()
                self.refresh()

    def _search(self, field: Buffer) -> None:
        if self.dialog:
            self.dialog.search(field.text, self.refresh)

    def _key_pressed(self, _: object) -> None:
        self._last_key = time.monotonic()

    def _focus(self) -> None:
        self._app.vi_state.reset()
        self._layout.focus()

    def _before_frame(self, _: object) -> None:
        # Reporting that a frame failed asks for another frame, which could go on for ever.
        if self._unfinished_frames >= _MOST_FAILED_FRAMES:
            self._is_broken = True
            self._stop()
        self._unfinished_frames += 1
        dialog = self.dialog
        if dialog and not self.draft.buffer.text and time.monotonic() - self._last_key > _QUIET_S:
            dialog.has_keys = True
        if self._is_broken:
            self._layout.live = []
        else:
            self._layout.live = self._body_of(dialog) if dialog else self.view.live()
        self._output.begin_frame()
        if self._unprinted or self._rows_to_erase:
            self._app.renderer.erase()
            self._print_finished()
        if not self._is_broken and (title := self.view.title()):
            self._output.show_title(f"{'? ' * self._layout.shows_both()}{title}")
        if self._last_width != self.width:
            self._last_width = self.width
            if self._resizing:
                self._resizing.cancel()
            self._resizing = asyncio.get_running_loop().call_later(_RESIZE_PAUSE_S, self.on_resize)

    def _body_of(self, dialog: Dialog) -> list[str]:
        """Return the rows above a dialog. If they do not all fit, print them, so none is hidden."""
        body = dialog.body(self.width)
        if body and len(body) > self._layout.room_above():
            self._unprinted += body
            dialog.is_body_printed = True
            dialog.menu.on_printed()
            return []
        return body

    def _after_frame(self, _: object) -> None:
        self._output.end_frame()
        self._unfinished_frames = 0
        self._drawn.set()
        if self._timer:
            self._timer.cancel()
        # Set a timer only while something is animated, so that an idle screen uses no CPU.
        dialog = self.dialog
        moving = dialog.menu.is_live if dialog else self.view.is_working
        arming = dialog and not dialog.has_keys and not self.draft.buffer.text
        if moving or arming or time.monotonic() < self._layout.flash_until + _SPIN_S:
            self._timer = asyncio.get_running_loop().call_later(_SPIN_S, self.refresh)

    def _print_finished(self) -> None:
        if self._rows_to_erase:
            self._output.cursor_up(self._rows_to_erase)
            self._output.erase_down()
        self._own_rows += self._unprinted
        self._output.write_raw("".join(f"{line}\r\n" for line in self._divider + self._unprinted))
        self._rows_to_erase, self._divider, self._unprinted = 0, [], []
