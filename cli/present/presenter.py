"""Turns events into the view records that every interface draws."""

import signal
from collections.abc import Iterator, Sequence
from itertools import takewhile, zip_longest
from typing import assert_never

from refold.cli.output import one_line
from refold.cli.present import formatting
from refold.cli.present import records as view
from refold.cli.present.event_text import EventLine, task_activity
from refold.cli.present.fixes import Interface, spell
from refold.cli.present.records import Activity, Call, Notice, Progress, Record, Refresh
from refold.events import types as ev
from refold.events.errors import Command
from refold.events.files import describe_loss, some_paths
from refold.events.history import Item, Printed, Step, Summary, uncompacted
from refold.events.state import State
from refold.runtime.loop.retries import attempts_allowed, retry_wait_s

# These get no `EventLine`, because another record has all that a reader needs from them.
_WITHOUT_A_LINE = (
    *(ev.UserMessage, ev.ModelRequested, ev.ModelDelta, ev.ModelReplied, ev.ToolStarted),
    *(ev.ToolOutput, ev.PatchStarted, ev.PatchApplied, ev.Checkpoint, ev.ToolFinished),
    ev.RollbackStarted,
)
_HOOK_VERBS = {"ok": "says", "asked": "asks", "broken": "broke", "unknown": "was cut off"}


