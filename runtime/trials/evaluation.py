"""Every task on every model, a few at a time and within a budget. No finished run is done twice.

$REFOLD_HOME/evals/KEY.json holds a finished run. KEY is a hash of all that the run was given, so
a changed task, model or limit finds no result.
"""

import os
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events import VERSION
from refold.events import types as ev
from refold.events.blobs import digest_of
from refold.events.errors import RefoldError, StorageError, UsageError
from refold.events.files import encode_path
from refold.events.home import Home
from refold.events.reader import LogReader
from refold.runtime.accounts.keys import Keys
from refold.runtime.extensions.layers import in_force
from refold.runtime.permissions import modes
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.providers.catalog import ModelChoice, default_model
from refold.runtime.replacing import replace_file
from refold.runtime.settings import Settings, load
from refold.runtime.trials import guarding, preflight
from refold.runtime.trials.origins import commit_files, folder_files, if_known, places_of
from refold.runtime.trials.scores import METHOD, Score, score
from refold.runtime.trials.tasks import EXAMPLES, Task, fault, read_tasks
from refold.runtime.trials.trial import Check, Contender, Limits, Run, Start, Trial
from refold.runtime.trials.worker import remove_dead_trees, run_apart
from refold.sandbox.checkpoints.git import head_of

JOBS = 4
MAX_JOBS = 256
MAX_RUNS = 100_000
_OUT_OF_MONEY = "the cost limit of the whole eval was reached"

Runner = Callable[[Trial], Awaitable[Run]]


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

    planner = _Planner(home, here, settings, access, limits, (path, *leave_out), environment)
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
            from refold.runtime.trials.cluster import Cluster

            cluster = Cluster(ray, home, settings, keys.secrets, variables, environment)
            runner = stack.enter_context(cluster).run
        for trial in trials if fresh else ():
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

        queue = _Queue([trial for trial in trials if trial.name not in results], jobs, max_cost)
        await queue.drain(runner, finish)
    runs = [results.get(trial.name) or trial.unfinished(_OUT_OF_MONEY) for trial in trials]
    return Evaluation(
        scores=[score(runs[number :: len(chosen)]) for number in range(len(chosen))],
        runs=runs,
        reused=reused,
        out_of_money=any(run.why == _OUT_OF_MONEY for run in runs),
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


class _Planner(Struct):
    home: Home
    here: Path
    settings: Settings
    access: AccessChoice
    limits: Limits
    leave_out: Collection[Path]
    environment: Mapping[str, str]
    starts: dict[tuple[str, str | None], tuple[Start, AccessChoice, str]] = {}

    def trials(self, task: Task, chosen: Sequence[Contender], *, is_example: bool) -> list[Trial]:
        """One for each model, named after all that it is given."""
        if (origin := (task.folder, task.commit)) not in self.starts:
            self.starts[origin] = self._start(Path(task.folder), task.commit)
        start, access, digest = self.starts[origin]
        if is_example:  # Whatever repository refold is installed in is no part of it.
            start = replace(start, source=None, commit="", veiled=(), project=self.here)
        for pattern in task.protect or ():
            if not any(guarding.matches(path, [pattern]) for path in start.files):
                raise UsageError(f"protect: {pattern[:60]!r} names none of the task's files")
        check_access = preflight.for_the_check(self.access)
        values, limits = self.settings.values, self.limits.within(task.max_steps)
        allowed = modes.choose(self.access, None, values), values.rules, check_access
        return [
            Trial(
                name=_hash(VERSION, task, digest, contender, allowed, limits),
                start=start,
                prompt=task.prompt,
                contender=contender,
                access=access,
                limits=limits,
                check=Check(task.check, task.check_timeout, check_access, task.protect),
                expect=task.expect,
                task=task.name,
            )
            for contender in chosen
        ]

    def _start(self, folder: Path, commit: str | None) -> tuple[Start, AccessChoice, str]:
        """What is hidden in the folder, or where the user is, stays so. Neither allows anything."""
        home, environment = self.home, self.environment
        given = modes.choose(self.access, None, self.settings.values)
        named: list[Path] = []
        hidden: tuple[Path, ...] = ()
        for place in dict.fromkeys((folder, self.here)):
            own = in_force(home, place, environment).settings
            by_name, in_all = preflight.hidden_in(place, given, own, home, environment)
            named, hidden = named + by_name, hidden + in_all
        if any(folder.is_relative_to(path) for path in hidden):
            raise UsageError(f"folder: {folder} is hidden from models")
        if commit:
            files, commit = commit_files(folder, commit, home)
        else:
            files = folder_files(folder, home)
        left_out = tuple(Path(os.path.realpath(path)) for path in self.leave_out)
        unwanted = [*hidden, *left_out]
        tops = tuple(
            f"{encode_path(p.relative_to(folder))}/" for p in unwanted if folder in p.parents
        )
        files = {
            path: state
            for path, state in files.items()
            if not (f"{path}/".startswith(tops) or "__pycache__" in path.split("/"))
        }
        places = [*named, *preflight.key_files(self.here, folder)]
        start = Start(
            files=files,
            source=folder,
            commit=commit or if_known(folder, head_of(folder)[0]),
            hidden=hidden,
            veiled=(*places_of(folder), *left_out),
        )
        return start, preflight.confined(self.access, given, home, places), _hash(files, commit)


class _Queue:
    """Each run in flight holds a share of the money that is left, so together they keep to it."""

    def __init__(self, trials: Sequence[Trial], jobs: int, max_cost: float | None) -> None:
        self._waiting, self._idle, self._money = deque(trials), jobs, max_cost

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
        self._money, self._idle = self._money - share, self._idle - 1
        run = await runner(replace(trial, limits=limits))
        spent = share if run.cost is None else run.cost
        self._money, self._idle = self._money + share - spent, self._idle + 1
        if run.ending == "budget" and spent >= share and limits != trial.limits:
            self._waiting.clear()  # The rest would get no more, and be cut short too.
            return replace(run, outcome="error", why=_OUT_OF_MONEY)
        return run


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


def _hash(*parts: object) -> str:
    return digest_of(msgspec.json.encode(parts, order="deterministic"))[:32]
