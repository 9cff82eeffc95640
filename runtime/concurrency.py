"""Doing two things at once, while only the calling task appends to the log."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


@asynccontextmanager
async def background_tasks(*works: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run each work in a task until the block ends. An error in either comes out as itself."""
    try:
        async with anyio.create_task_group() as tasks:
            for work in works:
                tasks.start_soon(work)
            yield
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__


async def run_in_thread(work: Callable[[], T]) -> T:
    """Do blocking work while keys are still taken. However this task is cancelled, it waits."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread, anyio.CancelScope(shield=True):
        return await asyncio.wrap_future(thread.submit(work))
    raise AssertionError("nothing cancels that scope")


async def flushing(
    work: Callable[[], Awaitable[T]], flush: Callable[[], None], every_s: float
) -> T:
    """Log what a slow operation produces while it is still going."""
    results: list[T] = []
    finished = anyio.Event()

    async def run() -> None:
        results.append(await work())
        finished.set()

    async with background_tasks(run):
        while not finished.is_set():
            with anyio.move_on_after(every_s) as waited:
                await finished.wait()
            if waited.cancelled_caught:
                flush()
    return results[0]