class Presenter:
    """Takes a session's events in order, either live or from its log."""

    def __init__(self, interface: Interface = "shell") -> None:
        self._interface = interface
        self._streamed_reasoning = self._streamed_text = False
        self._argument_chars = 0
        self._has_answered = False
        self._started: dict[str, ev.ToolStarted] = {}
        self._task_news: dict[str, str] = {}
        self._hook: ev.HookStarted | None = None
        self._user_command = ""
        self._refused_hosts: set[str] = set()
        self._is_recovering_rollback = False

    def present(self, event: ev.Event, state: State) -> list[Record]:
        """Return the records for an event. `state` is the state after that event."""
        records = list(self._records(event, state))
        is_normal_end = isinstance(event, ev.TurnEnded) and event.reason == "done"
        if not (is_normal_end or isinstance(event, _WITHOUT_A_LINE)):
            records.append(EventLine(event))
        return records

    def _records(self, event: ev.Event, state: State) -> Iterator[Record]:
        conversation = state.conversation
        match event:
            case ev.ModelRequested() | ev.ModelDelta() | ev.ModelReplied() | ev.ModelFailed():
                yield from self._model(event, state)
            case ev.ToolStarted() | ev.ToolOutput() | ev.ToolFinished():
                yield from self._call(event, state)
            case ev.TasksPlanned() | ev.TaskStarted() | ev.TaskStepped() | ev.TaskFinished():
                yield from self._task(event, state)
            case ev.UserMessage():
                starts = bool(conversation.prompts) and conversation.prompts.last.seq == event.seq
                yield view.Prompt(event, starts)
            case ev.Checkpoint():
                yield from _checkpoint_notices(event)
            case ev.PatchApplied():
                yield Progress("\n".join(map(formatting.patched, event.files)), "success")
            case ev.PlanUpdated():
                yield from (view.Plan(event.steps), Refresh("plan"))
            case ev.ApprovalDecided():
                yield view.Approval(event.asked, event.decision == "allowed", bool(event.call_id))
            case ev.ConnectionMade():
                if not event.allowed and event.host not in self._refused_hosts:
                    self._refused_hosts.add(event.host)
                    allow = spell(self._interface, Command("--allow-host", event.host))
                    yield Notice(f"Refused a connection. {allow} allows it.", "warning")
            case ev.JobStarted():
                yield Progress(f"  continues in the background as job {event.job}")
            case ev.JobEnded() if event.command:
                yield _job_notice(event)
            case ev.PortOpened():
                yield Notice(f"Job {event.job} is serving at {event.url}")
            case ev.JobEnded():
                yield Notice(f"Ended: {EventLine(event).text}")
            case ev.HookStarted():
                self._hook = event
                what = "the check" if event.hook == ev.UNTIL else f"a {event.hook} hook"
                yield Activity(f"running {what}")
            case ev.HookFinished():
                if self._hook and (event.message or event.outcome == "unknown"):
                    yield _hook_notice(self._hook, event)
            case ev.UserCommandStarted():
                self._user_command = event.command
                yield from (Activity("running"), view.UserCommand(event.command))
            case ev.UserCommandFinished():
                yield view.UserCommand(self._user_command, event)
            case ev.TurnInterrupted():
                yield from (view.CutOff(), Activity("stopping"))
            case ev.TurnEnded():
                yield from (view.CutOff(), Activity(""))
                access = state.authority.access
                is_planning = access is not None and access.permission == "plan"
                if is_planning and self._has_answered and event.reason == "done":
                    yield Progress(_how_to_accept_plan(state), "warning")
            case ev.ContextAdded():
                yield from _context_notices(event)
            case ev.CompactionStarted():
                yield Notice(f"Compacting {conversation.tokens:,} tokens of context…")
            case ev.Compacted():
                yield from (Refresh("plan"), Refresh("usage"))
                yield Notice(f"Compacted to about {conversation.tokens:,} tokens.")
            case ev.AccessSet():
                yield Refresh("settings")
                yield Progress(f"Access: {formatting.access(event.access)}")
            case ev.ModelSwitched():
                yield Refresh("settings")
            case ev.Warned():
                yield Notice(event.text, "warning")
            case ev.SessionResumed():
                self._is_recovering_rollback = True
                if torn := event.torn:
                    yield Notice(
                        f"The log's last line was incomplete. Its {torn.size} bytes were saved as "
                        f"blob {torn.blob[:12]}. No complete event was lost.",
                        "warning",
                    )
            case ev.RollbackStarted():
                self._is_recovering_rollback = False
            case ev.RolledBack():
                yield from (Refresh("plan"), Refresh("usage"))
                if self._is_recovering_rollback:
                    yield Notice("Finished a rollback that had been cut off.", "warning")
                    if paths := some_paths(event.unwritten):
                        yield Notice(f"Not restored, as they changed since: {paths}", "warning")
            # Live interfaces show nothing for these. Either they are bookkeeping, or the command
            # that caused them reports the result itself.
            case ev.ServiceCharged():
                yield Refresh("usage")
            case ev.SessionStarted() | ev.SessionNamed() | ev.ToolsChanged() | ev.BudgetSet():
                pass
            case ev.InputQueued() | ev.InputWithdrawn() | ev.GrantRevoked() | ev.Excluded():
                pass
            case ev.PatchStarted() | ev.RollbackFailed() | ev.AdoptionStarted() | ev.Checked():
                pass
            case ev.Forked() | ev.Imported() | ev.Exported() | ev.Purged() | ev.Salvaged():
                pass
            case ev.UntilSet() | ev.CompactionSet() | ev.CallUnderstood() | ev.ShellChanged():
                pass
            case ev.EventLost() | ev.Unknown():
                pass
            case _:
                assert_never(event)

    def _model(
        self,
        event: ev.ModelRequested | ev.ModelDelta | ev.ModelReplied | ev.ModelFailed,
        state: State,
    ) -> Iterator[Record]:
        turn = state.conversation.turn
        is_compacting = bool(turn and turn.compaction)  # The summary is not shown as a reply.
        match event:
            case ev.ModelRequested():
                self._streamed_reasoning = self._streamed_text = self._has_answered = False
                self._argument_chars = 0
                yield from (view.Request(), Activity("waiting for the model"))
            case ev.ModelDelta() if is_compacting:
                yield Activity("summarising")
            case ev.ModelDelta():
                delta = view.Delta("".join(event.reasoning), "".join(event.text), bool(event.calls))
                self._streamed_reasoning |= bool(delta.reasoning)
                self._streamed_text |= bool(delta.text)
                if event.calls:
                    self._argument_chars += sum(len(p) for ps in event.calls.values() for p in ps)
                    size = formatting.size(self._argument_chars)
                    yield Activity("preparing a tool call", size * (self._argument_chars >= 1000))
                else:
                    yield Activity("writing" if delta.text else "thinking")
                yield delta
            case ev.ModelReplied() if not is_compacting:
                reasoning = "" if self._streamed_reasoning else event.reasoning
                unstreamed = view.Delta(reasoning, "" if self._streamed_text else event.text)
                self._streamed_reasoning = self._streamed_text = False
                self._has_answered = not event.calls
                yield from (view.Reply(Step(event, state.model), unstreamed), Refresh("usage"))
            case ev.ModelFailed():
                yield view.CutOff()
                reason = one_line(event.message, 300)
                if not turn or event.kind == "interrupted":
                    return
                if event.kind == "overflow":
                    yield Notice(reason, "warning")
                elif (wait_s := retry_wait_s(turn)) is not None:
                    attempt = f"attempt {len(turn.failures) + 1} of {attempts_allowed(turn)}"
                    yield Notice(f"{reason}; {attempt} in {wait_s:.1f} s", "warning")
                    yield Activity("waiting to try again")

    def _call(
        self, event: ev.ToolStarted | ev.ToolOutput | ev.ToolFinished, state: State
    ) -> Iterator[Record]:
        # The guards matter for a log from a newer refold, whose events may not be in the state.
        conversation = state.conversation
        match event:
            case ev.ToolStarted() if conversation.started:
                self._started[event.call_id] = event
                yield from (Activity("running"), running_calls(state)[-1])
            case ev.ToolOutput() if conversation.started:
                stored = event.stored and formatting.omitted(event.stored.size)
                yield view.Output(running_calls(state)[0], event.text + (stored or ""))
            case ev.ToolFinished() if conversation.step or conversation.history:
                step = conversation.step or conversation.history.last
                if isinstance(step, Step) and step.results:
                    request, result = step.calls[len(step.results) - 1], step.results[-1]
                    started = self._started.pop(event.call_id, None)
                    checkpoints = _checkpoints_by_call(state, step.seq).get(id(request), ())
                    yield Call(step, request, started, result.printed, result, checkpoints)

    def _task(
        self,
        event: ev.TasksPlanned | ev.TaskStarted | ev.TaskStepped | ev.TaskFinished,
        state: State,
    ) -> Iterator[Record]:
        if isinstance(event, ev.TasksPlanned):
            self._task_news = {}
            yield Activity("subagents are working")
        else:
            news = event.outcome if isinstance(event, ev.TaskFinished) else task_activity(event)
            self._task_news = self._task_news | {event.task: one_line(news, 200)}
            yield Refresh("usage")
        if (team := state.conversation.team) and (calls := running_calls(state)):
            yield view.Tasks(calls[0], team.planned, self._task_news)
        match event:
            case ev.TaskStarted():
                yield Progress(f"[{event.task}] started, as session {event.session}")
            case ev.TaskStepped() if event.calls or event.failed:
                yield Progress(f"[{event.task}] {self._task_news[event.task]}")
            case ev.TaskFinished():
                text = f"[{event.task}] {event.outcome}: {one_line(event.report, 160)}"
                yield Notice(text, EventLine(event).severity)


