"""Copies text to the clipboard of the computer at which the user sits."""

import base64
import os
import shutil
import subprocess
from collections.abc import Iterator

import anyio

from refold.cli.output import plain
from refold.cli.present import formatting
from refold.cli.terminal.screen import Screen
from refold.events.errors import RefoldError, UsageError

MAX_SEQUENCE_BYTES = 100_000  # Many terminals drop a longer one without a word.
_LOCAL_PROGRAMS = {
    "WAYLAND_DISPLAY": ("wl-copy",),
    "DISPLAY": ("xclip", "-selection", "clipboard"),
    "WSL_DISTRO_NAME": ("clip.exe",),
    "HOME": ("pbcopy",),  # On macOS.
}


async def copy(screen: Screen, text: str) -> str:
    """Copy text, and return a sentence that tells the user where it went."""
    if not text:
        raise UsageError("there is nothing to copy")
    text = plain(text)  # A control character could end a bracketed paste and run what follows.
    lines = formatting.counted(text.rstrip("\n").count("\n") + 1, "line")
    for command in _programs():
        content = text.encode("utf-16" if command[0] == "clip.exe" else "utf-8", "replace")
        if shutil.which(command[0]) and await _accepts(command, content):
            return f"Copied {lines}{' through tmux' * (command[0] == 'tmux')}."
    encoded = base64.b64encode(text.encode(errors="replace")).decode()
    if screen.echoes or len(encoded) > MAX_SEQUENCE_BYTES:
        cause = "this terminal has no clipboard" if screen.echoes else "that is too long to copy"
        raise RefoldError(cause, "`/export FILE.md` saves the conversation")
    screen.send(f"\x1b]52;c;{encoded}\x07")
    return f"Sent {lines} to your terminal's clipboard."


def _programs() -> Iterator[tuple[str, ...]]:
    # Over SSH, a desktop's program would copy to the clipboard of the wrong computer.
    if not {"SSH_CONNECTION", "SSH_TTY"} & os.environ.keys():
        yield from (command for name, command in _LOCAL_PROGRAMS.items() if os.environ.get(name))
    if os.environ.get("TMUX"):  # By default, tmux ignores a program's own OSC 52 sequence.
        yield ("tmux", "load-buffer", "-w", "-")


async def _accepts(command: tuple[str, ...], content: bytes) -> bool:
    # No pipes for its output: xclip stays in the background, and would keep them open.
    silent = subprocess.DEVNULL
    with anyio.move_on_after(5):
        try:
            await anyio.run_process(command, input=content, stdout=silent, stderr=silent)
        except (OSError, subprocess.CalledProcessError, anyio.BrokenResourceError):
            return False
        return True
    return False
