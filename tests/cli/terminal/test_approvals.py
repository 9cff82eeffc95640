"""Questions, modes, budgets and jobs."""

import time

from support.scripted_provider import Patch, Reply, ToolCall
from support.terminal import ENTER, ESC, SHIFT_TAB, TAB, ctrl, terminal
from support.user import DONE, shell, wait_until

ASK = ("--permission", "ask")


def test_a_question_that_appears_while_the_user_types_does_not_take_their_keys(user):
    def script(request):
        wait_until((user.project / "go").exists)
        return DONE if b"touch made" in request.body else shell("touch made")

    with terminal(user, script, *ASK) as t:
        t.send("Go.")
        t.type("I was saying ")
        user.write("go", "")
        t.see("Run this command?")
        time.sleep(1)  # A pause for thought is no consent either.
        t.send("yes 1")
        t.see("Enter to confirm")
        t.type("1. and more")  # Even once it listens, a sentence goes to the draft.
        assert not user.events("approval_decided") and b"\x07" in t.raw
        t.press(TAB)
        t.choose("Yes")
        t.see("Done.")
        assert t.caret_line == "› 1. and more"

    assert (user.project / "made").exists()
    assert user.events("user_message")[1]["text"] == "I was saying yes 1"


def test_all_of_a_long_command_or_diff_is_shown_and_a_refusal_can_carry_a_reason(user):
    command = "\n".join(f"touch file{number:03}" for number in range(60))
    lines = "".join(f"+line{number:03}\n" for number in range(60))
    patch = Patch(f"*** Begin Patch\n*** Add File: new.txt\n{lines}*** End Patch")
    with terminal(user, [shell(command), Reply(calls=[patch]), DONE], *ASK) as t:
        t.send("Go.")
        t.see("Run this command?")
        t.see(command)
        t.choose("No, and say why")
        t.see("What should it do instead?")
        t.send("Too many files")
        t.see("Apply this patch?")
        assert all(f"+ line{number:03}" in t.text for number in range(60))
        t.press(ESC)
        t.see("Stopped.")

    assert b"Too many files" in t.requests[1].body and not user.files()


def test_a_patch_is_shown_once_under_the_names_of_its_files(user):
    user.write("old one", "gone\n")
    user.write("blob", "\0")
    files = "*** Add File: 新 文件.txt\n+你好\n*** Delete File: old one\n*** Delete File: blob\n"
    patch = Patch(f"*** Begin Patch\n{files}*** End Patch")
    with terminal(user, [Reply(calls=[patch]), DONE], *ASK) as t:
        t.send("Go.")
        t.see("Delete blob Binary file Delete old one -1 1 - gone Add 新 文件.txt +1 1 + 你好")
        t.choose("Yes")
        t.see("Added 新 文件.txt +1 Done.")

    assert t.text.count("你好") == 1 and "diff --git" not in t.text


def test_a_command_can_be_edited_and_a_grant_can_be_made_and_revoked(user):
    script = [shell("touch wrong"), shell("touch a"), shell("touch a"), DONE]
    with terminal(user, script, *ASK) as t:
        t.send("Go.")
        t.choose("Edit it first")
        t.until(lambda: t.caret_line == "› touch wrong")
        t.press(ctrl("w"))
        t.send("right")
        t.see("$ touch a")
        t.choose("for this session")
        t.see("Done.")
        t.idle()
        t.send("/permissions")
        t.choose("revoke")
        t.see("Revoked")

    assert set(user.files()) == {"right", "a"} and user.events("grant_revoked")


def test_an_accepted_plan_is_carried_out_in_the_mode_from_before(user):
    with terminal(user, [Reply("1. Make a file."), shell("touch made"), DONE]) as t:
        t.press(SHIFT_TAB)
        t.see("· permissions plan ·")
        t.send("Go.")
        t.see("Carry out this plan?")
        t.choose("Yes")
        t.see("Done.")
        t.see("· permissions auto ·")

    assert set(user.files()) == {"made"}


def test_a_budget_stops_the_turn_survives_a_resume_and_can_be_raised(user):
    with terminal(user, [shell("true")], "--max-steps", "1") as t:
        t.ask("Go.")
        t.see("the step limit is reached. Continue with a new `/budget 50`")
        t.leave()
    with terminal(user, [DONE], "--continue") as t:
        t.send("Go on.")
        t.see("the step limit is reached")
        assert not t.requests
        t.send("/budget 5")
        t.see("Left to spend: 5 steps")
        t.ask("Now go on.")


def test_a_background_job_is_counted_listed_and_stopped(user):
    call = ToolCall("exec_command", {"cmd": "sleep 300", "yield_time_ms": 10})
    with terminal(user, [Reply(calls=[call]), DONE]) as t:
        t.ask("Go.")
        t.see("· 1 job ·")
        t.send("/new")
        t.see("That stops 1 background job")
        t.choose("Stay")
        t.idle()
        t.type("/jobs")
        t.press(ENTER)
        t.choose("Stop sleep 300")
        t.lose_sight_of("· 1 job ·")


def test_a_projects_settings_are_shown_and_enter_alone_does_not_trust_them(user):
    user.write(".refold/config.toml", 'permission = "full"\n')
    with terminal(user, [DONE]) as t:
        t.send("Go.")
        t.see("Trust this project's settings?")
        t.see("Enter to confirm")
        t.press(ENTER)
        t.see("Done.")

    assert "full" in t.text and "· permissions auto ·" in t.text
