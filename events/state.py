"""Defines the state that a log reduces to. It is immutable, and shares data with earlier states."""

import math
import operator

from msgspec import Struct
from msgspec.structs import astuple

from refold.events import types as ev
from refold.events.access import Access, Permission
from refold.events.chain import Chain
from refold.events.history import Item, Printed, Step, without
from refold.events.team import Team
from refold.events.values import (
    GitHead,
    Model,
    PlanStep,
    Reverted,
    Shell,
    ToolCall,
    ToolSpec,
    Usage,
)

COMPACT_SHARE = 0.9  # The history is compacted when it fills this share of the context window.

UndoPoint = (
    ev.UserMessage | ev.CompactionStarted | ev.Excluded | ev.AdoptionStarted | ev.RollbackStarted
)


class Running(Struct, frozen=True):
    """A call that has started and has no result yet."""

    started: ev.ToolStarted
    printed: Printed = Printed()
    patch: ev.PatchStarted | None = None  # Until its checkpoint is logged.
    patch_applied: bool = False


class TurnState(Struct, frozen=True):
    """The state of the work on one prompt, or on a compaction that the user asked for."""

    answer: ev.ModelReplied | None = None  # A reply without calls, if nothing has come after it.
    failures: tuple[ev.ModelFailed, ...] = ()  # The failed requests since the last reply.
    cut_short: ev.Ending | None = None
    why: str = ""  # Why the turn was cut short.
    compaction: ev.CompactionStarted | None = None  # The compaction that is in progress.
    compactions: tuple[ev.CompactionStarted, ...] = ()  # Those since the context last had room.


class Conversation(Struct, frozen=True):
    """The state that belongs to one branch. A rollback replaces all of it."""

    history: Chain[Item] = Chain()
    excluded: frozenset[int] = frozenset()
    prompts: Chain[ev.UserMessage] = Chain()  # The prompts that began a turn, even if compacted.
    undo_points: Chain[UndoPoint] = Chain()  # The user's actions. Each `undo` takes back one.
    plan: tuple[PlanStep, ...] = ()
    shell: Shell = Shell()
    team: Team | None = None  # The state of the latest `delegate` call.
    queued: tuple[ev.InputQueued, ...] = ()
    standing_notes: dict[str, ev.ContextAdded] = {}  # The standing notes, by topic.
    pending_notes: tuple[str, ...] = ()  # Notes that the model gets before the next prompt.
    turn: TurnState | None = None
    step: Step | None = None  # The latest reply, while some of its calls have no result.
    # The open calls that have started. There are several only if they are all read-only.
    started: tuple[Running, ...] = ()
    # The latest request. The next one is logged as an addition to it.
    request: ev.ModelRequested | None = None
    tokens: int = 0  # The provider's last count, plus an estimate of what came after.

    @property
    def running(self) -> Running | None:
        """The first open call, if it has started. Output and results are logged in call order."""
        return self.started[0] if self.started else None

    @property
    def latest_step(self) -> Step:
        """The step of the call that has just finished."""
        step = self.step or self.history.last
        assert isinstance(step, Step)
        return step

    @property
    def working_team(self) -> Team | None:
        """The team of the `delegate` call that is running, if there is one."""
        team, running = self.team, self.running
        return team if team and running and team.planned.seq > running.started.seq else None

    @property
    def unstarted(self) -> tuple[ToolCall, ...]:
        return self.step.open_calls[len(self.started) :] if self.step else ()

    @property
    def steering(self) -> tuple[ev.InputQueued, ...]:
        """The queued messages that are to be delivered in this turn."""
        return tuple(waiting for waiting in self.queued if not waiting.follow_up)

    @property
    def context(self) -> list[Item]:
        """The history as the model receives it, without what the user has excluded."""
        return [kept for item in self.history if (kept := without(item, self.excluded))]


class JobState(Struct, frozen=True):
    """A command that kept running after its call, and is not known to have ended."""

    id: int
    call: ToolCall
    started: ev.ToolStarted
    model: Model
    prompts: Chain[ev.UserMessage]  # The last one began the turn that started the job.


class Authority(Struct, frozen=True):
    """What the user has allowed.

    It applies to all branches, and is never taken from someone else's log.
    """

    access: Access | None = None  # If this is None, the settings decide.
    before_plan: Permission | None = None  # The mode to return to when a plan is accepted.
    grants: tuple[str, ...] = ()
    until: str = ""  # The command that must pass before a turn ends.


