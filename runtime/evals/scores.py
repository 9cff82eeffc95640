"""Summarize a model's runs, and compare two models on the same tasks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from statistics import NormalDist, fmean, median

from msgspec import Struct

from refold.events.values import Usage
from refold.runtime.evals.trial import Run, label_of

METHOD = (
    "Success is the mean over tasks of each task's share of passes. Its interval is Wilson's at "
    "95%, with n the number of tasks: repeats of one task are not independent, so they do not "
    "narrow it. Errors are left out."
)
PAIRED_METHOD = (
    "Each is compared with the first, task by task. p is from an exact two-sided sign-flip test of "
    "the differences in pass rate, with Holm's correction for several comparisons. A large p does "
    "not show that two are equal."
)
_MOST_SUMS = 5_000_000  # The work that the exact test may take.
_Z = NormalDist().inv_cdf(0.975)


class Score(Struct, frozen=True, kw_only=True):
    model: str
    variant: str = ""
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

    @property
    def label(self) -> str:
        return label_of(self.model, self.variant)


class Difference(Struct, frozen=True, kw_only=True):
    """How one contender did against the baseline, on the tasks that both were judged on."""

    contender: str
    baseline: str
    tasks: int
    better: int  # Tasks where the contender's pass rate is higher.
    worse: int
    difference: float | None  # The mean difference in pass rate, from -1 to 1.
    p_value: float | None


def score(runs: Sequence[Run]) -> Score:
    counted = [run for run in runs if run.outcome != "error"]
    by_task = _passes_by_task(runs)
    success = fmean(map(fmean, by_task.values())) if by_task else None
    passed = sum(map(sum, by_task.values()))
    unrelated = [len(run.unrelated) for run in counted if run.unrelated is not None]
    return Score(
        model=runs[0].model,
        variant=runs[0].variant,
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


def differences(by_contender: Sequence[Sequence[Run]]) -> list[Difference]:
    """Compare each contender after the first with the first."""
    baseline, *others = map(_pass_rates, by_contender)
    gaps = [[own[task] - baseline[task] for task in own if task in baseline] for own in others]
    p_values = holm([sign_flip_test(each) for each in gaps])
    return [
        Difference(
            contender=runs[0].label,
            baseline=by_contender[0][0].label,
            tasks=len(each),
            better=sum(gap > 0 for gap in each),
            worse=sum(gap < 0 for gap in each),
            difference=fmean(each) if each else None,
            p_value=p_value if each else None,
        )
        for runs, each, p_value in zip(by_contender[1:], gaps, p_values, strict=True)
    ]


def sign_flip_test(gaps: Sequence[Fraction]) -> float:
    """Return the chance of a total this far from zero if each gap were as likely to be negated.

    With one run of each task, this is McNemar's exact test.
    """
    scale = math.lcm(*(gap.denominator for gap in gaps))
    sizes = [abs(int(gap * scale)) for gap in gaps if gap]
    observed = abs(int(sum(gaps) * scale))
    if len(sizes) * min(sum(sizes), 2 ** len(sizes)) > _MOST_SUMS:
        return 2 * NormalDist().cdf(-float(abs(sum(gaps))) / math.hypot(*gaps))
    chances = {0: 1.0}
    for size in sizes:
        earlier, chances = chances, defaultdict(float)
        for total, chance in earlier.items():
            chances[total + size] += chance / 2
            chances[total - size] += chance / 2
    return min(1.0, math.fsum(c for total, c in chances.items() if abs(total) >= observed))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values so that making several comparisons does not raise the false alarm rate."""
    adjusted, largest = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = largest = min(1.0, max(largest, p_values[index] * (len(p_values) - rank)))
    return adjusted


def _passes_by_task(runs: Sequence[Run]) -> dict[str, list[bool]]:
    by_task: dict[str, list[bool]] = {}
    for run in runs:
        if run.outcome != "error":
            by_task.setdefault(run.task, []).append(run.outcome == "passed")
    return by_task


def _pass_rates(runs: Sequence[Run]) -> dict[str, Fraction]:
    return {task: Fraction(sum(each), len(each)) for task, each in _passes_by_task(runs).items()}


def wilson(share: float, n: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval for a share of `n` samples."""
    centre = share + _Z**2 / (2 * n)
    reach = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    low, high = ((centre + side) / (1 + _Z**2 / n) for side in (-reach, reach))
    return round(max(0.0, low), 4), round(min(1.0, high), 4)


def _total(costs: Iterable[float | None]) -> float | None:
    listed = list(costs)
    return None if None in listed else round(sum(filter(None, listed)), 10)
