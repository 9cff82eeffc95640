"""refold's tool calls, under the names and fields that scripts written for Claude Code expect."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from refold.events.errors import RefoldError
from refold.events.values import ToolCall
from refold.runtime.tools import builtin_tool


class Use(NamedTuple):
    name: str
    input: dict[str, Any]
    is_first: bool = True  # Of its call's.


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Of a call that is known to fit its tool."""
    found = {"input": call.arguments} if call.freeform else json.loads(call.arguments or "{}")
    return found if isinstance(found, dict) else {}


def uses_in(call: ToolCall, workspace: Path) -> list[Use]:
    """A patch is one use for each of its files, also when a command wraps it."""
    from refold.sandbox.shell.patch_calls import patch_in

    given = arguments_of(call)
    if call.name == "apply_patch":
        return _uses_in_patch(given["input"], workspace)
    if call.name == "exec_command" and (wrapped := patch_in(given["cmd"])):
        folder = workspace / (given.get("workdir") or "") / (wrapped.folder or "")
        return _uses_in_patch(wrapped.text, folder)
    renamed = {_argument_names(call).get(key, key): value for key, value in given.items()}
    if _argument_names(call).get("path") == "file_path":
        renamed["file_path"] = _absolute(workspace, given.get("path", ""))
    if call.name == "write_stdin":  # The job may be a shell.
        return [Use("Bash" if given.get("chars") else call.name, renamed)]
    return [Use((names_of(call) or (call.name,))[0], renamed)]


def names_of(call: ToolCall) -> tuple[str, ...]:
    """Return Claude Code's names for the tool of a call, main name first."""
    return tool.claude_names if (tool := builtin_tool(call.name)) else ()


def _argument_names(call: ToolCall) -> Mapping[str, str]:
    return tool.claude_arguments if (tool := builtin_tool(call.name)) else {}


def with_input(call: ToolCall, use: Use, changed: dict[str, Any]) -> ToolCall:
    """The call as a hook has rewritten it."""
    if use.name in ("Edit", "Write"):
        raise RefoldError("A hook rewrote this edit, which a patch cannot follow. Nothing was run.")
    ours = {theirs: key for key, theirs in _argument_names(call).items()}
    given = {ours.get(key, key): value for key, value in changed.items()}
    if ours:  # A script cannot know all our fields, such as `workdir`.
        given = arguments_of(call) | given
    return ToolCall(call.id, call.name, json.dumps(given))


def _uses_in_patch(patch: str, folder: Path) -> list[Use]:
    """One that cannot be read has none, and its tool will refuse it."""
    try:
        return [use._replace(is_first=n == 0) for n, use in enumerate(_edits(patch, folder))]
    except RefoldError:
        return []


def _edits(patch: str, folder: Path) -> Iterator[Use]:
    from refold.sandbox.patches.parse import Add, Update, parse_patch

    for section in parse_patch(patch):
        path = _absolute(folder, section.path)
        if isinstance(section, Add):
            yield Use("Write", {"file_path": path, "content": section.text})
            continue
        hunks = section.hunks if isinstance(section, Update) else []
        old, new = (
            "\n".join(line.text for hunk in hunks for line in hunk.lines if line.sign != other)
            for other in "+-"
        )
        yield Use("Edit", {"file_path": path, "old_string": old, "new_string": new})
        if isinstance(section, Update) and section.move_to:
            yield Use("Write", {"file_path": _absolute(folder, section.move_to), "content": new})


def _absolute(folder: Path, name: str) -> str:
    """Links are followed, since what a hook guards is the target."""
    return os.path.realpath(folder / name.replace("\0", ""))
