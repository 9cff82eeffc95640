"""Reads the mark that says which command a process belongs to. Linux only.

exec/supervisor.py sets the mark. It runs as a program of its own, so it cannot import this module.
"""

import resource
from functools import cache

_RLIMIT_LOCKS, _PID_BITS = 10, 22


def owner_of(pid: int) -> int:
    """Return the number of the event that started a process's command, or 0 if it has none.

    Raises OSError if the process is gone.
    """
    return (_own_mark() - _mark_of(pid)) >> _PID_BITS


@cache
def _own_mark() -> int:
    return _mark_of(0)


def _mark_of(pid: int) -> int:
    return resource.prlimit(pid, _RLIMIT_LOCKS)[1] % (1 << 62)
