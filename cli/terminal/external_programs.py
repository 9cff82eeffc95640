"""Runs the user's editor, the clipboard tool and refold's own subcommands."""

import asyncio
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import termios
import tty
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from refold.cli.output import say
from refold.events.errors import RefoldError

_PROGRESS = re.compile(r"(?m)^.*… \d+ s\n")
_CLIPBOARDS = {
    "WAYLAND_DISPLAY": ("wl-paste", "--type", "image/png"),
    "DISPLAY": ("xclip", "-selection", "clipboard", "-target", "image/png", "-out"),
    "HOME": ("pngpaste", "-"),  # On macOS.
}


async def refold(workspace: Path, arguments: Sequence[str]) -> int:
    """Run a subcommand on the terminal, in a process of its own, which Ctrl-C can end."""
    code = await _run(*_command(workspace, arguments))
    if code in (-signal.SIGINT, 128 + signal.SIGINT):
        say()  # It stopped in the middle of a line.
    return code


async def refold_report(workspace: Path, arguments: Sequence[str], width: int) -> tuple[str, str]:
    """Run a subcommand that only prints. Return its output, with colours, and its remarks."""
    # A pseudo-terminal makes it format its output as it would for the user's own.
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, (24, max(width, 1)))
    os.set_blocking(ours, False)
    loop, output = asyncio.get_running_loop(), bytearray()

    def read() -> None:
        with suppress(BlockingIOError):
            while chunk := os.read(ours, 2**16):
                output.extend(chunk)

    loop.add_reader(ours, read)
    try:
        done = await anyio.run_process(
            _command(workspace, arguments), stdin=subprocess.DEVNULL, stdout=theirs, check=False
        )
        read()
    finally:
        loop.remove_reader(ours)
        os.close(ours)
        os.close(theirs)
    remarks = _PROGRESS.sub("", done.stderr.decode(errors="replace"))
    return output.decode(errors="replace"), remarks.strip()


async def edited(text: str) -> tuple[str, str]:
    """Edit text in $EDITOR. Return the result, or the original text and an error message."""
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with tempfile.TemporaryDirectory(prefix="refold-") as folder:
        path = Path(folder, "prompt.md")
        path.write_text(text, "utf-8", "replace")
        code = await _run("/bin/sh", "-c", f"{editor} {shlex.quote(str(path))}")
        if code or not path.is_file():
            return text, f"The editor failed (exit {code}), so the draft is as it was. See $EDITOR"
        return path.read_text("utf-8-sig", "replace").rstrip("\n"), ""


async def clipboard_image() -> bytes:
    for variable, command in _CLIPBOARDS.items():
        if os.environ.get(variable) and shutil.which(command[0]):
            with anyio.move_on_after(5):
                done = await anyio.run_process(command, stdin=subprocess.DEVNULL, check=False)
                if done.stdout.startswith(b"\x89PNG"):
                    return done.stdout
            raise RefoldError("the clipboard holds no image")
    raise RefoldError(
        "Reading the clipboard requires wl-paste, xclip or pngpaste",
        "You can also name the image, as in @shot.png",
    )


def _command(workspace: Path, arguments: Sequence[str]) -> list[str]:
    # -P stops Python from importing a project file in place of one of our modules.
    return [sys.executable, "-P", "-m", "refold.cli", "-C", str(workspace), *arguments]


async def _run(*command: str) -> int:
    process = await asyncio.create_subprocess_exec(*command)
    try:
        return await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()
            with anyio.CancelScope(shield=True):
                await process.wait()
