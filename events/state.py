"""The fold of a log. Immutable, and sharing structure with the states before it."""

import operator

from msgspec import Struct
from msgspec.structs import astuple

from refold.events.chain import Chain
from refold.events.history import Item, Printed, Step
from refold.events.types import (
    Ending,
    InputQueued,
    ModelFailed,
    ModelReplied,
    ModelRequested,
    PatchStarted,
    ToolStarted,
    UserMessage,
)
from refold.events.values import Model, PlanStep, ToolSpec, Usage


class Running(Struct, frozen=True):
    """A call that has started and has no result yet."""

    started: ToolStarted
    printed: Printed = Printed()
    patch: PatchStarted | None = None  # Set while its files may be half written.


class Turn(Struct, frozen=True):
    """The work on one prompt."""

    answer: ModelReplied | None = None  # A reply with no calls, which nothing has followed.
    failures: tuple[ModelFailed, ...] = ()  # Since the last reply.
    cut_short: Ending | None = None


class Conversation(Struct, frozen=True):
    workspace: str  # Where the model was last told that it works.
    history: Chain[Item] = Chain()
    prompts: Chain[UserMessage] = Chain()  # Those that began a turn.
    plan: tuple[PlanStep, ...] = ()
    queued: tuple[InputQueued, ...] = ()
    turn: Turn | None = None
    step: Step | None = None  # The latest reply, while some of its calls have no result.
    running: Running | None = None
    request: ModelRequested | None = None  # The latest, which the next is spliced onto.
    tokens: int = 0  # The provider's last count, plus an estimate of what came after.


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


class State(Struct, frozen=True):
    session: str
    workspace: str
    model: Model
    instructions: str
    tools: tuple[ToolSpec, ...]
    conversation: Conversation
    spent: Spent = Spent()
    budget: Budget = Budget()
    too_new: str | None = None  # Why this refold can view the session but not continue it.
