"""Translates the tool and argument names that models bring from other agents."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from refold.runtime.tools.repair.values import Arguments, Unclear, conform, plain_name, put

Translation = tuple[str, Arguments]

_PATH = "path file_path absolute_path target_file file filename"
_FOLDER = "path dir_path directory dir target_directory"
_REMARK = "description explanation justification instruction"
_SHELLS = re.compile(r"(?:/(?:usr/)?bin/)?(?:ba)?sh")
_IMAGE = re.compile(r".*\.(?:png|jpe?g|gif|webp)", re.IGNORECASE)
_ROLES = {"explore": "explorer", "plan": "explorer", "general-purpose": "implementer"}
_STATUSES = {"done": "completed", "complete": "completed", "todo": "pending"}


class _Given:
    """A call's arguments. Those that nothing takes go on to validation, so none is dropped."""

    def __init__(self, arguments: Arguments) -> None:
        self.rest = dict(arguments)

    def take(self, names: str, kind: str = "") -> Any:
        """Remove and return the argument that has any of these names, or None."""
        wanted, found = set(map(plain_name, names.split())), Arguments()
        for name in [name for name in self.rest if plain_name(name) in wanted]:
            if (value := self.rest.pop(name)) is not None:
                put(found, names.split()[0], conform(value, {"type": kind}, closed=False))
        value = next(iter(found.values()), None)
        types = {"string": str, "integer": int, "boolean": bool, "number": int | float}
        if value is not None and not isinstance(value, types.get(kind, object)):
            raise Unclear(f"{names.split()[0]} must be of the type {kind}")
        return value

    def need(self, names: str, kind: str = "string") -> Any:
        if (value := self.take(names, kind)) is None:
            raise Unclear(f"{names.split()[0]} is missing")
        return value

    def rename(self, names: str) -> None:
        """Give the argument that has any of these names the first of them."""
        own = names.split()[0]
        others = set(map(plain_name, names.split()))
        if any(name != own and plain_name(name) in others for name in self.rest):
            self.set(own, self.take(names))

    def set(self, name: str, value: Any) -> None:
        if value is not None:
            put(self.rest, name, value)

    def allow(self, names: str, *values: Any) -> None:
        """Remove an argument if it asks for what refold does anyway."""
        if (value := self.take(names)) not in (None, *values):
            raise Unclear(f"{names.split()[0]} cannot be {value!r:.80} here. Leave it out")


def is_known(name: str) -> bool:
    return plain_name(name) in _TRANSLATORS


def translate(name: str, arguments: Arguments) -> Translation:
    """Return the name and arguments of refold's own tool for a call."""
    translator = _TRANSLATORS.get(plain_name(name))
    return translator(_Given(arguments)) if translator else (name, arguments)


def _command(given: _Given) -> Translation:
    given.rename("cmd command script input")
    given.rename("workdir cwd working_directory working_dir directory dir dir_path")
    given.rename("background run_in_background is_background")
    given.rename("tty pty")
    given.rename("outside_sandbox with_escalated_permissions dangerously_disable_sandbox")
    if remark := given.take(_REMARK, "string"):
        given.rest["reason"] = " ".join(filter(None, (given.take("reason", "string"), remark)))
    if (permissions := given.take("sandbox_permissions")) == "require_escalated":
        given.set("outside_sandbox", True)
    elif permissions not in (None, "use_default"):
        raise Unclear("use network or outside_sandbox in place of sandbox_permissions")
    given.allow("shell", "bash", "/bin/bash", "/usr/bin/bash")
    given.allow("login", False, True)  # Commands get the user's environment either way.
    given.set("timeout_ms", _milliseconds(given))
    if given.rest.get("timeout_ms") in (0, "0"):  # Other agents use this for "no limit".
        del given.rest["timeout_ms"]
    words = given.rest.get("cmd")
    if isinstance(words, list) and words and all(isinstance(word, str) for word in words):
        is_script = len(words) == 3 and _SHELLS.fullmatch(words[0]) and words[1] in ("-c", "-lc")
        if not is_script and " " in words[0] and len(words) > 1:
            raise Unclear("cmd must be one string. Join several commands with &&")
        given.rest["cmd"] = words[-1] if is_script or len(words) == 1 else shlex.join(words)
    return "exec_command", given.rest


