"""The screen of a dumb terminal. It reads and prints whole lines, with no escape sequences."""

import asyncio
import os
import shutil
import sys
import termios
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress

from refold.cli.terminal.screen import Intent, Menu, View

_STDIN = 0
_BURST_S = 0.05  # Lines that come this close together were pasted, and are one prompt.
_MOST_OPTIONS = 30


@contextmanager
def _without_echo() -> Iterator[None]:
    usual, silent = termios.tcgetattr(_STDIN), termios.tcgetattr(_STDIN)
    silent[3] = silent[3] & ~termios.ECHO | termios.ECHONL
    termios.tcsetattr(_STDIN, termios.TCSANOW, silent)
    try:
        yield
    finally:
        termios.tcsetattr(_STDIN, termios.TCSANOW, usual)


class LineScreen:
    echoes = True
    unsent = ""

    def __init__(self) -> None:
        self.view = View()
        self.intents: asyncio.Queue[Intent] = asyncio.Queue()
        self.on_resize: Callable[[], None] = lambda: None
        self._typed = b""
        self._pause: asyncio.TimerHandle | None = None
        self._answer: asyncio.Future[str] | None = None
        self._one_dialog = asyncio.Lock()
        self._held: list[str] | None = None
        self._is_prompting = False

    @property
    def width(self) -> int:
        return shutil.get_terminal_size().columns

    @property
    def is_asking(self) -> bool:
        return self._answer is not None

    @asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        asyncio.get_running_loop().add_reader(_STDIN, self._read)
        try:
            yield
        finally:
            asyncio.get_running_loop().remove_reader(_STDIN)

    @asynccontextmanager
    async def suspended(self) -> AsyncIterator[None]:
        asyncio.get_running_loop().remove_reader(_STDIN)
        self.print([])
        self._held = []
        try:
            yield
        finally:
            held = self._held
            self._held = None
            asyncio.get_running_loop().add_reader(_STDIN, self._read)
            self.print(held)

    def print(self, lines: Sequence[str]) -> None:
        if self._held is not None:
            self._held += lines
            return
        self._write("\n" * self._is_prompting + "".join(f"{line}\n" for line in lines))
        self._is_prompting = False

    def refresh(self) -> None:
        if not (self._is_prompting or self.view.is_working or self._held is not None):
            self._prompt("\n> ")

    def ring(self) -> None:
        self._write("\a")

    def offer(self, text: str) -> None:
        from refold.cli.output import plain

        self.print(["Not sent:", plain(text)])

    def insert(self, text: str) -> None:
        self.offer(text)

    def replace(self, lines: Sequence[str]) -> None:
        """Nothing can be erased."""

    def send(self, sequence: str) -> None:
        """There are no escape sequences."""

    def use_vi_keys(self, is_on: bool) -> None:
        """The terminal edits the line."""

    def suggest(self) -> None:
        """Do nothing, because this screen has no completion."""

    def remember(self, prompts: Sequence[str]) -> None:
        """Do nothing, because this screen has no history keys."""

    async def choose(self, menu: Menu) -> int | None:
        async with self._one_dialog:
            last = max(_MOST_OPTIONS, menu.selected + 1)
            shown = list(zip(menu.keys, menu.options[:last], strict=False))
            rows = (f"  {key}. {option.label}  {option.detail}" for key, option in shown)
            if body := menu.body(self.width):
                self.print(body)
                menu.on_printed()
            self.print(["", menu.title, *map(str.rstrip, rows)])
            termios.tcflush(_STDIN, termios.TCIFLUSH)  # Discard text typed before the question.
            kind = "letter" if menu.options[0].key else "number"
            while answer := (await self._line(f"A {kind}, or nothing to cancel: ")).lower():
                if answer in dict(shown):
                    return menu.keys.index(answer)
            return None

    async def ask(self, title: str, default: str = "", *, secret: bool = False) -> str | None:
        async with self._one_dialog:
            with _without_echo() if secret else nullcontext():
                return await self._line(f"{title}: ") or None

    async def _line(self, prompt: str) -> str:
        self._prompt(prompt)
        self._answer = asyncio.get_running_loop().create_future()
        try:
            return (await self._answer).strip()
        finally:
            self._answer = None

    def _prompt(self, text: str) -> None:
        self._write(text)
        self._is_prompting = True

    def _read(self) -> None:
        loop, chunk = asyncio.get_running_loop(), b""
        with suppress(OSError):
            chunk = os.read(_STDIN, 2**16)
        self._typed += chunk
        if self._pause:
            self._pause.cancel()
        if not chunk:
            loop.remove_reader(_STDIN)
            self._take()
            self.intents.put_nowait(Intent("leave"))
        elif not chunk.endswith(b"\\\n"):
            self._pause = loop.call_later(_BURST_S, self._take)

    def _take(self) -> None:
        typed = self._typed.replace(b"\\\n", b"\n")
        self._typed = b""
        text = typed.decode(errors="replace").rstrip()
        self._is_prompting = False
        if self._answer and not self._answer.done():
            self._answer.set_result(text)
        elif text:
            self.intents.put_nowait(Intent("send", text))
        else:
            self.refresh()

    def _write(self, text: str) -> None:
        with suppress(OSError):
            sys.stdout.write(text)
            sys.stdout.flush()
