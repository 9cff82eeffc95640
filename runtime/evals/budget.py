"""Running trials a few at a time, within one limit on what they cost together."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence

import anyio
from msgspec.structs import replace

from refold.runtime.evals.trial import Run, Trial

OUT_OF_MONEY = "the cost limit of the whole eval was reached"

Runner = Callable[[Trial], Awaitable[Run]]


class Queue:
    """Each run in flight holds a share of the money that is left, so together they keep to it."""

    def __init__(self, trials: Sequence[Trial], jobs: int, max_cost: float | None) -> None:
        self._waiting = deque(trials)
        self._idle = jobs  # How many more may start now.
        self._money = max_cost  # What is neither spent nor held. None is no limit.

    async def drain(self, runner: Runner, finish: Callable[[Trial, Run], None]) -> None:
        async def work() -> None:
            while self._waiting and (self._money is None or self._money > 0):
                trial = self._waiting.popleft()
                finish(trial, await (self._pay(runner, trial) if self._money else runner(trial)))

        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(self._idle):
                    tasks.start_soon(work)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _pay(self, runner: Runner, trial: Trial) -> Run:
        assert self._money
        share = self._money / min(self._idle, len(self._waiting) + 1)
        limits = trial.limits.within(max_cost=share)
        self._money -= share
        self._idle -= 1
        run = await runner(replace(trial, limits=limits))
        spent = share if run.cost is None else run.cost
        self._money = self._money + share - spent
        self._idle += 1
        if run.ending == "budget" and spent >= share and limits != trial.limits:
            self._waiting.clear()  # The rest would get no more, and be cut short too.
            return replace(run, outcome="error", why=OUT_OF_MONEY)
        return run
