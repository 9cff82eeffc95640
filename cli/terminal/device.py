"""The terminal device: its size, its colours, and the escape sequences that we send to it."""

import os
import sys
from contextlib import suppress

from prompt_toolkit.data_structures import Size
from prompt_toolkit.input.vt100 import Vt100Input
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output

from refold.cli.terminal import theme

_SAVE_TITLE, _RESTORE_TITLE = "\x1b[22;0t", "\x1b[23;0t"


class Output(Vt100_Output):
    """Writes each frame in one piece, so that nothing flickers and bracketed paste stays on."""

    def __init__(self) -> None:
        super().__init__(sys.stdout, terminal_size, os.environ.get("TERM"), enable_cpr=False)
        self._in_frame = False
        self._title = ""
        self._is_console = self.term == "linux"  # It prints the OSC sequences that it lacks.

    def begin_frame(self) -> None:
        self._in_frame = True
        self.write_raw("\x1b[?2026h")

    def end_frame(self) -> None:
        self._in_frame = False
        self.write_raw("\x1b[?2026l")
        self.flush()

    def erase_down(self) -> None:
        """Erase from column 2. From the top left, tmux would copy the screen to the scrollback."""
        self.write_raw("\x1b[K\x1b[C\x1b[J\r")

    def show_title(self, title: str) -> None:
        """Set the window's title. An empty one restores the title from before."""
        if title != self._title and not self._is_console:
            self.write_raw(_SAVE_TITLE * (not self._title) + f"\x1b]2;{title}\x1b\\")
            self.write_raw(_RESTORE_TITLE * (not title))
            self._title = title

    def ask_for_background(self) -> None:
        if not self._is_console and not os.environ.get("NO_COLOR"):
            self.write_raw(theme.QUERY)
            self.flush()

    def flush(self) -> None:
        if not self._in_frame:
            with suppress(OSError):  # If the terminal is gone, we must still close the session.
                super().flush()


def open_input() -> Vt100Input:
    keyboard = Vt100Input(sys.stdin)
    reader = keyboard.stdin_reader
    reader.read = theme.without_answer(reader.read)  # type: ignore[method-assign, assignment]
    return keyboard


def terminal_size() -> Size:
    try:
        columns, rows = os.get_terminal_size(sys.stdout.fileno())
    except OSError:
        columns = rows = 0
    return Size(rows or 24, columns or 80)


def colour_depth() -> ColorDepth:
    if os.environ.get("NO_COLOR"):
        return ColorDepth.DEPTH_1_BIT
    return ColorDepth.DEPTH_24_BIT if theme.has_true_colour() else ColorDepth.DEPTH_8_BIT
