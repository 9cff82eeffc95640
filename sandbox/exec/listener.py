"""Receives the system calls that the seccomp filter pauses, and hands each one to its handler.

Calls on sockets go to the broker, and calls that change a path go to the write recorder. If refold
dies, the kernel fails every paused call, so nothing is written without a record.
"""

import errno
import fcntl
import os
import select
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from refold.sandbox.exec.backends.seccomp import CALL_NUMBERS
from refold.sandbox.exec.network.broker import Broker
from refold.sandbox.exec.policy import LaunchSpec
from refold.sandbox.recording.syscalls import SYSCALLS, PausedCall, WouldBlock

_RECEIVE, _SEND, _IS_STILL_WAITING, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x80082102, 0x40082104
_REQUEST = struct.Struct("=QI4xi12x6Q")  # The request's id, the thread, the call, its arguments.
_RESPONSE = struct.Struct("=QqiI")  # The request's id, the result, minus the error, and flags.
_CONTINUE = 1  # The kernel makes the call itself.
_WAKE_ON_SAME_CORE = 1  # From Linux 6.6. It makes a round trip several times faster.


def listen(listener: int, launch: LaunchSpec, broker: Broker) -> None:
    """Answer the calls of one supervisor's commands, until it and they are gone."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_SAME_CORE)
    threading.Thread(target=_receive, args=(listener, launch, broker), daemon=True).start()


def _receive(listener: int, launch: LaunchSpec, broker: Broker) -> None:
    # A signal can interrupt a call until it has been received, so this loop never waits for long.
    names = {number: name for name, number in CALL_NUMBERS.items()}
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while not poll.poll()[0][1] & select.POLLHUP:
        request = bytearray(_REQUEST.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, request)
        except OSError:
            continue  # The caller was killed in the meantime.
        key, thread, number, *arguments = _REQUEST.unpack(request)
        call = PausedCall(thread, names[number], arguments)
        if launch.recorder and call.name in SYSCALLS:
            try:
                _answer(listener, key, launch.recorder.handle(call, may_block=False), _CONTINUE)
            except WouldBlock:
                record = partial(launch.recorder.handle, call, may_block=True)
                _answer_later(os.dup(listener), key, record, _CONTINUE)
        else:
            own = os.dup(listener)
            check = partial(fcntl.ioctl, own, _IS_STILL_WAITING, struct.pack("Q", key))
            _answer_later(own, key, partial(broker.handle, call, launch, check), 0)
    os.close(listener)


def _answer_later(listener: int, key: int, handle: Callable[[], int], flags: int) -> None:
    """Handle a call in a thread of its own, and then close this copy of the listener."""

    def run() -> None:
        failure = errno.EPERM
        try:
            failure = handle()
        finally:
            _answer(listener, key, failure, flags)
            os.close(listener)

    threading.Thread(target=run, daemon=True).start()


def _answer(listener: int, key: int, failure: int, flags: int) -> None:
    try:  # noqa: SIM105 (this runs for every write, and `suppress` is slower)
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(key, 0, -failure, 0 if failure else flags))
    except OSError:
        pass  # The caller was killed in the meantime.
