"""Find the step at which a command starts to fail, by running it on the recorded files."""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Literal

from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.files import FileChange, FileState, Uncovered
from refold.events.state import State
from refold.events.store.home import Home
from refold.events.store.manifest import read_inventory
from refold.events.views.timeline import known_files
from refold.runtime.history.scratch_copy import ScratchCopy
from refold.runtime.history.whole_manifest import with_whole_manifest

Outcome = Literal["found", "always_fails", "never_fails", "fixed", "nothing_changed"]

_SAMPLES = 12  # How many steps to try, unless the first passes and the last fails.
_OUTPUT_BYTES = 16 * 1024


class BisectStep(Struct, frozen=True):
    seq: int
    exit_code: int
    timed_out: bool
    output: str  # The end of the output.

    @property
    def passed(self) -> bool:
        return self.exit_code == 0 and not self.timed_out


class Bisection(Struct, frozen=True):
    outcome: Outcome
    trials: list[BisectStep]  # In the order of the log.
    uncovered: tuple[Uncovered, ...] = ()  # The paths that the last step's copy lacked.
    good: ev.Checkpoint | None = None
    bad: ev.Checkpoint | None = None
    changes: tuple[FileChange, ...] = ()  # From `good` to `bad`.


def branch_steps(state: State) -> list[ev.Checkpoint]:
    """Return the first checkpoint and each change on the current branch, the user's included.

    Each step is a state that the workspace really had. Checkpoints made on another branch, or while
    this branch was rolled back, are skipped.
    """
    on_branch = {applied.checkpoint.seq for applied in state.files.applied}
    applied_at = {snapshot.seq: snapshot.applied for snapshot in state.past}
    steps, reached = [], 0
    for checkpoint in state.files.checkpoints:
        applied = applied_at[checkpoint.seq]
        if len(applied) >= reached and (not applied or applied.last.checkpoint.seq in on_branch):
            reached = len(applied)
            if checkpoint.manifest or checkpoint.changes or checkpoint.covered:
                steps.append(checkpoint)
    return steps


class Bisector:
    """Runs a command on the steps of a session, at most once on each."""

    def __init__(
        self,
        state: State,
        home: Home,
        workspace: Path,
        scratch: ScratchCopy,
        *,
        command: str,
        workdir: str,
        timeout_s: float,
        on_start: Callable[[int], None],
        on_trial: Callable[[BisectStep], None],
    ) -> None:
        state = with_whole_manifest(state, home, workspace)
        self._state, self._scratch = state, scratch
        self._read_manifest = lru_cache(2)(lambda digest: read_inventory(digest, (), home.blobs))
        self._command, self._workdir, self._timeout_s = command, workdir, timeout_s
        self._on_start, self._on_trial = on_start, on_trial
        self._trials: dict[int, BisectStep] = {}
        self._uncovered: dict[int, tuple[Uncovered, ...]] = {}
        self.steps = branch_steps(state)

    async def run(self) -> Bisection:
        if len(self.steps) < 2:
            return Bisection("nothing_changed", [])
        span = await self._span()
        uncovered = self._uncovered[len(self.steps) - 1]
        if span is None:
            passed = {trial.passed for trial in self._trials.values()}
            if passed == {True, False}:
                return Bisection("fixed", self._tried(), uncovered)
            alike: Outcome = "never_fails" if passed == {True} else "always_fails"
            return Bisection(alike, self._tried(), uncovered)
        good, bad = span
        while bad - good > 1:
            middle = (good + bad) // 2
            if await self._passes(middle):
                good = middle
            else:
                bad = middle
        before, after = self._files(good), self._files(bad)
        changes = tuple(
            FileChange(path, before.get(path), after.get(path))
            for path in sorted({path for path, _ in before.items() ^ after.items()})
        )
        return Bisection(
            "found", self._tried(), uncovered, self.steps[good], self.steps[bad], changes
        )

    async def _span(self) -> tuple[int, int] | None:
        """Find a step that passes and a later one that fails."""
        last = len(self.steps) - 1
        if (await self._passes(0), await self._passes(last)) == (True, False):
            return 0, last
        # The agent may have added the test later, or fixed what it broke.
        samples = sorted({last * index // _SAMPLES for index in range(_SAMPLES + 1)})
        for earlier, later in pairwise(samples):
            if await self._passes(earlier) and not await self._passes(later):
                return earlier, later
        return None

    async def _passes(self, step: int) -> bool:
        if step not in self._trials:
            self._on_start(self.steps[step].seq)
            self._trials[step] = await self._try(step)
            self._on_trial(self._trials[step])
        return self._trials[step].passed

    async def _try(self, step: int) -> BisectStep:
        tail = b""

        def keep(chunk: bytes) -> None:
            nonlocal tail
            tail = (tail + chunk)[-_OUTPUT_BYTES:]

        written_at = {c.path: each.seq for each in self.steps[: step + 1] for c in each.changes}
        await self._scratch.sync_to(self._files(step), written_at)
        ended = await self._scratch.run(
            self._command, workdir=self._workdir, timeout_s=self._timeout_s, on_output=keep
        )
        secrets = self._scratch.secrets
        output = secrets.mask(tail.decode(errors="replace"))
        if len(tail) == _OUTPUT_BYTES:
            # The cut may have split a key, which then is not masked.
            output = output[secrets.longest :]
        return BisectStep(self.steps[step].seq, ended.code, ended.timed_out, output)

    def _files(self, step: int) -> dict[str, FileState]:
        known = known_files(self._state, self.steps[step].seq)
        if not known:
            raise RefoldError("the session has no list of its files, so they cannot be built")
        inventory = self._read_manifest(known[0]).after(known[1])
        self._uncovered[step] = tuple(
            Uncovered(*gap) for gap in sorted(inventory.uncovered.items())
        )
        return inventory.files

    def _tried(self) -> list[BisectStep]:
        return [self._trials[step] for step in sorted(self._trials)]
