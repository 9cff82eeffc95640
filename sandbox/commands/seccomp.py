"""Builds the system call filter that closes what mounts and Landlock leave open."""

import errno
import os
import socket
import struct
from collections.abc import Iterator, Sequence

from refold.sandbox.commands.landlock import SIGNAL_ABI, TRUNCATE_ABI
from refold.sandbox.commands.policy import Launch, Unusable

# Each machine's column in CALLS, and the number by which the kernel names its architecture.
MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
CALLS = {
    "add_key": (248, 217),
    "io_uring_setup": (425, 425),
    "keyctl": (250, 219),
    "kill": (62, 129),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_send_signal": (424, 424),
    "prlimit64": (302, 261),
    "request_key": (249, 218),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "truncate": (76, 45),
}

LOAD, AND, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
NUMBER, ARCHITECTURE, ARGUMENTS = 0, 4, 16  # Offsets in the kernel's seccomp_data.
X32_CALLS = 0x40000000
WORD = 0xFFFFFFFF
SOCKET_TYPE = 0xF
ALLOW = 0x7FFF0000
REFUSE = 0x50000 | errno.EPERM
ABSENT = 0x50000 | errno.ENOSYS  # Programs take this as a cue to use an older call.


def program(launch: Launch, supervisor_pid: int) -> bytes:
    machine = os.uname().machine
    if machine not in MACHINES:
        raise Unusable(f"no system call filter for {machine}")
    column, architecture = MACHINES[machine]
    code = [_op(LOAD, ARCHITECTURE), _op(IF_EQUAL, architecture, 1), _op(RETURN, ABSENT)]
    code += [_op(LOAD, NUMBER), _op(IF_AT_LEAST, X32_CALLS, 0, 1), _op(RETURN, ABSENT)]
    for name, verdict in _rules(launch, supervisor_pid):
        if (number := CALLS[name][column]) is not None:
            code += [_op(IF_EQUAL, number, 0, len(verdict)), *verdict]
    return b"".join([*code, _op(RETURN, ALLOW)])


def _rules(launch: Launch, supervisor_pid: int) -> Iterator[tuple[str, list[bytes]]]:
    # A named Unix socket is reachable through a read-only mount, and from a datagram pair.
    loopback = [socket.AF_INET, socket.AF_INET6] if launch.own_namespaces else []
    yield "socket", _match(0, [socket.AF_NETLINK, *loopback], ALLOW)
    yield "socketpair", _match(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], ALLOW, SOCKET_TYPE)
    # io_uring opens sockets unseen, and the kernel's keyrings hold credentials.
    for name in ("io_uring_setup", "add_key", "keyctl", "request_key"):
        yield name, [_op(RETURN, ABSENT)]

    ours = [1] if launch.own_namespaces else [supervisor_pid, os.getpid()]
    yield "prlimit64", _match(0, ours, REFUSE)
    if launch.own_namespaces:
        return
    if launch.landlock_abi < SIGNAL_ABI:
        yield "kill", _match(0, [*ours, -1, -supervisor_pid, -os.getpgrp()], REFUSE)
        for name in ("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
            yield name, _match(0, ours, REFUSE)
        yield "pidfd_send_signal", [_op(RETURN, ABSENT)]
    if launch.landlock_abi < TRUNCATE_ABI:
        # These would empty a file without opening it for writing.
        unwritable = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE]
        yield "open", _match(1, unwritable, REFUSE, os.O_TRUNC | os.O_ACCMODE)
        yield "openat", _match(2, unwritable, REFUSE, os.O_TRUNC | os.O_ACCMODE)
        yield "openat2", [_op(RETURN, ABSENT)]
        yield "truncate", [_op(RETURN, REFUSE)]


def _match(argument: int, values: Sequence[int], verdict: int, mask: int = WORD) -> list[bytes]:
    """Give the verdict if the argument has one of the values, and the opposite if not."""
    tests = [_op(IF_EQUAL, value, len(values) - index) for index, value in enumerate(values)]
    otherwise = REFUSE if verdict == ALLOW else ALLOW
    load = [_op(LOAD, ARGUMENTS + 8 * argument), _op(AND, mask)]
    return [*load, *tests, _op(RETURN, otherwise), _op(RETURN, verdict)]


def _op(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand & WORD)
