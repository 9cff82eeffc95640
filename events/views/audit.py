"""Builds the audit: a list of what a session did on every branch, read from its log."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from posixpath import join, relpath
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import IllegalEvent, RefoldError
from refold.events.files import Backup, FileChange, FileState, Uncovered, shown_path
from refold.events.log.reader import LogReader
from refold.events.log.subagent_logs import Member, subagents
from refold.events.reducer import reduce
from refold.events.state import Spent, State
from refold.events.team import SHARED_GRANT
from refold.events.values import (
    Confinement,
    GitHead,
    Model,
    PatchedFile,
    Program,
    ToolCall,
    Trace,
    Usage,
)
from refold.events.views.usage import total

Author = Literal["agent", "user", "shared", "uncertain", "rollback"]
_AUTHORS: dict[ev.Cause, Author] = {
    "exact": "agent",
    "recorded": "agent",
    "observed": "agent",
    "shared": "shared",
    "outside": "user",
}
_SEARCHING_TOOLS = ("search_files", "search_code")  # They may read any file below their path.
_READING_TOOLS = ("read_file", "read_image", *_SEARCHING_TOOLS)
_HOOK_OUTCOMES: dict[str, ev.Outcome] = {
    "ok": "ok",
    "asked": "ok",
    "interrupted": "interrupted",
    "unknown": "unknown",
}


class File(Struct, frozen=True):
    path: str
    by: Author
    before: FileState | None
    after: FileState | None
    seq: int  # The event that logged the change. For a background job, that is after its call.

    @property
    def change(self) -> FileChange:
        return FileChange(self.path, self.before, self.after)


class AuditEntry(Struct, kw_only=True, tag_field="kind"):
    session: str = ""  # For an entry that a fork inherited, this is the parent session.
    seq: int = 0
    ts: int = 0
    turn: int = 0
    abandoned: bool = False  # The conversation was rolled back to before it.
    inherited: bool = False
    files: list[File] = []  # For a subagent, these are in its own copy of the project.
    ignored: dict[str, int] = {}  # The outermost ignored paths that changed, each with a count.
    task: str = ""  # Set for a subagent's entries, whose `turn` is the parent's turn.
    role: str = ""


class AuditPrompt(AuditEntry, kw_only=True, tag="prompt"):
    text: str
    recalled: list[str] = []  # The lines of the memories that were sent with it.


class AuditCall(AuditEntry, kw_only=True, tag="call"):
    call_id: str
    tool: str
    command: str | None = None
    arguments: str | None = None  # Set unless the call is a command or a patch.
    job: int | None = None  # The background job that it started, which gives the exit code.
    started: bool = False
    confinement: Confinement | None = None
    outcome: ev.Outcome | None = None  # None while it runs, or if refold died meanwhile.
    exit_code: int | None = None
    duration_ms: int | None = None
    finished: int | None = None  # The seq of its result.
    approvals: list[ev.ApprovalDecided] = []
    connections: list[ev.ConnectionMade] = []
    programs: list[Program] = []
    unlisted_programs: int = 0
    denied_writes: list[str] = []
    denied_connections: list[str] = []
    reads: list[str] | None = None  # None unless reads were recorded.
    is_partly_traced: bool = False  # A process could not be read, or refold died meanwhile.
    uncovered: list[Uncovered] = []
    git: GitHead | None = None  # The new HEAD, if the call moved it.


class Edit(AuditEntry, kw_only=True, tag="edit"):
    """Changes to files that were made while no call was running."""


class AuditRollback(AuditEntry, kw_only=True, tag="rollback"):
    move: ev.Move
    to: int
    scope: ev.Scope
    reverted: str = ""  # What a revert reversed, such as "turn 2".
    git: GitHead | None = None  # Where HEAD ended, if git was moved too.


class Permission(AuditEntry, kw_only=True, tag="permission"):
    """A change of permission outside any call: a mode, a plan, trust or a revoked grant."""

    event: ev.AccessSet | ev.ApprovalDecided | ev.GrantRevoked


class ModelChosen(AuditEntry, kw_only=True, tag="model"):
    model: Model


class AuditRequest(AuditEntry, kw_only=True, tag="request"):
    model: str
    base_url: str
    usage: Usage = Usage()
    cost: float | None = 0.0
    answered: int | None = None  # The seq of the reply.
    failure: ev.FailureKind | None = None


class Audit(Struct):
    entries: list[AuditEntry]
    problems: list[RefoldError]  # An error for each log that could not be read to its end.


def walk(events: Iterable[ev.Event], log: Path) -> Iterator[tuple[ev.Event, State]]:
    """Yield each event except deltas, with the state after it. Illegal events are yielded too."""
    state = None
    for event in events:
        if isinstance(event, ev.ModelDelta):
            continue
        try:
            state = reduce(state, event)
        except IllegalEvent as error:
            if state is None:
                raise RefoldError(f"{log} is not a session that refold reads: {error}") from error
        yield event, state
    if state is None:
        raise RefoldError(f"{log} holds no whole event")


class Branch:
    """Tells which events were abandoned by a sequence of rollbacks."""

    def __init__(self, rollbacks: Sequence[AuditRollback]) -> None:
        self._rolled_back: list[
            tuple[int, int]
        ] = []  # The seq and target of each rollback in effect.
        for rollback in reversed(rollbacks):
            if not self._rolled_back or rollback.seq <= self._rolled_back[-1][1]:
                self._rolled_back.append((rollback.seq, rollback.to))
        self._rolled_back.reverse()

    def abandons(self, seq: int) -> bool:
        index = bisect_left(self._rolled_back, (seq + 1,))
        return index < len(self._rolled_back) and self._rolled_back[index][1] < seq


class Auditor:
    """Takes a log's events in order, and joins the events of each call into one entry."""

    def __init__(self) -> None:
        self._entries: list[AuditEntry] = []
        self._asked: dict[str, ToolCall] = {}
        self._calls: dict[str, AuditCall] = {}
        self._jobs: dict[int, AuditCall] = {}
        self._request: AuditRequest | None = None
        self._user_command: AuditCall | None = None
        self._rollback: ev.RollbackStarted | None = None
        self._git = GitHead()
        self._forked = 0
        self._hook: ev.ToolStarted | None = None
        self._turns: dict[int, int] = {}  # By the seq of each `task_started`.

    def add(self, event: ev.Event, state: State) -> None:
        match event:
            case ev.SessionStarted() | ev.ModelSwitched():
                self._enter(ModelChosen(model=event.model), event, state)
            case ev.UserMessage():
                self._enter(AuditPrompt(text=event.text), event, state)
            case ev.ContextAdded() if event.memories:
                prompts = (
                    each for each in reversed(self._entries) if isinstance(each, AuditPrompt)
                )
                if prompt := next(prompts, None):
                    prompt.recalled += event.text.split("\n")[1:]
            case ev.ModelRequested():
                self._request = self._new_request(event, state)
            case ev.ModelReplied() | ev.ModelFailed():
                self._answer(event, state)
            case ev.TaskStarted():
                self._turns[event.seq] = len(state.conversation.prompts)
            case ev.ApprovalDecided() if event.asked == SHARED_GRANT and event.granted:
                return  # The subagent's log has the decision itself.
            case ev.ApprovalDecided() if event.call_id:
                self._call(event.call_id, event, state).approvals.append(event)
            case ev.ApprovalDecided() | ev.AccessSet() | ev.GrantRevoked():
                self._enter(Permission(event=event), event, state)
            case ev.JobStarted():
                self._jobs[event.job] = call = self._call(event.call_id, event, state)
                call.job = event.job
            case ev.JobEnded() if event.job in self._jobs:
                _end_job(self._jobs.pop(event.job), event)
            case ev.ConnectionMade():
                self._call(event.call_id, event, state).connections.append(event)
            case ev.CallUnderstood():
                self._asked[event.call_id] = ToolCall(event.call_id, event.tool, event.arguments)
            case ev.ToolStarted():
                call = self._call(event.call_id, event, state)
                call.seq, call.ts, call.started = event.seq, event.ts, True
                call.tool, call.confinement = event.tool, event.confinement
                # `write_stdin` logs its job's command, but does not run it again.
                call.command = None if event.tool == "write_stdin" else event.command
                if call.command or call.tool == "apply_patch":
                    call.arguments = None
            case ev.ToolFinished():
                call = self._call(event.call_id, event, state)
                call.outcome, call.exit_code = event.outcome, event.exit_code
                call.finished = event.seq
                _add_trace(call, event.trace)
                if call.tool in _READING_TOOLS and event.outcome == "ok":
                    call.reads = _path_read(self._asked.get(event.call_id), state.workspace)
                call.is_partly_traced |= event.outcome == "unknown"
                if call.started and event.outcome != "unknown":
                    call.duration_ms = event.ts - call.ts
            case ev.HookStarted():
                self._hook = event.as_call
                self.add(self._hook, state)
            case ev.HookFinished() if self._hook:
                outcome = _HOOK_OUTCOMES.get(event.outcome, "failed")
                ended = ev.ToolFinished(
                    call_id=self._hook.call_id,
                    outcome=outcome,
                    exit_code=event.exit_code,
                    trace=event.trace,
                )
                self.add(replace(ended, seq=event.seq, ts=event.ts), state)
            case ev.UserCommandStarted():
                call = AuditCall(call_id="", tool="user", command=event.command, started=True)
                call.confinement = Confinement("none", "danger-full-access", network=True)
                self._user_command = call
                self._enter(call, event, state)
            case ev.UserCommandFinished(exit_code=code) if own := self._user_command:
                own.outcome = "interrupted" if code is None else "failed" if code else "ok"
                own.exit_code, own.finished, own.duration_ms = code, event.seq, event.ts - own.ts
            case ev.AdoptionStarted():
                self.add(event.as_call, state)
                adoption = self._call(event.as_call.call_id, event, state)
                adoption.arguments = f"the work of {event.model.name} in session {event.run}"
                if event.worktree:
                    adoption.arguments += f", merged from {shown_path(event.worktree)}"
                adoption.outcome = "ok"
            case ev.Checkpoint():
                self._checkpoint(event, state)
            case ev.PatchApplied() if not state.files.checkpoints:
                # An imported session names the files, but does not have their contents.
                call = self._call(event.call_id, event, state)
                call.files += (_without_contents(file, event.seq) for file in event.files)
            case ev.RollbackStarted():
                self._rollback = event
            case ev.RolledBack():
                self._enter(_rollback(event, self._rollback), event, state)
                self._git = state.files.git
            case ev.Forked():
                self._forked = event.seq

    def branch(self, of: Literal["conversation", "files"] = "conversation") -> Branch:
        rollbacks = (entry for entry in self._entries if isinstance(entry, AuditRollback))
        return Branch([rollback for rollback in rollbacks if rollback.scope in (of, "both")])

    def entries(self) -> list[AuditEntry]:
        branch = self.branch()
        for entry in self._entries:
            entry.inherited = entry.seq < self._forked
            # A rollback does not abandon the user's edits or choice of model.
            if isinstance(entry, AuditPrompt | AuditCall | AuditRequest):
                entry.abandoned = branch.abandons(entry.seq)
        return sorted(self._entries, key=lambda entry: entry.seq)

    def as_delegated(self, member: Member, entries: list[AuditEntry]) -> Iterator[AuditEntry]:
        """Yield a subagent's entries, marked with its task and with this log's turn."""
        abandoned, turn = self.branch().abandons(member.seq), self._turns.get(member.seq, 0)
        for entry in entries:
            entry.task, entry.role, entry.turn = member.task, member.role, turn
            entry.abandoned, entry.inherited = abandoned, member.seq < self._forked
            yield entry

    def _enter(self, entry: AuditEntry, event: ev.Event, state: State) -> None:
        entry.session, entry.seq, entry.ts = state.session, event.seq, event.ts
        entry.turn = len(state.conversation.prompts)
        self._entries.append(entry)

    def _new_request(self, event: ev.Event, state: State) -> AuditRequest:
        request = AuditRequest(model=state.model.name, base_url=state.model.base_url)
        self._enter(request, event, state)
        return request

    def _answer(self, event: ev.ModelReplied | ev.ModelFailed, state: State) -> None:
        # An imported session has replies but no logged requests.
        request = self._request or self._new_request(event, state)
        self._request = None
        request.usage, request.cost = event.usage, event.cost
        if isinstance(event, ev.ModelFailed):
            request.failure = event.kind
            return
        request.answered = event.seq
        for asked in event.calls:
            self._asked[asked.id] = asked
            self._calls.pop(asked.id, None)  # Some servers reuse call ids in every reply.

    def _call(self, call_id: str, event: ev.Event, state: State) -> AuditCall:
        call = self._calls.get(call_id)
        # A rollback to the middle of a reply gives its calls a second result, on another branch.
        if call is None or (call.finished and isinstance(event, ev.ToolFinished | ev.ToolStarted)):
            asked = self._asked.get(call_id, ToolCall(call_id, "unknown", ""))
            call = AuditCall(call_id=call_id, tool=asked.name, command=asked.command)
            if not call.command and call.tool != "apply_patch":
                call.arguments = asked.arguments
            self._calls[call_id] = call
            self._enter(call, event, state)
        return call

    def _checkpoint(self, event: ev.Checkpoint, state: State) -> None:
        files = _files(event.changes, _AUTHORS.get(event.cause, "uncertain"), event.seq)
        if event.call_id is not None:
            # A later call may have reused the id of the call that started a job.
            call = self._jobs.get(event.job or 0) or self._call(event.call_id, event, state)
            call.files += files
            _count_ignored(call, event.backup)
            call.uncovered += event.uncovered
            call.git = call.git if event.git == self._git else event.git
        elif files:
            self._enter(Edit(files=files), event, state)
        self._git = event.git


