"""Do part of a long computation on another core, while this process does the rest."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from refold.sandbox.worker import Worker

T = TypeVar("T")


class BackgroundWorker:
    """Runs calls in order in one child process. A thread could not, because of the GIL."""

    def __init__(self, worker: Worker, thread: ThreadPoolExecutor) -> None:
        self._worker, self._thread = worker, thread

    def start(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start a call, whose result or error is that of `Worker.call`. Paths must be absolute."""
        return self._thread.submit(self._worker.call, function, *arguments)


@contextmanager
def background_worker(descriptors: Sequence[int] = ()) -> Iterator[BackgroundWorker]:
    """Yield a worker that has these descriptors open. The end of the block kills it."""
    with closing(Worker(descriptors=descriptors)) as worker, ThreadPoolExecutor(1) as thread:
        try:
            yield BackgroundWorker(worker, thread)
        finally:
            worker.kill()
