"""Make C library and system calls that Python does not wrap."""

import ctypes
import os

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
