"""A run in a process of its own, so that no run's time or fault is another's.

The child has a session of its own, and watches its input. When that closes, because the parent has
given up or has been killed, it ends its commands and removes its folders.
"""

import pickle
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import anyio

from refold.events.errors import RefoldError, last_line
from refold.events.store.disk import write_all
from refold.runtime.concurrency import background_tasks

T = TypeVar("T")

# Ray kills the direct children of a worker that ends, so a shell stands in between.
_SHELL = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
# With -P, a file in the current folder cannot stand in for a module.
_COMMAND = (*_SHELL, sys.executable, "-P", "-c", f"from {__name__} import serve; serve()")


class ProcessLost(RefoldError):
    """It ended without a result."""


async def in_process(work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """The arguments go through a pipe, where no listing of processes shows a key."""
    with tempfile.TemporaryFile() as errors:
        child = await anyio.open_process(_COMMAND, stderr=errors, start_new_session=True)
        assert child.stdin and child.stdout
        try:
            with suppress(anyio.BrokenResourceError, ConnectionError):
                await child.stdin.send(pickle.dumps((work, arguments)))
            reply = b"".join([chunk async for chunk in child.stdout])
        finally:
            with anyio.CancelScope(shield=True):
                await child.aclose()
        if child.returncode or not reply:
            errors.seek(0)
            last = last_line(errors.read().decode(errors="replace"))
            raise ProcessLost(f"its process ended with {child.returncode}. {last[:500]}".strip())
    if isinstance(result := pickle.loads(reply), RefoldError):
        raise result
    return cast(T, result)


def serve() -> None:
    work, arguments = pickle.load(sys.stdin.buffer)

    async def until_abandoned() -> None:
        async def watch() -> None:
            await anyio.wait_readable(0)
            scope.cancel()

        with anyio.CancelScope() as scope:
            async with background_tasks(watch):
                try:
                    result = await work(*arguments)
                except (RefoldError, OSError) as error:
                    result = RefoldError(str(error))
            with suppress(BrokenPipeError):
                write_all(1, pickle.dumps(result))

    anyio.run(until_abandoned)
