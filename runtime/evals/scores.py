"""Summarize a model's runs."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, median

from msgspec import Struct

from refold.events.values import Usage
from refold.runtime.evals.trial import Run

METHOD = (
    "Success is the mean over tasks of each task's share of passes. Its interval is Wilson's at "
    "95%, with n the number of tasks: repeats of one task are not independent, so they do not "
    "narrow it. Errors are left out."
)
_Z = NormalDist().inv_cdf(0.975)


class Score(Struct, frozen=True, kw_only=True):
    model: str
    address: str | None
    passed: int
    failed: int
    errors: int
    tasks: int  # Tasks with at least one run that is not an error.
    success: float | None
    interval: tuple[float, float] | None
    median_seconds: float | None
    usage: Usage  # Usage and cost include runs that ended in an error.
    cost: float | None
    unrelated: int | None  # Files, summed over the runs whose tasks say what to expect.
    approvals: int


def score(runs: Sequence[Run]) -> Score:
    counted = [run for run in runs if run.outcome != "error"]
    by_task: dict[str, list[bool]] = {}
    for run in counted:
        by_task.setdefault(run.task, []).append(run.outcome == "passed")
    success = fmean(map(fmean, by_task.values())) if by_task else None
    passed = sum(map(sum, by_task.values()))
    unrelated = [len(run.unrelated) for run in counted if run.unrelated is not None]
    return Score(
        model=runs[0].model,
        address=runs[0].address,
        passed=passed,
        failed=len(counted) - passed,
        errors=len(runs) - len(counted),
        tasks=len(by_task),
        success=success,
        interval=None if success is None else wilson(success, len(by_task)),
        median_seconds=median(run.seconds for run in counted) if counted else None,
        usage=sum((run.usage for run in runs), Usage()),
        cost=_total(run.cost for run in runs),
        unrelated=sum(unrelated) if unrelated else None,
        approvals=sum(run.approvals for run in counted),
    )


def wilson(share: float, n: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval for a share of `n` samples."""
    centre = share + _Z**2 / (2 * n)
    reach = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    low, high = ((centre + side) / (1 + _Z**2 / n) for side in (-reach, reach))
    return round(max(0.0, low), 4), round(min(1.0, high), 4)


def _total(costs: Iterable[float | None]) -> float | None:
    listed = list(costs)
    return None if None in listed else round(sum(filter(None, listed)), 10)
