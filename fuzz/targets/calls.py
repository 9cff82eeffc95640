"""Tool calls as models get them wrong: with other names and types, or written as text."""

from contextlib import suppress

from refold.events.values import ToolCall
from refold.runtime.providers.markup import has_leaked_call, without_code
from refold.runtime.tools import repair_targets
from refold.runtime.tools.repair.calls import UnknownTool, understand
from refold.runtime.tools.repair.values import Unclear
from refold.sandbox.patches import PatchError
from refold.sandbox.patches.parse import parse_patch
from targets import as_text, json_lines

_TOOLS = repair_targets()
_CALLS = {
    "Bash": {"command": ["bash", "-lc", "ls"], "timeout": "5", "description": "x", "cwd": "d"},
    "exec_command": {"arguments": '{"cmd": "grep a\\|b", "tty": "true", "timeoutMs": 5.0}'},
    "Write": {"file_path": "a", "content": "one\n*** End Patch\ntwo"},
    "multi_edit": {"path": "a", "edits": [{"old": "a", "new": "b", "replace_all": 1}]},
    "str_replace_editor": {"command": "insert", "path": "a", "insert_line": 1, "new_str": "b"},
    "view": {"path": "a", "view_range": [1, -1], "offset": 1, "limit": None},
    "grep": {"pattern": "a", "-C": 2, "-n": True, "output_mode": "content"},
    "todo_write": {"todos": [{"content": "a", "status": "done", "id": 1}, "b"]},
    "kill_shell": {"shell_id": "3", "timeout_s": 1},
    "functions.apply_patch": {"patch": "*** Begin Patch\n*** Delete File: a\n*** End Patch"},
    "ls": {"path": "-a b"},
}


def call_repair(data):
    """A tool's name, then its arguments. Repairing the repaired call changes nothing."""
    name, _, arguments = as_text(data).partition("\n")
    for freeform in (False, True):
        try:
            meant = understand(ToolCall("1", name, arguments, freeform=freeform), _TOOLS)
        except (Unclear, UnknownTool):
            continue
        try:
            parsed = _TOOLS[meant.name].parse(meant)
        except (ValueError, RecursionError):
            continue
        assert understand(meant, _TOOLS) == meant
        if name == "Write":  # Whatever the content says, only this file is written.
            with suppress(PatchError):
                assert len(parse_patch(parsed.input)) == 1


def call_repair_seeds():
    return [f"{name}\n".encode() + json_lines(arguments) for name, arguments in _CALLS.items()]


def leaked_call(data):
    """Any answer is judged quickly, and no markup counts inside a block of code."""
    text = as_text(data)
    has_leaked_call(text, _TOOLS)
    assert len(without_code(text)) == len(text)
    assert not has_leaked_call(f"For example:\n```\n{text.replace('`', '')}\n```", _TOOLS)


def leaked_call_seeds():
    texts = [
        '<｜DSML｜ calls>\n<｜DSML｜ invoke name="exec_command">\n</｜DSML｜ calls>',
        'Look.\n<tool_call>\n{"name": "exec_command", "arguments": {}}\n</tool_call> Then `<a>`.',
        '```json\n[{"name": "exec_command", "parameters": {}}]\n```',
        "> <function=a>\n\n    [TOOL_CALLS]a{}\n~~~\n<|channel|>commentary to=functions.recall",
    ]
    return map(str.encode, texts)
