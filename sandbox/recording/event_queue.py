"""An inotify queue that loses no event when refold is killed.

The kernel moves each batch of events straight into shared memory, where it stays until it has been
handled. The supervisor of the commands holds that memory and the queue. If refold dies, it saves
both, so that recovery can see who closed the files that were open.
"""

import mmap
import os
from collections.abc import Iterator

from refold.sandbox.files.inotify import Inotify, parse_events
from refold.sandbox.kernel import call

_BATCH_BYTES = 64 * 1024
_MFD_CLOEXEC = 1


class EventQueue(Inotify):
    def __init__(self) -> None:
        super().__init__()
        # Python builds for older systems, such as conda's, have no `os.memfd_create`.
        self._memory = os.fdopen(call("memfd_create", b"events", _MFD_CLOEXEC), "r+b", 0)
        self._memory.truncate(_BATCH_BYTES)
        self._batch = mmap.mmap(self._memory.fileno(), _BATCH_BYTES)

    @property
    def descriptors(self) -> dict[str, int]:
        """What a supervisor needs in order to save the events that were not handled."""
        return {"batch": self._memory.fileno(), "queue": self.fileno()}

    def batches(self, limit: int) -> Iterator[Iterator[tuple[int, int, str]]]:
        """Yield up to `limit` batches. Asking for the next one marks the last as handled."""
        for _ in range(limit):
            if not (size := self.read_into(self._batch)):
                return
            yield parse_events(self._batch[:size])
            self._batch[:size] = bytes(size)  # Zeros are read as events of no watch.

    def close(self) -> None:
        super().close()
        self._batch.close()
        self._memory.close()
