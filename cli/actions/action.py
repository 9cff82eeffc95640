"""What an action consists of."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from msgspec import Struct

from refold.cli.actions.arguments import parse
from refold.cli.output import Line
from refold.cli.present.fixes import Interface
from refold.runtime import Session

A = TypeVar("A", bound=Struct)
R = TypeVar("R")

# The sections of /help, in order.
Group = Literal[
    "General",
    "Go back",
    "Model and permissions",
    "Work on the project",
    "See what happened",
    "Context and memory",
    "Sessions",
    "Set up",
]


class Prompt(NamedTuple):
    """A result that the interface sends to the model, as if the user had typed it."""

    text: str


@dataclass(frozen=True)
class Invocation(Generic[A]):
    """One use of an action, for the function that describes its result."""

    session: Session
    arguments: A
    interface: Interface


@dataclass(frozen=True)
class Action(Generic[A, R]):
    """A command that works on an open session. `run` returns data and prints nothing."""

    name: str
    summary: str
    group: Group
    arguments: type[A]
    run: Callable[[Session, A], Awaitable[R]]
    describe: Callable[[R, Invocation[A]], Iterable[Line]] = lambda result, invocation: ()
    usage: str = ""  # How its arguments are written, such as "[FOCUS]".
    suggestions: tuple[str, ...] = ()  # Completions for its first argument.
    activity: str = ""  # If it can be slow, the status to show. The user can then cancel it.
    verbatim: bool = False  # Its lines are never wrapped, so that they can be copied exactly.
    mid_turn: bool = False  # It may run while the agent works.
    calls_model: bool = False  # It runs as a turn does, within the limits, and returns an Answer.

    def parse(self, text: str) -> A:
        return parse(self.arguments, text, f"/{self.name}", self.usage)
