"""Call a Python function in a child process, which can be stopped and can crash alone.

Calls and results are pickled and sent through pipes, so no process listing shows a key. The child
gets SIGTERM when it is closed or when refold dies. That ends a plain function at once, and cancels
an async function so that it can clean up. A function that can hold the interpreter's lock for long,
such as a regular expression, should also set a timer signal: it cannot notice refold's death.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Coroutine, Generator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from refold.events.errors import RefoldError, last_line

T = TypeVar("T")


class WorkerDied(RefoldError):
    """The child process ended without a result. A negative `returncode` is a signal."""

    def __init__(self, returncode: int, stderr: str) -> None:
        super().__init__(f"its process ended with {returncode}. {last_line(stderr)[:500]}".strip())
        self.returncode = returncode


class Worker:
    """A child process that runs one call at a time. `wrapper` is a command to start it with."""

    def __init__(
        self, *, cwd: str = "/", wrapper: Sequence[str] = (), descriptors: Sequence[int] = ()
    ) -> None:
        # With -P and another folder, no file of the project can be imported in place of a module.
        python = (sys.executable, "-P", f"-Xutf8={sys.flags.utf8_mode}")
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*wrapper, *python, "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            cwd=cwd,
            pass_fds=descriptors,
            start_new_session=True,  # Only refold acts on Ctrl-C.
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def call(
        self,
        function: Callable[..., Coroutine[Any, Any, T] | T],
        *arguments: Any,
        on_item: Callable[[Any], None] = lambda item: None,
    ) -> T:
        """Return `function(*arguments)`. If that is a generator, pass its items to `on_item`.

        A RefoldError or OSError in the child is raised here as a RefoldError. Any other failure
        raises WorkerDied.
        """
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            # The inner pickle lets the child import the function's module on its main thread.
            pickle.dump(pickle.dumps((function, arguments)), self._requests)
            self._requests.flush()
            while (reply := pickle.load(self._replies))[0] == "item":
                on_item(reply[1])
            if reply[0] == "error":
                raise reply[1]
            return cast(T, reply[1])
        returncode = self._process.wait()
        self._stderr.seek(0)
        raise WorkerDied(returncode, self._stderr.read().decode(errors="replace"))

    def kill(self) -> None:
        """End the process at once. Unlike `close`, it may interrupt another thread's `call`."""
        self._process.kill()

    def close(self) -> None:
        """Stop the process, and wait until it has cleaned up."""
        self._process.terminate()
        with suppress(BrokenPipeError):
            self._requests.close()
        with self._replies, self._stderr:
            self._replies.read()  # With a wrapper, `wait` alone would return too early.
            self._process.wait()


async def run_in_worker(
    function: Callable[..., Coroutine[Any, Any, T] | T],
    *arguments: Any,
    on_item: Callable[[Any], None] = lambda item: None,
    cwd: str = "/",
    wrapper: Sequence[str] = (),
) -> T:
    """Make one `Worker.call` in a new process. Cancelling the call stops the process."""
    import anyio

    worker = Worker(cwd=cwd, wrapper=wrapper)
    limiter = anyio.CapacityLimiter(2)  # A long call must not occupy the shared pool of threads.
    try:
        call = partial(worker.call, function, *arguments, on_item=on_item)
        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(worker.close, limiter=limiter)


def serve() -> None:
    """Answer calls until the parent closes the pipe. This is the child's main function."""
    # Move the pipes aside, so that a stray print or a subprocess cannot disturb them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    calls = SimpleQueue[bytes]()

    def receive() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                calls.put(pickle.load(requests))
        calls.put(b"")
        os.kill(os.getpid(), signal.SIGTERM)

    def send(kind: str, value: object) -> None:
        pickle.dump((kind, value), replies)
        replies.flush()

    threading.Thread(target=receive, daemon=True).start()
    while call := calls.get():
        function, arguments = pickle.loads(call)
        try:
            result = function(*arguments)
            if isinstance(result, Coroutine):
                result = _run_until_sigterm(result)
            elif isinstance(result, Generator):
                for item in result:
                    send("item", item)
                result = None
        except RefoldError as error:  # A subclass with its own arguments could not be unpickled.
            send("error", RefoldError(error.cause, *error.fix))
        except OSError as error:
            send("error", RefoldError(str(error)))
        else:
            send("result", result)


def _run_until_sigterm(coroutine: Coroutine[Any, Any, T]) -> T:
    import asyncio

    import anyio

    async def main() -> T:
        with anyio.CancelScope() as scope:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, scope.cancel)
            return await coroutine
        sys.exit("the call was stopped")

    return anyio.run(main)
