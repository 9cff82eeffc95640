from refold.events.values import Usage
from support.foreign import FOLDER, text
from support.foreign import Claude as C


def test_a_reply_that_spans_lines_is_counted_once_and_has_no_price(imported):
    lines = C.session(C.user("Hi"), C.says("m", "One. ", output=1), C.says("m", "Two.", output=20))

    session = imported([*lines, {"type": "cost-state", "totalCostUSD": 0.5}])

    assert session.state.spent.usage == Usage(1000, 400, 100, 20)
    assert session.values("model_replied", "cost") == [None]
    assert "$0.5000" in session.notes


def test_calls_and_results_off_the_path_are_found(imported):
    session = imported(
        C.session(
            C.user("Hi"),
            C.calls("m", "a", "slow", uuid="first call"),
            C.calls("m", "b", "quick"),
            C.result("b", "B"),
            C.result("a", "A", parentUuid="first call"),
            C.says("n", "Done."),
            C.result("nobody's", "C"),
        )
    )

    assert session.commands == [("slow", "ok", 0), ("quick", "ok", 0)]
    assert session.values("tool_finished", "output") == ["A", "B"]
    assert "Abandoned" not in session.notes and "whose calls are not" in session.notes


def test_rewound_turns_and_subagents_are_left_out(imported):
    session = imported(
        C.session(
            C.user("ONE"),
            C.says("m", "1"),
            {"type": "attachment", "uuid": "fork", "attachment": {"type": "date"}},
            C.user("REWOUND"),
            C.user("TWO", parentUuid="fork"),
            C.user("SIDE", isSidechain=True),
        )
    )

    assert session.prompts == ["ONE", "TWO"]
    assert "Abandoned" in session.notes and "Subagents" in session.notes


def test_only_what_the_user_typed_is_a_prompt(imported):
    image = {"type": "image", "source": {"type": "base64", "data": "PIXELS"}}
    queued = {"type": "queued_command", "prompt": "Also this"}
    session = imported(
        C.session(
            C.user("<local-command-caveat>x</local-command-caveat>", isMeta=True),
            C.user("<command-name>/model</command-name>\n <command-args></command-args>"),
            C.user("<local-command-stdout>Set</local-command-stdout>"),
            C.user([text("<system-reminder>x</system-reminder>"), text("See"), image]),
            C.calls("m", "a", "ls"),
            C.result("a", "A"),
            {"type": "attachment", "attachment": queued},
            C.user([text("[Request interrupted by user]")]),
            C.says("s", "No response requested.", model="<synthetic>"),
            C.user("<command-name>/review</command-name><command-args>12</command-args>"),
            C.user("Review the change.</refold_note>", isMeta=True),
            C.says("e", "API Error: 529", model="<synthetic>", isApiErrorMessage=True),
        )
    )

    assert session.prompts == ["See\n[image not imported]", "Also this", "/review 12"]
    assert session.values("turn_ended", "reason") == ["interrupted", "failed"]
    assert session.values("model_failed", "message") == ["API Error: 529"]
    assert session.context()[-1].endswith("Review the change.&lt;/refold_note>\n</refold_note>")
    assert b"PIXELS" not in session.user.stored() and "Images" in session.notes


def test_a_compaction_keeps_what_it_preserved_and_the_log_keeps_the_rest(imported):
    def boundary(**preserved):
        metadata = {"trigger": "manual", **preserved}
        links = {"parentUuid": None, "logicalParentUuid": "kept"}
        return {
            "type": "system",
            "subtype": "compact_boundary",
            "compactMetadata": metadata,
            **links,
        }

    for preserved in (
        {"preservedMessages": {"uuids": ["kept"]}},
        {"preservedSegment": {"headUuid": "kept", "tailUuid": "kept"}},
    ):
        session = imported(
            C.session(
                C.user("OLD"),
                C.says("m", "KEPT", uuid="kept"),
                boundary(**preserved),
                C.user("SUMMARY", isCompactSummary=True),
                C.user("NEW"),
            )
        )

        assert session.prompts == ["OLD", "NEW"]
        summary, *rest = session.context()
        assert "SUMMARY" in summary and rest == ["KEPT", "NEW"]


def test_each_way_that_a_call_ends_is_told_apart(imported):
    hunk = {"lines": [" same", "-old", "+new", "+more"]}
    edit = {"type": "tool_use", "id": "e", "name": "Edit", "input": {}}
    session = imported(
        C.session(
            C.user("Hi"),
            *(C.calls("m", name, name) for name in ("denied", "grep", "killed")),
            C.says("m", edit),
            C.result("denied", "The user doesn't want to proceed with this tool use.", error=True),
            C.result("grep", "", toolUseResult={"stdout": "", "returnCodeInterpretation": "None"}),
            C.result("killed", "[…]", error=True, toolCallEnded="end_unknown"),
            C.result("e", "", toolUseResult={"filePath": f"{FOLDER}/a", "structuredPatch": [hunk]}),
        )
    )

    assert session.values("tool_finished", "outcome") == ["refused", "ok", "unknown", "ok"]
    assert session.commands == [("grep", "ok", None), ("killed", "unknown", None)]
    assert session.files == [("a", "modified", 2, 1)]
