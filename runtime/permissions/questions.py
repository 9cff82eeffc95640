"""Defines the questions that an interface asks the user, and the answers that it returns."""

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
    """A request for something that only the user can allow."""

    call_id: str
    kind: Kind
    subject: str  # The full text of the command, job input, diff, call, plan or settings.
    why: str
    # The rules that "for the session" and "always" would add. Without any, only "once" is offered.
    rules: tuple[str, ...] = ()
    # The changes of a patch. Their contents are in the blob store.
    changes: tuple[FileChange, ...] = ()

    @property
    def editable(self) -> bool:
        return self.kind in ("command", "network", "write outside", "leave sandbox")


class Decision(Struct, frozen=True, kw_only=True):
    allowed: bool
    scope: Literal["once", "session", "project", "always"] = "once"  # "always" is for all projects.
    # This is for the model. If a plan is refused with a reason, the model revises it.
    reason: str = ""
    command: str | None = None  # The command to run instead, if the question is `editable`.


Approver = Callable[[Question], Awaitable[Decision]]
