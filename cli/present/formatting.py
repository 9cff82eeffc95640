"""Events and figures in words, for progress and for `log`."""

import re
import time
from collections.abc import Iterable
from typing import assert_never

from refold.cli.output import one_line
from refold.events import types as ev
from refold.events.access import Access
from refold.events.files import FileChange, Uncovered, shown_path, some_paths
from refold.events.history import Printed
from refold.events.state import Spent
from refold.events.values import Model, PatchedFile, PlanStep, Task, ToolCall, Usage

DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}  # By a line's first character.
_MARKS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.0f} s"


def local_time(pattern: str, ts: int) -> str:
    """A log can hold any number, and `localtime` refuses those that are too large."""
    return time.strftime(pattern, time.localtime(ts // 1000 % 2**33))


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cache_read / usage.input:.0%} cached)" if usage.input else ""
    return f"{usage.input:,} tokens in{cached}, {usage.output:,} out"


def cost(spent: Spent) -> str:
    if not spent.unpriced:
        return f"${spent.cost:.4f}"
    return f"${spent.cost:.4f} and more at an unknown price" if spent.cost else "cost unknown"


def model(profile: Model) -> str:
    address = profile.base_url and f" at {profile.base_url}"  # An imported one has none.
    return f"{profile.name}, effort {profile.effort}, {profile.wire}{address}"


def access(modes: Access) -> str:
    hosts = f"network to {', '.join(modes.allow_hosts)}" if modes.allow_hosts else "no network"
    parts = [modes.permission, modes.sandbox, "network" if modes.network else hosts]
    parts += [f"{name(path)} writable" for path in modes.writable]
    parts += [f"{name(path)} hidden" for path in modes.hidden]
    if modes.harness == "safe":
        parts.append("safe harness")
    if modes.web:
        parts.append("web")
    return ", ".join(parts)


def patched(file: PatchedFile) -> str:
    source = f"{shown_path(file.source)} -> " if file.source else ""
    return f"{file.action} {source}{shown_path(file.path)} (+{file.added} -{file.removed})"


def change(changed: FileChange) -> str:
    """One letter for what happens to a path, as git has it, and the path."""
    letter = "A" if changed.before is None else "D" if changed.after is None else "M"
    is_folder = (state := changed.after or changed.before) is not None and state.is_folder
    return f"{letter} {name(changed.path)}{'/' * is_folder}"


def name(path: str) -> str:
    return shown_path(path).replace("\n", "\\n")


def names(paths: Iterable[str]) -> str:
    return some_paths(map(name, paths))


def uncovered_list(uncovered: Iterable[Uncovered]) -> str:
    return some_paths((f"{name(gap.path)} ({gap.reason})" for gap in uncovered), 12)


def unprotected(event: ev.Checkpoint) -> str:
    """What a user would expect to be covered, and is not."""
    return uncovered_list(
        gap for gap in event.uncovered if gap.reason in ("too large", "over the cap")
    )


def plan(steps: tuple[PlanStep, ...]) -> list[str]:
    return [f"{_MARKS[step.status]} {one_line(step.step)}" for step in steps]


def outcome(event: ev.ToolFinished) -> str:
    if event.exit_code is not None and event.outcome in ("ok", "failed"):
        return f"exit {event.exit_code}"
    return event.outcome.replace("_", " ")


def output(printed: Printed) -> str:
    """The two ends of what a call printed."""
    gap = f"\n[{printed.omitted:,} characters are only in the log]\n" if printed.omitted else ""
    return printed.head + gap + printed.tail


def hook_news(started: ev.HookStarted | None, event: ev.HookFinished) -> str:
    """What the user should hear of a hook's run. Most have nothing to say."""
    if not started or not (event.message or event.outcome == "unknown"):
        return ""
    verbs = {"ok": "says", "asked": "asks", "broken": "broke", "unknown": "was cut off"}
    what = f"The {started.hook} hook `{one_line(started.command, 60)}`".removesuffix(" ``")
    said = one_line(event.message, 600)
    return f"{what} {verbs.get(event.outcome, event.outcome)}: {said}".removesuffix(": ")


def task(planned: Task) -> str:
    after = f", after {', '.join(planned.after)}" if planned.after else ""
    return f"[{planned.id}] {planned.role}{after}: {one_line(planned.text, 160)}"


def doing(event: ev.TaskStarted | ev.TaskStepped) -> str:
    if isinstance(event, ev.TaskStarted):
        return "reading its task"
    return "; ".join(event.calls) or ("a request failed" if event.failed else "reporting")


def call(called: ToolCall) -> str:
    return called.name if (command := called.command) is None else f"{called.name}: {command}"


