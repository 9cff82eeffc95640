"""Run one trial: build its working tree, run the model, measure its changes, and run the check."""

import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, aclosing, asynccontextmanager, closing
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import anyio
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.files import decode_path, encode_path
from refold.events.log.journal import Journal
from refold.events.log.reader import LogReader
from refold.events.store.home import Home
from refold.runtime.evals import protected_tests
from refold.runtime.evals.trial import Check, Run, Start, Trial
from refold.runtime.features.registry import default_features
from refold.runtime.history.fork import files_at, fork
from refold.runtime.history.log import load_project, open_own
from refold.runtime.history.merge_back import patched_files, work_of
from refold.runtime.loop.decide import limit_reached
from refold.runtime.project.project import Project
from refold.runtime.session.session import Session
from refold.sandbox.copies import lease
from refold.sandbox.copies.dependency_links import LINKED_VARIABLE
from refold.sandbox.copies.lasting_copy import copy_at
from refold.sandbox.copies.workspace_copy import WorkspaceCopy, working_tree
from refold.sandbox.exec import Sandbox
from refold.sandbox.exec.policy import HiddenPaths, innermost
from refold.sandbox.worker import WorkerDied, run_in_worker

_OUTPUT_CHARS = 20_000
_FULL_BYTES = 2**20
_TREES = "trial-"
_NO_TOOLS = ("PWD", "OLDPWD", LINKED_VARIABLE)


def remove_abandoned_trees(home: Home) -> None:
    """Remove the working trees of killed runs. Runs are never resumed."""
    lease.sweep(home.folder, among=lambda name: name.startswith(_TREES))


async def run_in_process(trial: Trial, environment: Mapping[str, str]) -> Run:
    """Run a trial in its own process, so that a failure affects no other run."""
    # Use a new name, because an earlier attempt may still be cleaning up.
    trial = replace(trial, name=f"{_TREES}{os.urandom(6).hex()}")
    try:
        return await run_in_worker(run_trial, trial, dict(environment), cwd=os.curdir)
    except (RefoldError, OSError) as error:
        return trial.unfinished(str(error), lost=isinstance(error, WorkerDied))
    finally:
        lease.discard(Home.named_in(environment).folder, trial.name)  # If its process was killed.


async def run_trial(trial: Trial, environment: Mapping[str, str]) -> Run:
    home = Home.named_in(environment)
    async with _tree(trial.start, trial.name, home, environment) as tree:
        attempt = _Attempt(trial, home, tree, environment)
        try:
            await attempt.work()
            if trial.check and attempt.run.outcome != "error":
                await attempt.check(trial.check)
        except (RefoldError, OSError) as error:
            return replace(attempt.run, outcome="error", why=str(error))
        return attempt.run


@asynccontextmanager
async def _tree(
    start: Start, name: str, home: Home, environment: Mapping[str, str]
) -> AsyncIterator[WorkspaceCopy]:
    with ExitStack() as stack:
        if (source := start.source) is None:
            source = Path(stack.enter_context(TemporaryDirectory(prefix="refold-")), "project")
            source.mkdir()
        elif lasting := copy_at(home, source):  # The variables may name the project behind it.
            environment = lasting.environment(environment)
        async with working_tree(
            home,
            source,
            start.files,
            environment,
            name=name,
            commit=start.commit,
            hidden=start.hidden,
        ) as tree:
            stack.close()
            yield tree


