"""Slips and failures cost neither work nor text, and the advice given works in here."""

import re
import resource
import shutil
from typing import get_args, get_type_hints

import pytest

from refold.cli.present.advice import provider_error
from refold.cli.present.fixes import error_text
from refold.cli.terminal.slash.registry import BY_NAME
from refold.events.types import ModelFailed
from refold.runtime import ModelChoice
from refold.runtime.providers import catalog
from support.scripted_provider import Reply, ToolCall
from support.terminal import ALT_ENTER, ENTER, ctrl, terminal
from support.user import DONE, shell, wait_until


def test_a_command_does_nothing_with_words_that_it_would_ignore(user):
    with terminal(user, [shell("touch made"), DONE]) as t:
        t.ask("Go.")
        for typed in ("/undo --dry-run", "/clear the cache"):
            t.press(typed, ENTER)
            t.see(f"takes no arguments › {typed}")
            t.press(ctrl("u"))
        t.press("/redo", ENTER)
        t.see("nothing to redo")
        t.idle()

    assert not user.events("rolled_back") and len(user.logs()) == 1


def test_a_rewind_by_number_gives_the_prompt_back(user):
    with terminal(user, [DONE, DONE]) as t:
        t.ask("First.")
        t.ask("Second.")
        t.press("/rewind 1", ENTER)
        t.until(lambda: t.caret_line == "› First.")


def test_what_changed_beside_a_job_is_named_first_and_taken_only_on_request(user):
    user.configure("record_writes = false")
    command = "until [ -e go ]; do sleep 0.05; done; echo job > a; sleep 300"
    job = Reply(calls=[ToolCall("exec_command", {"cmd": command, "yield_time_ms": 10})])
    user.write("a", "before\n")
    with terminal(user, [job, DONE]) as t:
        t.ask("Go.")
        user.write("go", "")
        wait_until(lambda: user.read("a") == "job\n")
        t.send("/undo")
        t.see("may have changed them: a")
        t.choose("Include the job's changes")
        t.see("perhaps with edits of yours")
        assert user.read("a") == "job\n"
        t.choose("Files and conversation")
        t.see("takes this back")

    assert user.read("a") == "before\n"


def test_the_draft_and_queued_text_are_left_on_the_screen_at_an_exit(user):
    with terminal(user, [shell("echo beg$((1))n; sleep 300")]) as t:
        t.send("Go.")
        t.see("beg1n")
        t.send("queued words", ALT_ENTER)
        t.see("after this turn")
        t.send("/export")  # Its file would count as the running command's.
        t.see("/export has to wait")
        t.type("half a thought")
        t.process.terminate()
        t.exit_code()

    assert t.text.endswith("Not sent:\nqueued words\nhalf a thought") and "/undo" not in t.text


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_the_session_goes_on_once_a_full_disk_has_room_again(user):
    with terminal(user, [DONE, DONE]) as t:
        t.ask("First.")
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        full = (user.log.stat().st_size + 20, usual[1])
        resource.prlimit(t.process.pid, resource.RLIMIT_FSIZE, full)
        t.press("Second.", ENTER)
        t.see("then continue with a new message")
        t.until(lambda: t.caret_line == "› Second.")
        resource.prlimit(t.process.pid, resource.RLIMIT_FSIZE, usual)
        t.ask(" Again.")

    assert [event["text"] for event in user.events("user_message")] == ["First.", "Second. Again."]
    user.run("verify").expect()


def test_a_deleted_folder_is_named_and_ends_nothing(user):
    with terminal(user) as t:
        shutil.rmtree(user.project)
        t.send("/diff")
        t.see("is gone")
        t.idle()
        t.leave()


def test_a_project_that_was_refused_can_be_trusted_later(user):
    user.write(".refold/config.toml", 'rules.allow = ["run(touch *)"]\n')
    with terminal(user, [DONE, shell("touch made"), DONE], "--permission", "ask") as t:
        t.send("Go.")
        t.see("Trust this project's settings?")
        t.choose("No")
        t.see(" out · ")
        t.idle()
        assert "/trust" in t.text and "--trust" not in t.text
        t.send("/trust")
        t.see("Trust it?")
        t.press("y", ENTER)
        t.see("Trusted")
        t.idle()
        t.ask("Again.")

    assert (user.project / "made").exists()


def test_the_trust_flag_does_not_follow_the_user_into_another_folder(user, tmp_path):
    user.work("Earlier.")
    earlier, first = user.log.stem, tmp_path / "first"
    first.mkdir()
    user.write(".refold/config.toml", 'rules.allow = ["run(touch *)"]\n')
    with terminal(user, [DONE], "-C", str(first), "--trust") as t:
        t.send(f"/resume {earlier}")
        t.see("Earlier.")
        t.idle()
        t.send("/new")
        t.see("/help for the rest", 2)
        t.idle()
        t.send("Go.")
        t.see("Trust this project's settings?")


def test_a_host_and_a_folder_can_be_allowed_as_the_hints_say(user, tmp_path):
    (extra := tmp_path / "extra").mkdir()
    with terminal(user, [shell(f"touch {extra}/made"), DONE], columns=200) as t:
        t.send(f"/permissions writable {extra}")
        t.see("extra writable")
        t.ask("Go.")
        t.send("/permissions allow-host a.test")
        t.send("/permissions --allow-host b.test")
        t.see("network to a.test, b.test")

    assert (extra / "made").exists()


@pytest.mark.parametrize("kind", get_args(get_type_hints(ModelFailed)["kind"]))
def test_advice_after_a_providers_failure_names_no_flag_and_only_real_commands(kind):
    model = catalog.choose(ModelChoice(model="deepseek"))
    provider = next(row for row in catalog.KNOWN if row.name == "deepseek")
    failure = ModelFailed(kind=kind, message="No", retryable=False)
    advice = error_text(provider_error(failure, model, provider), "terminal")

    assert "--" not in advice and set(re.findall(r" /(\w+)", advice)) <= set(BY_NAME)


def test_the_users_own_text_is_never_reworded_like_a_hint(user):
    user.write("notes.py", 'def mishap():\n    return "try `refold undo`"\n')
    with terminal(user) as t:
        t.send("/search mishap")
        t.see('return "try')

    assert "try `refold undo`" in t.text
