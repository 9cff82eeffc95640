"""The worker has no network, and is a subreaper: all that an agent starts stays below it."""

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def isolated(argv: Sequence[str]) -> list[str]:
    """``argv`` in a new network namespace whose only interface is loopback."""
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]
    ip = shutil.which("ip") or "ip"
    return [*unshare, "sh", "-c", '"$0" link set lo up && exec "$@"', ip, *argv]


def become_worker() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("refusing to run agents outside a loopback-only network namespace")
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int) -> list[int]:
    found = []
    with contextlib.suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{task}/children") as file:
                found += [int(child) for child in file.read().split()]
    return found + [below for child in found for below in descendants(child)]


def proc(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def tree_rss_mb() -> float:
    """Summed RSS. A child between fork and exec mirrors its parent, so it is skipped."""
    sizes = {}
    for pid in descendants(os.getpid()):
        if fields := proc(pid, "stat").rpartition(")")[2].split():
            sizes[fields[25]] = max(int(fields[21]), sizes.get(fields[25], 0))  # By stack address.
    return sum(sizes.values()) * resource.getpagesize() / 1e6


def end_descendants() -> None:
    while pids := descendants(os.getpid()):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.wait()


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
