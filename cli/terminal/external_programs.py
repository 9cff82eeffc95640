"""Runs the user's editor, the clipboard tool and refold's own subcommands."""

import asyncio
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import anyio

from refold.cli.output import say
from refold.events.errors import RefoldError

_CLIPBOARDS = {
    "WAYLAND_DISPLAY": ("wl-paste", "--type", "image/png"),
    "DISPLAY": ("xclip", "-selection", "clipboard", "-target", "image/png", "-out"),
    "HOME": ("pngpaste", "-"),  # On macOS.
}


async def refold(workspace: Path, arguments: Sequence[str]) -> int:
    """Run a subcommand on the terminal, in a process of its own, which Ctrl-C can end."""
    # -P stops Python from importing a project file in place of one of our modules.
    code = await _run(sys.executable, "-P", "-m", "refold.cli", "-C", str(workspace), *arguments)
    if code in (-signal.SIGINT, 128 + signal.SIGINT):
        say()  # It stopped in the middle of a line.
    return code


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
        "reading the clipboard requires wl-paste, xclip or pngpaste",
        "You can also name the image, as in @shot.png",
    )


async def _run(*command: str) -> int:
    process = await asyncio.create_subprocess_exec(*command)
    try:
        return await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()
            with anyio.CancelScope(shield=True):
                await process.wait()
