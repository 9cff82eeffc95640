"""An audited call in words, for `audit` and `view`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.events.types import ApprovalDecided, ToolFinished
from refold.events.values import Confinement, ToolCall
from refold.events.views.audit import AuditCall
from refold.runtime.tools import builtin_tool
from refold.runtime.tools.tool import ToolKind

_DECIDERS = {
    "user": "by the user",
    "rule": "by the rule",
    "mode": "by the mode",
    "grant": "by an earlier grant",
    "hook": "by the hook",
    "headless": "with nobody to ask",
}
_SCOPES = {"once": "", "session": ", for the session", "always": ", for good"}


def kind(name: str) -> ToolKind:
    """Return the kind of the tool with this name."""
    return tool.kind if (tool := builtin_tool(name)) else "other"


def title(call: ToolCall) -> str:
    """Describe a call in its tool's own words, or else by its name and arguments."""
    if (tool := builtin_tool(call.name)) and tool.title:
        with suppress(ValueError, RecursionError):
            return tool.title(tool.parse(call))
    return call.command or f"{call.name} {call.arguments}"


def outcome(call: AuditCall) -> str:
    if call.outcome is None:
        return "no result"
    return formatting.outcome(
        ToolFinished(call_id="", outcome=call.outcome, exit_code=call.exit_code)
    )


def confinement(confined: Confinement | None) -> str:
    if confined is None:
        return "confinement not recorded"
    network = "network allowed" if confined.network else "no network"
    git = ", .git writable" if confined.git == "writable" else ""
    return f"{confined.backend}, {confined.mode}, {network}{git}"


def permissions(call: AuditCall) -> Iterator[str]:
    """One line for each approval, and for each host that it asked for."""
    lines = list(map(_approval, call.approvals))
    for host, count in Counter(map(formatting.describe, call.connections)).items():
        lines.append(f"connection to {host}" + (f", {count} times" if count > 1 else ""))
    return map(_unbroken, lines)


def traces(call: AuditCall) -> Iterator[str]:
    """What it left behind that no list of changed files shows."""
    if call.uncovered:
        yield f"not covered: {formatting.uncovered_list(call.uncovered)}"
    if call.git:
        commit = (call.git.commit or "no commit")[:12]
        yield _unbroken(f"git is now at {commit}, on {call.git.branch or 'no branch'}")


def _approval(event: ApprovalDecided) -> str:
    rule = f" `{event.rule}`" if event.rule else ""
    asked = one_line(event.asked, 200)  # The call has all of it.
    decided = f"{event.decision} {_DECIDERS[event.by]}{rule}{_SCOPES[event.scope]}: {asked}"
    edited = "" if event.command is None else f"; the user changed it to: {event.command}"
    return decided + (f" ({event.reason})" if event.reason else "") + edited


def _unbroken(text: str) -> str:
    return text.replace("\n", "\\n")
