"""Defines every event. docs/events.md is the reference.

A tag is stored in logs, so it can never change. A class can be renamed.
"""

from typing import Literal

from msgspec import Struct

from refold.events.access import Access
from refold.events.files import NOT_READ, Backup, Covered, FileChange, FileRecord, Uncovered
from refold.events.git_changes import GitChanges
from refold.events.values import (
    Confinement,
    Count,
    Estimate,
    GitHead,
    Image,
    Model,
    Part,
    PatchedFile,
    PlanStep,
    Quote,
    Reasoning,
    Reverted,
    Shell,
    Stored,
    Task,
    Text,
    ToolCall,
    ToolSpec,
    Trace,
    Usage,
)

Stop = Literal["end", "length", "refused"]
FailureKind = Literal[
    "auth",
    "quota",
    "overflow",
    "bad_request",
    "refused",
    "rate_limit",
    "server",
    "network",
    "empty",
    "interrupted",
]
Outcome = Literal[
    "ok", "failed", "running", "denied", "refused", "timed_out", "interrupted", "not_run", "unknown"
]
# Why a command went on as a job.
Yielded = Literal["", "asked", "server", "input", "slow", "user"]
Ending = Literal["done", "failed", "budget", "interrupted", "crashed", "branched"]
Cause = Literal["manifest", "exact", "recorded", "shared", "observed", "uncertain", "outside"]
TaskOutcome = Literal["done", "applied", "conflict", "denied", "failed", "skipped", "stopped"]
PromptOrigin = Literal["user", "plan_accepted", "review"]
Move = Literal["rollback", "undo", "redo", "revert"]
Scope = Literal["both", "files", "conversation"]

UNTIL = "until"  # The `hook` of a `hook_started` that runs the check of `until_set`.


