"""`delegate`: tasks for subagents. The work is done in `runtime/features/subagents`."""

from typing import get_args

from msgspec import Struct, field

from refold.events.values import Role, ToolSpec
from refold.runtime.tools.tool import FLAG, TEXT, ActiveCall, Tool, ToolContext, schema

Ids = tuple[str | int, ...] | str | int | None


class Given(Struct, forbid_unknown_fields=True):
    """A task as the model wrote it. An ignored field could be a dependency or an instruction."""

    role: str
    task: str
    id: str | int | None = None
    after: Ids = None
    # Other agents' words for the same.
    dependencies: Ids = None
    depends_on: Ids = None


class DelegateArguments(Struct):
    tasks: list[Given] = field(default_factory=list)
    review: bool | None = None
    resume: bool | None = None


async def _run(context: ToolContext, call: ActiveCall, arguments: DelegateArguments) -> None:
    from refold.runtime.features.subagents.delegation import delegate

    await delegate(context, call, arguments)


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
    DelegateArguments,
    _run,
)
