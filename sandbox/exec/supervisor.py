"""The small process that starts each command and sees to it that nothing outlives refold.

This is a program, run as `python -I -S` and never imported. It lives as long as the session,
because confining a process costs several times more than starting one. It imports almost
nothing, to stay quick and small. connection.py is the other end of its socket.

Confined commands cannot signal or trace it: under bubblewrap it is their PID 1, and under
Landlock it stays outside the ruleset that each of them enters.

A message is a four-byte length and a marshalled dict, whose "descriptors" names those that
come with it. The first holds the settings, and is answered in kind. Each later one is a job,
with a socket of its own. There the supervisor writes the shell's exit code, with a "+" if the
job has other processes, and hangs up when it has none. refold hangs up to say stop. A message
with a "family" asks instead for a new socket on the sandbox's loopback, and one with "goodbye"
comes before refold closes the socket. If the socket closes without that, refold has died.
"""

import _signal  # type: ignore[import-not-found]  # The public modules import enum, and more.
import _socket
import ctypes
import marshal
import os
import resource
import select
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

GRACE_S = 0.3  # Between SIGTERM and SIGKILL: time for git to remove its lock files.
GIVE_UP_S = 2  # Outside the sandbox, sudo can start what we may not kill.
HEARTBEAT_S = 1  # The interval for touching the end time file, which dates a kill of this process.
EVENTS_BYTES = 8 << 20  # More than a full inotify queue holds.
LINUX = sys.platform == "linux"

SET_DUMPABLE, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS = 4, 36, 38
SECCOMP_SET_FILTER = 1
LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF, PATH_BENEATH, READ_AND_WRITE = 445, 446, 1, 6
CAPABILITY_VERSION = 0x20080522
CAP_DAC_OVERRIDE = 1 << 1
# Children inherit this limit and Linux no longer uses it, so it can mark a job's processes. It is
# lowered by the shell's process id, and above those bits by the number that the recorder reads.
RLIMIT_LOCKS, PID_BITS = 10, 22
IGNORED = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGPIPE, _signal.SIGXFSZ)

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*words)
    if result < 0:
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def receive(channel: _socket.socket) -> "dict[str, Any]":
    header, extras, _, _ = channel.recvmsg(4, _socket.CMSG_SPACE(32))
    if not header:
        raise EOFError
    message = marshal.loads(channel.recv(int.from_bytes(header), _socket.MSG_WAITALL))
    numbers = memoryview(extras[0][2] if extras else b"").cast("i").tolist()
    for number in numbers:
        os.set_inheritable(number, False)
    return {**message, "descriptors": dict(zip(message["descriptors"], numbers, strict=True))}


def hand_over(channel: _socket.socket, descriptors: dict[str, int]) -> None:
    body = marshal.dumps({"descriptors": list(descriptors)})
    numbers = struct.pack(f"{len(descriptors)}i", *descriptors.values())
    extras = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if numbers else []
    channel.sendmsg([len(body).to_bytes(4) + body], extras)
    for number in descriptors.values():
        os.close(number)


def send_socket(control: int, family: int) -> None:
    channel = _socket.socket(fileno=control)
    try:
        hand_over(channel, {"socket": _socket.socket(family).detach()})
    except OSError:
        pass  # Hanging up is the answer.
    finally:
        channel.close()


def give_up_privileges(filters: list[tuple[int, int, bytes]]) -> dict[str, int]:
    """Install the first filter that the kernel takes. Return its listener, if it has one."""
    # Root keeps the right to edit a project that another user owns. That right does not override
    # either backend.
    header, held = struct.pack("Ii", CAPABILITY_VERSION, 0), bytes(24)
    call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & CAP_DAC_OVERRIDE
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
    call("prctl", SET_DUMPABLE, 0, 0, 0, 0)
    for seccomp, flags, instructions in filters:
        code = ctypes.create_string_buffer(instructions)
        program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(code))
        try:
            listener = call("syscall", seccomp, SECCOMP_SET_FILTER, flags, program)
        except OSError:
            continue
        return {"calls": listener} if flags else {}
    raise OSError("seccomp: the kernel takes no filter")