class Fact(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    """The base class of all events. The journal fills in both fields."""

    seq: int = 0  # The line number.
    ts: int = 0  # Milliseconds since 1970, UTC.


class SessionStarted(Fact, frozen=True, kw_only=True, tag="session_started"):
    format: int
    version: str
    session: str
    parent: str = ""  # The parent session's id, if this is a subagent.
    workspace: str
    project: str = ""  # Set if the workspace is a copy of this folder.
    worktree: bool = False  # Whether that copy is a worktree, and not a temporary one.
    model: Model
    instructions: str
    tools: tuple[ToolSpec, ...]
    access: Access | None = None
    hidden: tuple[str, ...] = ()  # The workspace's hidden paths, which exports leave out.


class SessionResumed(Fact, frozen=True, kw_only=True, tag="session_resumed"):
    """A new process has opened the session. A turn that is still open died with the old process."""

    format: int
    version: str
    workspace: str
    torn: Stored | None = None  # The half-written line that was set aside.
    hidden: tuple[str, ...] = ()  # As in `session_started`.


class ModelSwitched(Fact, frozen=True, kw_only=True, tag="model_switched"):
    model: Model


class AccessSet(Fact, frozen=True, kw_only=True, tag="access_set"):
    access: Access


class ToolsChanged(Fact, frozen=True, kw_only=True, tag="tools_changed"):
    """The model is offered these tools from now on. This breaks the provider's prompt cache."""

    tools: tuple[ToolSpec, ...]


class BudgetSet(Fact, frozen=True, kw_only=True, tag="budget_set"):
    """What may be spent from here on. An event with neither limit removes both."""

    max_steps: int | None = None
    max_cost: float | None = None


class UntilSet(Fact, frozen=True, kw_only=True, tag="until_set"):
    """A turn does not end until this command passes. An empty command removes the check."""

    command: str


class CompactionSet(Fact, frozen=True, kw_only=True, tag="compaction_set"):
    """When to compact from here on: at a share of the window or, if above 1, a number of tokens."""

    at: float


class InputQueued(Fact, frozen=True, kw_only=True, tag="input_queued"):
    """The user typed a message during a turn. It waits until it can be delivered."""

    text: str
    images: tuple[Image, ...] = ()
    follow_up: bool = False  # If set, it waits for the end of the turn and starts the next one.


class UserMessage(Fact, frozen=True, kw_only=True, tag="user_message"):
    text: str
    queued: int | None = None  # The seq of the `input_queued` event that this delivers.
    images: tuple[Image, ...] = ()
    origin: PromptOrigin = "user"  # Read it with `format1.origin_of`.


class InputWithdrawn(Fact, frozen=True, kw_only=True, tag="input_withdrawn"):
    """A queued message was withdrawn, and will not be delivered."""

    queued: int


class UserCommandStarted(Fact, frozen=True, kw_only=True, tag="user_command_started"):
    """The user ran their own command, without a sandbox.

    Its changes are the user's, so they are logged in an `outside` checkpoint.
    """

    command: str


class UserCommandFinished(Fact, frozen=True, kw_only=True, tag="user_command_finished"):
    exit_code: int | None = None  # None if it was stopped.
    output: str = ""  # Only the start and the end, if it was long.


class SessionNamed(Fact, frozen=True, kw_only=True, tag="session_named"):
    name: str


class ContextAdded(Fact, frozen=True, kw_only=True, tag="context_added"):
    """refold added a note for the model. Notes are appended, so the prompt cache stays valid."""

    topic: str
    text: str
    # If set, it holds until the next note on its topic, and a compaction keeps it.
    standing: bool = False
    wants_reply: bool = False  # If set, it follows an answer and the turn continues.
    # The ids of the memories that it recalls, listed under a heading.
    memories: tuple[str, ...] = ()
    forgotten: str = ""  # The id of the memory that it withdraws.


class Warned(Fact, frozen=True, kw_only=True, tag="warned"):
    """Something that the user configured does not work. The model is not told."""

    text: str


class ModelRequested(Fact, frozen=True, kw_only=True, tag="model_requested"):
    """A request was sent to the model.

    Its body is the body of request `base` without its tail, followed by `parts` and `tail`.
    """

    sha256: str
    size: Count
    base: int | None = None
    parts: tuple[str | Quote, ...] = ()
    tail: str
    # If set, some text was masked later, so these are not the bytes that were sent.
    redacted: bool = False
    estimate: Estimate | None = None


class ModelDelta(Fact, frozen=True, kw_only=True, tag="model_delta"):
    """The pieces of a streamed reply that arrived within 50 ms, each exactly as it came."""

    reasoning: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    # Pieces of arguments, by the call's index in the stream.
    calls: dict[int, tuple[str, ...]] = {}


class ModelReplied(Fact, frozen=True, kw_only=True, tag="model_replied"):
    parts: tuple[Part, ...]
    stop: Stop
    usage: Usage
    cost: float | None  # US dollars; None when the price is unknown.

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.parts if type(part) is ToolCall])  # Asked for often.


class ModelFailed(Fact, frozen=True, kw_only=True, tag="model_failed"):
    kind: FailureKind
    message: str
    retryable: bool
    status: int | None = None
    retry_after_s: float | None = None
    window: Count | None = None  # The real context window, if an overflow error names it.
    usage: Usage = Usage()
    cost: float | None = 0.0
    estimated: bool = False  # If set, the reply was cut off before the provider reported its usage.


class ServiceCharged(Fact, frozen=True, kw_only=True, tag="service_charged"):
    """A paid request to something other than the model, such as a web search or embeddings."""

    service: str  # PROVIDER/NAME
    cost: float | None  # US dollars. None if the price is unknown.

    @property
    def usage(self) -> Usage:
        """Nothing, because token totals describe the conversation."""
        return Usage()


