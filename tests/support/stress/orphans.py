"""Detect processes that a killed program leaves running, by becoming their parent."""

import ctypes
import os
import signal
import time
from pathlib import Path

SET_CHILD_SUBREAPER = 36
TIMEOUT_S = 20


def become_subreaper():
    assert ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def check_none_stays():
    """Call this only while refold is not running, because it reaps every child."""
    deadline = time.monotonic() + TIMEOUT_S
    try:
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.002)
    except ChildProcessError:
        return
    lists = Path("/proc/self/task").glob("*/children")
    left = {
        int(pid): Path("/proc", pid, "cmdline").read_bytes()
        for children in lists
        for pid in children.read_text().split()
    }
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    raise AssertionError(f"processes were left: {left}")
