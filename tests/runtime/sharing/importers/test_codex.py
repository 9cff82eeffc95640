import json

import pytest

from refold.events.errors import RefoldError
from refold.events.store.home import Home
from refold.runtime.importers import convert
from support.foreign import FOLDER, TIME, TIME_MS, text
from support.foreign import Codex as C

PATCH = (
    "*** Begin Patch\n*** Update File: a\n*** Move to: b\n@@\n-x\n+y\n*** Add File: c\n+z\n"
    "*** End Patch"
)


def inputs(session):
    return [usage["input"] for usage in session.values("model_replied", "usage")]


def test_injected_context_and_display_events_are_left_out(imported):
    session = imported(
        C.session(
            C.item("message", role="developer", content=[text("RULES", "input_text")]),
            C.user("# AGENTS.md instructions for /x", "<environment_context>…"),
            C.user("Hi"),
            C.event("user_message", message="Hi"),
            C.event("agent_message", message="Hello"),
            C.says("Hello"),
            C.line("a_later_invention", text="?"),
        )
    )

    assert session.context() == ["Hi", "Hello"]
    model = session.events()[0]["model"]
    assert (model["provider"], model["id"], model["effort"]) == ("openai", "gpt-x", "max")


@pytest.mark.parametrize("usage_first", [False, True])
def test_repeated_usage_is_counted_once_for_its_own_reply(usage_first, imported):
    steps = [
        ([C.calls("a", cmd="ls"), C.exited("a", 0, "")], [C.tokens(100, 100)] * 2),
        ([C.says("Done")], [C.event("token_count", info=None), C.tokens(300, 200)]),
    ]
    lines = [
        line for items, usage in steps for line in (usage + items if usage_first else items + usage)
    ]

    assert inputs(imported(C.session(C.user("Hi"), *lines))) == [100, 200]


def test_usage_records_are_not_added_to_the_snapshots_that_repeat_them(imported):
    record = C.line("token_usage_record", usage={"input_tokens": 100})
    turn = [C.user("Hi"), C.says("Hello"), record]

    session = imported(C.session(*turn, C.tokens(100, 100), *turn, C.tokens(200, 100)))

    assert inputs(session) == [100, 100]


def test_the_oldest_files_and_their_shell_calls_are_read(imported):
    output = json.dumps({"output": "no", "metadata": {"exit_code": 2}})
    items = [
        C.user("Hi"),
        C.calls("a", "shell", command=["bash", "-lc", "make"]),
        C.result("a", output),
        C.item("local_shell_call", call_id="b", action={"command": ["cat", "a b"]}),
        C.result("b", "Exit code: 0\nWall time: 0 seconds\nOutput:\nyes"),
        C.item("web_search_call", action={"query": "one"}),
        C.item("custom_tool_call", call_id="c", name="apply_patch", input=PATCH),
        C.result("c", "Success."),
    ]
    header = {"id": "theirs", "timestamp": TIME, "instructions": None}

    session = imported([header, {"record_type": "state"}, *(item["payload"] for item in items)])

    assert session.commands == [("make", "failed", 2), ("cat 'a b'", "ok", 0)]
    assert session.files == [("b", "moved", 1, 1, "a"), ("c", "added", 1, 0)]
    assert all("web_search" in body for body in session.on_every_wire())


def test_what_a_script_ran_is_taken_from_the_events(imported):
    def completed(at, **item):
        return C.event("item_completed", item={"id": "exec-1", **item}, started_at_ms=TIME_MS + at)

    def ran(at, command, code):
        return completed(at, type="CommandExecution", command=["sh", "-c", command], exit_code=code)

    change = {f"{FOLDER}/new": {"type": "add", "content": "a\nb\n"}}
    session = imported(
        C.session(
            C.user("Hi"),
            *(C.item("custom_tool_call", call_id=n, name="exec", input="…") for n in "ab"),
            ran(-9, "first", 0),
            C.result("a", [text("Script completed", "input_text")]),
            ran(5, "second", 0),
            ran(-8, "left running by the first", 4),
            completed(6, type="FileChange", changes=change, status="completed"),
            C.result("b", "Script completed"),
        )
    )

    assert session.commands == [
        ("first\nleft running by the first", "failed", 4),
        ("second", "ok", 0),
    ]
    assert session.values("tool_finished", "note")[0] == "Its commands' exit codes: 0, 4."
    assert session.files == [("new", "added", 2, 0)]


