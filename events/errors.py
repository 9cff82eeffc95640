"""Errors that a user can act on. Each has a cause and, if one is known, a fix."""

from typing import NamedTuple


class Command(NamedTuple):
    """A subcommand (`login`) or an option (`--model`) that a fix tells the user to use.

    `str()` gives the command-line spelling. `cli/present/fixes.py` spells it for the terminal
    and the editor.
    """

    name: str
    arguments: str = ""

    def __str__(self) -> str:
        words = f"{self.name} {self.arguments}".rstrip()
        return words if self.name.startswith("-") else f"`refold {words}`"


Fix = tuple[str | Command, ...]  # The parts of a sentence, in order.


class RefoldError(Exception):
    """Something failed for a reason outside refold's own code.

    The first argument is the cause. The others are the parts of the fix:

        UsageError("you are not signed in", "Run ", Command("login", "openai"))

    Code must never split or search the text of an error. Use its class, `cause` and `fix`.
    """

    exit_code = 1

    def __init__(self, cause: str, *fix: str | Command) -> None:
        super().__init__(cause, *fix)
        self.cause = cause
        self.fix: Fix = fix

    def __str__(self) -> str:
        return f"{self.cause}. {''.join(map(str, self.fix))}" if self.fix else self.cause


class UsageError(RefoldError):
    """An option, a setting or a name is wrong."""

    exit_code = 2


class StorageError(RefoldError):
    """The log or the blob store cannot be written, so all work must stop."""


class SessionBusy(RefoldError):
    """Another process has the log open for writing."""


class BlobError(RefoldError):
    """A blob that an event refers to is missing or damaged."""


class IllegalEvent(RefoldError):
    """An event cannot follow the events before it."""


def last_line(output: str) -> str:
    """Return the last line of a failed program's output, which usually names the error."""
    return output.strip().rpartition("\n")[2]
