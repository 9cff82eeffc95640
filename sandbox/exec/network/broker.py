"""Lets commands connect to each other's servers, and not to the host's.

No mount or Landlock rule tells one Unix socket, or one loopback server, from another. So seccomp
pauses each listen() and connect() for the broker. It takes the socket and a copy of the address,
and makes the call itself: a command that was merely told to go on could swap either meanwhile.
"""

import ctypes
import errno
import ipaddress
import os
import select
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from refold.sandbox.exec.backends.seccomp import INTERNET, PIDFD_GETFD
from refold.sandbox.exec.policy import LaunchSpec
from refold.sandbox.kernel import call, syscall
from refold.sandbox.recording.syscalls import PausedCall

PIDFD_OPEN = 434
LONGEST_ADDRESS = 128
DNS_PORT = 53
TCP_LISTEN = "0A"


class _Refused(OSError):
    """The address belongs to the host, and not to a command."""


class Broker:
    def __init__(self) -> None:
        self._sockets: set[int] = set()  # The inodes of the sandbox's TCP listeners.
        self._files: set[tuple[int, int, int]] = set()  # Its named Unix sockets.
        self._listening = threading.Lock()

    def own(self, listener: socket.socket) -> None:
        """Let commands connect to a listening socket."""
        self._sockets.add(os.fstat(listener.fileno()).st_ino)

    def handle(self, paused: PausedCall, launch: LaunchSpec, check: Callable[[], object]) -> int:
        """Make a paused call for a command, and return its error number or 0. This can block.

        `check` raises if the call is no longer waiting.
        """
        thread, name, arguments = paused
        descriptor, size = (ctypes.c_int(arguments[index]).value for index in (0, 2))
        address = b""
        try:
            with _socket_of(thread, descriptor) as theirs:
                address = b"" if name == "listen" else _memory_of(thread, arguments[1], size)
                # Until this check, the thread's id could have been reused by another process.
                check()
                family = theirs.family
                if name == "listen":
                    self._listen(theirs, thread, arguments[1] % (1 << 31), launch)
                else:
                    self._connect(theirs, thread, address, launch)
        except OSError as error:
            is_offline = error.errno == errno.ENETUNREACH and not launch.network
            if launch.recorder and (is_offline or isinstance(error, _Refused)):
                launch.recorder.refused(thread, _spelled(address))
            return error.errno or errno.EINVAL
        # A name server on the host's loopback is out of reach too, but UDP fails only later.
        is_lookup = family in INTERNET and address[2:4] == DNS_PORT.to_bytes(2)
        if is_lookup and launch.recorder and not launch.network:
            launch.recorder.refused(thread, _spelled(address))
        return 0

    def _listen(self, theirs: socket.socket, thread: int, backlog: int, launch: LaunchSpec) -> None:
        if theirs.family in INTERNET and not (launch.network or launch.own_namespaces):
            # Whatever address it is bound to, no other machine can reach it now.
            if theirs.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) != b"lo\0":
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            self.own(theirs)
        with self._listening:
            is_new = not theirs.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            theirs.listen(backlog)
            if is_new and theirs.family == socket.AF_UNIX:
                with suppress(OSError, ValueError):
                    self._learn_file(theirs, thread)

    def _learn_file(self, theirs: socket.socket, thread: int) -> None:
        """Remember a named Unix socket as the sandbox's own.

        The name may lead elsewhere by now, so first check that a connection to it arrives here.
        """
        kind = theirs.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
        with (
            _file_of(thread, os.fsencode(theirs.getsockname())) as file,
            socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK) as probe,
        ):
            probe.connect(file)
            listener = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # Its process id.
            poll = select.poll()
            poll.register(theirs, select.POLLIN)
            if listener == os.getpid() and poll.poll(0):
                theirs.accept()[0].close()
                self._files.add(_identity(file))

    def _connect(
        self, theirs: socket.socket, thread: int, address: bytes, launch: LaunchSpec
    ) -> None:
        with ExitStack() as stack:
            if theirs.family == socket.AF_NETLINK:
                # Sending to anything but the kernel needs a privilege, which we may have.
                if any(address[4:]):
                    raise OSError(errno.EPERM, "not the kernel")
            elif theirs.family != socket.AF_UNIX:
                if not launch.has_own_loopback and not launch.network:
                    self._require_own_server(address)
            elif name := address[2:].partition(b"\0")[0]:
                file = stack.enter_context(_file_of(thread, name))
                with self._listening:
                    if _identity(file) not in self._files:
                        raise _Refused(errno.ECONNREFUSED, "not the sandbox's")
                address = address[:2] + os.fsencode(file)
            elif not launch.has_own_loopback:
                raise _Refused(errno.ECONNREFUSED, "an abstract name, which may be the host's")
            call("connect", theirs.fileno(), address, len(address))

    def _require_own_server(self, address: bytes) -> None:
        if not _is_loopback(address):
            raise OSError(errno.ENETUNREACH, "not loopback")
        listeners = set(_listeners(int.from_bytes(address[2:4])))
        if not listeners or not listeners <= self._sockets:
            raise _Refused(errno.ECONNREFUSED, "not the sandbox's")


def _host_of(address: bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == socket.AF_INET6 and len(address) >= 24:
        host = ipaddress.IPv6Address(address[8:24])
        return host.ipv4_mapped or host
    is_valid = family == socket.AF_INET and len(address) >= 8
    return ipaddress.IPv4Address(address[4:8]) if is_valid else None


def _is_loopback(address: bytes) -> bool:
    """Say whether an address means this machine. An address of zeros does too."""
    host = _host_of(address)
    return host is not None and (host.is_loopback or host.is_unspecified)


def _spelled(address: bytes) -> str:
    if host := _host_of(address):
        return f"{host} port {int.from_bytes(address[2:4])}"
    return os.fsdecode(address[2:].partition(b"\0")[0]) or "an abstract Unix socket"


def _listeners(port: int) -> Iterator[int]:
    """Yield the inodes of the sockets that listen on a TCP port. The kernel lists them first."""
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as rows:
            next(rows)
            for _, local, _, state, _, _, _, _, _, inode, *_ in map(str.split, rows):
                if state != TCP_LISTEN:
                    break
                if int(local.rpartition(":")[2], 16) == port:
                    yield int(inode)


def _socket_of(thread: int, descriptor: int) -> socket.socket:
    status = Path(f"/proc/{thread}/status").read_bytes()
    process = syscall(PIDFD_OPEN, int(status.partition(b"\nTgid:")[2].split()[0]), 0)
    try:
        copy = syscall(PIDFD_GETFD, process, descriptor, 0)
    finally:
        os.close(process)
    try:
        # Declare it non-blocking, so that Python does not change the mode that the command shares.
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _memory_of(thread: int, pointer: int, size: int) -> bytes:
    size = min(max(size, 0), LONGEST_ADDRESS)
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, pointer % (1 << 56))  # The top byte may be a tag.


@contextmanager
def _file_of(thread: int, name: bytes) -> Iterator[str]:
    """Yield a path to the file that the command means by a name. Nothing can redirect that path."""
    start = b"root" if name.startswith(b"/") else b"cwd"
    descriptor = os.open(b"/proc/%d/%s/%s" % (thread, start, name), os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _identity(file: str) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino, status.st_mtime_ns