class Applied(Struct, frozen=True):
    """A call's checkpoint, with the session, turn and model that it came from."""

    checkpoint: ev.Checkpoint
    git_before: GitHead
    session: str
    # The last prompt began its turn, and the length is that turn's number.
    prompts: Chain[ev.UserMessage]
    model: Model
    call: ToolCall
    reverted: Reverted | None = None  # Set if this is a revert, which belongs to no turn.


class Files(Struct, frozen=True):
    applied: Chain[Applied] = Chain()  # The agent's changes that are in the workspace.
    # All known changes in log order, including those of the user and of rollbacks.
    checkpoints: Chain[ev.Checkpoint] = Chain()

    @property
    def git(self) -> GitHead:
        return self.checkpoints.last.git if self.checkpoints else GitHead()

    @property
    def partial_manifest(self) -> ev.Checkpoint | None:
        """The latest manifest, if parts of the workspace have not been read for it yet."""
        latest = next((each for each in reversed(self.checkpoints) if each.manifest), None)
        return latest if latest and latest.is_partial else None


class Snapshot(Struct, frozen=True):
    """A state that a rollback can return to. It holds from event `seq` until the next snapshot."""

    seq: int
    conversation: Conversation
    applied: Chain[Applied]


class Spent(Struct, frozen=True):
    steps: int = 0
    usage: Usage = Usage()
    cost: float = 0.0
    # The number of requests that `cost` leaves out because their price is unknown.
    unpriced: int = 0

    def __sub__(self, earlier: "Spent") -> "Spent":
        usage = Usage(*map(operator.sub, astuple(self.usage), astuple(earlier.usage)))
        cost = round(self.cost - earlier.cost, 10)
        return Spent(self.steps - earlier.steps, usage, cost, self.unpriced - earlier.unpriced)

    @property
    def known_cost(self) -> float | None:
        return None if self.unpriced else round(self.cost, 10)


class Budget(Struct, frozen=True):
    """The total steps and cost at which the session stops making requests."""

    steps: int | None = None
    cost: float | None = None
    unpriced: int = 0  # The number of requests with an unknown price when `cost` was set.


class State(Struct, frozen=True):
    session: str
    workspace: str
    first_workspace: str  # The workspace that the system prompt names.
    model: Model
    window: int  # The model's context window, or a smaller one that its server has reported.
    instructions: str
    tools: tuple[ToolSpec, ...]
    conversation: Conversation
    tools_seq: int = 1  # The seq of the event that set `tools`.
    authority: Authority = Authority()
    jobs: tuple[JobState, ...] = ()
    last_job: int = 0
    hook: ev.HookStarted | None = None  # The hook that is running.
    files: Files = Files()
    manifest_parts: int = 0  # The number of checkpoints that have completed an earlier manifest.
    past: Chain[Snapshot] = Chain()
    rollback: ev.RollbackStarted | None = None  # Set while its files may be half written.
    adoption: ev.AdoptionStarted | None = None  # Set while its files may be half written.
    redo: Chain[ev.RollbackStarted] = Chain()
    spent: Spent = Spent()
    budget: Budget = Budget()
    compact_at: float = COMPACT_SHARE
    name: str = ""
    parent: str = ""  # The parent session's id, while this is a subagent.
    own_since: int = 0  # The events before this one came from someone else.
    # Why this version of refold can view the session but not continue it.
    too_new: str | None = None

    @property
    def is_writing(self) -> bool:
        """Whether something that may change files has started, and its end is not logged yet."""
        call = self.conversation.running
        by_call = call and (call.patch or call.started.may_write)
        return bool(by_call or self.rollback or self.adoption or self.hook)

    @property
    def compaction_threshold(self) -> int:
        """The size of the context, in tokens, from which it is compacted."""
        if self.compact_at <= 1:
            return math.ceil(self.window * max(self.compact_at, 0))
        return math.ceil(min(self.compact_at, self.window * COMPACT_SHARE))

    def needs_compaction(self, tokens: int) -> bool:
        return tokens >= self.compaction_threshold


def snapshot_at(state: State, seq: int) -> Snapshot:
    return next(snapshot for snapshot in reversed(state.past) if snapshot.seq <= seq)
