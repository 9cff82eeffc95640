"""What the model is told about the user and the project: instruction files, skills and checks."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from refold.events.access import Access
from refold.events.errors import UsageError
from refold.events.files import some_paths
from refold.events.state import Conversation
from refold.events.types import ContextAdded
from refold.runtime.config.config_files import SettingsFile, read_file
from refold.runtime.project import instruction_files, skills
from refold.runtime.project.instruction_reader import InstructionReader
from refold.runtime.project.project import Project
from refold.sandbox.exec.paths import Paths

if TYPE_CHECKING:
    from refold.runtime.project.roles import CustomRole

T = TypeVar("T")

_ROLES = ".claude/agents"
_TASKS = ("test", "check", "lint", "typecheck", "type-check", "build")
_TASK_FILES = {"Makefile": "make", "justfile": "just"}
_NODE_LOCKS = {"pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn", "bun.lock": "bun", "bun.lockb": "bun"}
_PYTHON_LOCKS = {"uv.lock": "uv run ", "poetry.lock": "poetry run "}
_PYTHON_TOOLS = {"pytest": "pytest", "ruff": "ruff check", "mypy": "mypy ."}
_BY_FILE = {
    "Cargo.toml": ("cargo test", "cargo clippy"),
    "go.mod": ("go test ./...", "go vet ./..."),
    "Package.swift": ("swift test",),
    "pom.xml": ("mvn test",),
    "gradlew": ("./gradlew test",),
}


class Instructions:
    """Reads a project's instructions. `hidden` returns the names that the session hides now."""

    def __init__(self, project: Project, hidden: Callable[[], tuple[str, ...]] = tuple) -> None:
        paths = Paths(project.root, project.home.folder, project.environment)

        @cache
        def prefixes(access: Access) -> tuple[str, ...]:
            return tuple(str(path).casefold() for path in paths.hidden(access))

        def is_hidden(real: Path) -> bool:
            access = Access(hidden=project.always_hidden + hidden())
            # The prefix test comes first because the exact test is slow for a hundred skills.
            may_be_hidden = str(real).casefold().startswith(prefixes(access))
            return may_be_hidden and paths.is_hidden(real, access)

        self._project, self._reader = project, InstructionReader(project.trust, is_hidden)
        self._restrictions = project.layers.restrictions
        self._skills: dict[str, skills.Skill] | None = None
        self._roles: dict[str, CustomRole] | None = None
        self._checks: str | None = None
        self._is_read = False

    @property
    def skills(self) -> dict[str, skills.Skill]:
        if self._skills is None:
            self._skills = _allowed(skills.find(self._reader), self._restrictions.skills)
        return self._skills

    @property
    def roles(self) -> "dict[str, CustomRole]":
        """The subagent roles in `.claude/agents`. A project's replace the user's."""
        if self._roles is None:
            reader, self._roles = self._reader, {}
            places = [(folder, True) for folder in reader.trust.user_paths(_ROLES)]
            places += ((folder / _ROLES, False) for folder in reader.folders)
            if places := [place for place in places if os.path.isdir(place[0])]:
                from refold.runtime.project.roles import find

                self._roles = _allowed(find(reader, places), self._restrictions.roles)
        return self._roles

    @property
    def outside_files(self) -> list[str]:
        """The files outside the project that its instructions and skills import."""
        return list(self._read_all().outside)

    @property
    def warnings(self) -> list[str]:
        """What is skipped in the settings and the instructions, and why."""
        warnings = [*self._project.settings.warnings, *self._read_all().problems]
        if withheld := self._project.layers.withheld:
            warnings.append(
                f"this folder is not trusted, so of {some_paths(withheld)} only what restricts "
                "applies. To review and trust it, run `refold trust`, or /trust in the terminal"
            )
        return warnings

    def reload(self) -> None:
        """Forget the cached skills, roles and checks. Instructions are read again at every step."""
        self._skills = self._roles = self._checks = None
        self._reader.rule_folders.clear()

    def notes(self, conversation: Conversation) -> dict[str, str]:
        """Return the standing notes for the model, by topic."""
        if self._checks is None:
            self._checks = "; ".join(likely_checks(self._project.root, self._project.environment))
        notes = {}
        if self._checks:
            notes["checks"] = f"The project's likely checks: {self._checks}"
        listing = skills.listing(self.skills, self._reader)
        if listing or "skills" in conversation.standing_notes:
            notes["skills"] = listing or "There are no skills any more."
        return notes | instruction_files.notes(self._reader, conversation, self._project.workspace)

    def invocation(self, prompt: str) -> ContextAdded | None:
        """Return the note with the skill that a prompt invokes, if it invokes one."""
        if not (found := skills.invoked(prompt, self.skills)):
            return None
        text = skills.expansion(*found, self._reader)
        return ContextAdded(topic="skill in use", text=text, standing=True)

    def _read_all(self) -> InstructionReader:
        """Read everything that a first prompt would read, so that its problems are known."""
        if not self._is_read:
            self.notes(Conversation())
            _ = self.roles
            self._is_read = True
        return self._reader


def _allowed(by_name: dict[str, T], denied: tuple[str, ...]) -> dict[str, T]:
    return {n: each for n, each in by_name.items() if not any(fnmatchcase(n, p) for p in denied)}


def likely_checks(workspace: Path, environment: Mapping[str, str]) -> Iterator[str]:
    """Guess the commands that check a project, and say what they lack. None of them is run."""

    def with_needs(command: str, folder: str = "") -> str:
        program = command.split()[0]
        if "/" not in program and not shutil.which(program, path=environment.get("PATH")):
            return f"{command} ({program} is not installed)"
        is_missing = folder and not any(
            os.path.isdir(f / folder) for f in (workspace, *workspace.parents)
        )
        return f"{command} (no {folder} yet)" if is_missing else command

    def first_of(choices: dict[str, str], otherwise: str) -> str:
        return next((v for k, v in choices.items() if os.path.exists(workspace / k)), otherwise)

    for name, program in _TASK_FILES.items():
        targets = re.findall(rb"(?m)^([\w-]+) *:(?!=)", _read(workspace / name).content)
        yield from (with_needs(f"{program} {task}") for task in _TASKS if task.encode() in targets)
    with suppress(UsageError):
        if isinstance(scripts := _read(workspace / "package.json").json().get("scripts"), dict):
            runner = first_of(_NODE_LOCKS, "npm")
            yield from (
                with_needs(f"{runner} run {t}", "node_modules") for t in _TASKS if t in scripts
            )
    pyproject = _read(workspace / "pyproject.toml").content
    for tool, command in _PYTHON_TOOLS.items():
        if re.search(rb"""(?:\[tool\.|["'])%b\b""" % tool.encode(), pyproject):
            # A runner such as `uv run` may first try to sync the environment from the network.
            installed = {f"{folder}/bin/{tool}": f"{folder}/bin/" for folder in (".venv", "venv")}
            start = first_of(installed | _PYTHON_LOCKS, "")
            yield with_needs(start + command, ".venv" if start == "uv run " else "")
    for name, commands in _BY_FILE.items():
        if os.path.exists(workspace / name):
            yield from map(with_needs, commands)


def _read(path: Path) -> SettingsFile:
    """Return a file's text, or "" if it is missing or is a link out of its folder."""
    with suppress(UsageError):
        if os.path.isfile(path) and path.resolve().is_relative_to(path.parent):
            return read_file(path) or SettingsFile(path, b"")
    return SettingsFile(path, b"")
