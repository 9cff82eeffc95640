"""Parse source files in a worker process, because a file can crash or stall a grammar."""

import resource
import signal
import threading
import weakref
from collections.abc import Sequence

from refold.events.errors import RefoldError
from refold.sandbox.outline.languages import suffix_of
from refold.sandbox.outline.symbols import Symbol, symbols_in
from refold.sandbox.worker import Worker, WorkerDied

LIMIT_S = 5  # The processor time that one file may take.


class Outliner:
    """Finds the symbols in source files. Its process starts on first use."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._lock = threading.RLock()

    def symbols_in(self, path: str, lines: Sequence[str]) -> list[Symbol]:
        """Return a file's symbols, or none if the file crashes or stalls its grammar."""
        if not (suffix := suffix_of(path)):
            return []
        with self._lock:
            if not self._worker:
                self._worker = Worker()
                self._close_worker = weakref.finalize(self, self._worker.close)
            try:
                return self._worker.call(_symbols_in_time, f"file{suffix}", lines)
            except WorkerDied as error:
                self.close()
                if error.returncode > 0:
                    raise RefoldError(f"the parser failed: {error}") from error
                return []
            except BaseException:
                self.close()  # Otherwise the next file would get this file's result.
                raise

    def close(self) -> None:
        """Stop the process. The next call starts a new one."""
        with self._lock:
            if self._worker:
                self._worker = None
                self._close_worker()


def _symbols_in_time(path: str, lines: Sequence[str]) -> list[Symbol]:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, LIMIT_S)  # The signal ends the process.
    return symbols_in(path, lines)
