"""Arranges the rows below the scrollback: work in progress, a dialog, the draft and the footer."""

import textwrap
import time
from collections.abc import Callable

from prompt_toolkit.application import get_app
from prompt_toolkit.buffer import Buffer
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

from refold.cli.terminal.device import terminal_size
from refold.cli.terminal.dialog import ACCENT, FAINT, fitted, listed, rows_needed
from refold.cli.terminal.keys import KeyTarget

_LIST_ROWS, _PREVIEW_ROWS = 8, 7

# prompt_toolkit escapes control characters in a draft, but not bidirectional marks.
Char.display_mappings |= dict.fromkeys(
    map(chr, (*range(0x202A, 0x202F), *range(0x2066, 0x206A))), "�"
)


class InlineLayout:
    def __init__(self, screen: KeyTarget, field: Buffer) -> None:
        self._screen = screen
        self.field = field  # For a dialog's search or text.
        self.live: list[str] = []  # The rows at the top.
        self.flash, self.flash_until = "", 0.0  # A hint that replaces the footer for a moment.
        self.root = self._build()

    def focus(self) -> None:
        modal = self.field if self._has_field() else self._options
        self.root.focus(modal if self.is_modal() else self._screen.draft.buffer)

    def is_modal(self) -> bool:
        return self._screen.dialog is not None and not self._screen.dialog.menu.unrequested

    def _has_field(self) -> bool:
        return self._screen.dialog is not None and self._screen.dialog.has_field

    def room_above(self) -> int:
        """Count the rows that the draft, the dialog and the footer leave free."""
        size = terminal_size()
        taken = rows_needed(
            self._screen.draft.buffer.text, size.columns - 2, max(size.rows // 2, 1)
        )
        taken += 2 + max(min(len(self._screen.draft.completions), _LIST_ROWS), 2)
        if self._screen.dialog:
            taken += (
                self._title().count("\n")
                + 2
                + min(len(self._screen.dialog.matches), _LIST_ROWS + 2)
            )
        return size.rows - taken

    def _build(self) -> Layout:
        def text(content: Callable[[], AnyFormattedText], *, wrap: bool = False) -> Window:
            control = FormattedTextControl(content, focusable=True, show_cursor=False)
            return Window(control, dont_extend_height=True, wrap_lines=wrap)

        def when(condition: Callable[[], object], window: Window) -> ConditionalContainer:
            return ConditionalContainer(window, Condition(lambda: bool(condition())))

        self._options = text(self._dialog_rows)
        draft = self._input(self._screen.draft.buffer, self._placeholder)
        field = self._input(self.field, lambda: "Type to search" if self._is_searching() else "")
        rows = [
            when(lambda: self.live, text(self._live_rows)),
            Window(height=Dimension(0, 1, preferred=1)),
            when(lambda: self._screen.dialog, text(lambda: [("bold", self._title())], wrap=True)),
            when(self._has_field, field),
            when(lambda: self._screen.dialog and self._screen.dialog.menu.options, self._options),
            when(
                lambda: self._screen.dialog and self._screen.dialog.menu.preview,
                text(self._preview_rows),
            ),
            when(self.shows_both, Window(height=Dimension(0, 1, preferred=1))),
            when(lambda: not self.is_modal(), draft),
            Window(height=Dimension(0, 1, preferred=1)),
            text(self._bottom),
            Window(height=Dimension(preferred=0)),
        ]
        return Layout(HSplit(rows), focused_element=draft)

    def _input(self, buffer: Buffer, placeholder: Callable[[], str]) -> Window:
        def prefix(line: int, wrap: int) -> StyleAndTextTuples:
            dialog = self._screen.dialog
            listens = buffer is self.field or not (dialog and dialog.has_keys)
            is_vi_command = get_app().vi_state.input_mode == InputMode.NAVIGATION
            mark = "/" if self._is_searching() else "■" if is_vi_command else "›"
            return [(f"bold {ACCENT}" if listens else FAINT, "  " if line or wrap else f"{mark} ")]

        def height() -> Dimension:
            size = terminal_size()
            rows = rows_needed(buffer.text, size.columns - 2, max(size.rows // 2, 1))
            return Dimension(1, rows, preferred=rows)

        hint = AfterInput(lambda: [(FAINT, fitted(placeholder(), self._screen.width - 4))])
        when_empty = ConditionalProcessor(hint, Condition(lambda: not buffer.text))
        is_secret = Condition(lambda: bool(self._screen.dialog and self._screen.dialog.is_secret))
        hidden = ConditionalProcessor(PasswordProcessor("•"), is_secret)
        control = BufferControl(buffer, [hidden, TabsProcessor(char1=" ", char2=" "), when_empty])
        return Window(control, height=height, wrap_lines=True, get_line_prefix=prefix)

    def _is_searching(self) -> bool:
        return self._screen.dialog is not None and self._screen.dialog.menu.searchable

    def shows_both(self) -> bool:
        return self._screen.dialog is not None and self._screen.dialog.menu.unrequested

    def _placeholder(self) -> str:
        if self._screen.view.is_working:
            return "Type to steer. Alt-Enter waits for the turn's end"
        return "Ask anything. / for commands, @ for files, ! for the shell"

    def _live_rows(self) -> AnyFormattedText:
        return ANSI("\n".join(self.live[-max(self.room_above(), 1) :]))

    def _title(self) -> str:
        return textwrap.fill(
            self._screen.dialog.menu.title if self._screen.dialog else "",
            max(self._screen.width - 1, 1),
        )

    def _dialog_rows(self) -> AnyFormattedText:
        size, dialog = terminal_size(), self._screen.dialog
        if not dialog:
            return ""
        room = size.rows - 7 - (self._preview_height() if dialog.menu.preview else 0)
        return dialog.rows(size.columns, max(min(_LIST_ROWS + 2, room), 1))

    def _preview_height(self) -> int:
        return max(min(_PREVIEW_ROWS + 1, terminal_size().rows // 3), 2)

    def _preview_rows(self) -> AnyFormattedText:
        rows, most = (
            self._screen.dialog.preview(self._screen.width) if self._screen.dialog else [],
            self._preview_height(),
        )
        shown = (
            rows[1 - most :]
            if self._screen.dialog and self._screen.dialog.menu.is_live
            else rows[: most - 1]
        )
        return ANSI("\n".join(["", *shown]))

    def _bottom(self) -> AnyFormattedText:
        draft, size = self._screen.draft, terminal_size()
        if draft.completions and not self.is_modal():
            options = [completion.option for completion in draft.completions]
            height = max(min(_LIST_ROWS, size.rows - 4), 1)
            return listed(options, draft.selected, size.columns, height)
        if self._screen.dialog:
            return [(FAINT, fitted(f"  {self._screen.dialog.hint}", size.columns - 1))]
        if self.flash and time.monotonic() < self.flash_until:
            return [("ansiyellow", f"  {self.flash}")]
        return ANSI("\n".join(self._screen.view.footer()[-1 if size.rows < 12 else 0 :]))