class ApprovalDecided(Fact, frozen=True, kw_only=True, tag="approval_decided"):
    call_id: str  # Empty for a plan, which is not a call.
    decision: Literal["allowed", "denied"]
    by: Literal["user", "rule", "mode", "grant", "hook", "headless"]
    asked: str  # What needed a decision.
    rule: str = ""  # The rule, mode or grant that made the decision, or that the decision created.
    scope: Literal["once", "session", "always"] = "once"
    reason: str = ""  # The explanation for the model.
    command: str | None = None  # The command that the user ran in place of the model's.
    granted: tuple[str, ...] = ()  # Allow rules that hold for the rest of the session.


class GrantRevoked(Fact, frozen=True, kw_only=True, tag="grant_revoked"):
    rule: str


class ConnectionMade(Fact, frozen=True, kw_only=True, tag="connection"):
    """A command asked the proxy to connect to a host."""

    call_id: str
    host: str
    port: int
    allowed: bool


class CallUnderstood(Fact, frozen=True, kw_only=True, tag="call_understood"):
    """A call runs as this tool with these arguments. The reply keeps what the model sent."""

    call_id: str
    tool: str
    arguments: str


class ShellChanged(Fact, frozen=True, kw_only=True, tag="shell_changed"):
    """A command of the bash harness changed the shell's folder or variables."""

    shell: Shell


class ToolStarted(Fact, frozen=True, kw_only=True, tag="tool_started"):
    call_id: str
    tool: str
    command: str | None = None
    confinement: Confinement | None = None
    git_refs: dict[str, str] = {}  # The refs before a command that may move them.

    @property
    def may_write(self) -> bool:
        """Whether this is a command or an external tool that can change the workspace."""
        read_only = self.confinement and self.confinement.mode == "read-only"
        return (self.command is not None or self.confinement is not None) and not read_only


class ToolOutput(Fact, frozen=True, kw_only=True, tag="tool_output"):
    """The first open call printed more output.

    It is `text`, followed by `stored` if the rest was too long for the log.
    """

    text: str = ""
    stored: Stored | None = None  # Its size is in characters.


class JobStarted(Fact, frozen=True, kw_only=True, tag="job_started"):
    """A call's command, or something that it started, keeps running after the call."""

    call_id: str
    job: int


class PortOpened(Fact, frozen=True, kw_only=True, tag="port_opened"):
    """A job's `port` can be reached at `host_port` on the user's loopback, until the job ends."""

    job: int
    port: int
    host_port: int

    @property
    def url(self) -> str:
        return f"http://localhost:{self.host_port}"


class JobEnded(Fact, frozen=True, kw_only=True, tag="job_ended"):
    """A background job has ended. Its changes to files are in the checkpoints before this event."""

    job: int
    exit_code: int | None = None
    with_refold: bool = False  # It was still running when refold closed or died.
    note: str = ""  # What no result has reported yet, such as a repair of .git.
    command: str = ""  # These two are set if no call was waiting for the job.
    output: str = ""  # The end of it.
    trace: Trace | None = None


class PatchStarted(Fact, frozen=True, kw_only=True, tag="patch_started"):
    """A patch is about to be written.

    It is logged before the first write, so that it can be taken back after a kill.
    """

    call_id: str
    changes: tuple[FileChange, ...]
    task: str = ""  # Set if this is a subagent's work.


class PatchApplied(Fact, frozen=True, kw_only=True, tag="patch_applied"):
    call_id: str
    files: tuple[PatchedFile, ...]


class PlanUpdated(Fact, frozen=True, kw_only=True, tag="plan_updated"):
    steps: tuple[PlanStep, ...]


class TasksPlanned(Fact, frozen=True, kw_only=True, tag="tasks_planned"):
    """A `delegate` call is about to run this graph of tasks."""

    call_id: str
    tasks: tuple[Task, ...]
    review: bool = False
    # Maps each task that continues from the previous call to the id that it had there. A finished
    # task stays finished, and a stopped subagent keeps its task.
    continued: dict[str, str] = {}


