"""Logging what a slow operation produces while it is still going."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

T = TypeVar("T")


async def flushing(
    work: Callable[[], Awaitable[T]], flush: Callable[[], None], every_s: float
) -> T:
    """Run `work` in a task of its own, so that the calling task stays the only one to append."""
    results: list[T] = []
    finished = anyio.Event()

    async def run() -> None:
        results.append(await work())
        finished.set()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            while not finished.is_set():
                with anyio.move_on_after(every_s) as waited:
                    await finished.wait()
                if waited.cancelled_caught:
                    flush()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return results[0]