def describe(event: ev.Event) -> str:
    """What an event says, beyond its type."""
    match event:
        case ev.SessionStarted():
            return f"{event.model.name} in {shown_path(event.workspace)}"
        case ev.SessionResumed():
            torn = f"; set aside a torn line of {size(event.torn.size)}" if event.torn else ""
            return f"in {shown_path(event.workspace)}{torn}"
        case ev.ModelSwitched():
            return model(event.model)
        case ev.AccessSet():
            return access(event.access)
        case ev.ToolsChanged():
            return ", ".join(tool.name for tool in event.tools)
        case ev.BudgetSet():
            steps = "" if event.max_steps is None else counted(event.max_steps, "more step")
            money = "" if event.max_cost is None else f"${event.max_cost:g} more"
            return ", ".join(filter(None, (steps, money)))
        case (
            ev.UserMessage() | ev.InputQueued() | ev.ContextAdded() | ev.ToolOutput() | ev.Warned()
        ):
            return event.text
        case ev.UserCommandStarted():
            return event.command
        case ev.UserCommandFinished():
            return "stopped" if event.exit_code is None else f"exit {event.exit_code}"
        case ev.SessionNamed():
            return event.name
        case ev.ModelRequested():
            return size(event.size)
        case ev.ModelDelta():
            calls = (piece for pieces in event.calls.values() for piece in pieces)
            return "".join((*event.reasoning, *event.text, *calls))
        case ev.ModelReplied():
            return " | ".join(filter(None, (event.text, *map(call, event.calls))))
        case ev.ModelFailed():
            return f"{event.kind}: {event.message}"
        case ev.ToolStarted():
            where = f"[{event.confinement.backend}] " if event.confinement else ""
            return where + (event.command or event.tool)
        case ev.ApprovalDecided():
            return f"{event.decision} by {event.by} {event.rule}".rstrip() + f": {event.asked}"
        case ev.GrantRevoked():
            return event.rule
        case ev.JobStarted():
            return f"job {event.job}"
        case ev.JobEnded():
            ended = f"job {event.job}"
            if event.with_refold:
                ended += ", stopped when refold closed"
            elif event.exit_code is not None:
                ended += f", exit {event.exit_code}"
            return ". ".join(filter(None, (ended, event.note)))
        case ev.ConnectionMade():
            return f"{event.host}:{event.port} {'allowed' if event.allowed else 'refused'}"
        case ev.PatchStarted():
            return counted(len(event.changes), "path")
        case ev.PatchApplied():
            return ", ".join(map(patched, event.files))
        case ev.PlanUpdated():
            return " ".join(plan(event.steps))
        case ev.TasksPlanned():
            return " ".join(map(task, event.tasks))
        case ev.TaskStarted():
            return f"{event.task}: {event.role}, session {event.session}"
        case ev.TaskStepped():
            return f"{event.task}: {doing(event)}"
        case ev.TaskFinished():
            return f"{event.task}: {event.outcome}: {event.report}"
        case ev.ToolFinished():
            return ": ".join(filter(None, (outcome(event), event.note, event.output)))
        case ev.TurnEnded():
            return ": ".join(filter(None, (event.reason, event.message)))
        case ev.Checkpoint(cause="manifest"):
            return "all files"
        case ev.Checkpoint():
            paths = [*(record.path for record in event.records), *event.lost]
            return f"{event.cause}: {some_paths(paths, 8) or 'git moved'}"
        case ev.RollbackStarted():
            return counted(len(event.changes), "path")
        case ev.RolledBack():
            only = "" if event.scope == "both" else f", {event.scope} only"
            return f"{event.move} to {event.to}{only}"
        case ev.RollbackFailed():
            return event.message
        case ev.AdoptionStarted():
            return f"the work of {event.model.name} in session {event.run}"
        case ev.Checked():
            ending = "timed out" if event.exit_code is None else f"exit {event.exit_code}"
            restored = event.restored and f", after putting back {some_paths(event.restored)}"
            return f"{event.command}: {ending}{restored or ''}\n{event.output}".rstrip()
        case ev.Forked():
            return f"from {event.parent}, in {shown_path(event.workspace)}"
        case ev.Imported():
            return (
                f"{event.origin} session {event.source_session}, in {shown_path(event.workspace)}"
            )
        case ev.Exported() | ev.Purged():
            return f"{counted(event.redactions, 'redaction')}; the head was {event.old_head}"
        case ev.CompactionStarted():
            return f"{event.trigger}, keeping {counted(len(event.keep), 'item')}"
        case ev.Compacted():
            return event.summary
        case ev.Excluded():
            return f"event {event.target}" + (" is back" if event.restored else "")
        case ev.Salvaged():
            return f"from {event.source}, damaged at line {event.damaged_line}"
        case ev.Unknown():
            return "(from a later refold)"
        case ev.HookStarted():
            return f"{event.hook}: {describe(event.as_call)}"
        case ev.HookFinished():
            return ": ".join(filter(None, (event.outcome, event.message or event.output)))
        case ev.InputWithdrawn():
            return f"event {event.queued}"
        case ev.TurnInterrupted():
            return event.why
        case ev.EventLost():
            return ""
        case _:
            assert_never(event)


def code_block(text: str, language: str = "") -> str:
    """Markdown, in a fence that no backticks in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