class TaskStarted(Fact, frozen=True, kw_only=True, tag="task_started"):
    """A subagent starts a task, or continues one that was stopped."""

    task: str
    role: str
    session: str
    at: int = 0  # The events of its log up to this one belong to an earlier call.


class TaskStepped(Fact, frozen=True, kw_only=True, tag="task_stepped"):
    """One request of a subagent has ended, and is billed to this session too.

    `at` is its event in the subagent's log.
    """

    task: str
    at: int
    usage: Usage
    cost: float | None
    failed: bool = False
    calls: tuple[str, ...] = ()  # A short description of each call in the reply.


class TaskFinished(Fact, frozen=True, kw_only=True, tag="task_finished"):
    task: str
    outcome: TaskOutcome
    report: str
    session: str = ""  # Empty if it never started.
    head: str = ""  # The head hash of the subagent's log.


class ToolFinished(Fact, frozen=True, kw_only=True, tag="tool_finished"):
    """A call has its result. Each call gets exactly one."""

    call_id: str
    outcome: Outcome
    exit_code: int | None = None
    note: str = ""  # refold's own remarks about the call.
    output: str = ""  # The output that no `tool_output` event has logged.
    images: tuple[Image, ...] = ()
    stale: bool = False  # A patch was refused, as it would delete changes the model has not seen.
    yielded: Yielded = ""
    limit: Count = 0  # If set, the model gets only this many characters of the output.
    can_recall: bool = True  # False if the model has no tool that reads the rest.
    trace: Trace | None = None


class HookStarted(Fact, frozen=True, kw_only=True, tag="hook_started"):
    """One of the user's hooks has started. Hooks run between calls, one at a time."""

    hook: str  # The kind of hook, such as "PreToolUse".
    command: str
    source: str  # The settings file that defines it.
    call_id: str = ""  # The call that it is about.
    confinement: Confinement | None = None  # None if it could not be started.

    @property
    def as_call(self) -> ToolStarted:
        """This hook as a tool call, which is how checkpoints, recovery and reports treat it."""
        return ToolStarted(
            seq=self.seq,
            ts=self.ts,
            call_id=f"hook-{self.seq}",
            tool=f"{self.hook} hook",
            command=self.command,
            confinement=self.confinement,
        )


class HookFinished(Fact, frozen=True, kw_only=True, tag="hook_finished"):
    outcome: Literal[
        "ok", "blocked", "asked", "stopped", "failed", "broken", "interrupted", "unknown"
    ]
    exit_code: int | None = None
    message: str = ""  # This is for the user. Text for the model is logged in separate events.
    output: str = ""
    trace: Trace | None = None


class TurnInterrupted(Fact, frozen=True, kw_only=True, tag="turn_interrupted"):
    why: str = ""  # Set if a hook interrupted the turn, and not the user.


class TurnEnded(Fact, frozen=True, kw_only=True, tag="turn_ended"):
    reason: Ending
    message: str = ""


class Checkpoint(Fact, frozen=True, kw_only=True, tag="checkpoint"):
    """Records the workspace's files: all of them (`manifest`), or only the latest changes."""

    cause: Cause
    call_id: str | None = None
    job: int | None = None  # Set if that call has finished, and its job made the changes.
    manifest: str | None = None
    # An earlier checkpoint, whose `manifest` and `uncovered` this one replaces with fuller ones.
    completes: int | None = None
    changes: tuple[FileChange, ...] = ()
    uncovered: tuple[Uncovered, ...] = ()
    covered: tuple[Covered, ...] = ()
    git: GitHead = GitHead()
    git_changes: GitChanges | None = None
    backup: Backup | None = None
    # The times of changed build outputs, before and after, in nanoseconds. Undo restores them.
    mtimes: dict[str, tuple[int, int]] = {}
    # Only in format 1: uncovered paths that lost files, each with where those were set aside.
    lost: dict[str, str] = {}

    @property
    def is_partial(self) -> bool:
        """Whether this is a manifest for which some paths have not been read yet."""
        return any(gap.reason == NOT_READ for gap in self.uncovered)

    @property
    def may_be_the_users(self) -> bool:
        """Whether it is logged for a call, and yet may hold the user's own work."""
        return self.cause in ("uncertain", "shared")

    @property
    def paths(self) -> tuple[str, ...]:
        """The changed paths. For ignored files, it has only the outermost folders."""
        return (
            *(change.path for change in self.changes),
            *(self.backup.paths if self.backup else ()),
        )

    @property
    def records(self) -> tuple[FileRecord, ...]:
        return (*self.changes, *self.uncovered, *self.covered)