def _add_trace(call: AuditCall, trace: Trace | None) -> None:
    if trace is None:
        return
    call.programs += trace.programs
    call.unlisted_programs += trace.unlisted
    call.denied_writes += trace.denied_writes
    call.denied_connections += trace.denied_connections
    call.is_partly_traced |= trace.is_partial
    if trace.reads is not None:
        paths = (
            f"{top}/{name}".lstrip("/") for top, names in trace.reads.items() for name in names
        )
        call.reads = sorted({*(call.reads or ()), *paths})


def _path_read(call: ToolCall | None, workspace: str) -> list[str]:
    """Return the file or folder that a tool was asked to read, if it is in the project."""
    if not (call and isinstance(typed := call.given.get("path", "."), str)):
        return []
    path = relpath(join("/", workspace, typed), join("/", workspace))
    return [] if path.partition("/")[0] == ".." else [path]


def _end_job(call: AuditCall, ended: ev.JobEnded) -> None:
    _add_trace(call, ended.trace)
    call.is_partly_traced |= ended.exit_code is None  # It died with refold.
    if call.outcome == "running" and ended.with_refold:
        call.outcome, call.duration_ms = "interrupted", None
    elif call.outcome == "running" and ended.exit_code is not None:
        call.outcome = "failed" if ended.exit_code else "ok"
        call.exit_code, call.duration_ms = ended.exit_code, None  # The end is logged late.


