"""Turns audit entries into view records and text, for `audit` and the HTML page."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.present.event_text import describe
from refold.cli.present.records import tool_kind
from refold.events.files import shown_path, some_paths
from refold.events.types import ApprovalDecided, GrantRevoked, ToolFinished
from refold.events.values import Confinement
from refold.events.views.audit import (
    AuditCall,
    AuditEntry,
    AuditPrompt,
    AuditRequest,
    AuditRollback,
    Edit,
    File,
    ModelChosen,
    Permission,
    spent_on,
)

_MAX_PROGRAMS = 20  # For one call. `--json` has them all.
_AUTHORS = {
    "agent": "by the agent",
    "user": "by you, or another program",
    "shared": "by the agent and by you at the same time",
    "uncertain": "by the agent or by you",
    "rollback": "by the rollback",
}
_DECIDERS = {
    "user": "by the user",
    "rule": "by the rule",
    "mode": "by the mode",
    "grant": "by an earlier grant",
    "hook": "by the hook",
    "headless": "with no user to ask",
}
_SCOPES = {"once": "", "session": ", for the session", "always": ", always"}


class Headline(NamedTuple):
    """The first line of an audit entry."""

    label: str
    text: str
    severity: formatting.Severity = "info"


def headline(entry: AuditEntry) -> Headline:
    match entry:
        case AuditPrompt():
            return Headline("prompt", f"turn {entry.turn}: {one_line(entry.text)}")
        case AuditCall():
            label = "yours" if entry.tool == "user" else "command" if entry.command else "call"
            text = one_line(_result(entry), 200)
            return Headline(label, text, "info" if entry.outcome == "ok" else "error")
        case AuditRollback(move="revert"):
            return Headline(entry.move, one_line(entry.reverted, 200), "warning")
        case AuditRollback():
            only = f", {entry.scope} only" if entry.scope != "both" else ""
            git = ", with git" if entry.git else ""
            return Headline(entry.move, f"to event {entry.to}{only}{git}", "warning")
        case ModelChosen():
            return Headline("model", one_line(formatting.model(entry.model), 300))
        case Permission(event=event):
            revoked = "revoked " if isinstance(event, GrantRevoked) else ""
            return Headline("access", revoked + one_line(describe(event), 300), "warning")
        case AuditRequest():
            return Headline("request", f"failed: {entry.failure}", "error")
    assert isinstance(entry, Edit)
    return Headline("edit", "while no call ran")


def details(entry: AuditEntry) -> Iterator[str]:
    """Yield the lines that go below an entry's headline."""
    if isinstance(entry, AuditPrompt):
        yield from (f"recalled {line}" for line in entry.recalled)
    if not isinstance(entry, AuditCall):
        yield from (*map(_file, entry.files), *ignored_changes(entry))
        return
    # Every line gets a prefix, so that no line of a command can be mistaken for an entry.
    is_shown = tool_kind(entry.tool) != "plan" and not (entry.files and entry.confinement is None)
    given = entry.command or (entry.arguments if is_shown or entry.tool == "adopt" else None)
    if given:
        first, *rest = given.split("\n")
        yield f"$ {first}" if entry.command else f"with {first}"
        yield from (f"> {line}" for line in rest)
    yield from permissions(entry)
    yield from (_file(file) + (", in its copy" if entry.task else "") for file in entry.files)
    yield from (*programs(entry), *other_effects(entry))


def _file(file: File) -> str:
    return f"{formatting.change(file.change)}  {_AUTHORS[file.by]}"


def totals(entries: Sequence[AuditEntry], paid: Sequence[AuditRequest]) -> list[tuple[str, str]]:
    """Return the rows of the summary. Only the `paid` requests count towards the cost."""
    calls = [entry for entry in entries if isinstance(entry, AuditCall)]
    ran = [call for call in calls if call.started and call.command]
    online = sum(bool(call.confinement and call.confinement.network) for call in ran)
    unknown = sum(call.confinement is None for call in ran)
    hosts = {f"{c.host}:{c.port}" for call in calls for c in call.connections if c.allowed}
    changed = {file.path for call in calls if not call.task for file in call.files}
    ignored = sum(sum(call.ignored.values()) for call in calls if not call.task)
    files = f"{formatting.counted(len(changed), 'path')} changed by calls"
    if ignored:
        files += f", and {formatting.counted(ignored, 'change')} to ignored or large files"
    answers = [entry.event for entry in entries if isinstance(entry, Permission)]
    answers += [approval for call in calls for approval in call.approvals]
    decisions = [answer.decision for answer in answers if isinstance(answer, ApprovalDecided)]
    web = sum(call.started and tool_kind(call.tool) == "fetch" for call in calls)
    network = f"open to {formatting.counted(online, 'command')}"
    if unknown:
        network += f", not recorded for {unknown:,}"
    if hosts:
        network += f"; reached {', '.join(sorted(hosts))}"
    if web:
        network += f"; {formatting.counted(web, 'web call')}"
    rows = [
        ("commands", f"{len(ran):,} run, {sum(c.outcome != 'ok' for c in ran):,} did not succeed"),
        ("files", files),
        ("approvals", f"{decisions.count('allowed')} allowed, {decisions.count('denied')} denied"),
        ("network", network),
    ]
    by_model = defaultdict(list)
    for request in paid:
        by_model[" at ".join(filter(None, (request.model, request.base_url)))].append(request)
    for name, requests in by_model.items():
        spent = spent_on(requests)
        count = formatting.counted(len(requests), "request")
        rows += [
            ("model", name),
            ("", f"{count}, {formatting.tokens(spent.usage)}, {formatting.cost(spent)}"),
        ]
    if paid:
        rows.append(("cost", formatting.cost(spent_on(paid))))
    return rows


