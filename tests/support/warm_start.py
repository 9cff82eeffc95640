"""Runs of the program that fork from a process which has already imported it.

Imports are most of the cost of a short run, and the suite makes over a thousand. Each run is still
a process of its own, from `main` to its exit.
"""

import atexit
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

LANG = "C.UTF-8"
_in_use = threading.Lock()


def import_ahead():
    """Import the modules that a session would import on first use."""
    import anyio

    import refold.cli.headless
    import refold.runtime.history.rollback
    import refold.runtime.providers.client
    import refold.sandbox.checkpoints.tracker
    import refold.sandbox.exec.connection
    import refold.sandbox.patches  # noqa: F401

    anyio.run(anyio.sleep, 0)


def run_warm(arguments, *, cwd, env, timeout_s):
    """The exit code, stdout and stderr, or None if this run needs an interpreter of its own."""
    read_at_start = {name: env[name] for name in env if name.startswith(("PYTHON", "LANG", "LC_"))}
    if read_at_start != {"LANG": LANG} or not _in_use.acquire(blocking=False):
        return None
    try:
        return _run((arguments, os.path.abspath(cwd), env), timeout_s)
    finally:
        _in_use.release()


def _run(request, timeout_s):
    line, replies = _parent()
    readers, writers = zip(os.pipe(), os.pipe(), strict=True)
    socket.send_fds(line, [b"."], writers)
    line.sendall(pickle.dumps(request))
    for writer in writers:
        os.close(writer)
    pid = pickle.load(replies)
    with ThreadPoolExecutor() as threads:
        code = threads.submit(pickle.load, replies)
        outputs = [threads.submit(_read_all, reader) for reader in readers]
        try:
            return [each.result(timeout_s) for each in (code, *outputs)]
        finally:
            if not code.done():
                os.kill(pid, signal.SIGKILL)


def _read_all(descriptor):
    with open(descriptor, "rb") as pipe:
        return pipe.read()


@cache
def _parent():
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(theirs.fileno())],
            env={"LANG": LANG},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(process.wait)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    return ours, ours.makefile("rb")


def _fork_for_each_request(line):
    """Returns only in a child."""
    with line, line.makefile("rb") as requests:
        while outputs := socket.recv_fds(line, 1, 2)[1]:
            request = pickle.load(requests)
            if not (pid := os.fork()):
                return outputs, *request
            for output in outputs:
                os.close(output)
            line.sendall(pickle.dumps(pid))
            line.sendall(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    sys.exit()


def _serve(descriptor):
    from refold.cli import app, main

    for module in app.SUBCOMMANDS.values():
        importlib.import_module(f"refold.cli.commands.{module}")
    import_ahead()
    gc.freeze()

    outputs, sys.argv[1:], cwd, env = _fork_for_each_request(socket.socket(fileno=descriptor))
    for standard, output in enumerate(outputs, 1):
        os.dup2(output, standard)
        os.close(output)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    main()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
