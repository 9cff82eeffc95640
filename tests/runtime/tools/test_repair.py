"""Calls that do not quite fit a tool: run if they have one meaning, and refused if not."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.events.values import ToolCall as Call
from refold.runtime.tools import repair_targets
from refold.runtime.tools.functions import function_tool
from refold.runtime.tools.repair.calls import UnknownTool, understand
from refold.runtime.tools.repair.values import Unclear
from support.approvals import NO, call, turn
from support.scripted_provider import Patch, Reply, ToolCall

TOOLS = repair_targets()
PATCH = "*** Begin Patch\n*** Add File: a\n+x\n*** End Patch"


def meaning(name, arguments, tools=TOOLS):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    meant = understand(Call("1", name, text), tools)
    tools[meant.name].parse(meant)
    assert understand(meant, tools) is meant
    return meant.name, meant.given


@pytest.mark.parametrize(
    ("name", "sent", "meant"),
    [
        ("exec_command", {"command": "ls"}, {}),
        ("exec_command", {"cmd": "ls", "command": "ls"}, {}),
        ("exec_command", {"cmd": "ls", "cwd": "sub"}, {"workdir": "sub"}),
        ("exec_command", {"cmd": "ls", "timeout": 1}, {"timeout_ms": 1000}),
        ("exec_command", {"cmd": "ls", "timeout_ms": "30000"}, {"timeout_ms": 30000}),
        ("exec_command", {"cmd": "ls", "tty": None, "timeout_ms": 0, "other": None}, {}),
        ("exec_command", {"cmd": "ls", "tty": "True", "stdin": 0}, {"tty": True, "stdin": False}),
        ("exec_command", {"cmd": "ls", "timeoutMs": 5.0}, {"timeout_ms": 5}),
        ("exec_command", {"arguments": {"cmd": "ls"}}, {}),
        ("exec_command", json.dumps('{"cmd": "ls"}'), {}),
        ("exec_command", '{"cmd": "a\nb"}', {"cmd": "a\nb"}),
        ("exec_command", r'{"cmd": "grep \"a\|c\""}', {"cmd": r'grep "a\|c"'}),
        ("functions.exec_command", {"cmd": "ls", "shell": "bash"}, {}),
        ("bash", {"command": "ls"}, {}),
        ("Bash", {"command": "ls", "timeout": 120000}, {"timeout_ms": 120000}),
        ("Bash", {"command": "ls", "description": "List"}, {"reason": "List"}),
        ("Bash", {"command": "ls", "run_in_background": True}, {"background": True}),
        ("shell", {"command": ["bash", "-lc", "ls"]}, {}),
        ("shell", {"command": ["echo", "a b"]}, {"cmd": "echo 'a b'"}),
        (
            "shell",
            {"cmd": "ls", "sandbox_permissions": "require_escalated"},
            {"outside_sandbox": 1},
        ),
        ("LS", {"path": "-a b"}, {"cmd": "ls -Ap -- '-a b'"}),
    ],
)
def test_a_command_is_understood(name, sent, meant):
    assert meaning(name, sent) == ("exec_command", {"cmd": "ls", **meant})


@pytest.mark.parametrize(
    ("name", "sent", "tool", "meant"),
    [
        ("apply_patch", {"patch": PATCH}, "apply_patch", {"input": PATCH}),
        ("apply_patch", PATCH, "apply_patch", {"input": PATCH}),
        ("apply_patch", {"input": json.dumps({"patch": PATCH})}, "apply_patch", {"input": PATCH}),
        ("write_stdin", {"session_id": "1", "chars": 2}, None, {"session_id": 1, "chars": "2"}),
        ("KillShell", {"shell_id": "3"}, "write_stdin", {"session_id": 3, "terminate": True}),
        ("view_image", {"path": "a.png"}, "read_image", {"path": "a.png"}),
        ("Read", {"file_path": "a.PNG"}, "read_image", {"path": "a.PNG"}),
        (
            "Read",
            {"file_path": "a", "offset": 10, "limit": "5"},
            "read_file",
            {"path": "a", "line_start": 10, "line_end": 14},
        ),
        ("Glob", {"pattern": "*.py"}, "list_files", {"pattern": "*.py"}),
        (
            "TodoWrite",
            {"todos": '[{"content": "A", "status": "in-progress", "activeForm": "Doing A"}]'},
            "update_plan",
            {"plan": [{"step": "A", "status": "in_progress"}]},
        ),
    ],
)
def test_another_tool_is_understood(name, sent, tool, meant):
    assert meaning(name, sent) == (tool or name, meant)


@pytest.mark.parametrize(
    ("name", "sent", "said"),
    [
        ("exec_command", {"cmd": "ls", "command": "rm a"}, "given twice"),
        ("exec_command", '{"cmd": "ls", "cmd": "rm a"}', "given twice"),
        ("exec_command", {"cmd": "ls", "timeout": 1800}, "seconds or milliseconds"),
        ("exec_command", {"cmd": "ls", "timeout": 5, "timeout_ms": 5}, "given twice"),
        ("exec_command", {"cmd": "ls", "env": {"A": "1"}}, "no argument 'env'. Use only: cmd,"),
        ("exec_command", {"cmd": "ls", "shell": "fish"}, "shell cannot be 'fish'"),
        ("exec_command", {"cmd": ["cd a", "ls"]}, "one string"),
        ("exec_command", '{"cmd": "rm -rf bui', "cut off"),
        ("exec_command", r'{"cmd": "grep \ba\|c"}', "not valid JSON"),
        ("exec_command", "[]", "JSON object"),
        ("Write", {"file_path": "a", "content": "x", "append": True}, "no argument 'append'"),
        ("Write", {"file_path": "a\n*** Delete File: b", "content": ""}, "control characters"),
        ("Edit", {"file_path": "a", "old_string": "x"}, "new_string is missing"),
        ("Edit", {"path": "a", "edits": [{"old": "x", "new": "y", "line": 1}]}, "'line'"),
    ],
)
def test_a_call_with_no_single_meaning_is_refused(name, sent, said):
    with pytest.raises(Unclear, match=said):
        meaning(name, sent)


def test_an_external_tool_keeps_its_name_and_only_has_types_converted():
    def shell(command: str, count: int, note: str | None = "usual"):
        pass

    tools = TOOLS | {"shell": function_tool(shell, name=None, ask=False, read_only=False)}
    sent = {"command": "x", "count": "2", "note": None}
    assert meaning("shell", sent, tools) == ("shell", sent | {"count": 2})


NAMES = [
    "cmd",
    "command",
    "path",
    "timeout",
    "edits",
    "todos",
    "view_range",
    "limit",
    "input",
    "content",
    "status",
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "1", "view", "{"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=6,
)


@given(
    st.sampled_from([*TOOLS, "edit", "write", "str_replace_editor", "ls", "other"]),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3),
)
def test_any_arguments_give_a_call_or_a_refusal(name, arguments):
    with suppress(Unclear, UnknownTool):
        assert understand(Call("1", name, json.dumps(arguments)), TOOLS).name in TOOLS


def test_both_forms_are_logged_and_the_model_gets_back_what_it_sent(user):
    user.write("sub/a", "")
    done = turn(user, call("Bash", command="ls", cwd="sub"))

    [event] = user.events("call_understood")
    assert done.results == ["Exit code: 0\na\n"]
    assert (event["tool"], json.loads(event["arguments"])["workdir"]) == ("exec_command", "sub")
    assert b'"name":"Bash"' in done.requests[-1].body and b"cwd" in done.requests[-1].body
    assert user.run("replay", "last", "--exec").code == 0


def test_other_agents_file_tools_work_and_are_undone(user):
    text = "*** End Patch\r\n\\ No newline at end of file\n\n  last"
    user.write("a.py", "one = 1\ntwo = one\n")
    calls = [
        ToolCall("Write", {"file_path": f"{user.project}/new/b", "content": text}),
        ToolCall("Edit", {"file_path": "a.py", "old_string": "one", "new_string": "x"}),
        ToolCall("edit", {"path": "a.py", "oldText": "one", "newText": "x", "replaceAll": True}),
        ToolCall(
            "str_replace_editor",
            {"command": "insert", "path": "a.py", "insert_line": 1, "new_str": "# here"},
        ),
        ToolCall("Read", {"file_path": "a.py", "offset": 3}),
        ToolCall("Grep", {"pattern": "HERE", "-i": True, "-C": 1, "output_mode": "content"}),
        ToolCall("Grep", {"pattern": "x", "output_mode": "files_with_matches"}),
        Patch(json.dumps({"patch": "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-x = 1\n+x = 2\n"})),
    ]
    results = turn(user, Reply(calls=calls)).results

    assert "more than one place" in results[1] and results[4] == "3\ttwo = x\n"
    assert results[5:7] == ["a.py-1-x = 1\na.py:2:# here\na.py-3-two = x\n", "a.py\n"]
    assert (user.read("new/b"), user.read("a.py")) == (text, "x = 2\n# here\ntwo = x\n")
    user.run("undo").expect()
    assert list(user.files()) == ["a.py"] and user.read("a.py") == "one = 1\ntwo = one\n"


def test_rules_hooks_and_approvals_judge_what_was_understood(user):
    user.configure('[rules]\ndeny = ["run(touch *)", "edit(locked)"]\nask = ["run(mkdir *)"]\n')
    hook = {"type": "command", "command": "grep -q guarded && { echo No. >&2; exit 2; }; true"}
    hooks = {"PreToolUse": [{"matcher": "Bash|Write", "hooks": [hook]}]}
    user.keep(".claude/settings.json", {"hooks": hooks})
    calls = [
        ToolCall("shell", {"command": ["touch", "a"]}),
        ToolCall("write_file", {"path": "locked", "content": "x"}),
        ToolCall("run_shell_command", {"command": "echo > guarded"}),
        ToolCall("create_file", {"path": "guarded", "content": "x"}),
        ToolCall("shell", {"command": ["bash", "-lc", "mkdir b"]}),
    ]
    done = turn(user, Reply(calls=calls), answers=[NO])

    assert "run(touch *)" in done.results[0] and "edit(locked)" in done.results[1]
    assert all("a hook says: No." in result for result in done.results[2:4])
    assert [question.subject for question in done.questions] == ["mkdir b"] and not user.files()
