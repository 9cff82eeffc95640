"""Run every task on every model, a few at a time and within a budget.

Each finished run is saved as $REFOLD_HOME/evals/KEY.json and reused. KEY is a hash of the run's
inputs, so a changed task, model or limit runs again.
"""

import os
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.access import Harness
from refold.events.errors import RefoldError, StorageError, UsageError
from refold.events.log.reader import LogReader
from refold.events.store.atomic_write import replace_file
from refold.events.store.home import Home
from refold.events.values import Effort
from refold.runtime.config.settings import Settings, load
from refold.runtime.evals import preflight
from refold.runtime.evals.planner import Entry, Planner
from refold.runtime.evals.scores import METHOD, PAIRED_METHOD, Difference, Score, differences, score
from refold.runtime.evals.tasks import EXAMPLES, read_tasks, task_error
from refold.runtime.evals.trial import Contender, Limits, Run, Trial
from refold.runtime.evals.worker import remove_abandoned_trees, run_in_process
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.project.keys import Keys
from refold.runtime.providers.catalog import ModelChoice, default_model

JOBS = 4
MAX_JOBS = 256
MAX_RUNS = 100_000
OUT_OF_MONEY = "the cost limit of the whole eval was reached"

Runner = Callable[[Trial], Awaitable[Run]]


class Evaluation(Struct, frozen=True, kw_only=True):
    scores: list[Score]  # By model, then effort, then harness.
    differences: list[Difference] = field(default_factory=list)  # From the first of the scores.
    runs: list[Run]  # By repeat, then task, then model.
    reused: int  # How many runs were reused from an earlier eval.
    out_of_money: bool
    method: str = METHOD
    paired_method: str = PAIRED_METHOD


async def evaluate(
    tasks: Path | str,
    models: Sequence[str | ModelChoice] = (ModelChoice(),),
    *,
    workspace: Path | str = ".",
    efforts: Sequence[Effort] = (),
    harnesses: Sequence[Harness] = (),
    repeats: int = 1,
    jobs: int = JOBS,
    access: AccessChoice = AccessChoice(),  # noqa: B008 (frozen)
    limits: Limits = Limits(),  # noqa: B008
    max_cost: float | None = None,
    fresh: bool = False,
    leave_out: Collection[Path] = (),
    ray: str | None = None,
    send_keys: bool = False,
    on_run: Callable[[Run, int, int], None] = lambda run, done, total: None,
    environment: Mapping[str, str] = os.environ,
) -> Evaluation:
    """Run the tasks in the file `tasks`, and score each model at each effort and harness.

    `max_cost` limits all runs together. The paths in `leave_out` are removed from the tasks' files.
    Keys are found as for a session in `workspace`. `ray` is the address of a Ray cluster.
    """
    home, here = Home.named_in(environment), Path(workspace).resolve()
    listed = read_tasks(path := here / tasks)
    setups = len(models) * len(efforts or [None]) * len(harnesses or [None])
    if not (1 <= jobs <= MAX_JOBS and 1 <= repeats * setups * len(listed) <= MAX_RUNS):
        raise UsageError(f"an eval has 1 to {MAX_RUNS:,} runs, and 1 to {MAX_JOBS} at a time")
    settings = load(home.folder, environment)
    keys = Keys(environment, here, home, settings)
    limits = limits.within(settings.values.max_steps, settings.values.max_cost)
    capped = (max_cost, limits.max_cost) != (None, None)
    chosen = _choose_models(models, efforts, settings, keys, capped=capped)
    entries = _entries(chosen, harnesses)
    needs_keys = send_keys or ray is None
    variables = preflight.key_variables(chosen, keys, settings) if needs_keys else {}

    planner = Planner(home, here, settings, access, limits, (path, *leave_out), environment)
    by_task = []
    for task in listed:
        try:
            by_task.append(planner.trials(task, entries, is_example=path == EXAMPLES))
        except StorageError:
            raise
        except RefoldError as error:
            raise task_error(path, task.name, error) from None
    trials = [
        replace(trial, name=f"{trial.name}-{repeat}", repeat=repeat)
        for repeat in range(1, repeats + 1)  # In this order, a budget drops repeats before tasks.
        for each in by_task
        for trial in each
    ]

    remove_abandoned_trees(home)
    with ExitStack() as stack:
        runner: Runner = partial(run_in_process, environment={**environment, **variables})
        if ray is not None:
            from refold.runtime.evals.ray_cluster import Cluster

            cluster = Cluster(ray, home, settings, keys.secrets, variables, environment)
            runner = stack.enter_context(cluster).run
        if fresh:
            for trial in trials:
                _record(home, trial).unlink(missing_ok=True)
        results = dict(_finished(home, trials))
        reused = len(results)

        def finish(trial: Trial, run: Run) -> None:
            results[trial.name] = run
            if run.outcome != "error":
                # Keep the output only in the log, where `purge` and `delete` can remove it.
                kept = replace(run, check_output="")
                with suppress(RefoldError):  # On a full disk, still report the run.
                    replace_file(_record(home, trial), msgspec.json.encode(kept))
            on_run(run, len(results), len(trials))

        queue = Queue([trial for trial in trials if trial.name not in results], jobs, max_cost)
        await queue.drain(runner, finish)
    runs = [results.get(trial.name) or trial.unfinished(OUT_OF_MONEY) for trial in trials]
    by_entry = [runs[number :: len(entries)] for number in range(len(entries))]
    return Evaluation(
        scores=list(map(score, by_entry)),
        differences=differences(by_entry),
        runs=runs,
        reused=reused,
        out_of_money=any(run.why == OUT_OF_MONEY for run in runs),
    )


