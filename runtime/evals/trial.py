"""The input (`Trial`) and result (`Run`) of one run, as data that can go to another process."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.files import FileState
from refold.events.types import Ending
from refold.events.values import Image, Usage
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.providers.catalog import ModelChoice

CHECK_TIMEOUT_S = 600
LONGEST_S = 10**6


class Limits(Struct, frozen=True, kw_only=True):
    """The limits of each run. A run that reaches one is still checked."""

    max_steps: int | None = None
    max_cost: float | None = None
    timeout_s: float = 1800

    def __post_init__(self) -> None:
        check_seconds(self.timeout_s, "a run's timeout")

    def within(self, max_steps: int | None = None, max_cost: float | None = None) -> "Limits":
        steps = [each for each in (self.max_steps, max_steps) if each is not None]
        costs = [float(each) for each in (self.max_cost, max_cost) if each is not None]
        return Limits(
            max_steps=min(steps, default=None),
            max_cost=min(costs, default=None),
            timeout_s=float(self.timeout_s),  # The same limit must hash the same.
        )


class Check(Struct, frozen=True):
    command: str
    timeout_s: float
    access: Access
    protect: tuple[str, ...] | None = None  # None means every file that looks like a test.

    def __post_init__(self) -> None:
        check_seconds(self.timeout_s, "a check's timeout")
        if not self.command.strip() or "\0" in self.command:
            raise UsageError("the check is not a command. Give one, such as: pytest -q")


class Contender(Struct, frozen=True):
    """A model that takes part in a comparison or an eval."""

    name: str
    address: str | None  # Set if the address is not the provider's own.
    choice: ModelChoice


class Start(Struct, frozen=True, kw_only=True):
    """The files that a run begins with, and the conversation if there is one."""

    files: dict[str, FileState]
    source: Path | None  # The project that provides dependencies and git history.
    commit: str = ""  # The copy's HEAD, if any.
    hidden: tuple[Path, ...] = ()
    answer_paths: tuple[Path, ...] = ()  # Hidden from the run, because they may hold the answer.
    fork_of: tuple[Path, int] | None = None  # A log, and the point in it.
    trust: bool = False
    project: Path | None = None  # The project that `usage` reports, if there is no `source`.


class Trial(Struct, frozen=True, kw_only=True):
    name: str = "trial"  # In an eval, the key under which the result is saved.
    start: Start
    prompt: str
    images: tuple[Image, ...] | None = None  # None means the images that the prompt names.
    contender: Contender
    access: AccessChoice
    limits: Limits
    check: Check | None
    expect: tuple[str, ...] | None = None
    task: str = ""
    repeat: int = 1
    variant: str = ""

    def unfinished(self, why: str = "", *, lost: bool = False) -> "Run":
        """Return an error result. If the run's process was `lost`, its cost is unknown."""
        return Run(
            task=self.task,
            repeat=self.repeat,
            model=self.contender.name,
            variant=self.variant,
            address=self.contender.address,
            why=why,
            cost=None if lost else 0.0,
        )


class Run(Struct, frozen=True, kw_only=True):
    """The result of a trial. An "error" is the provider's, machine's or budget's fault."""

    task: str = ""
    repeat: int = 1
    model: str
    variant: str = ""  # The effort and harness, where an eval compares several.
    address: str | None = None
    outcome: Literal["passed", "failed", "unchecked", "error"] = "error"
    why: str = ""  # Why the run is an error, or why the model stopped early.
    ending: Ending | None = None
    session: str | None = None
    seconds: float = 0  # The model's work, without the check.
    steps: int = 0
    usage: Usage = Usage()
    cost: float | None = 0.0  # US dollars; None when that is unknown.
    changed: tuple[str, ...] = ()
    added: int = 0
    removed: int = 0
    unrelated: tuple[str, ...] | None = None  # None if the task does not say what to expect.
    tests_changed: tuple[str, ...] = ()
    approvals: int = 0  # Calls that needed approval. All were denied.
    check_exit_code: int | None = None
    check_output: str = ""

    @property
    def label(self) -> str:
        return label_of(self.model, self.variant)


def label_of(model: str, variant: str) -> str:
    return f"{model} ({variant})" if variant else model


OnRun = Callable[[Run], None]


def check_seconds(seconds: float, what: str) -> None:
    if not 0 < seconds < LONGEST_S:
        raise UsageError(f"{what} must be above 0 and below a million seconds")