class RollbackStarted(Fact, frozen=True, kw_only=True, tag="rollback_started"):
    """A rollback is about to be written.

    Its whole plan is logged before the first write, so that it can be finished after a kill.
    """

    move: Move
    to: int
    scope: Scope
    changes: tuple[FileChange, ...] = ()
    backup: Backup | None = None
    mtimes: dict[str, tuple[int, int]] = {}  # As in `checkpoint`.
    note: str = ""  # Tells the model when its conversation and the files no longer agree.
    git_changes: GitChanges | None = None
    git: GitHead | None = None  # Where `git_changes` leave HEAD.
    reverted: Reverted | None = None  # Set for a revert, whose `to` is the event before it.

    @property
    def as_call(self) -> ToolStarted:
        """Checkpoints treat a revert as a call of its own."""
        return ToolStarted(seq=self.seq, ts=self.ts, call_id=f"revert-{self.seq}", tool="revert")

    def as_checkpoint(self, end: "RolledBack", git: GitHead) -> Checkpoint:
        """Return what was written. It has no time, because it is never logged in this form."""
        unwritten = set(end.unwritten)
        git_changes = None if ".git" in unwritten else self.git_changes
        return Checkpoint(
            seq=end.seq,
            # A later rollback reverses a revert. It keeps a rollback's writes, like the user's.
            cause="exact" if self.reverted else "outside",
            call_id=self.as_call.call_id if self.reverted else None,
            changes=tuple(change for change in self.changes if change.path not in unwritten),
            git=self.git if self.git and git_changes else git,
            git_changes=git_changes,
            backup=self.backup,
            mtimes=self.mtimes,
        )


class RolledBack(Fact, frozen=True, kw_only=True, tag="rolled_back"):
    move: Move
    to: int
    scope: Scope
    unwritten: tuple[str, ...] = ()  # Planned paths that someone changed first, or ".git".


class RollbackFailed(Fact, frozen=True, kw_only=True, tag="rollback_failed"):
    """A rollback failed. No file was written, and the conversation did not move."""

    message: str


class AdoptionStarted(Fact, frozen=True, kw_only=True, tag="adoption_started"):
    """Another session's work is about to be written. An exact checkpoint says what was."""

    run: str  # The session that did the work.
    model: Model
    at: int  # The point at which that work began.
    prompt: str
    changes: tuple[FileChange, ...]
    note: str = ""  # Tells the model what happened.
    worktree: str = ""  # Set if this merges the worktree in that folder.

    @property
    def as_call(self) -> ToolStarted:
        """This adoption as a tool call, which is how checkpoints and reports treat it."""
        return ToolStarted(seq=self.seq, ts=self.ts, call_id=f"adopt-{self.seq}", tool="adopt")


class Checked(Fact, frozen=True, kw_only=True, tag="checked"):
    """`compare` or `eval` ran its check on this session's files. The model is not told."""

    command: str
    exit_code: int | None  # None if it ran out of time.
    output: str = ""  # Only the end, if it was long.
    restored: tuple[str, ...] = ()  # Protected paths that were put back first.