def _rollback(event: ev.RolledBack, plan: ev.RollbackStarted | None) -> AuditRollback:
    entry = AuditRollback(move=event.move, to=event.to, scope=event.scope)
    if plan:
        unwritten = set(event.unwritten)
        written = (change for change in plan.changes if change.path not in unwritten)
        entry.files = _files(written, "rollback", event.seq)
        _count_ignored(entry, plan.backup)
        entry.reverted = plan.reverted.label if plan.reverted else ""
        entry.git = None if ".git" in unwritten else plan.git
    return entry


def _count_ignored(entry: AuditEntry, backup: Backup | None) -> None:
    for path, count in backup.paths.items() if backup else ():
        entry.ignored[path] = entry.ignored.get(path, 0) + count


def _files(changes: Iterable[FileChange], by: Author, seq: int) -> list[File]:
    return [File(change.path, by, change.before, change.after, seq) for change in changes]


def _without_contents(file: PatchedFile, seq: int) -> File:
    unknown = FileState(blob="")
    before = None if file.action == "added" else unknown
    after = None if file.action == "deleted" else unknown
    return File(file.path, "agent", before, after, seq)


def audit(logs: Iterable[Path]) -> Audit:
    """Return the entries of the logs and their subagents. Entries that forks share appear once."""
    found: dict[tuple[str, int, int], AuditEntry] = {}
    problems: list[RefoldError] = []

    def read(log: Path) -> Auditor:
        auditor = Auditor()
        try:
            for event, state in walk(LogReader(log), log):
                auditor.add(event, state)
        except RefoldError as error:
            problems.append(error)
        return auditor

    for log in logs:
        auditor = read(log)
        entries = auditor.entries()
        for member in subagents(log):
            if member.log:
                entries += auditor.as_delegated(member, read(member.log).entries())
            else:
                problems.append(RefoldError(f"the log of {member.label} is missing"))
        for entry in entries:
            key = entry.session, entry.seq, entry.ts
            if (
                key not in found
                or entry.session == log.stem
                or (entry.task and not entry.inherited)
            ):
                found[key] = entry
    began: dict[str, int] = {}
    for entry in found.values():
        began[entry.session] = min(entry.ts, began.get(entry.session, entry.ts))
    return Audit(
        sorted(found.values(), key=lambda e: (began[e.session], e.session, e.seq)), problems
    )


