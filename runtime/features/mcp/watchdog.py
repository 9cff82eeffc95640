"""Runs a server, and ends all that it started when it exits or refold does.

This is a program, run as `python -I -S watchdog.py COMMAND...` in a process group of its own. Its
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
from typing import IO

GRACE_S = 0.5  # Between SIGTERM and SIGKILL.
ROUNDS = 100  # Each round kills one more generation of processes.
SET_CHILD_SUBREAPER = 36
STDOUT, STDERR = 1, 2
MAX_MESSAGE_BYTES = 2**25


def say(text: str) -> None:
    with suppress(OSError):
        os.write(STDERR, os.fsencode(f"\nrefold: {text}\n"))


def await_refolds_end(over: threading.Event) -> None:
    watch = select.poll()
    watch.register(STDERR, select.POLLHUP)
    watch.poll()
    over.set()


def relay(output: IO[bytes], over: threading.Event) -> None:
    """Forward the server's messages, and limit the line length, which the client does not."""
    with suppress(OSError), open(STDOUT, "wb", closefd=False) as client:
        while line := output.readline(MAX_MESSAGE_BYTES):
            if len(line) == MAX_MESSAGE_BYTES:
                say(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MB")
                over.set()
                return
            client.write(line)
            client.flush()


def reap(server: int, over: threading.Event) -> None:
    """Wait until no child process is left."""
    with suppress(ChildProcessError):
        while ended := os.wait():
            if ended[0] == server and not over.is_set():
                code = os.waitstatus_to_exitcode(ended[1])
                say(f"it exited with code {code}" if code >= 0 else f"signal {-code} ended it")
                over.set()


def kill_children() -> None:
    """Kill all descendants. On Linux orphans become our children, so none can escape."""
    with suppress(OSError), open(f"/proc/self/task/{os.getpid()}/children") as listing:
        for child in listing.read().split():
            with suppress(OSError):
                os.kill(int(child), signal.SIGKILL)


def main(command: list[str]) -> None:
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=over.set).start())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, *map(ctypes.c_long, (1, 0, 0, 0)))
    try:
        server = subprocess.Popen(command, stdout=subprocess.PIPE)
    except OSError as error:
        say(f"cannot run {command[0]}: {error.strerror}")
        return
    reaper = threading.Thread(target=reap, args=(server.pid, over))
    reaper.start()
    messages = threading.Thread(target=relay, args=(server.stdout, over), daemon=True)
    messages.start()
    threading.Thread(target=await_refolds_end, args=(over,), daemon=True).start()
    while not over.wait(1):  # A signal that reaches another thread does not wake this one.
        pass
    os.killpg(0, signal.SIGTERM)
    reaper.join(GRACE_S)
    for _ in range(ROUNDS):
        kill_children()
        reaper.join(0.01)
        if not reaper.is_alive():
            break
    messages.join(GRACE_S)  # Forward its remaining output.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
