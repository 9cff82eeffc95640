"""The `update_plan` tool, which replaces the model's checklist."""

from typing import Annotated

from msgspec import Meta, Struct

from refold.events.errors import RefoldError
from refold.events.types import PlanUpdated, ToolStarted
from refold.events.values import PlanStep
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext


class PlanArguments(Struct):
    plan: Annotated[tuple[PlanStep, ...], Meta(min_length=1, max_length=30)]


async def _run(context: ToolContext, call: ActiveCall, arguments: PlanArguments) -> None:
    if sum(step.status == "in_progress" for step in arguments.plan) > 1:
        raise RefoldError("At most one step may be in_progress.")
    context.journal.append(ToolStarted(call_id=call.id, tool=UPDATE_PLAN.name))
    context.journal.append(PlanUpdated(steps=arguments.plan))
    call.output = "Plan updated."


UPDATE_PLAN = Tool(
    "update_plan",
    "Replace the checklist that the user sees. Use it only for work of several steps, and keep one "
    "step in_progress. Send it in the same reply as the calls that do the work, not alone.",
    PlanArguments,
    _run,
    kind="plan",
    title=lambda _: "Update the plan",
    claude_names=("TodoWrite",),
)
