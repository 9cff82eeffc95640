"""Read values from records of unknown shape. A value of the wrong type counts as missing."""

import json
import re
import shlex
from collections.abc import Iterable
from typing import Literal

from refold.events.log.lines import is_too_intricate
from refold.events.values import PatchedFile, ToolCall
from refold.runtime.providers.wire import Json, string
from refold.runtime.sharing.importers.transcript import ImportedCall

_SHELL_TOOLS = {"bash", "powershell", "exec_command", "shell", "shell_command", "local_shell"}
Action = Literal["added", "modified", "deleted", "moved"]

_SECTION = re.compile(r"^\*\*\* (Add|Update|Delete) File: (.+)\n(?:\*\*\* Move to: (.+)\n)?", re.M)
_ACTIONS: dict[str, Action] = {"Add": "added", "Update": "modified", "Delete": "deleted"}


def decoded(text: str) -> Json:
    """Parse a JSON object. Return an empty one if `text` is anything else."""
    try:
        # Not msgspec, which refuses the half surrogate pairs that JavaScript programs write.
        value = None if is_too_intricate(text) else json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def nested(holder: Json, name: str) -> Json:
    value = holder.get(name)
    return value if isinstance(value, dict) else {}


def objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def strings(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def exit_code(value: object) -> int | None:
    return value if type(value) is int and abs(value) <= 2**32 else None


def dollars(value: object) -> float | None:
    """Return a cost, or None if it is unknown. These programs write 0 for an unknown price."""
    return float(value) if isinstance(value, int | float) and 0 < value < 10**6 else None


def command_line(value: object) -> str | None:
    """Return the shell text of a command that is given as a string or an argument list."""
    if isinstance(value, str):
        return value or None
    match strings(value):
        case [shell, "-c" | "-lc", script] if shell.endswith("sh"):
            return script
        case argv:
            return shlex.join(argv) or None


def call_with(call_id: str, name: str, arguments: Json | str) -> ImportedCall:
    """Build a call from its JSON arguments, given parsed or as text."""
    if isinstance(arguments, str):
        text, arguments = arguments, decoded(arguments)
    else:
        text = json.dumps(arguments, ensure_ascii=False)
    command = command_line(string(arguments, "cmd") or arguments.get("command"))
    return ImportedCall(
        ToolCall(call_id, name, text), command if name.lower() in _SHELL_TOOLS else None
    )


def edited_file(path: str, action: Action, diff: Iterable[str], moved_to: str = "") -> PatchedFile:
    """Count the added and removed lines of a file. `diff` holds the lines of its hunks."""
    signs = [line[:1] for line in diff]
    added, removed = signs.count("+"), signs.count("-")
    if moved_to:
        return PatchedFile(moved_to, "moved", added, removed, source=path)
    return PatchedFile(path, action, added, removed)


def whole_file(path: str, action: Action, content: str) -> PatchedFile:
    lines = len(content.splitlines())
    added, removed = (0, lines) if action == "deleted" else (lines, 0)
    return PatchedFile(path, action, added, removed)


def patched_by(call: ImportedCall) -> tuple[PatchedFile, ...]:
    """Return the files that an `apply_patch` call changed, judging by the patch alone."""
    request = call.request
    if request.name != "apply_patch":
        return ()
    patch = request.arguments if request.freeform else string(decoded(request.arguments), "input")
    pieces = _SECTION.split(patch)
    sections = (pieces[at : at + 4] for at in range(1, len(pieces), 4))
    return tuple(
        edited_file(path.strip(), _ACTIONS[verb], body.split("\n"), (moved_to or "").strip())
        for verb, path, moved_to, body in sections
    )
