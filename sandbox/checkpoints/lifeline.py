"""A last chance for files that no checkpoint covers, should a command delete them.

A deleted file's content lasts for as long as anyone has it open. An `O_PATH` descriptor reads
nothing, and unlike a hard link changes nothing that a program could notice. Linux only.
"""

import os
import re
import resource
import shutil
import stat
import weakref
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from refold.events.store.disk import make_private_folder

FILES_MAX = 256  # For all the sessions in a process.
SAVED_BYTES_MAX = 2**30  # After one call.
_NAMES_MAX = 2000  # In each uncovered folder: so many are looked at.
# What is deleted every day, and made again by a build or an install.
_REBUILT = re.compile(
    r"node_modules|\.?venv|\.tox|\.nox|__pycache__|\.\w*cache|\.hypothesis|\.next|\.gradle"
    r"|build|dist|target|coverage|htmlcov|.*\.(egg-info|py[co]|[oa]|so|log)"
)
_MARKS_OF_REBUILT = {"CACHEDIR.TAG", "pyvenv.cfg", "CMakeCache.txt"}

_everyones = weakref.WeakSet["Lifeline"]()


class Lifeline:
    """Holds the files in `gaps`, which are files or folders, taking from each in turn."""

    def __init__(self, workspace: Path, gaps: Iterable[str]) -> None:
        self._workspace = workspace
        self._held: dict[int, tuple[str, str]] = {}  # By descriptor: its gap and its path.
        self.close = weakref.finalize(self, _let_go, self._held)
        room = min(FILES_MAX, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        room -= sum(len(other._held) for other in _everyones)
        _everyones.add(self)
        walks = deque((gap, self._files_in(gap)) for gap in gaps)
        while walks and len(self._held) < room:
            gap, walk = walks.popleft()
            if path := next(walk, None):
                walks.append((gap, walk))
                self._hold(gap, path)

    def forget_deleted(self) -> None:
        for descriptor in self._deleted():
            del self._held[descriptor]
            os.close(descriptor)

    def save_deleted(self, folder: Path, covered: Container[str]) -> dict[str, bool]:
        """Copy them into `folder`. Returns each gap that lost a file, and whether any was saved."""
        saved: dict[str, bool] = {}
        room = SAVED_BYTES_MAX
        for descriptor in sorted(self._deleted(), key=lambda each: os.fstat(each).st_size):
            gap, path = self._held.pop(descriptor)
            if path not in covered and not os.path.lexists(self._workspace / path):
                room -= os.fstat(descriptor).st_size
                saved.setdefault(gap, False)
                if room >= 0 and _copy(descriptor, folder / path):
                    saved[gap] = True
            os.close(descriptor)
        return saved

    def _deleted(self) -> list[int]:
        return [descriptor for descriptor in self._held if not os.fstat(descriptor).st_nlink]

    def _hold(self, gap: str, path: str) -> None:
        with suppress(OSError):
            descriptor = os.open(self._workspace / path, os.O_PATH | os.O_NOFOLLOW)
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                self._held[descriptor] = gap, path
            else:
                os.close(descriptor)

    def _files_in(self, gap: str) -> Iterator[str]:
        waiting, room = deque([gap]), _NAMES_MAX
        while waiting:
            path = waiting.popleft()
            place = self._workspace / path
            if _REBUILT.fullmatch(place.name) or os.path.islink(place):
                continue
            try:
                with os.scandir(place) as entries:
                    names = [entry.name for entry in islice(entries, room)]
            except OSError:
                yield path
                continue
            room -= len(names)
            if _MARKS_OF_REBUILT.isdisjoint(names):
                waiting += (f"{path}/{name}" for name in sorted(names))


def _copy(descriptor: int, copy: Path) -> bool:
    try:
        make_private_folder(copy.parent)
        # A full disk would stop the session, and the user's other programs.
        if shutil.disk_usage(copy.parent).free > 2 * os.fstat(descriptor).st_size:
            shutil.copy2(f"/proc/self/fd/{descriptor}", copy)
            return True
    except OSError:
        with suppress(OSError):
            copy.unlink()
    return False


def _let_go(held: dict[int, tuple[str, str]]) -> None:
    while held:
        os.close(held.popitem()[0])