def _choose_models(
    models: Sequence[str | ModelChoice],
    efforts: Sequence[Effort],
    settings: Settings,
    keys: Keys,
    *,
    capped: bool,
) -> list[Contender]:
    named = []
    for model in models:
        choice = ModelChoice(model=model) if isinstance(model, str) else model
        if choice.model is None:
            choice = replace(choice, model=default_model(settings, keys.has))
        named += [replace(choice, effort=effort) for effort in efforts] or [choice]
    chosen = preflight.choose_models(named, settings, None, capped=capped)
    if twice := next((each for each in chosen if chosen.count(each) > 1), None):
        at = f" at the effort {twice.choice.effort}" * (len(efforts) > 1)
        raise UsageError(f"{twice.name} is named twice{at}. --repeats runs each task more often")
    return chosen


def _entries(chosen: Sequence[Contender], harnesses: Sequence[Harness]) -> list[Entry]:
    if len(set(harnesses)) < len(harnesses):
        raise UsageError("a harness is named twice. --repeats runs each task more often")
    entries = []
    for contender in chosen:
        efforts = {each.choice.effort for each in chosen if each.name == contender.name}
        for harness in harnesses if harnesses else (None,):
            parts = [f"effort {contender.choice.effort}"] * (len(efforts) > 1)
            parts += [f"{harness} harness"] * (len(harnesses) > 1)
            entries.append(Entry(contender, harness, ", ".join(parts)))
    return entries


def _finished(home: Home, trials: Sequence[Trial]) -> Iterator[tuple[str, Run]]:
    """Yield the saved runs. One with a damaged record or a deleted session is skipped."""
    for trial in trials:
        with suppress(OSError, ValueError, RefoldError):
            run = msgspec.json.decode(_record(home, trial).read_bytes(), type=Run)
            events = LogReader(home.log_path(run.session or ""))
            outputs = [event.output for event in events if isinstance(event, ev.Checked)]
            yield trial.name, replace(run, variant=trial.variant, check_output="".join(outputs))


def _record(home: Home, trial: Trial) -> Path:
    return home.folder / "evals" / f"{trial.name}.json"


class Queue:
    """Runs trials a few at a time. Each running trial reserves a share of the remaining budget."""

    def __init__(self, trials: Sequence[Trial], jobs: int, max_cost: float | None) -> None:
        self._waiting = deque(trials)
        self._idle = jobs  # How many more may start now.
        self._budget = max_cost  # Neither spent nor reserved. None means no limit.

    async def drain(self, runner: Runner, finish: Callable[[Trial, Run], None]) -> None:
        async def work() -> None:
            while self._waiting and (self._budget is None or self._budget > 0):
                trial = self._waiting.popleft()
                finish(
                    trial,
                    await (self._run_with_share(runner, trial) if self._budget else runner(trial)),
                )

        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(self._idle):
                    tasks.start_soon(work)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _run_with_share(self, runner: Runner, trial: Trial) -> Run:
        assert self._budget
        share = self._budget / min(self._idle, len(self._waiting) + 1)
        limits = trial.limits.within(max_cost=share)
        self._budget -= share
        self._idle -= 1
        run = await runner(replace(trial, limits=limits))
        spent = share if run.cost is None else run.cost
        self._budget = self._budget + share - spent
        self._idle += 1
        if run.ending == "budget" and spent >= share and limits != trial.limits:
            self._waiting.clear()  # The remaining trials would run out of budget too.
            return replace(run, outcome="error", why=OUT_OF_MONEY)
        return run
