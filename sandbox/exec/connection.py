"""Connects refold to one supervisor over a socket. supervisor.py describes the messages."""

import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import anyio

from refold.events.errors import last_line
from refold.sandbox.exec.backends import seccomp
from refold.sandbox.exec.policy import LaunchSpec, Unusable
from refold.sandbox.processes import process_ids

START_LIMIT_S = 10
STOP_LIMIT_S = 3
MOST_DESCRIPTORS = 8


class SupervisorConnection:
    def __init__(self, launch: LaunchSpec, before_start: Callable[[], None] | None = None) -> None:
        self._launch = launch
        self._channel, theirs = socket.socketpair()
        python = [os.path.realpath(sys.executable), "-I", "-S", "-", str(theirs.fileno())]
        try:
            # The source goes in on stdin, as the folder that refold is installed in may be hidden.
            with theirs, Path(__file__).with_name("supervisor.py").open("rb") as source:
                self._process = subprocess.Popen(
                    [*launch.wrapper, *python],
                    stdin=source,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    cwd="/",
                    env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    preexec_fn=before_start,
                )
        except (OSError, subprocess.SubprocessError) as error:
            self._channel.close()
            raise Unusable(f"does not start ({error})") from error

    async def start(self, end_time_file: int, *, new_network: bool = False) -> dict[str, int]:
        """Start the supervisor, which also tests the backend. Return the descriptors it opened."""
        launch = self._launch
        try:
            filters = seccomp.filters(launch, self._process.pid) if launch.filtered else []
            settings = {"filters": filters, "new_network": new_network}
            self.send(settings, {"stamp": end_time_file, "scope": launch.scope})
            with anyio.move_on_after(START_LIMIT_S):
                if (opened := await receive_descriptors(self._channel)) is not None:
                    return opened
        except BaseException:
            self.close()
            raise
        complaint = last_line(self.close())
        raise Unusable(f"does not start ({complaint or 'no reason given'})")

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_own_loopback(self) -> bool:
        return self._launch.has_own_loopback

    @property
    def alive(self) -> bool:
        return self._channel.fileno() >= 0 and self._process.poll() is None

    @property
    def has_hung_up(self) -> bool:
        """Whether the supervisor has closed its socket.

        It sends nothing here after starting, so this shows its death before `alive` does.
        """
        try:
            return not self._channel.recv(1, socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def send(self, message: Mapping[str, object], descriptors: Mapping[str, int | None]) -> None:
        given = {name: number for name, number in descriptors.items() if number is not None}
        body = marshal.dumps({**message, "descriptors": list(given)})
        with suppress(OSError):  # If the supervisor is gone, reading its answer will report that.
            socket.send_fds(self._channel, [len(body).to_bytes(4)], list(given.values()))
            self._channel.sendall(body)

    async def new_socket(self, family: int) -> socket.socket:
        """Return a TCP socket that belongs to the sandbox's loopback."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self.send({"family": int(family)}, {"control": theirs.fileno()})
            if not (opened := await receive_descriptors(ours)):
                raise ConnectionRefusedError
        return socket.socket(fileno=opened["socket"])

    def close(self) -> str:
        """End the supervisor and all of its descendants. Return what it wrote to stderr."""
        if self._channel.fileno() < 0:
            return ""
        self.send({"goodbye": True}, {})
        self._channel.close()
        complaint = b""
        with suppress(subprocess.TimeoutExpired):
            complaint = self._process.communicate(timeout=STOP_LIMIT_S)[1]
        if self._process.returncode != 0:
            _kill_session(self._process.pid)
            self._process.kill()
            self._process.wait()
        return complaint.decode(errors="replace")


async def receive_descriptors(channel: socket.socket) -> dict[str, int] | None:
    """Receive named descriptors from the supervisor. Return None if it is gone."""
    await anyio.wait_readable(channel)
    try:
        header, numbers, _, _ = socket.recv_fds(channel, 4, MOST_DESCRIPTORS)
        names = marshal.loads(channel.recv(int.from_bytes(header)))["descriptors"]
    except (OSError, EOFError):
        return None
    for number in numbers:
        os.set_inheritable(number, False)
    return dict(zip(names, numbers, strict=True))


def _kill_session(leader: int) -> None:
    """Kill the processes of a supervisor that hangs, or was itself killed from outside."""
    for pid in process_ids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