def _result(call: AuditCall) -> str:
    result = outcome(call)
    if not call.command:
        return f"{call.tool}: {result}"
    if not call.started:
        return f"{result}, never started"
    took = "" if call.duration_ms is None else f" in {call.duration_ms / 1000:.1f} s"
    hook = f"{call.tool}: " if call.tool.endswith(" hook") else ""
    job = "" if call.job is None else f", job {call.job}"
    return f"{hook}{result}{took}{job} ({confinement(call.confinement)})"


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
    folders = "".join(f", {shown_path(folder)} writable" for folder in confined.writable)
    return f"{confined.backend}, {confined.mode}, {network}{git}{folders}"


def permissions(call: AuditCall) -> Iterator[str]:
    """Return a line for each of a call's approvals, and for each host that it tried to reach."""
    lines = list(map(_approval, call.approvals))
    for host, count in Counter(map(describe, call.connections)).items():
        lines.append(f"connection to {host}" + (f", {count} times" if count > 1 else ""))
    return map(_single_line, lines)


def other_effects(call: AuditCall) -> Iterator[str]:
    """Yield the effects of a call that its list of changed files does not show."""
    yield from ignored_changes(call)
    yield from map(_single_line, _refusals(call))
    if call.uncovered:
        yield f"undo cannot restore: {formatting.uncovered_list(call.uncovered)}"
    if call.git:
        commit = (call.git.commit or "no commit")[:12]
        yield _single_line(f"git is now at {commit}, on {call.git.branch or 'no branch'}")


def _refusals(call: AuditCall) -> Iterator[str]:
    if call.denied_writes:
        yield f"the sandbox refused to write {some_paths(call.denied_writes, 12)}"
    if call.denied_connections:
        yield f"the sandbox refused to connect to {some_paths(call.denied_connections, 12)}"


def programs(call: AuditCall) -> Iterator[str]:
    """Return lines about the programs that a command started, and the files that they read."""
    return map(_single_line, _traced(call))


def _traced(call: AuditCall) -> Iterator[str]:
    for program in call.programs[:_MAX_PROGRAMS]:
        times = f", {program.count:,} times" if program.count > 1 else ""
        lines = f": {' ; '.join(program.examples)}" if program.examples else ""
        yield f"ran {formatting.name(program.path)}{times}{lines}"
    if more := call.unlisted_programs + sum(each.count for each in call.programs[_MAX_PROGRAMS:]):
        yield f"ran other programs {formatting.counted(more, 'time')}"
    if call.reads:
        yield f"read {some_paths(call.reads, 12)}"
    if call.started and call.command and not (call.confinement and call.confinement.recorded):
        yield "no record could be made of the programs that it started"
    elif call.command and call.is_partly_traced:
        yield "the record of the programs that it started may be incomplete"


def ignored_changes(entry: AuditEntry) -> Iterator[str]:
    """Yield a line about the ignored and large files that changed. The log has only counts."""
    counts = (
        f"{formatting.name(path)} ({formatting.counted(count, 'path')})"
        for path, count in entry.ignored.items()
    )
    if paths := some_paths(counts, 12):
        yield f"changed, with a private backup: {paths}"


def _approval(event: ApprovalDecided) -> str:
    rule = f" `{event.rule}`" if event.rule else ""
    asked = one_line(event.asked, 200)  # The call itself is shown in full.
    decided = f"{event.decision} {_DECIDERS[event.by]}{rule}{_SCOPES[event.scope]}: {asked}"
    edited = "" if event.command is None else f"; the user changed it to: {event.command}"
    return decided + (f" ({event.reason})" if event.reason else "") + edited


def _single_line(text: str) -> str:
    return text.replace("\n", "\\n")
