"""What an interface is asked on the user's behalf, and what it answers."""

from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import Struct

from refold.events.files import FileChange

Kind = Literal[
    "command",
    "input",
    "patch",
    "network",
    "write outside",
    "leave sandbox",
    "data loss",
    "tool",
    "plan",
    "trust",
]


class Question(Struct, frozen=True, kw_only=True):
    """Something that only the user can allow."""

    call_id: str
    kind: Kind
    subject: str  # All of the command, input to a job, diff, call, plan or settings.
    why: str
    # What "for the session" and "always" would allow from now on. With none, there is only "once".
    rules: tuple[str, ...] = ()
    changes: tuple[FileChange, ...] = ()  # Of a patch. Their contents are in the blob store.

    @property
    def editable(self) -> bool:
        return self.kind in ("command", "network", "write outside", "leave sandbox")


class Decision(Struct, frozen=True, kw_only=True):
    allowed: bool
    scope: Literal["once", "session", "project", "always"] = "once"  # "always" is for all projects.
    reason: str = ""  # For the model. A plan that is refused with one is worked on further.
    command: str | None = None  # To run in place of the model's, if the question is `editable`.


Approver = Callable[[Question], Awaitable[Decision]]
