"""Asks the kernel whether anything changed in some folders, which is cheaper than looking."""

import os
from contextlib import suppress

from refold.sandbox.kernel import libc

ANY_CHANGE = 0xFCE  # inotify's events, less those for opening and reading.
DONT_FOLLOW = 0x02000000


class Watch:
    """Without inotify, or past its limits, the answer is always yes: slower, and as safe."""

    def __init__(self) -> None:
        self._events: int = -1
        if hasattr(libc, "inotify_init1"):
            self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._blind: bool = self._events < 0

    def add(self, path: str) -> None:
        if not self._blind:
            wanted = ANY_CHANGE | DONT_FOLLOW
            self._blind = libc.inotify_add_watch(self._events, os.fsencode(path), wanted) < 0

    def changed(self) -> bool:
        """Whether anything happened since the last call."""
        changed = self._blind
        with suppress(BlockingIOError):
            while not self._blind and os.read(self._events, 1 << 16):
                changed = True
        return changed

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)
