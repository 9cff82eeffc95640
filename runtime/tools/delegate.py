"""`delegate`: tasks for subagents. The work is done in `runtime/team`."""

from typing import get_args

from msgspec import Struct, field

from refold.events.values import Role, ToolSpec
from refold.runtime.tools.tool import FLAG, TEXT, Bench, Call, Tool, schema


class Given(Struct):
    """A task as the model wrote it."""

    role: str
    task: str
    id: str | int | None = None
    after: tuple[str | int, ...] | None = None
    # Other agents' words for the same. Ignoring them would run tasks in the wrong order.
    dependencies: tuple[str | int, ...] | None = None
    depends_on: tuple[str | int, ...] | None = None


class Arguments(Struct):
    tasks: list[Given] = field(default_factory=list)
    review: bool = False
    resume: bool = False


async def _run(bench: Bench, call: Call, arguments: Arguments) -> None:
    from refold.runtime.team.delegation import delegate

    await delegate(bench, call, arguments)


_TASK = schema(
    ["role", "task"],
    role={"type": "string", "enum": list(get_args(Role))},
    task=TEXT,
    id=TEXT,
    after={"type": "array", "items": TEXT},
)
DELEGATE = Tool(
    ToolSpec(
        name="delegate",
        description="Give large, separable tasks to subagents, who run four at a time. Each sees "
        "only its task, and the results of the ids in after. Explorers and reviewers only read. "
        "The others work in copies of the project, and their changes are merged into yours: "
        "verify them. review has each change reviewed first. resume goes on with stopped tasks.",
        parameters=schema([], tasks={"type": "array", "items": _TASK}, review=FLAG, resume=FLAG),
    ),
    Arguments,
    _run,
)
