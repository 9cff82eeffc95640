"""What recording writes costs a command, against the same command in a bare shell.

Run: python benchmarks/recording.py
"""

import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from refold.sandbox.recording.recorder import Recorder
from support.approvals import command, turn
from support.recorded import python
from support.user import User

ROUNDS = 5
C_SOURCE = "#include <stdio.h>\n#include <stdlib.h>\n" + "".join(
    f'int f{n}(int x) {{ for (int i = 0; i < x; i++) printf("%d", rand() * {n}); return x; }}\n'
    for n in range(10)
)
INTERRUPTED = """
import ctypes, errno, signal
libc, failures = ctypes.CDLL(None, use_errno=True), 0
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
for number in range(20000):
    failures += libc.mkdir(b"out", 0o755) < 0 and ctypes.get_errno() == errno.EINTR
signal.setitimer(signal.ITIMER_REAL, 0)
print("failures", failures)
"""
# Each scenario has a command that prepares it, which is not timed, and the command itself.
SCENARIOS = {
    "compile 40 C files": ("rm -f *.o", "make -s -j2"),
    "create 10,000 files": ("rm -rf out", "cp -r ../template out"),
    "delete 10,000 files": ("rm -rf out; cp -r ../template out", "rm -rf out"),
    "read 10,000 files": ("rm -rf out; cp -r ../template out", "grep -rc x out > /dev/null"),
}


def timed(text):
    return f"TIMEFORMAT='took %R'; time {text}"


def seconds(output):
    return float(re.search(r"took ([\d.]+)", output)[1])


def main(user):
    user.write(".gitignore", "out/\n*.o\n")
    user.write("Makefile", "CFLAGS = -O2\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n")
    for number in range(40):
        user.write(f"{number}.c", C_SOURCE)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:100]
    for number in range(100):
        (folder := user.root / "template" / str(number)).mkdir(parents=True)
        for source in sources:
            (folder / source.name).write_bytes(source.read_bytes()[:8000])

    def bash(text):
        return subprocess.run(
            ["bash", "-c", text], cwd=user.project, capture_output=True, text=True
        )

    def in_session(prepare, text):
        """Return the seconds that a command takes, and the same with its checkpoint."""
        bash(f"{prepare}; sync")
        outcome = turn(user, command("true"), command(timed(text), yield_time_ms=600_000))
        began, ended = (user.events(kind)[-1]["ts"] for kind in ("tool_started", "tool_finished"))
        shutil.rmtree(user.home)
        return seconds(outcome.results[-1]), (ended - began) / 1000

    print("| Command | Bare | Recorded | Ratio | With its checkpoint | Pausing alone |")
    print("|---|---|---|---|---|---|")
    for name, (prepare, text) in SCENARIOS.items():
        rounds = []
        for _ in range(ROUNDS):
            bash(f"{prepare}; sync")
            bare = seconds(bash(timed(text)).stderr)
            # This is the least that any recorder costs: each call is paused, and let go at once.
            with patch.object(Recorder, "handle", lambda *_, may_block: 0):
                paused, _ = in_session(prepare, text)
            rounds.append((bare, *in_session(prepare, text), paused))
        bare, *others = map(statistics.median, zip(*rounds, strict=True))
        ratios = " | ".join(f"{each / bare:.2f}x" for each in others)
        print(f"| {name} | {bare:.2f} s | {others[0]:.2f} s | {ratios} |", flush=True)
    [result] = turn(user, command(python(INTERRUPTED), yield_time_ms=600_000)).results
    print(f"\nEINTR in 20,000 calls under a 1 ms timer: {result.split()[-1]}")


with tempfile.TemporaryDirectory() as root:
    main(User(Path(root)))
