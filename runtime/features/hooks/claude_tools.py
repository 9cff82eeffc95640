"""Translate tool calls to the names and fields that hooks written for Claude Code expect."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from refold.events.errors import RefoldError
from refold.events.values import ToolCall
from refold.runtime.permissions.programs import printed_by
from refold.runtime.tools.tool import Tool
from refold.sandbox.shell.analysis import read_script


class Use(NamedTuple):
    name: str
    input: dict[str, Any]
    is_first: bool = True  # Whether it is the first use of its call.
    aliases: tuple[str, ...] = ()  # Other names that a hook's matcher may use.


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Return the arguments of a call that has already been validated."""
    found = {"input": call.arguments} if call.freeform else json.loads(call.arguments or "{}")
    return found if isinstance(found, dict) else {}


def uses_in(call: ToolCall, tool: Tool, workspace: Path) -> list[Use]:
    """Describe a call as Claude Code would. A patch is one use for each of its files."""
    from refold.sandbox.shell.patch_calls import patch_in

    given = arguments_of(call)
    if call.name == "apply_patch":
        uses = _uses_in_patch(given["input"], workspace)
    elif call.name == "exec_command" and (wrapped := patch_in(given["cmd"])):
        folder = workspace / (given.get("workdir") or "") / (wrapped.folder or "")
        uses = _uses_in_patch(wrapped.text, folder)
    else:
        renamed = {tool.claude_arguments.get(key, key): value for key, value in given.items()}
        if tool.claude_arguments.get("path") == "file_path":
            renamed["file_path"] = _absolute(workspace, given.get("path", ""))
        name = (tool.claude_names or (call.name,))[0]
        if call.name == "write_stdin":  # The job may be a shell.
            name = "Bash" if given.get("chars") else call.name
        uses = [Use(name, renamed)]
    names = tool.claude_names
    return [use._replace(aliases=names) if use.name in names else use for use in uses]


def reads_in(call: ToolCall, folder: Path) -> list[Use]:
    """Describe the files that a command prints as uses of `Read`.

    Claude Code's model reads with that tool and refold's with `cat`, so a hook that guards `Read`
    would otherwise never run.
    """
    if call.name != "exec_command":
        return []
    given = arguments_of(call)
    script, folder = read_script(given["cmd"]), folder / (given.get("workdir") or "")
    paths = dict.fromkeys(p for part in script.parts for p in printed_by(part, script, folder))
    return [Use("Read", {"file_path": str(path)}, is_first=False) for path in paths]


def with_input(call: ToolCall, tool: Tool, use: Use, changed: dict[str, Any]) -> ToolCall:
    """Return the call with the arguments that a hook has rewritten."""
    if use.name in ("Edit", "Write"):
        raise RefoldError("A hook rewrote this edit, which a patch cannot follow. Nothing was run.")
    ours = {theirs: key for key, theirs in tool.claude_arguments.items()}
    given = {ours.get(key, key): value for key, value in changed.items()}
    if ours:  # Keep the fields that a hook cannot know, such as `workdir`.
        given = arguments_of(call) | given
    return ToolCall(call.id, call.name, json.dumps(given))


def _uses_in_patch(patch: str, folder: Path) -> list[Use]:
    """Return a patch's uses. An invalid patch has none, and its tool will refuse it."""
    try:
        return [use._replace(is_first=n == 0) for n, use in enumerate(_edits(patch, folder))]
    except RefoldError:
        return []


def _edits(patch: str, folder: Path) -> Iterator[Use]:
    from refold.sandbox.patches.parse import parse_patch
    from refold.sandbox.patches.sections import Add, Replace, Update

    for section in parse_patch(patch):
        path = _absolute(folder, section.path)
        if isinstance(section, Add):
            yield Use("Write", {"file_path": path, "content": section.text})
            continue
        if isinstance(section, Replace):
            texts = {"old_string": section.old, "new_string": section.new}
            yield Use("Edit", {"file_path": path, **texts, "replace_all": section.everywhere})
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
    """Return the real path. Links are followed, because a hook protects the target."""
    return os.path.realpath(folder / name.replace("\0", ""))
