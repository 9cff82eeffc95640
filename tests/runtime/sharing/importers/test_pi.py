from refold.events.values import Usage
from support.foreign import Pi


def test_models_usage_and_prices_are_those_of_each_reply(imported):
    free = Pi.says("b", provider="local", model="m2", cost=0)

    session = imported(Pi.session(Pi.user("A"), Pi.says("a"), Pi.user("B"), free))

    models = [event["model"]["id"] for event in session.events() if "model" in event]
    assert models == ["m1", "m2", "deepseek-flash"]
    assert session.values("model_replied", "cost") == [0.25, None]
    assert session.state.spent.usage == Usage(2000, 800, 200, 40)


def test_the_branch_of_the_last_entry_is_imported_with_its_compaction(imported):
    session = imported(
        Pi.session(
            Pi.user("OLD"),
            {**Pi.says("KEPT"), "id": "kept"},
            Pi.user("LEFT"),
            {"type": "branch_summary", "parentId": "kept", "summary": "TRIED"},
            {"type": "compaction", "summary": "SUMMARY", "firstKeptEntryId": "kept"},
            {"type": "custom", "customType": "state", "data": "PRIVATE"},
            {"type": "custom_message", "content": "EXTENSION"},
            {"type": "label", "label": "here"},
        )
    )

    assert session.prompts == ["OLD"]
    expected = ("SUMMARY", "KEPT", "TRIED", "EXTENSION")
    assert all(word in text for word, text in zip(expected, session.context(), strict=True))


def test_version_1_is_linear(imported):
    header = {"type": "session", "id": "theirs", "cwd": "/"}
    compaction = {"type": "compaction", "summary": "S", "firstKeptEntryIndex": 2}
    hook = Pi.message("hookMessage", content="HOOK")

    _, kept, told = imported([header, Pi.user("A"), Pi.says("a"), compaction, hook]).context()

    assert kept == "a" and "HOOK" in told


def test_what_pi_kept_from_the_model_is_logged_and_not_sent(imported):
    session = imported(
        Pi.session(
            Pi.message("bashExecution", command="ls", output="SHOWN", exitCode=0),
            Pi.message("bashExecution", command="env", output="HIDDEN-1", excludeFromContext=True),
            Pi.user("Hi"),
            Pi.says("HIDDEN-2", Pi.call("x", command="never"), stopReason="error"),
            Pi.says(Pi.call("a", command="cat")),
            {**Pi.result("a", "HIDDEN-3"), "id": "long"},
            {"type": "context_edit", "targetId": "long", "replacement": {"content": "SHORT"}},
            Pi.says("HIDDEN-4", stopReason="aborted"),
        )
    )

    assert session.commands == [("cat", "ok", 0)]
    assert session.user.stored().count(b"HIDDEN") == 4
    for body in session.on_every_wire():
        assert "SHOWN" in body and "SHORT" in body and "HIDDEN" not in body


def test_long_output_is_whole_in_the_log_and_cut_in_the_request(imported):
    output = "a" * 50_000 + "MIDDLE" + "z" * 50_000

    session = imported(Pi.session(Pi.user("Hi"), Pi.says(Pi.call("a")), Pi.result("a", output)))

    assert session.values("tool_finished", "output") == [output]
    assert "MIDDLE" not in session.continued()


def test_dscode_commands_and_patches_are_read(imported):
    patch = "*** Begin Patch\n*** Delete File: a\n*** End Patch"
    session = imported(
        Pi.session(
            Pi.user("Hi"),
            Pi.says(
                Pi.call("a", "exec_command", cmd="make"), Pi.call("b", "apply_patch", input=patch)
            ),
            Pi.result("a", "exit_code: 9\nstatus: completed\nexit_code: 2", "exec_command"),
            Pi.result("b", "Applied", "apply_patch"),
            {"type": "custom", "customType": "dscode-checkpoint", "data": {}},
        )
    )

    assert session.commands == [("make", "failed", 2)]
    assert session.files == [("a", "deleted", 0, 0)]
    assert session.values("imported", "origin") == ["dscode"]
    assert "1 path changed" in session.user.run("audit").expect().out
    assert "deleted" in session.user.run("view", "-o", "-").expect().out