class Forked(Fact, frozen=True, kw_only=True, tag="forked"):
    """The session was forked. The events before this one are a copy of the parent's."""

    session: str
    parent: str
    parent_head: str
    workspace: str
    note: str = ""  # Tells the model when its conversation and the files do not agree.
    trusted: bool = False  # The parent is the user's own, so its modes and grants still hold.
    project: str = ""  # As in `session_started`.
    subagents: dict[str, str] = {}  # As in `imported`.


class Imported(Fact, frozen=True, kw_only=True, tag="imported"):
    """The session was imported.

    The events before this one are only history. Their modes and grants do not apply.
    """

    session: str
    workspace: str
    origin: str  # "refold", or the program whose session was converted.
    source_session: str
    source_sha256: str  # The hash of the file that was imported.
    note: str = ""  # Tells the model what happened.
    parent: str = ""  # Set if this is a subagent that was imported together with that session.
    # Maps each subagent to its id here, or to "" if its log was not imported.
    subagents: dict[str, str] = {}


class Exported(Fact, frozen=True, kw_only=True, tag="exported"):
    """Marks the end of the log in an export. A redacted export has a new hash chain."""

    old_head: str
    redactions: int = 0
    withheld: tuple[str, ...] = ()  # Paths whose contents were left out.


class Purged(Fact, frozen=True, kw_only=True, tag="purged"):
    """A secret was removed from the lines before this one, so they have a new hash chain."""

    old_head: str
    redactions: int = 0
    withheld: tuple[str, ...] = ()


class CompactionStarted(Fact, frozen=True, kw_only=True, tag="compaction_started"):
    """A compaction has started.

    Each request asks for a summary until `compacted` or the end of the turn.
    """

    trigger: Literal["manual", "threshold", "overflow"]
    window: Count
    keep: tuple[int, ...]  # The items that stay in the context unchanged.
    instruction: str


class Compacted(Fact, frozen=True, kw_only=True, tag="compacted"):
    summary: str


class Excluded(Fact, frozen=True, kw_only=True, tag="excluded"):
    target: int
    restored: bool = False  # If set, the item is put back into the context.


class EventLost(Fact, frozen=True, kw_only=True, tag="event_lost"):
    """Stands for a line that salvage could not save, so that later events keep their numbers."""


class Salvaged(Fact, frozen=True, kw_only=True, tag="salvaged"):
    """The session was salvaged. The events before this one were copied from a damaged log."""

    session: str
    source: str
    damaged_line: int
    trusted: bool = False  # As in `forked`.


class Unknown(Fact, frozen=True, kw_only=True, tag="unknown"):
    """Stands for an intact line that a later version of refold wrote. It is never written."""

    name: str


Event = (
    SessionStarted
    | SessionResumed
    | ModelSwitched
    | AccessSet
    | ToolsChanged
    | BudgetSet
    | UntilSet
    | CompactionSet
    | InputQueued
    | UserCommandStarted
    | UserCommandFinished
    | SessionNamed
    | InputWithdrawn
    | UserMessage
    | ContextAdded
    | Warned
    | ModelRequested
    | ModelDelta
    | ModelReplied
    | ModelFailed
    | ServiceCharged
    | ApprovalDecided
    | GrantRevoked
    | ConnectionMade
    | CallUnderstood
    | ShellChanged
    | ToolStarted
    | ToolOutput
    | JobStarted
    | PortOpened
    | JobEnded
    | PatchStarted
    | PatchApplied
    | PlanUpdated
    | TasksPlanned
    | TaskStarted
    | TaskStepped
    | TaskFinished
    | ToolFinished
    | HookStarted
    | HookFinished
    | TurnInterrupted
    | TurnEnded
    | Checkpoint
    | RollbackStarted
    | RolledBack
    | RollbackFailed
    | AdoptionStarted
    | Checked
    | Forked
    | Imported
    | Exported
    | Purged
    | CompactionStarted
    | Compacted
    | Excluded
    | EventLost
    | Salvaged
    | Unknown
)


def type_of(event: Event) -> str:
    return event.name if isinstance(event, Unknown) else str(event.__struct_config__.tag)
