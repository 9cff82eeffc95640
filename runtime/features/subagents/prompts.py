"""Build the prompts of subagents, and read their verdicts."""

import re
from collections.abc import Sequence
from pathlib import Path

from refold.events.types import TaskFinished
from refold.events.values import Task

CARRY_ON = (
    "You were stopped. Your edits are kept, but not your commits, ignored folders or files over "
    "20 MB. Carry on with the task."
)
VERDICT_WANTED = "Give your verdict in one word, in English: APPROVED or REJECTED."
SENT_BACK = "A reviewer has sent your work back. Put it right, and report again.\n\n"
MAX_QUOTED_CHARS = 40_000  # For one result or diff that is quoted in a prompt.

_IN_A_COPY = (
    "You work in a private copy of the project, so use paths relative to it: {project} is the "
    "original, and lacks your changes. They are merged when you finish, except for commits and "
    "what commands put in ignored folders. Dependency folders are read-only."
)
_ROLES: dict[str, str] = {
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


# A verdict is a word that begins a line, or follows a label. It stands alone, or is in capitals.
_LEAD_IN = (
    r"(?m)^[\W_]{0,12}(?:(?:\w+ )?(?i:verdict|status|result|outcome|结论|结果|状态)[\W_]{1,12})?"
)
_ALONE = r"(?=[ *_`]{0,8}(?:$|[:.,!：。，！—–-]))"
_YES = r"APPROVED?\b(?!\?)|(?:(?i:approved?|lgtm)|(?:审查|审核)?通过|批准)" + _ALONE
_NO = (
    r"(?:REJECT(?:ED)?|NOT APPROVED)\b(?!\?)|(?:(?i:reject(?:ed)?|not approved|changes requested"
    r"|request changes)|(?:审查|审核)?[不未]通过|拒绝|驳回)" + _ALONE
)
_FAILED = r"FAILED(?![A-Z])|(?i:failed to )|(?:(?i:failed)|(?:任务)?失败)" + _ALONE


def for_role(task: Task, project: Path, custom: str = "") -> str:
    """Describe a task's role. `custom` is the user's own description, if the role is theirs."""
    duty = (_IN_A_COPY if task.writes else "Change nothing.") if task.custom else _ROLES[task.role]
    return f"Your role is {task.role}. {duty.format(project=project)} {_COMMON}\n\n{custom}".strip()


def for_task(task: Task, needed: Sequence[TaskFinished]) -> str:
    results = (_quoted("result", result.report, f' task="{result.task}"') for result in needed)
    return "\n\n".join((task.text, *results))


def for_review(task: Task, report: str, diff: str) -> str:
    parts = (_quoted("task", task.text), _quoted("report", report), _quoted("diff", diff))
    return "\n\n".join((_REVIEW, *parts))


def admits_failure(report: str) -> bool:
    """Return whether a report begins with FAILED. Later lines may only quote a failed test."""
    opening = re.sub(r"(?i)\A#+ *(?:(?:final |task )?report|summary|报告)\s+", "", report.strip())
    return bool(re.match(f"{_LEAD_IN}(?:{_FAILED})", opening))


def approves(review: str) -> bool | None:
    """Return a review's verdict, or None if it is unclear. The first line takes precedence."""
    for text in (review.strip().partition("\n")[0], review):
        said = {bool(yes) for yes in re.findall(f"{_LEAD_IN}(?:({_YES})|{_NO})", text)}
        said |= {flag == "true" for flag in re.findall(r'"approved"\s*:\s*(true|false)', text)}
        if len(said) == 1:
            return said.pop()
    return None


def clipped(text: str, most: int) -> str:
    """Shorten a text at a line break, because redaction cannot recognise part of a secret."""
    if len(text) <= most:
        return text
    kept = text[: text.rfind("\n", 0, most) + 1]
    return f"{kept}[{len(text) - len(kept):,} characters left out]"


def _quoted(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>\n{clipped(text, MAX_QUOTED_CHARS)}\n</{tag}>"