class _Attempt:
    def __init__(
        self, trial: Trial, home: Home, tree: WorkspaceCopy, environment: Mapping[str, str]
    ) -> None:
        self._trial, self._home, self._tree = trial, home, tree
        self.run = trial.unfinished()
        self._failure: ev.ModelFailed | None = None  # Cleared by the next reply.
        self._approvals = 0
        self._subagents: set[Path] = set()
        start = trial.start
        if start.fork_of and start.source:
            log, point = start.fork_of
            forked = fork(log, home, start.source, str(point), tree.folder, built=True)
            path = home.log_path(forked.session)
            project = load_project(home, start.source, environment, trust=start.trust)
        else:
            path, project = home.new_log_path(), Project.load(home, tree.folder, tree.environment)
        original = start.project or start.source
        self._session = Session(
            project.for_copy(tree.folder, tree.environment, isolation=hidden_paths_of(start, tree)),
            open_own(home, path),
            default_features(configured_servers=False, memory=False),
            choice=trial.contender.choice,
            access=trial.access,
            copy_of=encode_path(original) if original else "",
        )

    async def work(self) -> None:
        trial, session, limits = self._trial, self._session, self._trial.limits
        self.run = replace(self.run, session=session.id)
        async with session:
            if trial.check:  # Fail before paying for work that cannot be checked.
                async with aclosing(self._sandbox()) as sandbox:
                    await sandbox.check(trial.check.access)
            session.limit(max_steps=limits.max_steps, max_cost=limits.max_cost)
            prompt: str | ev.UserMessage = trial.prompt
            if trial.images is not None:  # A repeated prompt keeps its original images.
                prompt = ev.UserMessage(text=trial.prompt, images=trial.images)
            since, began = session.state.past.last.seq, time.monotonic()
            try:
                with anyio.move_on_after(limits.timeout_s):
                    async with session.turn(prompt) as turn:
                        async for event in turn:
                            self._notice(event)
            finally:
                spent = session.state.spent  # A fork's totals start at zero.
                self.run = replace(
                    self.run,
                    seconds=round(time.monotonic() - began, 3),
                    steps=spent.steps,
                    usage=spent.usage,
                    cost=spent.known_cost,
                )
        self._judge(turn.answer.reason, turn.answer.message)
        self._measure(since)

    async def check(self, check: Check) -> None:
        trial, session, folder = self._trial, self._session, self._tree.folder
        blobs = self._home.blobs
        restored: tuple[str, ...] = ()
        command = self._tree.paths.to_copy_if_present(check.command)
        if trial.task:
            original, state = trial.start.files, session.state
            now, _ = files_at(state, state.past.last.seq, self._home, folder)
            paths = protected_tests.protected_paths(
                trial, {p: now.get(p) for p in {*original, *now}}, blobs
            )
            try:
                restored = self._tree.restore({path: original.get(path) for path in paths})
            except RefoldError as error:
                why = f"its tests could not be put back: {error}"
                self.run = replace(self.run, outcome="failed", why=why)
                return
        tail = bytearray()

        def keep(chunk: bytes) -> None:
            tail.extend(chunk)
            del tail[: -10 * _OUTPUT_CHARS]

        async with aclosing(self._sandbox()) as sandbox:
            access = replace(check.access, hidden=session.context.gate.access.hidden)
            prepared = await sandbox.prepare(command, access)
            ended = await prepared.run(workdir=folder, timeout_s=check.timeout_s, on_output=keep)
        if ended.code and shutil.disk_usage(folder).free < _FULL_BYTES:
            raise RefoldError(f"its check failed on a full disk. Make room in {gettempdir()}")
        secrets = session.project.keys.secrets
        checked = ev.Checked(
            command=check.command,
            exit_code=None if ended.timed_out else ended.code,
            # Masked before it is cut, since half a key would not be recognised.
            output=secrets.mask(tail.decode(errors="replace"))[-_OUTPUT_CHARS:],
            restored=restored,
        )
        with closing(Journal(session.path, blobs, secrets)) as journal:
            journal.append(checked)
            journal.sync()
        late = "the check ran out of time" if ended.timed_out else ""
        self.run = replace(
            self.run,
            outcome="passed" if checked.exit_code == 0 else "failed",
            why=self.run.why or late,
            check_exit_code=checked.exit_code,
            check_output=checked.output,
        )

    def _notice(self, event: ev.Event) -> None:
        if isinstance(event, ev.ModelReplied | ev.ModelFailed):
            self._failure = event if isinstance(event, ev.ModelFailed) else None
        elif isinstance(event, ev.TaskStarted):
            self._subagents.add(self._home.log_path(event.session))
        self._approvals += _needed_approval(event)

    def _judge(self, ending: ev.Ending, message: str) -> None:
        """Set the outcome. Reaching a limit or filling the context window is not an error."""
        run, failure = replace(self.run, ending=ending), self._failure
        if failure and failure.kind != "overflow" and ending != "budget":
            status = f" {failure.status}" if failure.status else ""
            why = f"the provider failed ({failure.kind}{status}): {failure.message}"
            self.run = replace(run, why=why)
        elif ending == "interrupted" and not run.steps:
            self.run = replace(run, why="the provider did not answer in time")
        else:
            limit = limit_reached(self._session.state)
            stops = {"interrupted": "it ran out of time", "budget": limit.cause if limit else ""}
            self.run = replace(run, outcome="unchecked", why=stops.get(ending) or message)

    def _measure(self, since: int) -> None:
        trial, blobs = self._trial, self._home.blobs
        work = work_of(self._session.state, self._tree.folder, blobs, since)
        files = patched_files(work.proper, blobs)
        changed = tuple(file.path for file in files)
        expect = trial.expect
        results = {change.path: change.after for change in work.proper}
        delegated = (event for log in self._subagents if log.exists() for event in LogReader(log))
        self.run = replace(
            self.run,
            approvals=self._approvals + sum(map(_needed_approval, delegated)),
            changed=changed,
            added=sum(file.added for file in files),
            removed=sum(file.removed for file in files),
            unrelated=(
                None
                if expect is None
                else tuple(path for path in changed if not protected_tests.matches(path, expect))
            ),
            tests_changed=tuple(
                protected_tests.protected_paths(trial, {p: results[p] for p in changed}, blobs)
            ),
        )

    def _sandbox(self) -> Sandbox:
        """Return a new sandbox, so that the model's processes and /tmp cannot affect the check."""
        name = f"check-{os.urandom(6).hex()}"
        return self._session.project.sandbox(name, original=self._trial.start.source)


