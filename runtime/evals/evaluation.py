"""Every task on every model, a few at a time and within a budget. No finished run is done twice.

$REFOLD_HOME/evals/KEY.json holds a finished run. KEY is a hash of all that the run was given, so
a changed task, model or limit finds no result.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError, StorageError, UsageError
from refold.events.log.reader import LogReader
from refold.events.store.atomic_write import replace_file
from refold.events.store.home import Home
from refold.runtime.config.settings import Settings, load
from refold.runtime.evals import preflight
from refold.runtime.evals.budget import OUT_OF_MONEY, Queue, Runner
from refold.runtime.evals.planner import Planner
from refold.runtime.evals.scores import METHOD, Score, score
from refold.runtime.evals.tasks import EXAMPLES, fault, read_tasks
from refold.runtime.evals.trial import Contender, Limits, Run, Trial
from refold.runtime.evals.worker import remove_dead_trees, run_apart
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.project.keys import Keys
from refold.runtime.providers.catalog import ModelChoice, default_model

JOBS = 4
MAX_JOBS = 256
MAX_RUNS = 100_000


class Evaluation(Struct, frozen=True, kw_only=True):
    scores: list[Score]  # In the order of the models.
    runs: list[Run]  # By repeat, then task, then model.
    reused: int  # So many had finished earlier.
    out_of_money: bool
    method: str = METHOD


async def evaluate(
    tasks: Path | str,
    models: Sequence[str | ModelChoice] = (ModelChoice(),),
    *,
    workspace: Path | str = ".",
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
    """`max_cost` is for all that this call runs. `leave_out` is kept out of the tasks' files.

    Keys are looked for as a session in `workspace` would. `ray` is the address of a cluster.
    """
    home, here = Home.named_in(environment), Path(workspace).resolve()
    listed = read_tasks(path := here / tasks)
    if not (1 <= jobs <= MAX_JOBS and 1 <= repeats * len(models) * len(listed) <= MAX_RUNS):
        raise UsageError(f"an eval has 1 to {MAX_RUNS:,} runs, and 1 to {MAX_JOBS} at a time")
    settings = load(home.folder, environment)
    keys = Keys(environment, here, home, settings)
    limits = limits.within(settings.values.max_steps, settings.values.max_cost)
    capped = (max_cost, limits.max_cost) != (None, None)
    chosen = _contenders(models, settings, keys, capped=capped)
    needs_keys = send_keys or ray is None
    variables = preflight.key_variables(chosen, keys, settings) if needs_keys else {}

    planner = Planner(home, here, settings, access, limits, (path, *leave_out), environment)
    by_task = []
    for task in listed:
        try:
            by_task.append(planner.trials(task, chosen, is_example=path == EXAMPLES))
        except StorageError:
            raise
        except RefoldError as error:
            raise fault(path, task.name, error) from None
    trials = [
        replace(trial, name=f"{trial.name}-{repeat}", repeat=repeat)
        for repeat in range(1, repeats + 1)  # So that a budget cuts repeats before it cuts tasks.
        for each in by_task
        for trial in each
    ]

    remove_dead_trees(home)
    with ExitStack() as stack:
        runner: Runner = partial(run_apart, environment={**environment, **variables})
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
                # The output stays in the log alone, where `purge` and `delete` reach it.
                kept = replace(run, check_output="")
                with suppress(RefoldError):  # On a full disk, it is at least still reported.
                    replace_file(_record(home, trial), msgspec.json.encode(kept))
            on_run(run, len(results), len(trials))

        queue = Queue([trial for trial in trials if trial.name not in results], jobs, max_cost)
        await queue.drain(runner, finish)
    runs = [results.get(trial.name) or trial.unfinished(OUT_OF_MONEY) for trial in trials]
    return Evaluation(
        scores=[score(runs[number :: len(chosen)]) for number in range(len(chosen))],
        runs=runs,
        reused=reused,
        out_of_money=any(run.why == OUT_OF_MONEY for run in runs),
    )


def _contenders(
    models: Sequence[str | ModelChoice], settings: Settings, keys: Keys, *, capped: bool
) -> list[Contender]:
    named = [
        replace(each, model=default_model(settings, keys.has))
        if isinstance(each, ModelChoice) and each.model is None
        else each
        for each in models
    ]
    chosen = preflight.contenders(named, settings, None, capped=capped)
    if twice := next((each for each in chosen if chosen.count(each) > 1), None):
        raise UsageError(f"{twice.name} is named twice. --repeats runs each task more often")
    return chosen


def _finished(home: Home, trials: Sequence[Trial]) -> Iterator[tuple[str, Run]]:
    """A run whose record is damaged, or whose session is gone, is done again."""
    for trial in trials:
        with suppress(OSError, ValueError, RefoldError):
            run = msgspec.json.decode(_record(home, trial).read_bytes(), type=Run)
            events = LogReader(home.log_path(run.session or ""))
            outputs = [event.output for event in events if isinstance(event, ev.Checked)]
            yield trial.name, replace(run, check_output="".join(outputs))


def _record(home: Home, trial: Trial) -> Path:
    return home.folder / "evals" / f"{trial.name}.json"
