"""Helpers for running tasks and threads alongside the task that writes the log."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio

T = TypeVar("T")
# Receives a description of what is taking time. It may be called from a thread.
OnWait = Callable[[str], None]


@asynccontextmanager
async def background_tasks(*works: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run each function in a task until the block ends. Errors are raised without a group."""
    try:
        async with anyio.create_task_group() as tasks:
            for work in works:
                tasks.start_soon(work)
            yield
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__


async def run_in_thread(work: Callable[[], T]) -> T:
    """Run blocking work in a thread. Even a cancelled caller waits until the work has ended."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread, anyio.CancelScope(shield=True):
        return await asyncio.wrap_future(thread.submit(work))
    raise AssertionError("nothing cancels that scope")


async def flushing(
    work: Callable[[], Awaitable[None]], flush: Callable[[], None], every_s: float
) -> None:
    """Await `work`, and call `flush` at regular intervals. An error in `flush` cancels the work."""
    import asyncio

    loop = asyncio.get_running_loop()
    errors: list[Exception] = []
    timer: asyncio.TimerHandle

    def tick() -> None:  # A timer costs much less than a task, and each step needs two of these.
        nonlocal timer
        try:
            flush()
            timer = loop.call_later(every_s, tick)
        except Exception as error:
            errors.append(error)
            scope.cancel()

    timer = loop.call_later(every_s, tick)
    try:
        with anyio.CancelScope() as scope:
            await work()
    finally:
        timer.cancel()
        if errors:
            raise errors[0]
