"""Questions, modes, budgets and jobs."""

import time
from typing import get_args

from refold.cli.terminal.approvals import answers_to
from refold.runtime.permissions.questions import Kind, Question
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
        t.type("yet more")  # Even once it listens, a sentence goes to the draft.
        assert not user.events("approval_decided") and b"\x07" in t.raw
        t.press(TAB)
        t.choose("Yes")
        t.see("Done.")
        assert t.caret_line == "› yet more"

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
        t.choose("No, and tell it")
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
        t.see("Added 新 文件.txt +1 1 + 你好 Done.")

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
        t.see("· permissions plan")
        t.send("Go.")
        t.see("Carry out this plan?")
        t.choose("Yes")
        t.see("Done.")
        t.see("· permissions auto")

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
        t.send("/budget off")
        t.see("There is no limit")


def test_a_background_job_is_counted_listed_and_stopped(user):
    call = ToolCall("exec_command", {"cmd": "sleep 300", "yield_time_ms": 10})
    with terminal(user, [Reply(calls=[call]), DONE]) as t:
        t.ask("Go.")
        t.see("· 1 job")
        t.send("/new")
        t.see("That stops 1 background job")
        t.choose("Stay")
        t.idle()
        t.type("/jobs")
        t.press(ENTER)
        t.choose("sleep 300")
        t.choose("Stop it")
        t.see("Stopped job 1.")
        t.lose_sight_of("· 1 job")


def test_a_projects_settings_are_shown_and_enter_alone_does_not_trust_them(user):
    user.write(".refold/config.toml", 'permission = "full"\n')
    with terminal(user, [DONE]) as t:
        t.send("Go.")
        t.see("Trust this project's settings?")
        t.see('permission = "full"')
        t.see("Enter to confirm")
        t.press(ENTER)
        t.see("Done.")

    assert "· permissions auto" in t.text


def test_an_answer_has_the_same_key_in_every_question_and_a_key_has_one_meaning():
    questions = [
        Question(call_id=call, kind=kind, subject="", why="", rules=rules)
        for kind in get_args(Kind)
        for rules in ((), ("run(make *)",))
        for call in ("", "1")
    ]
    pairs = {(option.key, answer) for each in questions for option, answer in answers_to(each)}

    assert len(pairs) == len(dict(pairs)) == len({answer for _, answer in pairs}) == 7
    assert all(key.isalpha() for key, _ in pairs)


def answer(t, key):
    t.see("or a letter to choose")
    t.press(key)
    t.see(f"› {key}. ")
    t.press(ENTER)
    t.lose_sight_of(f"› {key}. ")


def test_one_answer_allows_reading_and_a_command_is_printed_once(user):
    user.write("a", "text\n")
    script = [shell("cat a"), shell("ls"), shell("grep -c text a"), shell("touch made"), DONE]
    with terminal(user, script, *ASK) as t:
        t.send("Go.")
        t.see("also allow: commands that only read")
        answer(t, "s")
        t.see("$ touch made")
        answer(t, "y")
        t.see("Done.")

    assert "Explored · 3 calls" in t.text and t.text.count("touch made") == 1
    assert "Needs your approval" not in t.text


def test_a_command_is_wrapped_at_words_and_none_of_it_is_hidden_when_the_window_shrinks(user):
    words = [f"filename{number:02}" for number in range(40)]
    with terminal(user, [shell("touch " + " ".join(words)), DONE], *ASK, rows=30) as t:
        t.send("Go.")
        t.see("Enter to confirm")
        assert set(words) <= set(t.text.split())
        t.resize(40, 16)
        t.until(lambda: "↪ filename39" in t.text.replace("filename38 ", ""))
        assert set(words) <= set(t.text.split())
        answer(t, "t")
        t.send("Fewer files")
        t.see("└ you declined this: Fewer files")


def test_a_denial_is_worded_for_the_user(user):
    user.configure('rules.deny = ["run(touch *)"]\n')
    with terminal(user, [shell("touch a"), DONE]) as t:
        t.ask("Go.")

    assert "└ not allowed: your rules deny run(touch *).\n" in t.text


def test_a_jobs_output_is_shown_live_and_its_failure_at_once(user):
    wait = "until [ -e {} ]; do sleep 0.02; done"
    command = f"{wait.format('a')}; echo ste$((1))p; {wait.format('b')}; echo bo$((0))m; exit 3"
    call = ToolCall("exec_command", {"cmd": command, "yield_time_ms": 10})
    with terminal(user, [Reply(calls=[call]), DONE], columns=160) as t:
        t.ask("Go.")
        t.send("/jobs")
        t.see("(no output yet)")
        user.write("a", "")
        t.see("│ ste1p")
        t.press(ESC)
        t.idle()
        user.write("b", "")
        t.see(f"● Job 1 failed $ {command} │ ste1p │ bo0m └ exit 3")
        t.lose_sight_of("· 1 job")


def test_commands_that_run_side_by_side_all_show_their_output(user):
    user.write("a", "first\n")
    user.write("b", "second\n")
    with terminal(user, [shell("cat a; sleep 300", "cat b; sleep 300")]) as t:
        t.send("Go.")
        t.see("│ first ● $ cat b; sleep 300 │ second")
        t.press(ESC)
        t.see("Stopped.")

    assert "└ stopped" in t.text and "The user" not in t.text


def test_always_is_for_this_project_and_says_what_it_saved_and_how_to_revoke_it(user, tmp_path):
    with terminal(user, [shell("touch a"), DONE], *ASK) as t:
        t.send("Go.")
        t.see("also allow: touch *")
        answer(t, "a")
        t.see("Allowed from now on in this project: touch *. /permissions revokes it.")
        t.see("Done.")
    (other := tmp_path / "other").mkdir()
    with terminal(user, [shell("touch b"), DONE], "-C", str(other), *ASK) as t:
        t.send("Go.")
        answer(t, "n")
        t.see("● $ touch b └ you declined this Done.")
    assert "run(touch *)  project" in user.run("grants").out
    with terminal(user, [shell("touch c"), DONE], *ASK) as t:
        t.ask("Go.")
        t.send("/permissions")
        t.see("allowed in this project")
        t.choose("revoke")
        t.see("Revoked")

    assert set(user.files()) == {"a", "c"} and not list(other.iterdir())
    assert not user.run("grants").out and not (user.home / "config.toml").exists()