def running_calls(state: State) -> list[Call]:
    """Return the calls that have started and have no result yet, with their output so far."""
    step, started = state.conversation.step, state.conversation.started
    if step is None:
        return []
    pairs = zip(step.open_calls, started, strict=False)
    return [Call(step, request, running.started, running.printed) for request, running in pairs]


def branch_items(state: State) -> list[Item]:
    """Return everything on the current branch, including what was compacted."""
    conversation = state.conversation
    return uncompacted([*conversation.history, *filter(None, [conversation.step])])


def branch_records(state: State, items: Sequence[Item] | None = None) -> Iterator[Record]:
    """Yield the records of the current branch, or of some of its `items`, without reading the log.

    Each `Reply` is followed by one `Call` for each of its calls, with the result if there is one.
    """
    items = branch_items(state) if items is None else items
    checkpoints = _checkpoints_by_call(state, min((item.seq for item in items), default=0))
    turn_starts = {prompt.seq for prompt in state.conversation.prompts}
    for item in items:
        if isinstance(item, ev.UserMessage):
            yield view.Prompt(item, item.seq in turn_starts)
        elif isinstance(item, Step):
            yield view.Reply(item, view.Delta(item.reply.reasoning, item.reply.text))
            for request, result in zip_longest(item.calls, item.results):
                printed = result.printed if result else Printed()
                yield Call(item, request, None, printed, result, checkpoints.get(id(request), ()))
        else:
            yield view.Context(item.seq, item.text, isinstance(item, Summary))


