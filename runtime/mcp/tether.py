"""Runs a server, and ends all that it started when it exits or refold does.

This is a program, run as `python -I -S tether.py COMMAND...` in a process group of its own. Its
stderr is a pipe that only refold reads, so the kernel breaks that pipe however refold dies.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_S = 0.5  # Between SIGTERM and SIGKILL.
SET_CHILD_SUBREAPER = 36
STDERR = 2


def say(text: str) -> None:
    with suppress(OSError):
        os.write(STDERR, os.fsencode(f"\nrefold: {text}\n"))


def await_refolds_end(over: threading.Event) -> None:
    watch = select.poll()
    watch.register(STDERR, select.POLLHUP)
    watch.poll()
    over.set()


def await_exit(server: "subprocess.Popen[bytes]", over: threading.Event) -> None:
    code = server.wait()
    if not over.is_set():
        say(f"it exited with code {code}" if code >= 0 else f"signal {-code} ended it")
    over.set()


def kill_children() -> None:
    """On Linux orphans become our children, so those that left the group are found too."""
    with suppress(OSError):  # Also ends the loop, once there is no child to wait for.
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children") as listing:
                for child in listing.read().split():
                    with suppress(ProcessLookupError):
                        os.kill(int(child), signal.SIGKILL)
            os.wait()


def main(command: list[str]) -> None:
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=over.set).start())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, *map(ctypes.c_long, (1, 0, 0, 0)))
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        say(f"cannot run {command[0]}: {error.strerror}")
        return
    waiter = threading.Thread(target=await_exit, args=(server, over))
    waiter.start()
    threading.Thread(target=await_refolds_end, args=(over,), daemon=True).start()
    over.wait()
    os.killpg(0, signal.SIGTERM)
    waiter.join(GRACE_S)
    kill_children()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