def family_tree() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                parent = int(file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    return children


def own_children() -> list[int]:
    try:
        with open("/proc/thread-self/children", "rb") as file:
            return list(map(int, file.read().split()))
    except OSError:
        return family_tree().get(os.getpid(), [])


def kill(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


class SupervisedProcess:
    def __init__(self, request: "dict[str, Any]", first_mark: int) -> None:
        given: dict[str, int] = request["descriptors"]
        self.control = _socket.socket(fileno=given.pop("control"))
        self.code: int | None = None
        self.reported = False
        self.stopped_at: float | None = None
        self.roots: list[int] = []  # Those of its processes that are our children.
        try:
            if "output" not in given:
                self.open_terminal(given)
            self.shell = os.fork()
            if not self.shell:
                self.become(request, first_mark)
        except OSError:  # Running out of processes or terminals must not end the other jobs.
            self.shell = 0
            self.control.close()
        finally:
            for number in set(given.values()):
                os.close(number)

    def open_terminal(self, given: dict[str, int]) -> None:
        """Open a terminal for the job.

        This is done here because bubblewrap has its own /dev/pts.
        """
        master, given["terminal"] = os.openpty()
        given["input"] = given["output"] = given["terminal"]
        if "ruleset" in given:
            rule = struct.pack("=Qi", READ_AND_WRITE, given["terminal"])
            call("syscall", LANDLOCK_ADD_RULE, given["ruleset"], PATH_BENEATH, rule, 0)
        hand_over(self.control, {"terminal": master})

    def become(self, request: "dict[str, Any]", first_mark: int) -> None:
        given, arguments, workdir = request["descriptors"], request["arguments"], request["workdir"]
        try:
            os.dup2(given.get("input", 0), 0)
            os.dup2(given["output"], 1)
            os.dup2(given["output"], 2)
            if "terminal" in given:
                os.login_tty(os.dup(0))
            else:
                os.setpgid(0, 0)
            for number in IGNORED:
                _signal.signal(number, _signal.SIG_DFL)
            if LINUX:
                mark = first_mark - (request["owner"] << PID_BITS | os.getpid())
                resource.setrlimit(RLIMIT_LOCKS, (mark, mark))
            if "ruleset" in given:
                call("syscall", LANDLOCK_RESTRICT_SELF, given["ruleset"], 0)
            os.chdir(workdir)
            os.execve(arguments[0], arguments, request["environment"] | {b"PWD": workdir})
        except (OSError, ValueError) as error:
            os.write(2, os.fsencode(f"cannot start the command: {error}\n"))
        finally:
            os._exit(126)

    def signal(self, number: int) -> None:
        found, children = list(self.roots), family_tree() if LINUX else {}
        for pid in found:
            found += children.pop(pid, [])
        for pid in found:
            kill(pid, number)

    def advance(self, *, stop: bool) -> bool:
        """Report the job's state, and continue stopping it if asked.

        Return True once it is over.
        """
        if self.code is not None and not self.reported:
            self.reported = True
            try:  # noqa: SIM105
                self.control.send(b"%d%s" % (self.code, b"+" if self.roots else b""))
            except OSError:
                pass
        if self.stopped_at is None:
            if stop:
                self.stopped_at = time.monotonic()
                self.signal(_signal.SIGTERM)
        elif (waited_s := time.monotonic() - self.stopped_at) > GRACE_S:
            self.signal(_signal.SIGKILL)
            if waited_s > GIVE_UP_S:
                return True
        return self.reported and not self.roots


class Supervisor:
    def __init__(self, channel: int) -> None:
        os.set_inheritable(channel, False)
        self.channel = _socket.socket(fileno=channel)
        self.jobs: dict[int, SupervisedProcess] = {}  # By the shell's process id.
        settings = receive(self.channel)
        self.end_time_file: int = settings["descriptors"]["stamp"]
        self.pulsed_at = time.monotonic()
        self.events: tuple[int, ...] = ()  # The recorder's: see recording/event_queue.py.

        self.child_ended, wake = os.pipe()
        os.set_blocking(wake, False)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        for number in IGNORED:
            _signal.signal(number, _signal.SIG_IGN)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

        self.first_mark, answer = 0, {}
        if LINUX:
            call("prctl", SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            self.first_mark = resource.getrlimit(RLIMIT_LOCKS)[1] % (1 << 62)
        if settings["new_network"]:
            answer["network"] = os.open("/proc/self/ns/net", os.O_RDONLY)
            answer["socket"] = _socket.socket().detach()
        if settings["filters"]:
            call("prctl", SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            if scope := settings["descriptors"].get("scope"):
                call("syscall", LANDLOCK_RESTRICT_SELF, scope, 0)
            answer |= give_up_privileges(settings["filters"])
        hand_over(self.channel, answer)

    def serve(self) -> None:
        has_died = True
        try:
            while "goodbye" not in (request := self.next_request()):
                given = request["descriptors"]
                if "queue" in given:
                    for number in self.events:
                        os.close(number)
                    self.events = given.pop("batch"), given.pop("queue")
                if "family" in request:
                    send_socket(given["control"], request["family"])
                elif (job := SupervisedProcess(request, self.first_mark)).shell:
                    self.jobs[job.shell] = job
            has_died = False
        finally:
            # When refold dies, a job may see that and end before this socket closes.
            is_unset = not int(os.pread(self.end_time_file, 20, 0))
            was_running = bool(self.jobs) or (has_died and is_unset)
            while self.jobs:
                self.step(stop_all=True)
            ended_ns = time.time_ns()
            if has_died and self.events:
                self.save_events(*self.events)
            if was_running:
                os.pwrite(self.end_time_file, b"%20d" % ended_ns, 0)

    def next_request(self) -> "dict[str, Any]":
        while self.channel not in self.step(self.channel):
            pass
        return receive(self.channel)

    def save_events(self, batch: int, queue: int) -> None:
        """Add the events that the recorder has not handled to the end time file."""
        try:
            events = os.pread(batch, EVENTS_BYTES, 0)
            os.pwrite(batch, bytes(len(events)), 0)  # The session may have other supervisors.
            if select.select([queue], [], [], 0)[0]:
                events += os.read(queue, EVENTS_BYTES)
            os.pwrite(self.end_time_file, events, os.fstat(self.end_time_file).st_size)
        except OSError:
            pass  # Recovery then has only the end time to go by.

    def step(self, *others: _socket.socket, stop_all: bool = False) -> "list[Any]":
        """Sleep until something happens, and update the jobs.

        Return the sockets that have input.
        """
        running = [job.control for job in self.jobs.values() if job.stopped_at is None]
        timeout_s = None
        if self.jobs:
            timeout_s = HEARTBEAT_S if LINUX else 0.2  # macOS does not report orphans.
        if stop_all or len(running) < len(self.jobs):
            timeout_s = 0.01
        watched: list[int | _socket.socket] = [self.child_ended, *running, *others]
        ready = select.select(watched, [], [], timeout_s)[0]
        if self.jobs and time.monotonic() - self.pulsed_at >= HEARTBEAT_S:
            self.pulsed_at = time.monotonic()
            try:  # noqa: SIM105
                os.pwrite(self.end_time_file, b" ", 0)  # Unlike utime, this is never paused.
            except OSError:
                pass
        if self.child_ended in ready:
            os.read(self.child_ended, 4096)
        self.find_processes()
        for job in list(self.jobs.values()):
            if job.advance(stop=stop_all or job.control in ready):
                self.jobs.pop(job.shell).control.close()
        return ready

    def find_processes(self) -> None:
        """Find each job's processes. Orphans become our children, so on Linux none is missed."""
        children = own_children() if self.reap() and LINUX else []
        for job in self.jobs.values():
            job.roots = [] if LINUX or not kill(-job.shell, 0) else [-job.shell]
        for pid in children:
            if owner := self.jobs.get(pid) or self.jobs.get(self.marked_shell(pid)):
                owner.roots.append(pid)
            else:
                kill(pid, _signal.SIGKILL)

    def marked_shell(self, pid: int) -> int:
        try:
            return (self.first_mark - resource.prlimit(pid, RLIMIT_LOCKS)[1]) % (1 << PID_BITS)
        except OSError:
            return 0

    def reap(self) -> bool:
        """Reap the children that have exited. Return True if any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (job := self.jobs.get(ended[0])) and job.code is None:
                    code = os.waitstatus_to_exitcode(ended[1])
                    job.code = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True


if __name__ == "__main__":
    try:  # noqa: SIM105
        Supervisor(int(sys.argv[1])).serve()
    except (EOFError, ConnectionError):
        pass  # refold has died.
    os._exit(0)
