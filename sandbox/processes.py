"""Facts about this machine's processes that Linux and macOS give in different ways."""

import os
import subprocess
import sys
import time


def booted_ns() -> int:
    """Return when the machine started, by the clock that dates files."""
    # On macOS, the monotonic clock includes time spent asleep.
    clock = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
    return time.time_ns() - time.clock_gettime_ns(clock)


def process_ids() -> list[int]:
    if sys.platform == "linux":
        return [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    listing = subprocess.run(["/bin/ps", "-A", "-o", "pid="], capture_output=True).stdout
    return list(map(int, listing.split()))
