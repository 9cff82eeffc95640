"""Asks the kernel whether anything changed in some folders, which is cheaper than looking."""

import ctypes
import os

ANY_CHANGE = 0xFCE  # inotify's events, less those for opening and reading.
DONT_FOLLOW = 0x02000000

_libc = ctypes.CDLL(None)


class Watch:
    """Where inotify's limits are used up, the answer is always yes: slower, and as safe."""

    def __init__(self) -> None:
        self._events: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._blind: bool = self._events < 0

    def add(self, path: str) -> None:
        if _libc.inotify_add_watch(self._events, os.fsencode(path), ANY_CHANGE | DONT_FOLLOW) < 0:
            self._blind = True

    def changed(self) -> bool:
        """Whether anything happened since the last call."""
        changed = self._blind
        try:
            while not self._blind and os.read(self._events, 1 << 16):
                changed = True
        except BlockingIOError:
            pass
        return changed

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)
