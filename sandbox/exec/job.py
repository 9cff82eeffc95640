"""Represents one running command, together with all the processes that it started.

The event loop calls back when there is output, so a job needs no task and nobody to wait for it.
"""

import asyncio
import os
import signal
import socket
import sys
import termios
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from msgspec import Struct

from refold.sandbox.exec.activity import Activity, activity_of
from refold.sandbox.exec.connection import STOP_LIMIT_S, SupervisorConnection, receive_descriptors
from refold.sandbox.exec.policy import CommandSpec

CHUNK = 1 << 16
CHUNKS_BUFFERED = 256  # More than a pipe or a terminal can hold, at a terminal's 4 KiB a read.
ARRIVAL_S = 1
KILLED = 128 + signal.SIGKILL
TERMINAL_SIZE = (40, 120)
END_OF_FILE = b"\x04"


class Exit(Struct, frozen=True):
    code: int  # 128 + N after signal N.
    timed_out: bool = False
    notes: tuple[str, ...] = ()  # For the model and the user.
    blocked: bool = False  # The sandbox seems to have refused something that the command tried.


class Process:
    def __init__(
        self, connection: SupervisorConnection, on_output: Callable[[bytes], None]
    ) -> None:
        self.exit: Exit | None = None  # Set once the shell has exited.
        self.alive = True  # Whether any of its processes is still running.
        self.stopped = False  # Whether refold stopped it before the shell had exited.
        # Called when the shell exits, and again if other processes outlast it.
        self.on_change: list[Callable[[], object]] = []
        self.on_background: Callable[[], object] = lambda: None
        self.explain: Callable[[Exit], Exit] = lambda ended: ended  # Adds notes and `blocked`.
        self.notes_so_far: Callable[[], list[str]] = list  # For while the shell still runs.
        self.before_stop: Callable[[], Awaitable[object]] | None = None
        self._connection, self._on_output = connection, on_output
        self._loop = asyncio.get_running_loop()
        self._exited, self._ended = asyncio.Event(), asyncio.Event()
        self._failure: Exception | None = None
        self._output: int | None = None
        self._input: int | None = None
        self._unsent = bytearray()
        self._input_ends = False
        self._tty = False
        self._owner = 0

    async def start(self, command: CommandSpec, **descriptors: int | None) -> None:
        """Ask the supervisor to run a command, and send it these descriptors too."""
        self._control, control = socket.socketpair()
        self._tty, self._owner = command.tty, command.owner
        theirs: dict[str, int] = {}
        if not command.tty:
            self._output, theirs["output"] = os.pipe()
            if command.stdin:
                theirs["input"], self._input = os.pipe()
        request = {
            "arguments": command.arguments,
            "workdir": os.fsencode(command.workdir),
            "environment": command.environment,
            "owner": command.owner,
        }
        self._connection.send(request, {**descriptors, **theirs, "control": control.fileno()})
        self._in_transit = control
        if sys.platform == "darwin":  # There, a socket can break if it is closed before it arrives.
            self._loop.call_later(ARRIVAL_S, control.close)
        else:
            control.close()
        for number in theirs.values():
            os.close(number)
        if command.tty:
            with anyio.move_on_after(STOP_LIMIT_S, shield=True):
                if opened := await receive_descriptors(self._control):
                    self._output, self._input = opened["terminal"], os.dup(opened["terminal"])
                    termios.tcsetwinsize(self._output, TERMINAL_SIZE)
        if self._input is not None:
            os.set_blocking(self._input, False)
        if self._output is not None:
            os.set_blocking(self._output, False)
            self._loop.add_reader(self._output, self._relay)
        self._loop.add_reader(self._control.fileno(), self._read_exit_code)

    async def wait(self) -> Exit:
        """Wait for the shell to exit. An error in `on_output` stops the job and is raised here."""
        await self._exited.wait()
        if self._failure:
            await self.stop()
        assert self.exit
        return self.exit

    def activity(self) -> Activity:
        activity = activity_of(self._connection.pid, self._owner)
        if self._tty and self._input is not None:
            with suppress(termios.error):  # Editors and menus turn line editing off to read keys.
                if not termios.tcgetattr(self._input)[3] & termios.ICANON:
                    return activity._replace(reads_input=True)
        return activity

    def open_port(self, port: int) -> int:
        """Let the user's programs reach a port of this job, for as long as the job runs.

        Return the port on the host's loopback that leads to it.
        """
        from refold.sandbox.exec.network.ports import PortForwarder

        if not self._connection.has_own_loopback:
            return port
        forwarder = PortForwarder(port, self._connection.new_socket)
        self.on_change.insert(0, lambda: None if self.alive else forwarder.close())
        return forwarder.host_port

    def to_background(self) -> None:
        """Mark it as a background job, which means that the user may work at the same time."""
        self._guarded(self.on_background)

    async def wait_for_all(self) -> None:
        await self._ended.wait()

    async def stop(self) -> Exit:
        """End every process. This cannot be cancelled, and takes a few seconds at most."""
        with anyio.move_on_after(STOP_LIMIT_S, shield=True):
            if self.before_stop:
                self.stopped |= self.exit is None
                await self.before_stop()
        if self.alive:
            self._ask_to_stop()
            with anyio.move_on_after(STOP_LIMIT_S, shield=True):
                await self._ended.wait()
        if self.alive:
            self._connection.close()
            self._conclude(KILLED, others_left=False)
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        return self._add_notes()

    @property
    def accepts_input(self) -> bool:
        return self._input is not None and not self._input_ends

    async def write(self, data: bytes) -> None:
        """Send input, and buffer what the job does not read yet.

        The input is dropped unless `accepts_input` is true.
        """
        if self.accepts_input:
            self._unsent += data
            self._feed()

    def close_stdin(self) -> None:
        if self.accepts_input:
            if self._tty:
                self._unsent += END_OF_FILE
            self._input_ends = True
            self._feed()

    def _feed(self) -> None:
        assert self._input is not None
        try:
            while self._unsent:
                del self._unsent[: os.write(self._input, self._unsent)]
        except BlockingIOError:
            self._loop.add_writer(self._input, self._feed)
            return
        except OSError:
            self._input_ends = True
        self._loop.remove_writer(self._input)
        if self._input_ends:
            self._close_input()

    def _relay(self) -> bool:
        """Pass on one chunk of output, if there is one."""
        if self._output is None:
            return False
        try:
            chunk = os.read(self._output, CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            chunk = b""  # A terminal reports this error when no process has it open.
        if not chunk:
            self._loop.remove_reader(self._output)
        elif not self._failure:
            self._guarded(lambda: self._on_output(chunk))
        return bool(chunk)

    def _read_exit_code(self) -> None:
        """Read the shell's exit code, with a "+" if other processes are left."""
        answer = b""
        self._in_transit.close()
        with suppress(OSError):
            answer = self._control.recv(64)
        if not answer and self._connection.has_hung_up:
            self._connection.close()
        self._conclude(int(answer.rstrip(b"+") or KILLED), others_left=answer.endswith(b"+"))

    def _conclude(self, code: int, *, others_left: bool) -> None:
        for _ in range(CHUNKS_BUFFERED):
            if not self._relay():
                break
        if not others_left:
            self.alive = False
            self._release()
            self._ended.set()
        self.exit = self.exit or Exit(code)
        self._exited.set()
        for listener in self.on_change:
            self._guarded(listener)
        self._add_notes()

    def _add_notes(self) -> Exit:
        assert self.exit
        self.exit = self.explain(self.exit)
        return self.exit

    def _guarded(self, action: Callable[[], object]) -> None:
        """Run an event loop callback, and keep any error for the task that waits."""
        try:
            action()
        except Exception as error:
            self._failure = self._failure or error
            self._ask_to_stop()

    def _ask_to_stop(self) -> None:
        self.stopped |= self.exit is None
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def _release(self) -> None:
        self._loop.remove_reader(self._control)
        self._control.close()
        self._close_input()
        if self._output is not None:
            self._loop.remove_reader(self._output)
            os.close(self._output)
        self._output = None

    def _close_input(self) -> None:
        if self._input is not None:
            self._loop.remove_writer(self._input)
            os.close(self._input)
        self._input = None
        self._unsent.clear()
