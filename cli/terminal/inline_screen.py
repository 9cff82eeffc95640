"""The screen of an ordinary terminal.

Finished output goes into the terminal's own scrollback. Only the few rows below it are redrawn.
"""

import asyncio
import textwrap
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress

from prompt_toolkit.application import Application, in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.document import Document
from prompt_toolkit.enums import EditingMode
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import ANSI, AnyFormattedText, StyleAndTextTuples
from prompt_toolkit.key_binding.vi_state import InputMode
from prompt_toolkit.layout import (
    BufferControl,
    ConditionalContainer,
    Dimension,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.processors import (
    AfterInput,
    ConditionalProcessor,
    PasswordProcessor,
    TabsProcessor,
)
from prompt_toolkit.layout.screen import Char

from refold.cli.terminal.device import Output, colour_depth, open_input, terminal_size
from refold.cli.terminal.dialog import ACCENT, FAINT, Dialog, fitted, listed, rows_needed
from refold.cli.terminal.draft import Draft
from refold.cli.terminal.keys import Keyboard
from refold.cli.terminal.screen import Intent, Menu, View
from refold.events.errors import RefoldError

_QUIET_S = 0.6  # An unrequested question takes keys only after typing pauses this long.
_SPIN_S = 0.12
_VI_PAUSE_S = 10
_RESIZE_PAUSE_S = 0.06  # While the window is being dragged, nothing is redrawn.
_LIST_ROWS, _PREVIEW_ROWS = 8, 7
_MOST_FAILED_FRAMES = 2

# prompt_toolkit escapes control characters in a draft, but not bidirectional marks.
Char.display_mappings |= dict.fromkeys(
    map(chr, (*range(0x202A, 0x202F), *range(0x2066, 0x206A))), "�"
)


class InlineScreen:
    echoes = False

    def __init__(self) -> None:
        self.view = View()
        self.intents: asyncio.Queue[Intent] = asyncio.Queue()
        self.draft = Draft(lambda typed: self.view.completions(typed))
        self.dialog: Dialog | None = None
        self._field = Buffer(on_text_changed=self._search)
        self._one_dialog = asyncio.Lock()
        self._unprinted: list[str] = []
        self._live: list[str] = []
        self._flash = ""
        self._flash_until = 0.0
        self._last_key = 0.0
        self._drawn = asyncio.Event()
        self._unfinished_frames = 0
        self._is_broken = False
        self._handed_to: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.on_resize: Callable[[], None] = lambda: None
        self._resizing: asyncio.TimerHandle | None = None
        self._last_width = self.width
        self._printed_rows = 0
        self._erases_all = False
        self._output = Output()
        self._app: Application[None] = Application(
            self._layout(),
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
    def has_scrolled(self) -> bool:
        return self._printed_rows > self._room_above()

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
                self._last_key = time.monotonic()  # A question must not get its last keys.

    def print(self, lines: Sequence[str]) -> None:
        self._unprinted += lines
        self.refresh()

    def replace(self, lines: Sequence[str]) -> None:
        self._unprinted, self._erases_all = list(lines), True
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
        self._flash = hint
        self._flash_until = time.monotonic() + for_s

    def turn_to_draft(self) -> bool:
        """Send keys to the draft. Return False if a menu that the user opened keeps them."""
        if self.dialog and self.dialog.menu.unrequested:
            self.dialog.has_keys = False
        return not self._is_modal()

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
            if self.dialog and self._is_modal():  # Nobody is left to answer it.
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

    def _is_modal(self) -> bool:
        return self.dialog is not None and not self.dialog.menu.unrequested

    def _has_field(self) -> bool:
        return self.dialog is not None and self.dialog.has_field

    def _focus(self) -> None:
        self._app.vi_state.reset()
        modal = self._field if self._has_field() else self._options
        self._app.layout.focus(modal if self._is_modal() else self.draft.buffer)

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
            self._live = []
        else:
            self._live = self._body_of(dialog) if dialog else self.view.live()
        self._output.begin_frame()
        if self._unprinted or self._erases_all:
            self._app.renderer.erase()
            self._print_finished()
        if not self._is_broken and (title := self.view.title()):
            self._output.show_title(f"{'? ' * self._shows_both()}{title}")
        if self._last_width != self.width:
            self._last_width = self.width
            if self._resizing:
                self._resizing.cancel()
            self._resizing = asyncio.get_running_loop().call_later(_RESIZE_PAUSE_S, self.on_resize)

    def _body_of(self, dialog: Dialog) -> list[str]:
        """Return the rows above a dialog. If they do not all fit, print them, so none is hidden."""
        body = dialog.body(self.width)
        if body and len(body) > self._room_above():
            self._unprinted += body
            dialog.is_body_printed = True
            dialog.menu.on_printed()
            return []
        return body

    def _room_above(self) -> int:
        """Count the rows that the draft, the dialog and the footer leave free."""
        size = terminal_size()
        taken = rows_needed(self.draft.buffer.text, size.columns - 2, max(size.rows // 2, 1))
        taken += 2 + max(min(len(self.draft.completions), _LIST_ROWS), 2)
        if self.dialog:
            taken += self._title().count("\n") + 2 + min(len(self.dialog.matches), _LIST_ROWS + 2)
        return size.rows - taken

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
        if moving or arming or time.monotonic() < self._flash_until + _SPIN_S:
            self._timer = asyncio.get_running_loop().call_later(_SPIN_S, self.refresh)

    def _print_finished(self) -> None:
        if self._erases_all:
            self._output.erase_all()
            self._erases_all, self._printed_rows = False, 0
        self._printed_rows += len(self._unprinted)
        self._output.write_raw("".join(f"{line}\r\n" for line in self._unprinted))
        self._unprinted = []

    def _layout(self) -> Layout:
        def text(content: Callable[[], AnyFormattedText], *, wrap: bool = False) -> Window:
            control = FormattedTextControl(content, focusable=True, show_cursor=False)
            return Window(control, dont_extend_height=True, wrap_lines=wrap)

        def when(condition: Callable[[], object], window: Window) -> ConditionalContainer:
            return ConditionalContainer(window, Condition(lambda: bool(condition())))

        self._options = text(self._dialog_rows)
        draft = self._input(self.draft.buffer, self._placeholder)
        field = self._input(self._field, lambda: "Type to search" if self._is_searching() else "")
        rows = [
            when(lambda: self._live, text(self._live_rows)),
            Window(height=Dimension(0, 1, preferred=1)),
            when(lambda: self.dialog, text(lambda: [("bold", self._title())], wrap=True)),
            when(self._has_field, field),
            when(lambda: self.dialog and self.dialog.menu.options, self._options),
            when(lambda: self.dialog and self.dialog.menu.preview, text(self._preview_rows)),
            when(self._shows_both, Window(height=Dimension(0, 1, preferred=1))),
            when(lambda: not self._is_modal(), draft),
            Window(height=Dimension(0, 1, preferred=1)),
            text(self._bottom),
            Window(height=Dimension(preferred=0)),
        ]
        return Layout(HSplit(rows), focused_element=draft)

    def _input(self, buffer: Buffer, placeholder: Callable[[], str]) -> Window:
        def prefix(line: int, wrap: int) -> StyleAndTextTuples:
            dialog = self.dialog
            listens = buffer is self._field or not (dialog and dialog.has_keys)
            is_vi_command = self._app.vi_state.input_mode == InputMode.NAVIGATION
            mark = "/" if self._is_searching() else "■" if is_vi_command else "›"
            return [(f"bold {ACCENT}" if listens else FAINT, "  " if line or wrap else f"{mark} ")]

        def height() -> Dimension:
            size = terminal_size()
            rows = rows_needed(buffer.text, size.columns - 2, max(size.rows // 2, 1))
            return Dimension(1, rows, preferred=rows)

        hint = AfterInput(lambda: [(FAINT, fitted(placeholder(), self.width - 4))])
        when_empty = ConditionalProcessor(hint, Condition(lambda: not buffer.text))
        is_secret = Condition(lambda: bool(self.dialog and self.dialog.is_secret))
        hidden = ConditionalProcessor(PasswordProcessor("•"), is_secret)
        control = BufferControl(buffer, [hidden, TabsProcessor(char1=" ", char2=" "), when_empty])
        return Window(control, height=height, wrap_lines=True, get_line_prefix=prefix)

    def _is_searching(self) -> bool:
        return self.dialog is not None and self.dialog.menu.searchable

    def _shows_both(self) -> bool:
        return self.dialog is not None and self.dialog.menu.unrequested

    def _placeholder(self) -> str:
        if self.view.is_working:
            return "Type to steer. Alt-Enter waits for the turn's end"
        return "Ask anything. / for commands, @ for files, ! for the shell"

    def _live_rows(self) -> AnyFormattedText:
        return ANSI("\n".join(self._live[-max(self._room_above(), 1) :]))

    def _title(self) -> str:
        return textwrap.fill(self.dialog.menu.title if self.dialog else "", max(self.width - 1, 1))

    def _dialog_rows(self) -> AnyFormattedText:
        size, dialog = terminal_size(), self.dialog
        if not dialog:
            return ""
        room = size.rows - 7 - (self._preview_height() if dialog.menu.preview else 0)
        return dialog.rows(size.columns, max(min(_LIST_ROWS + 2, room), 1))

    def _preview_height(self) -> int:
        return max(min(_PREVIEW_ROWS + 1, terminal_size().rows // 3), 2)

    def _preview_rows(self) -> AnyFormattedText:
        rows, most = self.dialog.preview(self.width) if self.dialog else [], self._preview_height()
        shown = rows[1 - most :] if self.dialog and self.dialog.menu.is_live else rows[: most - 1]
        return ANSI("\n".join(["", *shown]))

    def _bottom(self) -> AnyFormattedText:
        draft, size = self.draft, terminal_size()
        if draft.completions and not self._is_modal():
            options = [completion.option for completion in draft.completions]
            height = max(min(_LIST_ROWS, size.rows - 4), 1)
            return listed(options, draft.selected, size.columns, height)
        if self.dialog:
            return [(FAINT, fitted(f"  {self.dialog.hint}", size.columns - 1))]
        if self._flash and time.monotonic() < self._flash_until:
            return [("ansiyellow", f"  {self._flash}")]
        return ANSI("\n".join(self.view.footer()[-1 if size.rows < 12 else 0 :]))
