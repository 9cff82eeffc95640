"""`/plan TASK` and `/team TASK`: prompts that have the model draft a graph of tasks."""

import re
from typing import Literal

from refold.events.format1 import origin_of
from refold.events.state import State
from refold.events.types import ContextAdded

PlanRequest = Literal["plan", "team"]

PLAN_ACCEPTED = "The plan is accepted. Carry it out."
_DRAFT = (
    "The user wants this done as a graph of tasks. Look at the project as far as you need to, and "
    "change nothing yourself. Then submit the graph as one delegate call{}: that call is your "
    "plan, and it runs once it is accepted. Give each task an id, a text that stands alone, and "
    "in `after` the tasks that it builds on. Tasks that edit the same lines must not run side by "
    "side. A small job is one task. Verify the result, and report."
)


def plan_request_in(prompt: str) -> PlanRequest | None:
    if found := re.match(r"\s*/(plan|team)(?!\S)", prompt):
        return "plan" if found[1] == "plan" else "team"
    return None


def plan_request_of_turn(state: State) -> PlanRequest | None:
    """Return the request in the user's last prompt. It still holds after a plan is accepted."""
    prompts = reversed(state.conversation.prompts)
    return plan_request_in(next((p.text for p in prompts if origin_of(p) != "plan_accepted"), ""))


def note(plan_request: PlanRequest) -> ContextAdded:
    review = ", with review set" if plan_request == "team" else ""
    return ContextAdded(topic=plan_request, text=_DRAFT.format(review))
