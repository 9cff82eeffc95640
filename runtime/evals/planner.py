"""Turn an eval task into one trial for each contender."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from refold.events import VERSION
from refold.events.access import Harness
from refold.events.errors import UsageError
from refold.events.files import encode_path
from refold.events.state import Conversation
from refold.events.store.blobs import digest_of
from refold.events.store.home import Home
from refold.runtime.config.settings import Settings
from refold.runtime.evals import preflight, protected_tests
from refold.runtime.evals.tasks import EvalTask
from refold.runtime.evals.trial import Check, Contender, Limits, Start, Trial
from refold.runtime.permissions import modes
from refold.runtime.permissions.modes import AccessChoice
from refold.runtime.project.instructions import Instructions
from refold.runtime.project.project import Project
from refold.sandbox.git.repository import head_of


class Entry(Struct, frozen=True):
    """One of the setups that an eval compares."""

    contender: Contender
    harness: Harness | None  # None leaves it to the access and the settings.
    variant: str  # What tells it apart from the model's other entries.


class Planner(Struct):
    home: Home
    here: Path
    settings: Settings
    access: AccessChoice
    limits: Limits
    leave_out: Collection[Path]
    environment: Mapping[str, str]
    starts: dict[tuple[str, str | None], tuple[Start, AccessChoice, str]] = {}

    def trials(self, task: EvalTask, entries: Sequence[Entry], *, is_example: bool) -> list[Trial]:
        """Return one trial for each entry. A trial's name is a hash of its inputs."""
        if (origin := (task.folder, task.commit)) not in self.starts:
            self.starts[origin] = self._start(Path(task.folder), task.commit)
        start, access, digest = self.starts[origin]
        if is_example:  # Ignore any repository that refold itself is installed in.
            start = replace(start, source=None, commit="", answer_paths=(), project=self.here)
        for pattern in task.protect or ():
            if not any(protected_tests.matches(path, [pattern]) for path in start.files):
                raise UsageError(f"protect: {pattern[:60]!r} names none of the task's files")
        check_access = preflight.check_access(self.access)
        values, limits = self.settings.values, self.limits.within(task.max_steps)
        given = modes.choose(self.access, None, values)
        prompts = values.system_prompt, values.append_system_prompt, values.compact_at

        def name(entry: Entry) -> str:
            own = replace(given, harness=entry.harness or given.harness)
            allowed = own, values.rules, check_access
            return _hash(VERSION, task, digest, entry.contender, allowed, limits, prompts)

        return [
            Trial(
                name=name(entry),
                start=start,
                prompt=task.prompt,
                contender=entry.contender,
                variant=entry.variant,
                access=replace(access, harness=entry.harness or access.harness),
                limits=limits,
                check=Check(task.check, task.check_timeout, check_access, task.protect),
                expect=task.expect,
                task=task.name,
            )
            for entry in entries
        ]

    def _start(self, folder: Path, commit: str | None) -> tuple[Start, AccessChoice, str]:
        """Collect a task's files, without what the folder's or the user's settings hide."""
        home, environment = self.home, self.environment
        given = modes.choose(self.access, None, self.settings.values)
        named: list[Path] = []
        hidden: tuple[Path, ...] = ()
        for place in dict.fromkeys((folder, self.here)):
            project = Project.load(home, place, environment)
            by_name, in_all = preflight.hidden_paths(
                place, given, project.settings, home, environment
            )
            # The user's own instructions, skills and hooks are not among the task's files.
            if place == folder:
                guidance = Instructions(project).notes(Conversation()), project.layers.hooks
            named, hidden = named + by_name, hidden + in_all
        if any(folder.is_relative_to(path) for path in hidden):
            raise UsageError(f"folder: {folder} is hidden from models")
        if commit:
            files, commit = preflight.commit_files(folder, commit, home)
        else:
            files = preflight.folder_files(folder, home)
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
            commit=commit or preflight.known_commit(folder, head_of(folder)[0]),
            hidden=hidden,
            answer_paths=(*preflight.answer_paths(folder), *left_out),
        )
        return (
            start,
            preflight.confine(self.access, given, home, places),
            _hash(files, commit, guidance),
        )


def _hash(*parts: object) -> str:
    return digest_of(msgspec.json.encode(parts, order="deterministic"))[:32]
