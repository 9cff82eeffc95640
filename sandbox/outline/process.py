"""Parse source files in worker processes, because a file can crash or stall a grammar."""

import gc
import resource
import signal
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from refold.events.errors import RefoldError
from refold.sandbox.outline.languages import suffix_of
from refold.sandbox.outline.symbols import Symbol, symbols_in
from refold.sandbox.worker import Worker, WorkerDied

LIMIT_S = 5  # The processor time that one file may take.

T = TypeVar("T")
Source = tuple[str, str]  # A file's path and text.
Describe = Callable[[str, list[str], list[Symbol]], T]  # Takes a file's path, lines and symbols.


class Outliner:
    """Finds the symbols in source files. Each thread that calls it at once gets a process."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        weakref.finalize(self, _close, self._idle)

    def describe_all(self, files: Sequence[Source], describe: Describe[T]) -> list[T]:
        """Return what `describe`, which runs in the worker, makes of each file.

        A file that crashes or stalls its grammar is described without symbols.
        """
        if any(text and suffix_of(path) for path, text in files):
            try:
                return self._in_worker(files, describe)
            except WorkerDied as error:
                if error.returncode > 0:
                    raise RefoldError(f"the parser failed: {error}") from error
            if len(files) > 1:  # Find out which file it was.
                return [self.describe_all([file], describe)[0] for file in files]
        return [describe(path, text.split("\n"), []) for path, text in files]

    def close(self, *, keep: int = 0) -> None:
        """Stop all but `keep` of the idle processes. A later call starts new ones."""
        _close(self._idle, keep)

    def _in_worker(self, files: Sequence[Source], describe: Describe[T]) -> list[T]:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = Worker()
        try:
            described: list[T] = worker.call(_describe_in_time, files, describe)
        except BaseException:
            worker.close()  # Otherwise the next files would get the result of these.
            raise
        self._idle.append(worker)
        return described


def _close(workers: list[Worker], keep: int = 0) -> None:
    while len(workers) > keep:
        workers.pop().close()


def _describe_in_time(files: Sequence[Source], describe: Describe[T]) -> list[T]:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.set_threshold(50_000)  # Parsing makes many objects, and no cycles.
    described = []
    for path, text in files:
        signal.setitimer(signal.ITIMER_PROF, LIMIT_S)  # The signal ends the process.
        lines = text.split("\n")
        described.append(describe(path, lines, symbols_in(path, lines) if text else []))
    return described
