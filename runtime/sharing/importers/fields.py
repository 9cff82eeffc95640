"""Values out of records whose shape nobody promises. One of the wrong type counts as missing."""

import json
import shlex

from refold.events.log.lines import is_too_intricate
from refold.events.values import ToolCall
from refold.runtime.providers.wire import Json, string
from refold.runtime.sharing.importers.transcript import ImportedCall

_SHELL_TOOLS = {"bash", "powershell", "exec_command", "shell", "shell_command", "local_shell"}


def decoded(text: str) -> Json:
    """The object in `text`, else an empty one."""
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
    """These programs write 0 for a price that they do not know."""
    return float(value) if isinstance(value, int | float) and 0 < value < 10**6 else None


def command_line(value: object) -> str | None:
    """A command that is given as text or as an argv."""
    if isinstance(value, str):
        return value or None
    match strings(value):
        case [shell, "-c" | "-lc", script] if shell.endswith("sh"):
            return script
        case argv:
            return shlex.join(argv) or None


def call_with(call_id: str, name: str, arguments: Json | str) -> ImportedCall:
    """A call whose arguments are a JSON object, parsed or as the model wrote it."""
    if isinstance(arguments, str):
        text, arguments = arguments, decoded(arguments)
    else:
        text = json.dumps(arguments, ensure_ascii=False)
    command = command_line(string(arguments, "cmd") or arguments.get("command"))
    return ImportedCall(
        ToolCall(call_id, name, text), command if name.lower() in _SHELL_TOOLS else None
    )