def test_a_command_that_ended_before_a_kill_keeps_its_result(imported):
    ended = C.event("exec_command_end", call_id="a", exit_code=1, aggregated_output="no")

    session = imported(C.session(C.user("Hi"), C.calls("a", cmd="make"), ended))

    assert session.commands == [("make", "failed", 1)]
    assert session.values("tool_finished", "output") == ["no"]


def test_rolled_back_turns_are_gone_and_an_aborted_one_is_interrupted(imported):
    turns = [line for name in "ABC" for line in (C.user(name), C.says(name.lower()))]
    undo = C.event("thread_rolled_back", num_turns=2)

    session = imported(C.session(*turns, undo, C.user("D"), C.event("turn_aborted")))

    assert session.values("turn_ended", "reason") == ["done", "interrupted"]
    assert session.context() == ["A", "a", "D"]


@pytest.mark.parametrize(
    ("message", "history", "summary", "kept"),
    [
        ("Then: SUMMARY", None, "Then: SUMMARY", []),
        ("Then: SUMMARY", [C.user("A"), C.user("Then: SUMMARY")], "Then: SUMMARY", ["A"]),
        ("", [C.user("A"), C.item("compaction", encrypted_content="?")], "is encrypted", ["A"]),
    ],
)
def test_a_compaction_leaves_the_context_that_codex_had(message, history, summary, kept, imported):
    asked = [C.says("SUMMARY"), C.tokens(30, 20)] if message else []
    items = history and [line["payload"] for line in history]
    compacted = C.line("compacted", message=message, replacement_history=items)

    session = imported(C.session(C.user("A"), C.says("a"), C.tokens(10, 10), *asked, compacted))

    first, *rest = session.context()
    assert first.count(summary) == 1 and rest == kept
    assert inputs(session) == ([10, 20] if message else [10])


def rollout(folder, name, prompts, parent=None):
    """Each fork leaves its parent after one prompt."""
    base = parent and {"thread_id": parent, "end_ordinal_exclusive": 2}
    lines = [C.line("session_meta", id=name, history_base=base), *map(C.user, prompts)]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rollout-2026-03-01T10-00-00-{name}.jsonl"
    path.write_text("".join(json.dumps({**x, "ordinal": n}) + "\n" for n, x in enumerate(lines)))
    return path


def test_a_fork_gets_its_earlier_history_from_its_ancestors(user):
    codex = user.root / ".codex"
    rollout(codex / "archived_sessions", "a", ["A", "AFTER THE FORK"])
    rollout(codex / "sessions/2026/02/28", "b", ["B"], parent="a")
    fork = rollout(codex / "sessions/2026/03/01", "c", ["C"], parent="b")

    convert(fork, Home(user.home), user.project)

    assert [event["text"] for event in user.events("user_message")] == ["A", "B", "C"]
    assert user.events("imported")[0]["source_session"] == "c"


@pytest.mark.parametrize("parent", ["gone", "*", "../a"])
def test_a_fork_without_its_parent_says_so(parent, user):
    rollout(user.root, "a", ["A"])

    converted = convert(rollout(user.root, "b", ["B"], parent), Home(user.home), user.project)

    assert "earlier history was not found" in converted.notes[0]
    assert [event["text"] for event in user.events("user_message")] == ["B"]


def test_a_fork_of_itself_is_refused(user):
    with pytest.raises(RefoldError, match="cycle"):
        convert(rollout(user.root, "a", ["A"], parent="a"), Home(user.home), user.project)