def _checkpoints_by_call(state: State, after: int) -> dict[int, tuple[ev.Checkpoint, ...]]:
    """Group the checkpoints after an event by `id()` of their call, since call ids can repeat."""
    found: dict[int, tuple[ev.Checkpoint, ...]] = {}
    for each in takewhile(lambda each: each.checkpoint.seq > after, reversed(state.files.applied)):
        if not each.checkpoint.may_be_the_users:
            found[id(each.call)] = (each.checkpoint, *found.get(id(each.call), ()))
    return found


def _checkpoint_notices(event: ev.Checkpoint) -> Iterator[Notice]:
    # A user expects undo to skip ignored files, but not files that are merely large or many.
    unexpected = (each for each in event.uncovered if each.reason in ("too large", "over the cap"))
    if not event.is_partial and (paths := formatting.uncovered_list(unexpected)):
        yield Notice(f"Undo cannot restore {paths}", "warning")
    for path, copy in event.lost.items():
        yield Notice(f"{formatting.name(path)}: {describe_loss(copy)}", "error")


def _context_notices(event: ev.ContextAdded) -> Iterator[Notice]:
    if event.memories:
        yield Notice("Recalled " + event.text.partition("\n")[2])
    elif event.forgotten:
        yield Notice(f"Told the model that memory {event.forgotten} is forgotten.")
    elif event.topic == "workspace":
        yield Notice(event.text, "warning")


def _job_notice(ended: ev.JobEnded) -> Notice:
    """Describe the end of a job that no call was waiting for."""
    how = f"failed (exit {ended.exit_code})" if ended.exit_code else "finished"
    if ended.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL):
        how = "was stopped"
    lines = [f"  {one_line(line, 200)}" for line in ended.output.strip().splitlines()[-5:]]
    head = f"Job {ended.job} {how}: {one_line(ended.command, 100)}"
    text = "\n".join(filter(None, (head, *lines, ended.note)))
    return Notice(text, "warning" if how.startswith("failed") else "info")


def _hook_notice(started: ev.HookStarted, finished: ev.HookFinished) -> Notice:
    if started.hook == ev.UNTIL and finished.message:
        severity: formatting.Severity = "success" if finished.outcome == "ok" else "warning"
        return Notice(one_line(finished.message, 200), severity)
    command = f" `{one_line(started.command, 60)}`" if started.command.strip() else ""
    verb = _HOOK_VERBS.get(finished.outcome, finished.outcome)
    message = f": {one_line(finished.message, 600)}" if finished.message else ""
    return Notice(f"The {started.hook} hook{command} {verb}{message}", "warning")


def _how_to_accept_plan(state: State) -> str:
    mode = state.authority.before_plan or "auto"
    return (
        "Plan mode changed nothing. To carry out the plan: "
        f'refold --resume {state.session} --permission {mode} -p "Go ahead"'
    )