def _milliseconds(given: _Given) -> float | None:
    """Return a timeout that was given under another name. Agents disagree about its unit."""
    if seconds := given.take("timeout_seconds timeout_s timeout_sec timeout_secs", "number"):
        return float(seconds) * 1000
    if not (number := given.take("timeout", "number")):
        return None
    if number < 1000:  # Nobody means a limit of under a second.
        return float(number) * 1000
    if number >= 10_000 or number % 1000 == 0:  # Nor one of hours, or of 83 minutes.
        return float(number)
    raise Unclear(f"timeout {number} could be seconds or milliseconds. Use timeout_ms")


def _job(given: _Given) -> Translation:
    given.rename("session_id job_id job id bash_id shell_id task_id")
    given.rename("chars input text stdin data")
    given.rename("terminate kill stop")
    given.rename("yield_time_ms wait_ms timeout_ms")
    given.set("yield_time_ms", _milliseconds(given))
    return "write_stdin", given.rest


def _stop_job(given: _Given) -> Translation:
    given.set("terminate", True)
    return _job(given)


def _patch(given: _Given) -> Translation:
    given.take(_REMARK)  # It asks for nothing, and stays in the log with the call as it was sent.
    given.rename("input patch patch_text diff content")
    return "apply_patch", given.rest


def _as_patch(given: _Given, *sections: str) -> Translation:
    given.take(_REMARK)
    given.set("input", "\n".join(["*** Begin Patch", *sections, "*** End Patch"]))
    return "apply_patch", given.rest


def _path(given: _Given) -> str:
    path: str = given.need(_PATH)
    if path != path.strip(" `'\"") or not path.isprintable():
        raise Unclear("the path has quotes, spaces or control characters that a patch cannot hold")
    return path


def _signed(sign: str, text: str) -> list[str]:
    return [sign + line for line in text.split("\n")]


def _new_file(verb: str, path: str, text: str) -> str:
    lines = _signed("+", text.removesuffix("\n")) if text else []
    if text and not text.endswith("\n"):
        lines.append("\\ No newline at end of file")
    return "\n".join([f"*** {verb} File: {path}", *lines])


def _write(given: _Given) -> Translation:
    path, text = _path(given), given.need("content contents file_text text")
    return _as_patch(given, _new_file("Write", path, text))


def _edit(given: _Given) -> Translation:
    path, edits = _path(given), given.take("edits", "array")
    if edits is None:
        return _as_patch(given, _replacement(path, given))
    if not (isinstance(edits, list) and all(isinstance(edit, dict) for edit in edits)):
        raise Unclear("edits must be a list of objects")
    parts = [_Given(edit) for edit in edits]
    sections = [_replacement(path, part) for part in parts]
    for part in parts:
        given.rest |= part.rest
    return _as_patch(given, *sections)


def _replacement(path: str, given: _Given) -> str:
    old = given.need("old_string old_str old_text old")
    new = given.need("new_string new_str new_text new")
    given.allow("expected_replacements", 1)
    verb = "Replace All In" if given.take("replace_all", "boolean") else "Replace In"
    if not old:  # This is how those agents create a file.
        return _new_file("Add", path, new)
    return "\n".join([f"*** {verb} File: {path}", *_signed("-", old), *_signed("+", new)])


def _editor(given: _Given) -> Translation:
    """Anthropic's text editor tool, whose `command` says what to do."""
    match given.take("command"):
        case "view":
            return _read(given)
        case "create":
            return _write(given)
        case "str_replace" | None:
            return _edit(given)
        case "insert":
            path, after = _path(given), given.need("insert_line", "integer")
            lines = _signed("+", given.need("insert_text new_str").removesuffix("\n"))
            return _as_patch(given, f"*** Update File: {path}", f"@@ -{after},0 +1 @@", *lines)
    raise Unclear("command must be view, create, str_replace or insert")


