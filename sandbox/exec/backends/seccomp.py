"""Builds the system call filter, which blocks what mounts and Landlock cannot."""

import errno
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from refold.sandbox.exec.backends.landlock import TRUNCATE_ABI
from refold.sandbox.exec.policy import LaunchSpec, Unusable
from refold.sandbox.kernel import syscall
from refold.sandbox.recording.syscalls import SYSCALLS, WRITE_FLAGS

# Each machine's column in CALLS, and the number by which the kernel names its architecture.
MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
CALLS: dict[str, tuple[int, int | None]] = {
    "add_key": (248, 217),
    "connect": (42, 203),
    "fcntl": (72, 25),
    "io_uring_setup": (425, 425),
    "keyctl": (250, 219),
    "kill": (62, 129),
    "listen": (50, 201),
    "pidfd_send_signal": (424, 424),
    "prlimit64": (302, 261),
    "request_key": (249, 218),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "seccomp": (317, 277),
    "sendmmsg": (307, 269),
    "sendmsg": (46, 211),
    "sendto": (44, 206),
    "setpgid": (109, 154),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "tgkill": (234, 131),
    "tkill": (200, 130),
} | {name: each.numbers for name, each in SYSCALLS.items()}
_COLUMN = MACHINES.get(os.uname().machine, (0, 0))[0]
CALL_NUMBERS = {name: number for name, numbers in CALLS.items() if (number := numbers[_COLUMN])}

LOAD, AND, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
NUMBER, ARCHITECTURE, ARGUMENTS = 0, 4, 16  # Offsets in the kernel's seccomp_data.
X32_CALLS = 0x40000000
WORD = 0xFFFFFFFF
SOCKET_TYPE = 0xF
INTERNET = (socket.AF_INET, socket.AF_INET6)
FAST_OPEN, SET_SIGNAL = 0x20000000, 10
PIDFD_GETFD = 438
LISTENER = 1 << 3
WAIT_KILLABLE = 1 << 5  # From Linux 5.19. It keeps a call from repeating.
ALLOW = 0x7FFF0000
PAUSE = 0x7FC00000  # The call waits until listener.py has answered it.
REFUSE = 0x50000 | errno.EPERM
ABSENT = 0x50000 | errno.ENOSYS  # Programs respond to this error by using an older call.


def filters(launch: LaunchSpec, supervisor_pid: int) -> list[tuple[int, int, bytes]]:
    """Return the filters in order of preference, each with the number of seccomp() and its flags.

    The last has no broker, and so refuses the sockets that would need one.
    """
    if os.uname().machine not in MACHINES:
        raise Unusable(f"no system call filter for {os.uname().machine}")
    choices = [LISTENER | WAIT_KILLABLE, LISTENER, 0] if can_reach_into_commands() else [0]
    return [
        (CALL_NUMBERS["seccomp"], flags, _program(launch, supervisor_pid, brokered=bool(flags)))
        for flags in choices
    ]


def can_reach_into_commands() -> bool:
    """Return whether the broker can take sockets from a command's processes.

    Containers often refuse the call that it needs, and so does a strict Yama setting.
    """
    with suppress(OSError):
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > 1:
            return False
    try:
        syscall(PIDFD_GETFD, -1, 0, 0)
    except OSError as error:
        return error.errno == errno.EBADF
    return False


def _program(launch: LaunchSpec, supervisor_pid: int, *, brokered: bool) -> bytes:
    architecture = MACHINES[os.uname().machine][1]
    code = [_op(LOAD, ARCHITECTURE), _op(IF_EQUAL, architecture, 1), _op(RETURN, ABSENT)]
    code += [_op(LOAD, NUMBER), _op(IF_AT_LEAST, X32_CALLS, 0, 1), _op(RETURN, ABSENT)]
    rules = (
        *_write_rules(launch, recorded=brokered and launch.recorder is not None),
        *_socket_rules(launch, brokered),
        *_rules(launch, supervisor_pid),
    )
    for name, verdict in rules:
        if number := CALL_NUMBERS.get(name):
            code += [_op(IF_EQUAL, number, 0, len(verdict)), *verdict]
    return b"".join([*code, _op(RETURN, ALLOW)])


