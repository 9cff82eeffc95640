"""Guess from a project's files which commands check it. None of them is run here."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from refold.events.errors import UsageError
from refold.runtime.config.config_files import SettingsFile, read_file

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


def likely_checks(workspace: Path) -> Iterator[str]:
    def first_of(choices: dict[str, str], otherwise: str) -> str:
        return next((v for k, v in choices.items() if os.path.exists(workspace / k)), otherwise)

    for name, program in _TASK_FILES.items():
        targets = re.findall(rb"(?m)^([\w-]+) *:(?!=)", _read(workspace / name).content)
        yield from (f"{program} {task}" for task in _TASKS if task.encode() in targets)
    with suppress(UsageError):
        if isinstance(scripts := _read(workspace / "package.json").json().get("scripts"), dict):
            yield from (f"{first_of(_NODE_LOCKS, 'npm')} run {t}" for t in _TASKS if t in scripts)
    pyproject = _read(workspace / "pyproject.toml").content
    for tool, command in _PYTHON_TOOLS.items():
        if re.search(rb"""(?:\[tool\.|["'])%b\b""" % tool.encode(), pyproject):
            yield first_of(_PYTHON_LOCKS, "") + command
    for name, commands in _BY_FILE.items():
        if os.path.exists(workspace / name):
            yield from commands


def _read(path: Path) -> SettingsFile:
    """Return a file's text, or "" if it is missing or is a link out of its folder."""
    with suppress(UsageError):
        if os.path.isfile(path) and path.resolve().is_relative_to(path.parent):
            return read_file(path) or SettingsFile(path, b"")
    return SettingsFile(path, b"")