class Filter(Struct, frozen=True):
    tools: Sequence[str] = ()
    paths: Sequence[str] = ()  # Files, folders or patterns, relative to the workspace.
    since_ms: int | None = None
    until_ms: int | None = None

    def select(self, entries: Iterable[AuditEntry]) -> Iterator[AuditEntry]:
        for entry in entries:
            if self.since_ms is not None and entry.ts < self.since_ms:
                continue
            if self.until_ms is not None and entry.ts >= self.until_ms:
                continue
            if self.tools and not (isinstance(entry, AuditCall) and entry.tool in self.tools):
                continue
            if not self.paths:
                yield entry
                continue
            files = [file for file in entry.files if self._covers(shown_path(file.path))]
            ignored = {p: n for p, n in entry.ignored.items() if self._overlaps(shown_path(p))}
            narrowed = replace(entry, files=files, ignored=ignored)
            if isinstance(narrowed, AuditCall) and narrowed.reads:
                fits = self._overlaps if narrowed.tool in _SEARCHING_TOOLS else self._covers
                narrowed.reads = [path for path in narrowed.reads if fits(shown_path(path))]
            if files or ignored or (isinstance(narrowed, AuditCall) and narrowed.reads):
                yield narrowed

    def _overlaps(self, folder: str) -> bool:
        """Also match a path inside a folder, for when the log names only the folder."""
        inside = (folder == "." or path.startswith(f"{folder}/") for path in self.paths)
        return self._covers(folder) or any(inside)

    def _covers(self, path: str) -> bool:
        return any(
            wanted == "." or f"{path}/".startswith(f"{wanted}/") or fnmatchcase(path, wanted)
            for wanted in self.paths
        )


def spent_on(requests: Sequence[AuditRequest]) -> Spent:
    """Sum the cost of requests. A failed request adds to the cost but not to `steps`."""
    return replace(total(requests), steps=sum(each.answered is not None for each in requests))