def _write_rules(launch: LaunchSpec, *, recorded: bool) -> Iterator[tuple[str, list[bytes]]]:
    # Old Landlock lets some calls empty a file without opening it for writing.
    misses_truncation = not launch.own_namespaces and launch.landlock_abi < TRUNCATE_ABI
    for name, each in SYSCALLS.items():
        if name in ("open", "openat") and each.value is not None:
            verdict = []
            if misses_truncation:
                verdict += _load(each.value, os.O_TRUNC | os.O_ACCMODE)
                for flags in (os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | os.O_ACCMODE):
                    verdict += [_op(IF_EQUAL, flags, 0, 1), _op(RETURN, REFUSE)]
            if recorded and launch.recorder and launch.recorder.records_reads:
                verdict.append(_op(RETURN, PAUSE))
            elif recorded:
                verdict += [
                    *_load(each.value, WRITE_FLAGS),
                    _op(IF_EQUAL, 0, 1),
                    _op(RETURN, PAUSE),
                ]
            yield name, [*verdict, _op(RETURN, ALLOW)]
        elif misses_truncation and name in ("openat2", "truncate"):
            yield name, [_op(RETURN, ABSENT if name == "openat2" else REFUSE)]
        elif recorded:
            yield name, [_op(RETURN, PAUSE)]


def _socket_rules(launch: LaunchSpec, brokered: bool) -> Iterator[tuple[str, list[bytes]]]:
    # A named Unix socket is reachable through a read-only mount. The broker sees each connect(),
    # but a datagram needs none.
    streams = _match(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], ALLOW, SOCKET_TYPE)
    yield "socketpair", streams
    families: dict[int, list[bytes]] = {socket.AF_NETLINK: [_op(RETURN, ALLOW)]}
    if launch.network or launch.own_namespaces:
        families |= dict.fromkeys(INTERNET, families[socket.AF_NETLINK])
    elif brokered:
        is_stream = [*_load(1, SOCKET_TYPE), _op(IF_EQUAL, socket.SOCK_STREAM, 1)]
        is_tcp = _match(2, [0, socket.IPPROTO_TCP], ALLOW)
        families |= {family: [*is_stream, _op(RETURN, REFUSE), *is_tcp] for family in INTERNET}
        for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
            yield name, _match(flags, [FAST_OPEN], REFUSE, FAST_OPEN)  # It connects as it sends.
    if brokered:
        families[socket.AF_UNIX] = streams
        yield "connect", [_op(RETURN, PAUSE)]
        yield "listen", [_op(RETURN, PAUSE)]
        # A second listener would be asked before ours.
        yield "seccomp", _match(1, [LISTENER], REFUSE, LISTENER)
    verdict = _load(0)
    for family, rule in families.items():
        verdict += [_op(IF_EQUAL, family, 0, len(rule)), *rule]
    yield "socket", [*verdict, _op(RETURN, REFUSE)]


def _rules(launch: LaunchSpec, supervisor_pid: int) -> Iterator[tuple[str, list[bytes]]]:
    # io_uring opens sockets unseen, and the kernel's keyrings hold credentials.
    for name in ("io_uring_setup", "add_key", "keyctl", "request_key"):
        yield name, [_op(RETURN, ABSENT)]

    ours = [1] if launch.own_namespaces else [supervisor_pid, os.getpid()]
    yield "prlimit64", _match(0, ours, REFUSE)
    if launch.own_namespaces:
        return
    yield "kill", _match(0, [*ours, -1, -supervisor_pid, -os.getpgrp()], REFUSE)
    for name in ("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
        yield name, _match(0, ours, REFUSE)
    yield "pidfd_send_signal", [_op(RETURN, ABSENT)]
    yield "setpgid", _match(1, [supervisor_pid], REFUSE)  # Then `kill 0` would reach it.
    yield "fcntl", _match(1, [SET_SIGNAL], REFUSE)


def _match(argument: int, values: Sequence[int], verdict: int, mask: int = WORD) -> list[bytes]:
    """Return instructions that give the verdict if the argument has one of the values.

    Otherwise they give the opposite verdict.
    """
    tests = [_op(IF_EQUAL, value, len(values) - index) for index, value in enumerate(values)]
    otherwise = REFUSE if verdict == ALLOW else ALLOW
    return [*_load(argument, mask), *tests, _op(RETURN, otherwise), _op(RETURN, verdict)]


def _load(argument: int, mask: int = WORD) -> list[bytes]:
    return [_op(LOAD, ARGUMENTS + 8 * argument), _op(AND, mask)]


def _op(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand & WORD)
