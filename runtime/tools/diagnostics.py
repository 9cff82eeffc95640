"""The `language_diagnostics` tool, which runs the installed checkers as one command."""

import os
import shlex
import shutil
from pathlib import Path

from msgspec import Struct

from refold.events.errors import RefoldError
from refold.runtime.tools import command
from refold.runtime.tools.job_call import MAX_WAIT_MS
from refold.runtime.tools.tool import ActiveCall, Tool, ToolContext

LIMIT_MS = 180_000
# By language: the files that show it is in use, and its checkers in order of preference.
_LANGUAGES = {
    "python": (
        ("pyproject.toml", "setup.py", "*.py"),
        ("pyright", "mypy --cache-dir=/dev/null .", "ruff check --no-cache --no-fix ."),
    ),
    "typescript": (("tsconfig.json",), ("tsc --noEmit --pretty false",)),
    "rust": (("Cargo.toml",), ("cargo check --offline --message-format short",)),
    "go": (("go.mod",), ("go vet ./...",)),
    "swift": (("Package.swift",), ("swift build",)),
}
_PROJECT_BIN_DIRS = (".venv/bin", "node_modules/.bin")


class DiagnosticsArguments(Struct):
    path: str = ""
    languages: tuple[str, ...] = ()


async def _run(context: ToolContext, call: ActiveCall, arguments: DiagnosticsArguments) -> None:
    if context.sandbox.is_hidden(arguments.path.replace("\0", ""), context.gate.access):
        raise RefoldError("That path is hidden from you.")
    folder = command.folder_in(context.workspace, arguments.path)
    found = [name for name, (signs, _) in _LANGUAGES.items() if _has_any(folder, signs)]
    languages = [name.lower() for name in arguments.languages] or found
    if not languages or not _LANGUAGES.keys() >= set(languages):
        raise RefoldError(f"Name a project's folder, or some of: {', '.join(_LANGUAGES)}.")
    checks = []
    for language in dict.fromkeys(languages):
        choices = _LANGUAGES[language][1]
        if check := next(filter(None, (_installed(context, folder, c) for c in choices)), None):
            checks.append(f"echo {shlex.quote(f'$ {check}')}; {check} || status=$?")
        else:
            names = ", ".join(choice.split()[0] for choice in choices)
            call.notes.append(f"{language} was not checked: none of {names} is installed.")
    if not checks:
        raise RefoldError("Nothing was checked.")
    script = "\n".join(["status=0", *checks, 'test "$status" = 0'])
    run = command.ExecArguments(script, yield_time_ms=MAX_WAIT_MS, timeout_ms=LIMIT_MS)
    await command.run(context, call, run, folder)


def _has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _installed(context: ToolContext, folder: Path, check: str) -> str | None:
    """Return the command for a check, preferring the project's own program. None if missing."""
    program, _, rest = check.partition(" ")
    own = [str(base / name) for base in (folder, context.workspace) for name in _PROJECT_BIN_DIRS]
    if path := shutil.which(program, path=os.pathsep.join(own)):
        return f"{shlex.quote(os.path.relpath(path, folder))} {rest}".strip()
    return check if shutil.which(program, path=context.sandbox.environment.get("PATH")) else None


LANGUAGE_DIAGNOSTICS = Tool(
    "language_diagnostics",
    "Run the installed type checker or compiler check of each language in the "
    f"folder at path: {', '.join(_LANGUAGES)}.",
    DiagnosticsArguments,
    _run,
    kind="execute",
    title=lambda arguments: f"Check the code in {arguments.path or '.'}",
)
