"""Make C library and system calls that Python does not wrap."""

import ctypes
import fcntl
import os
from contextlib import suppress

_GET_USER_NAMESPACE = 0xB701

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | None) -> int:
    """Call a C library function. Raise OSError if it returns a negative number."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(*arguments: int | bytes | None) -> int:
    return call("syscall", *arguments)


def enter_namespace(descriptor: int) -> None:
    """Enter a namespace, and first the user namespace that owns it. It needs a lone thread."""
    with suppress(OSError):  # It may be in that user namespace already, as root is.
        call("setns", fcntl.ioctl(descriptor, _GET_USER_NAMESPACE), 0)
    call("setns", descriptor, 0)
