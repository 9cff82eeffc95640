"""Run several models on the same prompt, from one point of a session."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import anyio
from msgspec import Struct

from refold.events import types as ev
from refold.events.errors import UsageError
from refold.events.files import Uncovered
from refold.events.log.reader import LogReader
from refold.events.state import State, snapshot_at
from refold.events.store.home import Home
from refold.events.store.session_lookup import find_log
from refold.events.views.timeline import commit_at, point_named
from refold.runtime.evals import preflight
from refold.runtime.evals.trial import CHECK_TIMEOUT_S, Check, Limits, OnRun, Run, Start, Trial
from refold.runtime.evals.worker import remove_abandoned_trees, run_in_process
from refold.runtime.features.registry import default_features
from refold.runtime.history.archive import is_archive
from refold.runtime.history.fork import files_at
from refold.runtime.history.log import load_project, workspace_of
from refold.runtime.history.whole_manifest import with_whole_manifest
from refold.runtime.permissions import modes
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.providers.catalog import ModelChoice, at_usual_address
from refold.runtime.session.prompts import check_prompt
from refold.sandbox.git.repository import head_of

MAX_MODELS = 16


class Comparison(Struct, frozen=True):
    session: str
    at: int
    prompt: str
    runs: list[Run]  # In the order of the models.
    # Paths that the log never stored. Dependencies are still linked.
    left_out: tuple[Uncovered, ...]


async def compare(
    session: str,
    models: Sequence[str | ModelChoice],
    *,
    workspace: Path | str = ".",
    at: str | None = None,
    prompt: str | None = None,
    check: str | None = None,
    check_timeout_s: float = CHECK_TIMEOUT_S,
    access: AccessChoice = AccessChoice(),  # noqa: B008 (frozen)
    limits: Limits = Limits(),  # noqa: B008
    trust: bool = False,
    on_run: OnRun = lambda run: None,
    environment: Mapping[str, str] = os.environ,
) -> Comparison:
    """Run each model in its own working tree. Use `Session.adopt` to merge a run's work.

    The workspace is not changed. Without `at`, a `prompt` continues from the end of the session,
    with the current files. With neither, the last turn is repeated.
    """
    if not 0 < len(models) <= MAX_MODELS:
        raise UsageError(f"name 1 to {MAX_MODELS} models, as in: --model A --model B")
    home, here = Home.named_in(environment), Path(workspace).resolve()
    if is_archive(log := find_log(home, session, here)):
        raise UsageError(f"{log} is an export. `refold import` makes it a session to compare from")
    reader = LogReader(log)
    state, is_own = reader.state(), home.keeps(log)
    source = workspace_of(state, here) if is_own else here
    if at is None and prompt is None and (turns := len(state.conversation.prompts)):
        at = f"turn:{turns}"
    point = reader.seq if at is None else point_named(at, state, reader.seq)
    message = _prompt_after(state, point) if prompt is None else ev.UserMessage(text=prompt)
    check_prompt(message.text, default_features())

    project = load_project(home, source, environment, trust=trust)
    settings = project.settings
    limits = limits.within(settings.values.max_steps, settings.values.max_cost)
    current = state.model if is_own else at_usual_address(state.model)
    capped, images = limits.max_cost is not None, bool(message.images)
    chosen = preflight.choose_models(models, settings, current, capped=capped, images=images)
    keys = preflight.key_variables(chosen, project.keys, settings)
    given = modes.choose(access, state.authority.access if is_own else None, settings.values)
    named, hidden = preflight.hidden_paths(source, given, settings, home, environment)
    key_files = preflight.key_files(source, project.root)
    confined = preflight.confine(access, given, home, [*named, *key_files])
    test = None if check is None else Check(check, check_timeout_s, preflight.check_access(access))

    files, left_out = files_at(
        with_whole_manifest(state, home, source, environment), point, home, source
    )
    commit = commit_at(state, point)
    if at is None or not state.files.checkpoints:
        files, commit = preflight.folder_files(source, home), head_of(source)[0]
    start = Start(
        files=files,
        source=source,
        commit=preflight.known_commit(source, commit),
        hidden=hidden,
        answer_paths=tuple(sorted({*chain(*map(preflight.answer_paths, (source, project.root)))})),
        fork_of=(log, point),
        trust=trust,
    )
    runs: dict[int, Run] = {}

    async def run(number: int) -> None:
        trial = Trial(
            start=start,
            prompt=message.text,
            images=message.images if prompt is None else None,
            contender=chosen[number],
            access=confined,
            limits=limits,
            check=test,
        )
        runs[number] = await run_in_process(trial, {**environment, **keys})
        on_run(runs[number])

    remove_abandoned_trees(home)
    async with anyio.create_task_group() as tasks:
        for number in range(len(chosen)):
            tasks.start_soon(run, number)
    return Comparison(state.session, point, message.text, [runs[n] for n in sorted(runs)], left_out)


def _prompt_after(state: State, point: int) -> ev.UserMessage:
    """Return the first prompt after `point`, preferring the current branch."""
    then = snapshot_at(state, point).conversation.prompts
    later = (snapshot.conversation.prompts for snapshot in state.past if snapshot.seq > point)
    for prompts in (state.conversation.prompts, *later):
        if len(prompts) == len(then) + 1 or prompts is state.conversation.prompts:
            prompt = next(iter(prompts.since(then) or ()), None)
            if prompt and prompt.seq > point:
                return prompt
    raise UsageError(f"no prompt follows event {point}. Give one with --prompt")