def _needed_approval(event: ev.Event) -> bool:
    return isinstance(event, ev.ApprovalDecided) and event.by == "headless"


def hidden_paths_of(start: Start, tree: WorkspaceCopy) -> HiddenPaths:
    """Hide `start.answer_paths`, except for linked paths and the tools installed there."""
    user_home = _real(tree.environment.get("HOME", "/"))
    covered = tuple(path for path in start.answer_paths if not user_home.is_relative_to(path))
    linked = [os.fspath(path) for path in tree.needed_outside]
    # If the source is a worktree, its own links lead on to the project.
    linked += filter(os.path.isabs, tree.environment[LINKED_VARIABLE].split(os.pathsep))
    if start.source:
        linked += (os.path.join(start.source, decode_path(path)) for path in tree.linked)
    history = {folder / "objects" for folder in covered}
    inside = {p for p in map(_real, linked) if innermost(p.parent, covered)} - {*covered, *history}
    return HiddenPaths(covered, tuple(sorted({*inside, *_tools(covered, tree)} - {*covered})))


def _tools(covered: tuple[Path, ...], tree: WorkspaceCopy) -> Iterator[Path]:
    """Yield the ignored folders that environment variables name, such as a conda environment."""
    values = (value for name, value in tree.environment.items() if name not in _NO_TOOLS)
    named = (part for value in values for part in value.split(os.pathsep) if part.startswith("/"))
    for path in map(_real, (*named, sys.executable, sys.base_prefix)):
        if folder := innermost(path, covered):
            inside = path.relative_to(folder)
            for way in reversed((inside, *inside.parents)):
                if not os.path.lexists(tree.folder / way):
                    yield folder / way
                    break


def _real(path: str) -> Path:
    return Path(os.path.realpath(path))
