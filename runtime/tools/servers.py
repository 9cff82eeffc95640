"""Opens the ports of background jobs to the user's browser, on loopback only."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress

from refold.events.types import PortOpened
from refold.sandbox.exec import Process

MAX_PORTS = 10  # For one job.
_FIRST_EPHEMERAL_PORT = 32768
_POLL_S = 1


class JobPorts:
    """Watches one job until it ends, and calls `on_open` for each port that it opens.

    `output` returns the end of the job's output.
    """

    def __init__(
        self,
        job: int,
        process: Process,
        output: Callable[[], str],
        on_open: Callable[[PortOpened], None],
    ) -> None:
        self._job, self._process, self._output, self._on_open = job, process, output, on_open
        self._seen: set[int] = set()
        self._untold: list[PortOpened] = []
        self._poll()

    def new_notes(self) -> list[str]:
        """Return what the model has not been told yet."""
        self._open_new_ports()
        untold, self._untold = self._untold, []
        return [
            f"The user can open port {each.port} at {each.url} while the job runs."
            for each in untold
        ]

    def _poll(self) -> None:
        if self._process.alive:
            self._open_new_ports()
            asyncio.get_running_loop().call_later(_POLL_S, self._poll)

    def _open_new_ports(self) -> None:
        for port in sorted(self._process.activity().ports - self._seen):
            # Test runners and build tools listen on random ports that are not meant for people.
            is_named = re.search(rf"(?<!\d){port}(?!\d)", self._output())
            if len(self._seen) < MAX_PORTS and (port < _FIRST_EPHEMERAL_PORT or is_named):
                self._seen.add(port)
                with suppress(OSError):  # The job is still useful to other commands.
                    host_port = self._process.open_port(port)
                    self._untold.append(PortOpened(job=self._job, port=port, host_port=host_port))
                    self._on_open(self._untold[-1])
