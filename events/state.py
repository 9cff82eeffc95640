"""The fold of a log. Immutable, and sharing structure with the states before it."""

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

CROWDED_SHARE = 0.9  # Of the window. From here on, the history is compacted.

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
    """The work on one prompt, or on a compaction that the user asked for."""

    answer: ev.ModelReplied | None = None  # A reply with no calls, which nothing has followed.
    failures: tuple[ev.ModelFailed, ...] = ()  # Since the last reply.
    cut_short: ev.Ending | None = None
    why: str = ""  # It was cut short.
    compaction: ev.CompactionStarted | None = None  # Under way.
    compactions: tuple[ev.CompactionStarted, ...] = ()  # Since the context last had room.


class Conversation(Struct, frozen=True):
    """All that follows a branch: a rollback swaps it whole."""

    history: Chain[Item] = Chain()
    excluded: frozenset[int] = frozenset()
    prompts: Chain[ev.UserMessage] = Chain()  # Those that began a turn, compacted or not.
    undo_points: Chain[UndoPoint] = (
        Chain()
    )  # What the user did, and `undo` takes back one at a time.
    plan: tuple[PlanStep, ...] = ()
    shell: Shell = Shell()
    team: Team | None = None  # The latest.
    queued: tuple[ev.InputQueued, ...] = ()
    standing_notes: dict[str, ev.ContextAdded] = {}  # The standing notes, by topic.
    pending_notes: tuple[str, ...] = ()  # Notes that the model gets before the next prompt.
    turn: TurnState | None = None
    step: Step | None = None  # The latest reply, while some of its calls have no result.
    started: tuple[Running, ...] = ()  # The first of its open calls. Only readers run together.
    request: ev.ModelRequested | None = None  # The latest, which the next is spliced onto.
    tokens: int = 0  # The provider's last count, plus an estimate of what came after.

    @property
    def running(self) -> Running | None:
        """The first open call, if it has started. Output and results come in the calls' order."""
        return self.started[0] if self.started else None

    @property
    def latest_step(self) -> Step:
        """That of the call which has just finished."""
        step = self.step or self.history.last
        assert isinstance(step, Step)
        return step

    @property
    def working_team(self) -> Team | None:
        """That of the call which is running."""
        team, running = self.team, self.running
        return team if team and running and team.planned.seq > running.started.seq else None

    @property
    def unstarted(self) -> tuple[ToolCall, ...]:
        return self.step.open_calls[len(self.started) :] if self.step else ()

    @property
    def steering(self) -> tuple[ev.InputQueued, ...]:
        """What is queued for this turn."""
        return tuple(waiting for waiting in self.queued if not waiting.follow_up)

    @property
    def context(self) -> list[Item]:
        """The history as the model gets it."""
        return [kept for item in self.history if (kept := without(item, self.excluded))]


class JobState(Struct, frozen=True):
    """A command that outlived its call, and is not known to have ended."""

    id: int
    call: ToolCall
    started: ev.ToolStarted
    model: Model
    prompts: Chain[ev.UserMessage]  # The last one began the turn that started the job.


class Authority(Struct, frozen=True):
    """What the user has allowed. It follows the whole log, and never comes from someone else's."""

    access: Access | None = None  # With None, the settings decide.
    before_plan: Permission | None = None  # What accepting a plan goes back to.
    grants: tuple[str, ...] = ()
    until: str = ""  # The command that must pass before a turn ends.


class Applied(Struct, frozen=True):
    """A checkpoint of a call, with where it came from."""

    checkpoint: ev.Checkpoint
    git_before: GitHead
    session: str
    prompts: Chain[ev.UserMessage]  # The last is its turn's, and the length that turn's number.
    model: Model
    call: ToolCall
    reverted: Reverted | None = None  # Set if this is a revert, which belongs to no turn.


class Files(Struct, frozen=True):
    applied: Chain[Applied] = Chain()  # The agent's changes that are in the workspace.
    # Every change that is known, the user's and rollbacks' too, in the order of the log.
    checkpoints: Chain[ev.Checkpoint] = Chain()

    @property
    def git(self) -> GitHead:
        return self.checkpoints.last.git if self.checkpoints else GitHead()


class Snapshot(Struct, frozen=True):
    """What can be returned to, as it stood from event `seq` until the next moment."""

    seq: int
    conversation: Conversation
    applied: Chain[Applied]


class Spent(Struct, frozen=True):
    steps: int = 0
    usage: Usage = Usage()
    cost: float = 0.0
    unpriced: int = 0  # Requests whose price is unknown, and so is not in `cost`.

    def __sub__(self, earlier: "Spent") -> "Spent":
        usage = Usage(*map(operator.sub, astuple(self.usage), astuple(earlier.usage)))
        cost = round(self.cost - earlier.cost, 10)
        return Spent(self.steps - earlier.steps, usage, cost, self.unpriced - earlier.unpriced)

    @property
    def known_cost(self) -> float | None:
        return None if self.unpriced else round(self.cost, 10)


class Budget(Struct, frozen=True):
    """The totals at which requests stop."""

    steps: int | None = None
    cost: float | None = None
    unpriced: int = 0  # So many requests had an unknown cost when `cost` was set.


class State(Struct, frozen=True):
    session: str
    workspace: str
    first_workspace: str  # The one that the instructions name.
    model: Model
    window: int  # The model's, unless its server has named a smaller one.
    instructions: str
    tools: tuple[ToolSpec, ...]
    conversation: Conversation
    tools_seq: int = 1  # The event whose `tools` these are.
    authority: Authority = Authority()
    jobs: tuple[JobState, ...] = ()
    last_job: int = 0
    hook: ev.HookStarted | None = None  # While it runs.
    files: Files = Files()
    past: Chain[Snapshot] = Chain()
    rollback: ev.RollbackStarted | None = None  # While its files may be half written.
    adoption: ev.AdoptionStarted | None = None  # The same.
    redo: Chain[ev.RollbackStarted] = Chain()
    spent: Spent = Spent()
    budget: Budget = Budget()
    compact_at: float = CROWDED_SHARE
    name: str = ""
    parent: str = ""  # Set while this is a subagent.
    own_since: int = 0  # The events before this one came from someone else.
    too_new: str | None = None  # Why this refold can view the session but not continue it.

    @property
    def is_writing(self) -> bool:
        """Whether something that may change files has begun, and its end is not logged."""
        call = self.conversation.running
        by_call = call and (call.patch or call.started.may_write)
        return bool(by_call or self.rollback or self.adoption or self.hook)

    @property
    def crowded_at(self) -> int:
        """The size of the context, in tokens, from which it is compacted."""
        if self.compact_at <= 1:
            return math.ceil(self.window * max(self.compact_at, 0))
        return math.ceil(min(self.compact_at, self.window * CROWDED_SHARE))

    def is_crowded(self, tokens: int) -> bool:
        return tokens >= self.crowded_at


def snapshot_at(state: State, seq: int) -> Snapshot:
    return next(snapshot for snapshot in reversed(state.past) if snapshot.seq <= seq)
