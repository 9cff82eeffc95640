"""Notes, for the audit, the programs that a command starts, its reads, and its refused writes."""

import os

from refold.sandbox.recording.command import RecordedCommand
from refold.sandbox.recording.paths import WorkspacePaths, in_root_of
from refold.sandbox.recording.syscalls import Operation

_ALWAYS_WRITABLE = ("/dev/", "/proc/")  # Or else refused for a reason that is not the sandbox's.


def note_use(
    command: RecordedCommand,
    thread: int,
    operation: Operation,
    absolute: str,
    paths: WorkspacePaths,
) -> None:
    """Note the start of a program, or an open that can read a file of the workspace."""
    seen = in_root_of(thread, absolute)
    is_exec = operation.kind == "exec"
    # A shell looks for a program by trying to start it in each folder of PATH.
    if not os.access(seen, os.X_OK if is_exec else os.R_OK):
        return
    if is_exec:
        command.started(absolute, operation.arguments)
    if command.reads is not None and (path := paths.inside(absolute)):  # noqa: SIM102
        if os.path.isfile(seen):
            command.reads.add(path)


def is_refused(command: RecordedCommand, thread: int, operation: Operation, absolute: str) -> bool:
    """Say whether the sandbox will refuse a write to a path, and if so note that."""
    if absolute.startswith(_ALWAYS_WRITABLE):
        return False
    seen = in_root_of(thread, absolute)
    exists = os.path.lexists(seen)
    if command.writable is not None:
        is_writable = f"{absolute}/".startswith(command.writable)
    else:
        try:
            place = seen if exists else os.path.dirname(seen)
            is_writable = not os.statvfs(place).f_flag & os.ST_RDONLY
        except OSError:
            return False
    if is_writable:
        return False
    kind = operation.kind
    creates = kind in ("mkdir", "symlink", "mknod", "link")
    may_create = kind == "rename" or (kind == "open" and (operation.value or 0) & os.O_CREAT)
    # Python expects that it cannot always write bytecode, and git that it cannot touch a pack.
    is_expected = "/__pycache__" in absolute or (kind == "utime" and "/objects/" in absolute)
    if (may_create or exists != creates) and not is_expected:  # Others would fail anywhere.
        command.deny(absolute)
    return True
