"""Actions that change what the model is sent: compact, exclude, plan and team."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Struct

from refold.cli.actions.action import Action, Invocation, Prompt
from refold.cli.actions.arguments import Flag, Text
from refold.cli.output import Line
from refold.cli.present.fixes import spell
from refold.events.errors import Command
from refold.runtime import Session


class CompactArguments(Struct, frozen=True):
    focus: Text = ""


class ExcludeArguments(Struct, frozen=True):
    seq: int
    restore: Annotated[bool, Flag("Put the item back.")] = False


class PromptArguments(Struct, frozen=True):
    text: Text = ""


def prompt_action(name: str, summary: str, start: str, **fields: Any) -> Action[Any, Prompt]:
    """Return an action that sends `start` to the model, followed by what the user typed."""

    async def run(session: Session, arguments: PromptArguments) -> Prompt:
        return Prompt(f"{start}{arguments.text}".strip())

    return Action(name, summary, "Work on the project", PromptArguments, run, **fields)


def _describe_exclusion(result: None, invocation: Invocation[ExcludeArguments]) -> Iterator[Line]:
    seq = invocation.arguments.seq
    if invocation.arguments.restore:
        yield f"Event {seq} is back in the context.", None
    elif invocation.interface == "shell":
        restore = Command("exclude", f"{invocation.session.id} {seq} --restore")
        yield f"Event {seq} is out. {restore} puts it back.", None
    else:
        undo = spell(invocation.interface, Command("undo"))
        yield f"Event {seq} is out of the context. {undo} puts it back.", "dim"


COMPACT = Action(
    "compact",
    "Replace older history with a summary",
    "Context and memory",
    CompactArguments,
    lambda session, arguments: session.compact(arguments.focus),
    usage="[FOCUS]",
    calls_model=True,
)
EXCLUDE = Action(
    "exclude",
    "Remove one item from the context, by its event number",
    "Context and memory",
    ExcludeArguments,
    lambda session, arguments: session.exclude(arguments.seq, restore=arguments.restore),
    _describe_exclusion,
    usage="EVENT",
)
# The runtime recognises these two prompts, so they also work with `refold -p`.
PLAN = prompt_action(
    "plan", "Draft a graph of tasks, and run it once you accept it", "/plan ", usage="TASK"
)
TEAM = prompt_action(
    "team", "Like /plan, with a reviewer for each change", "/team ", usage="TASK", mid_turn=True
)
