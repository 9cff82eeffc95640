"""`delegate`: tasks for subagents. The work is done in `runtime/features/subagents`."""

from typing import Annotated, get_args

from msgspec import Meta, Struct, field

from refold.events.values import Role
from refold.runtime.tools.schema import UNLISTED
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

Ids = tuple[str | int, ...] | str | int | None


class Given(Struct, forbid_unknown_fields=True):
    """A task as the model wrote it. An ignored field could be a dependency or an instruction."""

    role: Annotated[str, Meta(extra_json_schema={"enum": list(get_args(Role))})]
    task: str
    id: str | int | None = None
    after: Ids = None
    # Other agents' words for the same.
    dependencies: Annotated[Ids, UNLISTED] = None
    depends_on: Annotated[Ids, UNLISTED] = None


class DelegateArguments(Struct):
    tasks: list[Given] = field(default_factory=list)
    review: bool | None = None
    resume: bool | None = None


async def _run(context: ToolContext, call: ActiveCall, arguments: DelegateArguments) -> None:
    from refold.runtime.features.subagents.delegation import delegate

    await delegate(context, call, arguments)


DELEGATE = Tool(
    "delegate",
    "Give large, separable tasks to subagents, who run four at a time. Each sees "
    "only its task, and the results of the ids in after. Explorers and reviewers only read. "
    "The others work in copies of the project, and their changes are merged into yours: "
    "verify them. review has each change reviewed first. resume goes on with stopped tasks.",
    DelegateArguments,
    _run,
    kind="delegate",
    title=lambda _: "Delegate tasks to subagents",
    claude_names=("Agent", "Task"),
)
