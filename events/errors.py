"""The failures that a user can act on. Each message names the cause and, if known, the fix."""


class RefoldError(Exception):
    """Something failed for a reason outside refold's own code."""

    exit_code = 1


class UsageError(RefoldError):
    """A flag, a setting or a name is wrong."""

    exit_code = 2


class StorageError(RefoldError):
    """The log or the store cannot be written, so nothing more may happen."""


class SessionBusy(RefoldError):
    """Another process has the log open for writing."""


class BlobError(RefoldError):
    """A blob that an event names is missing or damaged."""


class IllegalEvent(RefoldError):
    """The event cannot follow the ones before it."""


def last_line(complaint: str) -> str:
    """Where a program or a traceback names what went wrong."""
    return complaint.strip().rpartition("\n")[2]
