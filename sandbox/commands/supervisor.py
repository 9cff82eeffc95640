"""The small process that starts each command and sees to it that nothing outlives it.

This is a program, run as `python -I -S` and never imported. It lives as long as the session,
because confining a process costs several times more than starting one. It imports almost
nothing, to stay quick and small. connection.py is the other end of its socket.

Commands cannot signal or trace it: under bubblewrap it is their PID 1, and under Landlock it
stays outside the ruleset that each of them enters.

A request is a four-byte length and that much marshalled data. The first holds the settings.
Each later one holds a command and carries the pipe for its output, or is empty, which means stop.
"""

import _signal  # type: ignore[import-not-found]  # The public modules import enum, and more.
import _socket
import ctypes
import marshal
import os
import select
import struct
import sys
import time

LINGER_S = 0.1  # For what is about to end by itself, such as the tee in `> >(tee log)`.
GRACE_S = 0.3  # Between SIGTERM and SIGKILL: time for git to remove its lock files.

SET_DUMPABLE, SET_SECCOMP, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS = 4, 22, 36, 38
SECCOMP_FILTER = 2
LANDLOCK_RESTRICT_SELF = 446
CAPABILITY_VERSION = 0x20080522
CAP_DAC_OVERRIDE = 1 << 1
IGNORED = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGPIPE, _signal.SIGXFSZ)

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes) -> None:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if getattr(libc, function)(*words) < 0:
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")


def give_up_privileges(seccomp: bytes) -> None:
    call("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # Root keeps the right to edit a project that another user owns. Neither backend yields to it.
    header, held = struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24)
    call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & CAP_DAC_OVERRIDE
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
    code = ctypes.create_string_buffer(seccomp)
    program = struct.pack("HP", len(seccomp) // 8, ctypes.addressof(code))
    call("prctl", SET_SECCOMP, SECCOMP_FILTER, program, 0, 0)
    call("prctl", SET_DUMPABLE, 0, 0, 0, 0)


def descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def signal_descendants(number: int) -> None:
    for pid in [-1] if os.getpid() == 1 else descendants():
        try:
            os.kill(pid, number)
        except OSError:
            continue


class Supervisor:
    def __init__(self, channel: int) -> None:
        self.channel = _socket.socket(fileno=channel)
        settings = marshal.loads(self.receive()[0])
        self.environment: dict[bytes, bytes] = settings["environment"]
        self.ruleset: int | None = settings["ruleset"]
        self.stamp: int = settings["stamp"]
        self.codes: dict[int, int] = {}

        self.child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        for number in IGNORED:
            _signal.signal(number, _signal.SIG_IGN)
        for descriptor in filter(None, (channel, self.ruleset, self.stamp)):
            os.set_inheritable(descriptor, False)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        call("prctl", SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        give_up_privileges(settings["seccomp"])

    def receive(self) -> tuple[bytes, int]:
        header, extras, _, _ = self.channel.recvmsg(
            4, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC
        )
        if not header:
            raise ConnectionError
        size = int.from_bytes(header)
        body = self.channel.recv(size, _socket.MSG_WAITALL) if size else b""
        return body, struct.unpack("i", extras[0][2])[0] if extras else -1

    def serve(self) -> None:
        self.channel.send(b"ready")
        while True:
            request, output = self.receive()
            if request:  # A stop can cross with the end of the command that it was meant for.
                arguments, workdir = marshal.loads(request)
                self.channel.send(b"%d %d" % self.run(arguments, workdir, output))

    def run(self, arguments: list[bytes], workdir: bytes, output: int) -> tuple[int, bool]:
        """Return the exit code, and whether the shell left processes that had to be ended."""
        os.pwrite(self.stamp, b"%20d" % 0, 0)
        self.codes.clear()
        shell = self.spawn(arguments, workdir, output)
        os.close(output)
        try:
            while shell not in self.codes and self.wait(None, self.channel.fileno()):
                self.reap()
            left_running = shell in self.codes and not self.all_end_within(LINGER_S)
        finally:
            self.end_all()
            os.pwrite(self.stamp, b"%20d" % time.time_ns(), 0)
        return self.codes[shell], left_running

    def spawn(self, arguments: list[bytes], workdir: bytes, output: int) -> int:
        if pid := os.fork():
            return pid
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.setpgid(0, 0)
            for number in IGNORED:
                _signal.signal(number, _signal.SIG_DFL)
            if self.ruleset is not None:
                call("syscall", LANDLOCK_RESTRICT_SELF, self.ruleset, 0)
            os.chdir(workdir)
            os.execve(arguments[0], arguments, self.environment | {b"PWD": workdir})
        except (OSError, ValueError) as error:
            os.write(2, os.fsencode(f"cannot start the command: {error}\n"))
        finally:
            os._exit(126)

    def wait(self, timeout_s: float | None, *others: int) -> bool:
        """Sleep until a child ends. False if time ran out, or one of the others has input."""
        poll = select.poll()
        for descriptor in (self.child_ended, *others):
            poll.register(descriptor, select.POLLIN)
        ready = dict(poll.poll(None if timeout_s is None else max(timeout_s, 0) * 1000))
        return list(ready) == [self.child_ended] and bool(os.read(self.child_ended, 4096))

    def reap(self) -> bool:
        """True if no process is left. Orphans become our children, so none is missed."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                self.codes[ended[0]] = code if code >= 0 else 128 - code
        except ChildProcessError:
            return True
        return False

    def all_end_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.reap():
            if time.monotonic() >= deadline:
                return False
            self.wait(deadline - time.monotonic())
        return True

    def end_all(self) -> None:
        number, patience_s = _signal.SIGTERM, GRACE_S
        while not self.reap():
            signal_descendants(number)
            self.all_end_within(patience_s)
            number, patience_s = _signal.SIGKILL, 0.01


if __name__ == "__main__":
    try:
        Supervisor(int(sys.argv[1])).serve()
    except ConnectionError:
        os._exit(0)  # refold has closed the sandbox, or died.
