"""What subagents are told, and how their answers are read."""

import re
from collections.abc import Sequence

from refold.events.types import ContextAdded, TaskFinished
from refold.events.values import Role, Task

CARRY_ON = "You were stopped. Your files are as you left them. Carry on with the task."
SENT_BACK = "A reviewer has sent your work back. Put it right, and report again.\n\n"
MAX_QUOTED_CHARS = 40_000  # Of one result or diff, in another subagent's prompt.

_IN_A_COPY = (
    "You work in a private copy of the project, so use paths relative to it. Your changes are "
    "merged when you finish. Dependency folders are read-only."
)
_ROLES: dict[Role, str] = {
    "explorer": "Find out what is asked, and change nothing. Cite files and lines.",
    "implementer": f"Make the change, and test it. {_IN_A_COPY}",
    "reviewer": "Look for faults, the worst first, and change nothing. Cite files and lines.",
    "tester": f"Run the checks, and write tests if asked. Do not fix what they find. {_IN_A_COPY}",
}
_COMMON = (
    "Another agent gave you this task, and nobody can answer questions. Your last message is your "
    "report, and all that it sees. If you could not do the task, or a check that you were asked to "
    "run fails, begin the report with FAILED."
)
_REVIEW = (
    "Review this change, which is in the files around you. Begin your answer with APPROVED, or "
    "with REJECTED and what must be put right. Reject for faults, not for taste."
)


def for_role(role: Role) -> ContextAdded:
    text = f"Your role is {role}. {_ROLES[role]} {_COMMON}"
    return ContextAdded(topic="role", text=text, standing=True)


def for_task(task: Task, needed: Sequence[TaskFinished]) -> str:
    results = (_quoted("result", result.report, f' task="{result.task}"') for result in needed)
    return "\n\n".join((task.text, *results))


def for_review(task: Task, report: str, diff: str) -> str:
    parts = (_quoted("task", task.text), _quoted("report", report), _quoted("diff", diff))
    return "\n\n".join((_REVIEW, *parts))


def admits_failure(report: str) -> bool:
    return bool(re.match(r"[\W_]*FAILED(?![A-Z])", report))


def approves(review: str) -> bool | None:
    """None if it gives no verdict. Models put one first, on a line of its own, or in JSON."""
    verdict = (
        re.match(r"(?i)[\W_]*(?:verdict[\W_]*)?(not approved|approve|reject)", review)
        if not review.lstrip("`json \n").startswith("{")
        else re.search(r'"approved"\s*:\s*(true|false)', review)
    ) or re.search(r"(?m)^[\W_]{0,8}(?:Verdict[\W_]{0,8})?(APPROVED|REJECTED)", review)
    return verdict[1].lower() in ("approve", "approved", "true") if verdict else None


def clipped(text: str, most: int) -> str:
    """Cut between lines, since redaction could not recognise the start of a secret."""
    if len(text) <= most:
        return text
    kept = text[: text.rfind("\n", 0, most) + 1]
    return f"{kept}[{len(text) - len(kept):,} characters left out]"


def _quoted(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>\n{clipped(text, MAX_QUOTED_CHARS)}\n</{tag}>"
