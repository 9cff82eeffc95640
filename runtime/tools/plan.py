"""`update_plan`: the model's checklist."""

from typing import Annotated

from msgspec import Meta, Struct

from refold.events.errors import RefoldError
from refold.events.types import PlanUpdated, ToolStarted
from refold.events.values import PlanStep, ToolSpec
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext, schema


class PlanArguments(Struct):
    plan: Annotated[tuple[PlanStep, ...], Meta(min_length=1, max_length=30)]


async def _run(context: ToolContext, call: ActiveCall, arguments: PlanArguments) -> None:
    if sum(step.status == "in_progress" for step in arguments.plan) > 1:
        raise RefoldError("At most one step may be in_progress.")
    context.journal.append(ToolStarted(call_id=call.id, tool=UPDATE_PLAN.spec.name))
    context.journal.append(PlanUpdated(steps=arguments.plan))
    call.output = "Plan updated."


_STEP = schema(
    ["step", "status"],
    step={"type": "string"},
    status={"type": "string", "enum": ["pending", "in_progress", "completed"]},
)
UPDATE_PLAN = Tool(
    ToolSpec(
        name="update_plan",
        description="Replace the checklist that the user sees. Only for work of several steps; "
        "keep one step in_progress.",
        parameters=schema(["plan"], plan={"type": "array", "items": _STEP}),
    ),
    PlanArguments,
    _run,
)
