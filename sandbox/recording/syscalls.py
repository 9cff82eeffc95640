"""The system calls that can change a path, and the operation that a paused one asks for."""

import ctypes
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from refold.sandbox.kernel import libc

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = 0x100, 0x400
_UTIME_NOW, _UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2
_PATH_MAX, _SOCKET_PATH_MAX = 4096, 108
_MAX_ARGUMENTS = 64
_ADDRESS_MASK = (1 << 56) - 1  # On ARM, a pointer's top byte may be a tag.

Kind = Literal[
    "open",
    "truncate",
    "unlink",
    "rename",
    "link",
    "symlink",
    "mkdir",
    "mknod",
    "chmod",
    "utime",
    "read",
    "exec",
]
Argument = int | None  # A position among a call's arguments.


class Syscall(NamedTuple):
    numbers: tuple[int, int | None]  # On x86-64, and on aarch64.
    kind: Kind
    paths: tuple[tuple[Argument, Argument], ...]  # Each is a folder's descriptor and a name.
    value: Argument = None  # The flags, mode, size, times or link target, depending on the kind.
    at_flags: Argument = None  # The flags that say whether a symbolic link is followed.


_NAME, _NAME_AT, _DESCRIPTOR = ((None, 0),), ((0, 1),), ((0, None),)
_NAMES, _NAMES_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))

SYSCALLS = {
    "openat": Syscall((257, 56), "open", _NAME_AT, 2),
    "open": Syscall((2, None), "open", _NAME, 1),
    "openat2": Syscall((437, 437), "open", _NAME_AT, 2),
    "creat": Syscall((85, None), "open", _NAME),
    "truncate": Syscall((76, 45), "truncate", _NAME, 1),
    "unlink": Syscall((87, None), "unlink", _NAME),
    "unlinkat": Syscall((263, 35), "unlink", _NAME_AT),
    "rmdir": Syscall((84, None), "unlink", _NAME),
    "rename": Syscall((82, None), "rename", _NAMES),
    "renameat": Syscall((264, 38), "rename", _NAMES_AT),
    "renameat2": Syscall((316, 276), "rename", _NAMES_AT, 4),
    "link": Syscall((86, None), "link", _NAMES),
    "linkat": Syscall((265, 37), "link", _NAMES_AT, at_flags=4),
    "symlink": Syscall((88, None), "symlink", ((None, 1),), 0),
    "symlinkat": Syscall((266, 36), "symlink", ((1, 2),), 0),
    "mkdir": Syscall((83, None), "mkdir", _NAME),
    "mkdirat": Syscall((258, 34), "mkdir", _NAME_AT),
    "mknod": Syscall((133, None), "mknod", _NAME, 1),
    "mknodat": Syscall((259, 33), "mknod", _NAME_AT, 2),
    "bind": Syscall((49, 200), "mknod", ((None, 1),)),
    "chmod": Syscall((90, None), "chmod", _NAME, 1),
    "fchmod": Syscall((91, 52), "chmod", _DESCRIPTOR, 1),
    "fchmodat": Syscall((268, 53), "chmod", _NAME_AT, 2),
    "fchmodat2": Syscall((452, 452), "chmod", _NAME_AT, 2, at_flags=3),
    # An access control list is an extended attribute, and setting one also sets the mode.
    "setxattr": Syscall((188, 5), "chmod", _NAME),
    "lsetxattr": Syscall((189, 6), "chmod", _NAME),
    "fsetxattr": Syscall((190, 7), "chmod", _DESCRIPTOR),
    "setxattrat": Syscall((463, 463), "chmod", _NAME_AT, at_flags=2),
    # Times are not undone, but a file is recognised by its time, so the record must follow them.
    "utime": Syscall((132, None), "utime", _NAME, 1),
    "utimes": Syscall((235, None), "utime", _NAME, 1),
    "futimesat": Syscall((261, None), "utime", _NAME_AT, 2),
    "utimensat": Syscall((280, 88), "utime", _NAME_AT, 2, at_flags=3),
    # These change nothing, and are only noted for the audit.
    "execve": Syscall((59, 221), "exec", _NAME, 1),
    "execveat": Syscall((322, 281), "exec", _NAME_AT, 2),
}


class PausedCall(NamedTuple):
    """A system call that the kernel has paused until it is answered."""

    thread: int
    name: str
    arguments: list[int]


class WouldBlock(Exception):
    """Handling a call is slow, so it must be repeated in a thread that may wait."""


class Place(NamedTuple):
    """A path as a process gave it."""

    folder: int  # The descriptor at which a relative name starts.
    name: str  # Empty if the call is about the descriptor itself.
    follow: bool  # Whether a symbolic link at the end is followed.


