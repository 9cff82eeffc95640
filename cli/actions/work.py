"""Actions that steer the work in progress: until and background."""

from collections.abc import Iterator

from msgspec import Struct

from refold.cli.actions.action import Action, Invocation, Prompt
from refold.cli.actions.arguments import Text
from refold.cli.output import Line
from refold.events.errors import UsageError
from refold.runtime import Session


class UntilArguments(Struct, frozen=True):
    command: Text = ""


class NoArguments(Struct, frozen=True):
    pass


async def _until(session: Session, arguments: UntilArguments) -> Prompt | None:
    command = arguments.command.strip()
    if command:
        session.until("" if command == "off" else command)
    starts_work = command not in ("", "off") and not session.state.conversation.turn
    return Prompt(until_prompt(command)) if starts_work else None


def until_prompt(command: str) -> str:
    return f"Keep working until this passes: {command}"


def _describe_until(result: Prompt | None, used: Invocation[UntilArguments]) -> Iterator[Line]:
    if command := used.session.state.authority.until:
        yield f"The agent goes on until this passes: {command}", None
        yield "/until off removes the check.", "dim"
    else:
        yield "No check is set. /until COMMAND sets one.", None


async def _background(session: Session, arguments: NoArguments) -> None:
    if not session.background():
        raise UsageError("no command is running")


UNTIL = Action(
    "until",
    "Keep the agent working until a command passes",
    "Work on the project",
    UntilArguments,
    _until,
    _describe_until,
    usage="[COMMAND|off]",
    suggestions=("off",),
    mid_turn=True,
)
BACKGROUND = Action(
    "background",
    "Let the running command go on as a background job (Ctrl-B)",
    "Work on the project",
    NoArguments,
    _background,
    mid_turn=True,
)
