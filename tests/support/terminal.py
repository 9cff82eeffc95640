"""The real program in a real pseudo-terminal, seen through a model of the screen."""

import fcntl
import os
import re
import select
import signal
import struct
import termios
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from copy import copy

import pyte

from support import file_keyring
from support.rules import check_request
from support.scripted_provider import ScriptedProvider

ENTER, ESC, TAB, BACKSPACE = "\r", "\x1b", "\t", "\x7f"
UP, DOWN, SHIFT_TAB, ALT_ENTER = "\x1b[A", "\x1b[B", "\x1b[Z", "\x1b\r"
IDLE, FOOTER = "Ask anything", re.compile(r"permissions (auto|ask|plan|full)\b.*\Z")


def ctrl(letter):
    return chr(ord(letter.upper()) - 64)


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Display(pyte.Screen):
    """Keeps what scrolls off the top. pyte has no faint text, so `blink` stands for it."""

    def __init__(self, columns, rows):
        self.scrollback = []
        super().__init__(columns, rows)

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.cells(0))
        super().index()

    def select_graphic_rendition(self, *attributes, **_):
        has_colour = {38, 48} & set(attributes)  # In its definition, a 2 has another meaning.
        end = min(map(attributes.index, has_colour), default=len(attributes))
        faint = (5 if each == 2 else each for each in attributes[:end])
        super().select_graphic_rendition(*faint, *attributes[end:])

    def erase_in_display(self, how=0, *arguments, **options):
        if how == 3:
            self.scrollback = []
        else:
            super().erase_in_display(how, *arguments, **options)

    def set_mode(self, *modes, **options):
        if 1049 in modes:  # The alternate screen, which pyte lacks.
            self._main = self.buffer, copy(self.cursor), self.scrollback
            self.buffer, self.scrollback = defaultdict(self.buffer.default_factory), []
        super().set_mode(*modes, **options)

    def reset_mode(self, *modes, **options):
        if 1049 in modes:
            self.buffer, self.cursor, self.scrollback = self._main
        super().reset_mode(*modes, **options)

    def cells(self, row):
        return [self.buffer[row][column] for column in range(self.columns)]


class Terminal:
    """`background` is a colour such as "1b/1f/27", which it reports if refold asks."""

    def __init__(self, user, *args, columns=80, rows=24, env=None, background=None):
        self.raw, self._background = b"", background
        self.display = Display(columns, rows)
        self._stream = pyte.ByteStream(self.display)
        self.master, self._slave = os.openpty()
        self._set_size(columns, rows)
        self.modes_before = self.modes
        # Typing opens a connection. The unusable proxy keeps it from reaching a real provider.
        usual = {"TERM": "xterm-256color", "HTTPS_PROXY": "socks4://unusable"}
        variables = user.env | file_keyring.NO_KEYRING | usual | (env or {})
        self.began = time.perf_counter()
        self.process = user.start(
            *args,
            env=variables,
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    @property
    def modes(self):
        return termios.tcgetattr(self._slave)

    @property
    def rows(self):
        """The scrollback, then the screen."""
        shown = map(self.display.cells, range(self.display.lines))
        return [*self.display.scrollback, *shown]

    @property
    def text(self):
        lines = ("".join(cell.data for cell in row).rstrip() for row in self.rows)
        return "\n".join(lines).rstrip()

    @property
    def caret_line(self):
        return "".join(cell.data for cell in self.display.cells(self.display.cursor.y)).rstrip()

    def read(self, timeout_s=0.02):
        while select.select([self.master], [], [], timeout_s)[0]:
            chunk, timeout_s = os.read(self.master, 2**16), 0
            self.raw += chunk
            self._stream.feed(chunk)
            if self._background and b"\x1b]11;?" in chunk:
                os.write(self.master, f"\x1b]11;rgb:{self._background}\x1b\\".encode())

    def until(self, condition, timeout_s=30):
        deadline = time.monotonic() + timeout_s
        while True:
            self.read()
            in_frame = self.raw.rfind(b"\x1b[?2026h") > self.raw.rfind(b"\x1b[?2026l")
            if not in_frame and condition():
                return
            assert time.monotonic() < deadline, f"it never happened:\n{self.text}"

    def see(self, text, times=1):
        """However it is wrapped."""
        self.until(lambda: "".join(self.text.split()).count("".join(text.split())) >= times)

    def lose_sight_of(self, text):
        self.until(lambda: text not in self.text)

    def idle(self):
        self.until(lambda: IDLE in self.caret_line and FOOTER.search(self.text))

    def press(self, *keys):
        content = "".join(keys).encode()
        while content:
            content = content[os.write(self.master, content[:512]) :]
            self.read(0)

    def type(self, text):
        self.press(text)
        self.until(lambda: text[-20:].strip() in self.caret_line)

    def send(self, text, key=ENTER):
        self.type(text)
        seen = len(self.raw)
        self.press(key)
        self.until(lambda: len(self.raw) > seen and text[-20:].strip() not in self.caret_line)

    def ask(self, text):
        """Send a prompt, and wait for the line that closes its turn."""
        turns = self.text.count(" out · ")
        self.send(text)
        self.see(" out · ", turns + 1)
        self.idle()

    def choose(self, label):
        """Move to the row of the open menu that holds `label`, and confirm it."""

        def selected():
            return [line for line in self.text.splitlines() if line.startswith("›")][-2:]

        self.see("Enter to confirm")
        while not any(label in line for line in selected()[-1 - self._has_draft() :][:1]):
            before = selected()
            self.press(DOWN)
            self.until(lambda: selected() != before)  # noqa: B023
        before = self.text
        self.press(ENTER)
        self.until(lambda: self.text != before)

    def resize(self, columns, rows):
        self.display.resize(rows, columns)
        self._set_size(columns, rows)

    def exit_code(self):
        self.until(lambda: self.process.poll() is not None)
        self.read(0)
        return self.process.returncode

    def leave(self):
        self.press(ctrl("d"))
        assert self.exit_code() == 0

    def hang_up(self):
        master, self.master = self.master, os.open(os.devnull, os.O_RDONLY)
        os.close(master)

    def close(self):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.master)
        os.close(self._slave)

    def _has_draft(self):
        return "Esc to stop" in self.text.splitlines()[-1]

    def _set_size(self, columns, rows):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


@contextmanager
def terminal(user, script=(), *args, wait=True, **options):
    """refold at its prompt, with a scripted model. Every request that it makes must be valid."""
    with ScriptedProvider(script) as provider:
        opened = Terminal(user, "--base-url", provider.url, *args, **options)
        opened.provider, opened.requests = provider, provider.turns
        try:
            if wait:
                opened.idle()
            yield opened
        finally:
            opened.close()
    assert b"Traceback" not in opened.raw and b"internal error in refold" not in opened.raw, (
        opened.text
    )
    for request in provider.turns:
        check_request(request.body, reasoning_required=False)
