"""Pointing a recording's absolute paths at the temporary folder, and back."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from refold.events.files import decode_path
from refold.events.values import ToolCall


class Relocation:
    """`workspaces` are the folders in which the session has worked, the first one first."""

    def __init__(self, workspaces: Iterable[str], folder: Path) -> None:
        originals = [os.fsencode(decode_path(path)) for path in workspaces]
        # The new path goes into shell text that may not quote it.
        plain = folder
        if shlex.quote(str(folder)) != str(folder):
            plain = folder.with_name("project")
            plain.symlink_to(folder)
        self._here, self._there = os.fsencode(plain), originals[0]
        self._originals = _any_of([*originals, *(o.replace(b" ", rb"\ ") for o in originals)])
        self._all = _any_of([*originals, self._here, os.fsencode(folder)])

    def moved(self, content: bytes) -> bytes:
        """Binary content stays as it is, since a path of another length would break it."""
        return content if b"\0" in content else self._originals.sub(lambda _: self._here, content)

    def restored(self, content: bytes) -> bytes:
        """For comparing: every one of the folders under one name."""
        return self._all.sub(lambda _: self._there, content)

    def moved_call(self, call: ToolCall) -> ToolCall:
        if call.freeform:
            return replace(call, arguments=self.moved_value(call.arguments))
        try:
            arguments = msgspec.json.decode(call.arguments, type=dict)
        except (ValueError, RecursionError):
            return call  # The tool will say what is wrong with it.
        moved = {name: self.moved_value(value) for name, value in arguments.items()}
        return replace(call, arguments=msgspec.json.encode(moved).decode())

    def moved_value(self, value: Any) -> Any:
        return os.fsdecode(self.moved(value.encode())) if isinstance(value, str) else value


def _any_of(paths: Iterable[bytes]) -> re.Pattern[bytes]:
    """Whole paths: for /app, also `-I/app/x`, but neither `src/app` nor `/apple`."""
    longest_first = sorted({path for path in paths if path.strip(b"/")}, key=len, reverse=True)
    # The path comes first in each pattern, so that the search can skip to it.
    patterns = (
        rb"%b(?:(?<![\w.~})*-]%b)|(?<=\s-[A-Za-z]%b))" % ((re.escape(path),) * 3)
        for path in longest_first
    )
    return re.compile(rb"(?:%b)(?![\w-]|\.\w)" % (b"|".join(patterns) or rb"(?!)"))