class Operation(NamedTuple):
    kind: Kind
    places: list[Place]
    value: int | None = None  # The flags, mode or size, or the new modification time in seconds.
    target: str = ""  # The target of a symbolic link.
    arguments: Callable[[], list[str]] = list  # Reads the arguments of a program.

    @property
    def can_read(self) -> bool:
        """Whether it opens a file for writing in a way that also lets its content be read."""
        return self.kind == "open" and (self.value or 0) & (os.O_ACCMODE | os.O_TRUNC) == os.O_RDWR


class OperationReader:
    """Reads operations out of paused processes. It reuses one buffer, so it is not thread-safe."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_PATH_MAX)
        self._local = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), _PATH_MAX)
        self._remote = (ctypes.c_size_t * 2)()

    def read(self, call: PausedCall) -> Operation | None:
        """Return what a call asks for, or None if that is of no interest.

        Raises PermissionError if the process does not let its memory be read.
        """
        thread, name, arguments = call
        _, kind, paths, value_at, at_flags_at = SYSCALLS[name]
        value = None if value_at is None else arguments[value_at]
        at_flags = 0 if at_flags_at is None else arguments[at_flags_at]
        target, follow = "", False
        if kind == "open":
            if name == "openat2":
                value = int.from_bytes(self._bytes(thread, value or 0, 8), sys.byteorder)
            value = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if value is None else value
            kind = kind if value & WRITE_FLAGS else "read"
            if value & (os.O_DIRECTORY | os.O_PATH):
                return None  # O_TMPFILE includes O_DIRECTORY. Such a file has no name yet.
            follow = not value & (os.O_NOFOLLOW | os.O_EXCL)
        elif kind in ("chmod", "utime", "truncate"):
            follow = not at_flags & _AT_SYMLINK_NOFOLLOW and name != "lsetxattr"
            if kind == "utime" and (value := self._new_time(call, value or 0)) is None:
                return None
        elif kind == "link":
            follow = bool(at_flags & _AT_SYMLINK_FOLLOW)
        elif kind == "symlink":
            target = self._string(thread, value or 0)
        elif name == "bind":
            return self._bind(thread, arguments[1], arguments[2])
        places = []
        for folder_at, name_at in paths:
            folder = AT_FDCWD if folder_at is None else ctypes.c_int(arguments[folder_at]).value
            pointer = 0 if name_at is None else arguments[name_at]
            places.append(Place(folder, self._string(thread, pointer) if pointer else "", follow))
            follow = False
        if kind == "exec":
            return Operation(kind, places, arguments=partial(self._strings, thread, value or 0))
        return Operation(kind, places, value, target)

    def _strings(self, thread: int, array: int) -> list[str]:
        """Read the first strings of an array that ends with a null pointer."""
        strings: list[str] = []
        with suppress(OSError):
            for address in range(array, array + 8 * _MAX_ARGUMENTS, 8):
                if not (pointer := int.from_bytes(self._bytes(thread, address, 8), sys.byteorder)):
                    break
                strings.append(self._string(thread, pointer))
        return strings

    def _new_time(self, call: PausedCall, pointer: int) -> int | None:
        """Return the modification time that a call sets, or None if it leaves that alone."""
        if not pointer:
            return int(time.time())
        if call.name == "utime":
            return int(struct.unpack("8xq", self._bytes(call.thread, pointer, 16))[0])
        seconds, fraction = struct.unpack("16xqq", self._bytes(call.thread, pointer, 32))
        return {_UTIME_NOW: int(time.time()), _UTIME_OMIT: None}.get(fraction, seconds)

    def _bind(self, thread: int, pointer: int, size: int) -> Operation | None:
        address = self._bytes(thread, pointer, min(size & 0xFFFF, 2 + _SOCKET_PATH_MAX))
        name = os.fsdecode(address[2:].partition(b"\0")[0])
        if int.from_bytes(address[:2], sys.byteorder) != socket.AF_UNIX or not name:
            return None
        return Operation("mknod", [Place(AT_FDCWD, name, False)])

    def _string(self, thread: int, pointer: int) -> str:
        self._copy(thread, pointer, _PATH_MAX)  # The copy stops early at an unmapped page.
        return os.fsdecode(self._buffer.value)

    def _bytes(self, thread: int, pointer: int, size: int) -> bytes:
        self._copy(thread, pointer, size)
        return ctypes.string_at(self._buffer, size)

    def _copy(self, thread: int, pointer: int, size: int) -> None:
        remote = self._remote
        remote[0], remote[1] = pointer & _ADDRESS_MASK, size
        if libc.process_vm_readv(thread, self._local, _ONE, remote, _ONE, _ZERO) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


_ONE, _ZERO = ctypes.c_ulong(1), ctypes.c_ulong(0)
