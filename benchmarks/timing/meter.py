"""What a piece of work costs a process and those below it. Linux only: it reads /proc."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from racing.processes import descendants, proc


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float  # Of the largest process.
    silence_s: float


class Meter:
    def __init__(self, pid, *, from_birth=False):
        self._pid, self._cpu_before_s = pid, 0
        if not from_birth:
            self._cpu_before_s = self.cpu_s()
            with suppress(OSError):
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forget the peak so far.
        self._wall_s = self._peak_mb = self._silence_s = 0
        self.resume()

    def resume(self):
        """The time since the last sign of life was the user's."""
        self.heard_at = time.perf_counter()

    def hear(self):
        """A sign of life. The work is taken to end with the last one."""
        gap_s = time.perf_counter() - self.heard_at
        self.heard_at += gap_s
        self._wall_s += gap_s
        self._silence_s = max(self._silence_s, gap_s)

    def cpu_s(self):
        """With that of children, also those that have ended."""
        return sum(int(n) for row in self._stats() for n in row[11:15]) / os.sysconf("SC_CLK_TCK")

    def is_busy(self):
        return any(row[:1] in (["R"], ["D"]) for row in self._stats())

    def look(self):
        """A process's peak is gone once it ends, so this is called often."""
        for pid in self._tree():
            if peak := proc(pid, "status").partition("VmHWM:")[2].split():
                self._peak_mb = max(self._peak_mb, int(peak[0]) * 1024 / 1e6)

    def cost(self):
        self.look()
        cpu_s = self.cpu_s() - self._cpu_before_s
        return Cost(self._wall_s, cpu_s, self._peak_mb, self._silence_s)

    def _tree(self):
        return [self._pid, *descendants(self._pid)]

    def _stats(self):
        return [proc(pid, "stat").rpartition(")")[2].split() for pid in self._tree()]
