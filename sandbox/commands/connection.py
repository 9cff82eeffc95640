"""refold's end of the socket to one supervisor. supervisor.py describes the messages."""

import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
from msgspec import Struct

from refold.sandbox.commands import seccomp
from refold.sandbox.commands.policy import Launch, Unusable

START_LIMIT_S = 10
STOP_LIMIT_S = 3
CHUNK = 1 << 16
KILLED = 128 + signal.SIGKILL


class Ending(Struct, frozen=True):
    code: int
    timed_out: bool = False
    left_running: bool = False


class Connection:
    """Runs one command at a time."""

    def __init__(self, launch: Launch, stamp: int) -> None:
        self._launch = launch
        self._stamp = stamp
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
                    pass_fds=list(filter(None, (theirs.fileno(), stamp, launch.ruleset))),
                    start_new_session=True,
                )
        except OSError as error:
            self._channel.close()
            raise Unusable(f"cannot run {error.filename}: {error.strerror}") from error
        finally:
            if launch.ruleset is not None:
                os.close(launch.ruleset)

    async def start(self, environment: Mapping[str, str]) -> None:
        """Find out whether the backend works, by using it."""
        try:
            self._send(
                {
                    "environment": {os.fsencode(k): os.fsencode(v) for k, v in environment.items()},
                    "seccomp": seccomp.program(self._launch, self._process.pid),
                    "ruleset": self._launch.ruleset,
                    "stamp": self._stamp,
                }
            )
            with anyio.move_on_after(START_LIMIT_S):
                await anyio.wait_readable(self._channel)
                if self._receive():
                    return
        except BaseException:
            self.close()
            raise
        complaint = self.close().strip().rpartition("\n")[2]
        raise Unusable(f"does not start ({complaint or 'no reason given'})")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def run(
        self,
        arguments: Sequence[bytes],
        workdir: Path,
        timeout_s: float,
        on_output: Callable[[bytes], None],
    ) -> Ending:
        """However this ends, all of the command's processes have ended first."""
        output, theirs = os.pipe()
        os.set_blocking(output, False)
        self._send((list(arguments), os.fsencode(workdir)), theirs)
        os.close(theirs)
        try:
            with anyio.move_on_after(timeout_s):
                await self._relay(output, on_output)
                return self._ending()
        except anyio.get_cancelled_exc_class():
            await self._stop(output, on_output)
            raise
        except BaseException:
            await self._stop(output, lambda _: None)  # It may be on_output that failed.
            raise
        else:
            return Ending((await self._stop(output, on_output)).code, timed_out=True)
        finally:
            os.close(output)

    async def _relay(self, output: int, on_output: Callable[[bytes], None]) -> None:
        """Hand over output until the supervisor has answered and the pipe is empty."""
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            selector.register(self._channel, selectors.EVENT_READ)
            while True:
                await anyio.wait_readable(selector.fileno())
                ready = [key.fileobj for key, _ in selector.select(0)]
                if ready == [self._channel] or (self._channel in ready and not self.alive):
                    return
                if output in ready:
                    if chunk := os.read(output, CHUNK):
                        on_output(chunk)
                    else:
                        selector.unregister(output)

    async def _stop(self, output: int, on_output: Callable[[bytes], None]) -> Ending:
        self._send(None)
        ending = None
        try:
            with anyio.move_on_after(STOP_LIMIT_S, shield=True):
                await self._relay(output, on_output)
                ending = self._ending()
        finally:
            if ending is None:
                self.close()
        return ending or Ending(KILLED)

    def _ending(self) -> Ending:
        if answer := self._receive():
            code, left_running = map(int, answer.split())
            return Ending(code, left_running=bool(left_running))
        self.close()
        return Ending(KILLED)

    def _send(self, message: object, *descriptors: int) -> None:
        body = b"" if message is None else marshal.dumps(message)  # type: ignore[arg-type]
        with suppress(OSError):  # A supervisor that is gone shows when its answer is read.
            header = len(body).to_bytes(4)
            if descriptors:
                socket.send_fds(self._channel, [header], descriptors)
                self._channel.sendall(body)
            else:
                self._channel.sendall(header + body)

    def _receive(self) -> bytes:
        try:
            return self._channel.recv(64)
        except OSError:
            return b""

    def close(self) -> str:
        """End the supervisor and all beneath it. Return what it said on stderr."""
        if self._channel.fileno() < 0:
            return ""
        self._channel.close()
        complaint = b""
        with suppress(subprocess.TimeoutExpired):
            complaint = self._process.communicate(timeout=STOP_LIMIT_S)[1]
        if self._process.returncode != 0:
            _kill_session(self._process.pid)
            self._process.wait()
        return complaint.decode(errors="replace")


def _kill_session(leader: int) -> None:
    """Do the work of a supervisor that hangs, or was itself killed from outside."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
