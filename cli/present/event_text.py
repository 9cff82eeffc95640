"""Describes single events, for views that list a whole log."""

from typing import assert_never

from msgspec import Struct

from refold.cli.present import formatting
from refold.events import types as ev
from refold.events.files import shown_path, some_paths
from refold.events.values import ToolCall


class EventLine(Struct, frozen=True):
    """The view record of one event, as `log`, `replay --watch` and the HTML page list it."""

    event: ev.Event

    @property
    def type(self) -> str:
        return ev.type_of(self.event)

    @property
    def text(self) -> str:
        return describe(self.event)

    @property
    def severity(self) -> formatting.Severity:
        match self.event:
            case ev.ModelFailed() | ev.RollbackFailed() | ev.EventLost():
                return "error"
            case ev.TurnEnded(reason=reason) if reason != "done":
                return "error"
            case ev.PatchApplied() | ev.TaskFinished(outcome="done" | "applied"):
                return "success"
            case ev.TaskFinished():
                return "warning"
        return "info"


def describe(event: ev.Event) -> str:
    """Describe an event's contents. The text does not repeat the event's type."""
    match event:
        case ev.SessionStarted():
            return f"{event.model.name} in {shown_path(event.workspace)}"
        case ev.SessionResumed():
            torn = (
                f"; set aside an incomplete line of {formatting.size(event.torn.size)}"
                if event.torn
                else ""
            )
            return f"in {shown_path(event.workspace)}{torn}"
        case ev.ModelSwitched():
            return formatting.model(event.model)
        case ev.AccessSet():
            return formatting.access(event.access)
        case ev.ToolsChanged():
            return ", ".join(tool.name for tool in event.tools)
        case ev.BudgetSet():
            steps = (
                "" if event.max_steps is None else formatting.counted(event.max_steps, "more step")
            )
            money = "" if event.max_cost is None else f"${event.max_cost:g} more"
            return ", ".join(filter(None, (steps, money))) or "no limit"
        case (
            ev.UserMessage() | ev.InputQueued() | ev.ContextAdded() | ev.ToolOutput() | ev.Warned()
        ):
            return event.text
        case ev.UntilSet():
            return event.command or "no check"
        case ev.CompactionSet():
            return (
                f"at {event.at:.0%} of the window"
                if event.at <= 1
                else f"at {event.at:,.0f} tokens"
            )
        case ev.CallUnderstood():
            return formatting.call(ToolCall(event.call_id, event.tool, event.arguments))
        case ev.ShellChanged():
            names = some_paths([each.partition("=")[0] for each in event.shell.variables], 8)
            return f"in {shown_path(event.shell.folder)}" + (names and f", with {names}")
        case ev.UserCommandStarted():
            return event.command
        case ev.UserCommandFinished():
            return "stopped" if event.exit_code is None else f"exit {event.exit_code}"
        case ev.SessionNamed():
            return event.name
        case ev.ServiceCharged():
            cost = "price unknown" if event.cost is None else f"${event.cost:.5f}"
            return f"{event.service}, {cost}"
        case ev.ModelRequested():
            return formatting.size(event.size)
        case ev.ModelDelta():
            calls = (piece for pieces in event.calls.values() for piece in pieces)
            return "".join((*event.reasoning, *event.text, *calls))
        case ev.ModelReplied():
            return " | ".join(filter(None, (event.text, *map(formatting.call, event.calls))))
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
        case ev.PortOpened():
            return f"job {event.job}, port {event.port} at {event.url}"
        case ev.JobEnded():
            ended = f"job {event.job}"
            if event.with_refold:
                ended += ", stopped when its session closed"
            elif event.exit_code is not None:
                ended += f", exit {event.exit_code}"
            return ". ".join(filter(None, (ended, event.note)))
        case ev.ConnectionMade():
            return f"{event.host}:{event.port} {'allowed' if event.allowed else 'refused'}"
        case ev.PatchStarted():
            return formatting.counted(len(event.changes), "path")
        case ev.PatchApplied():
            return ", ".join(map(formatting.patched, event.files))
        case ev.PlanUpdated():
            return " ".join(formatting.plan(event.steps))
        case ev.TasksPlanned():
            return " ".join(map(formatting.task, event.tasks))
        case ev.TaskStarted():
            return f"{event.task}: {event.role}, session {event.session}"
        case ev.TaskStepped():
            return f"{event.task}: {task_activity(event)}"
        case ev.TaskFinished():
            return f"{event.task}: {event.outcome}: {event.report}"
        case ev.ToolFinished():
            return ": ".join(filter(None, (formatting.outcome(event), event.note, event.output)))
        case ev.TurnEnded():
            return ": ".join(filter(None, (event.reason, event.message)))
        case ev.Checkpoint(cause="manifest"):
            files = "some files" if event.is_partial else "all files"
            return f"{files}, as of event {event.completes}" if event.completes else files
        case ev.Checkpoint():
            paths = [*(record.path for record in event.records), *event.lost]
            return f"{event.cause}: {some_paths(paths, 8) or 'git moved'}"
        case ev.RollbackStarted():
            count = formatting.counted(len(event.changes), "path")
            return f"{event.reverted.label}: {count}" if event.reverted else count
        case ev.RolledBack(move="revert"):
            return "revert"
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
            redactions = formatting.counted(event.redactions, "redaction")
            return f"{redactions}; the head was {event.old_head}"
        case ev.CompactionStarted():
            return f"{event.trigger}, keeping {formatting.counted(len(event.keep), 'item')}"
        case ev.Compacted():
            return event.summary
        case ev.Excluded():
            return f"event {event.target}" + (" is back" if event.restored else "")
        case ev.Salvaged():
            return f"from {event.source}, damaged at line {event.damaged_line}"
        case ev.Unknown():
            return "(from a newer refold)"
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


def task_activity(event: ev.TaskStarted | ev.TaskStepped) -> str:
    """Say what a subagent is doing after this event."""
    if isinstance(event, ev.TaskStarted):
        return "reading its task"
    return "; ".join(event.calls) or ("a request failed" if event.failed else "reporting")