def _read(given: _Given) -> Translation:
    given.rename(_PATH)
    if _IMAGE.fullmatch(str(given.rest.get("path"))):
        return "read_image", given.rest
    given.rename("line_start start_line")
    given.rename("line_end end_line")
    if (offset := given.take("offset", "integer")) is not None:
        given.set("line_start", max(offset, 1))
    if limit := given.take("limit", "integer"):
        given.rest["line_start"] = first = given.take("line_start", "integer") or 1
        given.set("line_end", first + limit - 1)
    match given.take("view_range", "array"):
        case [first, last]:
            given.set("line_start", first)
            given.set("line_end", 10**9 if last == -1 else last)
        case other if other is not None:
            raise Unclear("view_range must be [first, last]")
    return "read_file", given.rest


def _image(given: _Given) -> Translation:
    given.rename(f"{_PATH} image_path")
    return "read_image", given.rest


def _search(given: _Given) -> Translation:
    given.rename("query pattern regex")
    given.rename(f"{_FOLDER} file_path")
    given.rename("glob include include_pattern file_pattern")
    given.rename("limit head_limit max_results")
    given.rename("ignore_case -i case_insensitive")
    given.rename("before -B")
    given.rename("after -A")
    for side in ("before", "after") if (lines := given.take("context -C", "integer")) else ():
        given.rest.setdefault(side, lines)
    given.allow("-n", True)
    if (mode := given.take("output_mode")) == "files_with_matches":
        given.set("names_only", True)
    elif mode not in (None, "content"):
        raise Unclear("output_mode must be content or files_with_matches")
    return "search_files", given.rest


def _glob(given: _Given) -> Translation:
    given.rename("pattern glob glob_pattern")
    given.rename(_FOLDER)
    return "list_files", given.rest


def _list_folder(given: _Given) -> Translation:
    given.set("cmd", shlex.join(["ls", "-Ap", "--", given.take(_FOLDER, "string") or "."]))
    return "exec_command", given.rest


def _delegate(given: _Given) -> Translation:
    given.take(_REMARK)
    kind = given.take("subagent_type", "string") or "general-purpose"
    role = _ROLES.get(kind.lower())
    given.set("tasks", [{"role": role or kind, "task": given.need("prompt task")}])
    return "delegate", given.rest


def _plan(given: _Given) -> Translation:
    given.take(_REMARK)
    given.rename("plan todos steps items")
    if isinstance(plan := conform(given.rest.get("plan"), {"type": "array"}, closed=False), list):
        given.rest["plan"] = [_plan_step(step) for step in plan]
    return "update_plan", given.rest


def _plan_step(step: Any) -> Any:
    if not isinstance(step, dict):
        return {"step": step, "status": "pending"}
    given = _Given(step)
    given.rename("step content title text description")
    for label in ("id", "active_form", "priority"):  # These only label a step.
        given.take(label)
    status = given.rest.get("status")
    return given.rest | ({"status": _STATUSES[status]} if status in [*_STATUSES] else {})


_NAMES: dict[Callable[[_Given], Translation], str] = {
    _command: "exec_command bash shell sh exec run_command run_shell_command shell_command "
    "execute_command execute_bash run_terminal_cmd local_shell container.exec terminal",
    _job: "write_stdin bash_output",
    _stop_job: "kill_shell kill_bash",
    _patch: "apply_patch patch apply_diff",
    _write: "write write_file create_file write_to_file",
    _edit: "edit edit_file multi_edit replace str_replace search_replace",
    _editor: "str_replace_editor str_replace_based_edit_tool",
    _read: "read_file read view view_file",
    _image: "read_image view_image",
    _search: "search_files grep grep_search search_file_content",
    _glob: "list_files glob find",
    _list_folder: "ls list_dir list_directory",
    _delegate: "task agent",
    _plan: "update_plan todo_write write_todos",
}
_TRANSLATORS = {plain_name(name): each for each, names in _NAMES.items() for name in names.split()}
