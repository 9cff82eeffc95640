"""The draft: pastes, wide characters, history, completion, steering, and errors that keep it."""

import base64
import time

import pytest

from refold.cli.terminal import fuzzy
from support.scripted_provider import HttpError, Reply, Shell
from support.terminal import ALT_ENTER, BACKSPACE, ENTER, ESC, TAB, UP, ctrl, pasted, terminal
from support.user import DONE, shell

WAIT = "echo wait$((1))ng; until [ -e go ]; do sleep 0.02; done"
PNG = b"\x89PNG\r\n\x1a\n" + b"pixels" * 10


def prompts(user):
    return [event["text"] for event in user.events("user_message")]


@pytest.mark.parametrize("marked", [pasted, str])
def test_a_paste_of_several_lines_is_one_draft_even_if_the_terminal_does_not_mark_it(user, marked):
    with terminal(user, [DONE]) as t:
        t.press(marked("one\r\n\ttwo\r\n\r\nthree"))
        t.see("three")
        time.sleep(0.1)  # No finger is on Enter within the same burst.
        assert not t.requests
        t.ask(" and four")

    assert prompts(user) == ["one\n\ttwo\n\nthree and four"]


def test_a_collapsed_paste_after_chinese_text_expands_intact_and_deletes_whole(user):
    long = "\n".join(f"第{number}行 \\1 [Pasted #1: 40 lines]" for number in range(40))
    with terminal(user, [DONE]) as t:
        t.press("请看：", pasted(long), pasted("x\n" * 30))
        t.see("请看：[Pasted #1: 40 lines][Pasted #2: 30 lines]")
        t.press(BACKSPACE)
        t.ask("谢谢")

    assert prompts(user) == [f"请看：{long}谢谢"]


def test_the_cursor_sits_at_the_caret_as_wide_characters_wrap_and_are_deleted(user):
    with terminal(user, columns=40) as t:
        top, cursor = t.display.cursor.y, t.display.cursor
        t.press("a" + "汉" * 18 + "b" + "a" + "字" * 18 + "尾")
        t.see("尾")
        assert (cursor.y - top, cursor.x, cursor.hidden) == (2, 4, False)
        assert t.text.count("汉") == t.text.count("字") == 18
        t.press(BACKSPACE * 2)
        t.until(lambda: (cursor.y - top, cursor.x) == (1, 37))
        assert t.text.count("字") == 17


def test_there_are_newline_keys_for_every_terminal(user):
    with terminal(user, [DONE]) as t:
        for word, key in (("one", ctrl("j")), ("two\\", ENTER), ("three", "\x1b[13;2u")):
            t.send(word, key)
        t.ask("four")

    assert prompts(user) == ["one\ntwo\nthree\nfour"]


def test_earlier_sessions_prompts_come_back_by_arrow_and_by_search(user):
    user.work("Fix the parser")
    user.work("Write the docs")
    with terminal(user) as t:
        t.press(UP)
        t.see("› Write the docs")
        t.press(ctrl("c"), ctrl("r"))
        t.see("Earlier prompts")
        t.type("pars")
        t.press(ENTER)
        t.until(lambda: t.caret_line == "› Fix the parser")


def test_files_complete_without_the_ignored_and_commands_complete_too(user):
    for name in ("src/parser.py", "build/parser.o"):
        user.write(name, "")
    user.write(".gitignore", "build/\n")
    with terminal(user) as t:
        t.type("看@pars")
        t.see("src/parser.py")
        assert "parser.o" not in t.text
        t.press(TAB)
        t.until(lambda: t.caret_line == "› 看 @src/parser.py")
        t.press(ctrl("u"))
        t.send("/hel")
        t.see("Edit the draft in $EDITOR")
        t.send("/help /model")
        t.see("/model deepseek-v4-pro Switch to a model by its id")


def test_the_editor_gets_the_whole_draft_and_a_failed_one_changes_nothing(user):
    user.write("edit", 'grep -q fail "$1" && exit 1; sed -i s/draft/edited/ "$1"')
    with terminal(user, env={"EDITOR": "sh edit"}) as t:
        t.type("my draft")
        t.press(ctrl("g"))
        t.until(lambda: t.caret_line == "› my edited")
        t.type(" fail draft")
        t.press(ctrl("g"))
        t.see("The editor failed")
        assert t.caret_line == "› my edited fail draft"


def test_images_come_from_a_dropped_file_and_from_the_clipboard(user):
    user.write("my shot.png", PNG)
    user.write("bin/xclip", r"#!/bin/sh" + "\n" + r"printf '\211PNG\r\n\032\nclipboard'")
    (user.project / "bin/xclip").chmod(0o755)
    env = {"DISPLAY": "none", "PATH": f"{user.project / 'bin'}:{user.env['PATH']}"}
    with terminal(user, [DONE], env=env, columns=300) as t:
        t.press(pasted(f"'{user.project / 'my shot.png'}' "), ctrl("v"))
        t.see("clipboard-1.png")
        t.ask("compare")
        t.leave()  # A kill would leave the pasted image in the temporary folder.

    assert len(user.events("user_message")[0]["images"]) == 2
    assert base64.b64encode(PNG) in t.requests[0].body


def test_typing_steers_after_the_running_call_and_a_follow_up_waits_for_the_end(user):
    script = [Reply(calls=[Shell(WAIT), Shell("touch unwanted")]), DONE, Reply("Also done.")]
    with terminal(user, script) as t:
        t.send("Go.")
        t.see("wait1ng")
        t.send("Afterwards, the docs.", ALT_ENTER)
        t.send("Not that file.")
        t.see("next: Not that file.")
        user.write("go", "")
        t.see("Also done.")
        t.idle()

    assert prompts(user) == ["Go.", "Not that file.", "Afterwards, the docs."]
    assert b"Not that file" in t.requests[1].body and b"the docs" not in t.requests[1].body
    assert not (user.project / "unwanted").exists() and len(user.events("turn_ended")) == 2
    user.run("replay", "last").expect()


@pytest.mark.parametrize("key", [ESC, UP])
def test_what_is_queued_comes_back_to_the_draft_after_a_stop_or_on_request(user, key):
    with terminal(user, [shell(WAIT)]) as t:
        t.send("Go.")
        t.see("wait1ng")
        t.send("A second thought.")
        t.see("next: A second")
        t.press(key)
        t.until(lambda: t.caret_line == "› A second thought.")

    assert prompts(user) == ["Go."] and user.events("input_withdrawn")


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("/modle", "Did you mean /model?"),
        ("/effort huge", "off, low, high, max"),
        ("/model nobody", "no provider 'nobody'"),
        ("!", "put a command after"),
        ("/diff 'a", "no closing quotation"),
        ("look at @gone.png now", "there is no image"),
    ],
)
def test_an_error_names_its_cause_and_gives_the_draft_back(user, typed, said):
    with terminal(user) as t:
        t.type(typed)
        t.press(ENTER)
        t.see(said)
        t.until(lambda: t.caret_line == f"› {typed}")


def test_a_providers_failure_is_explained_in_the_terminals_terms_and_the_session_goes_on(user):
    with terminal(user, [HttpError(401, "Bad key"), DONE]) as t:
        t.send("/usr/bin/env is missing")
        t.see("answered 401: Bad key. Check DEEPSEEK_API_KEY or run /login deepseek")
        t.ask("Again.")

    assert "--continue" not in t.text and prompts(user)[0] == "/usr/bin/env is missing"


def test_the_users_own_command_is_logged_and_shown_to_the_model_and_undo_leaves_its_work(user):
    with terminal(user, [shell("touch agents"), DONE, DONE]) as t:
        t.ask("Go.")
        t.send("!touch mine; echo shared$((1))")
        t.see("shared1")
        t.idle()
        t.send("!!echo private$((1)); sleep 300")
        t.see("private1")
        t.press(ESC)
        t.see("stopped")
        t.idle()
        t.ask("Next.")
        t.send("/rewind 1")
        t.choose("Files and conversation")
        t.see("Changed 1 path")

    assert b"shared1" in t.requests[-1].body and b"private" not in t.requests[-1].body
    assert set(user.files()) == {"mine"}
    assert [e["output"] for e in user.events("user_command_finished")] == [
        "shared1\n",
        "private1\n",
    ]
    user.run("replay", "last").expect()


def test_a_skill_completes_and_runs_like_a_command(user):
    skill = user.home.parent / ".agents/skills/release/SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\ndescription: Cut a release\n---\nTag version $ARGUMENTS.")
    with terminal(user, [DONE]) as t:
        t.type("/rel")
        t.see("Cut a release")
        t.press(TAB)
        t.ask(" 1.2")

    assert b"Tag version 1.2." in t.requests[0].body


def test_paths_are_ranked_by_name_then_by_folder_then_by_their_gaps():
    ranked = ["Parser.py", "src/parser.py", "a/test_parser.py", "parser/x.py", "p_arser.py"]
    ranked += ["p_a_rser.py", "pa/rser.py"]
    paths = ["reparse.py", *sorted(ranked)]

    assert [rank[-1] for rank in fuzzy.best(paths, "parser", 50)] == ranked
    assert not fuzzy.best(["a" * 4000, "[^]"], "a" * 100 + "^]\\", 50)


def test_a_few_letters_find_a_file_among_thousands(user):
    for number in range(2100):
        user.write(f"many/file{number}.txt", "")
    user.write("zone/ShoppingCart.tsx", "")
    with terminal(user) as t:
        t.type("@zshcart")
        t.see("zone/ShoppingCart.tsx")
        t.press(TAB)
        t.until(lambda: t.caret_line == "› @zone/ShoppingCart.tsx")


def test_vi_keys_edit_the_draft_and_escape_still_stops_a_turn(user):
    with terminal(user) as t:
        t.send("/keys vi")
        t.see("uses vi keys")
    with terminal(user, [shell(WAIT)]) as t:
        t.type("Do not go.")
        t.press(ESC)
        t.until(lambda: t.caret_line == "■ Do not go.")
        t.press("0d")
        time.sleep(0.2)  # A pause between the two keys of a command.
        t.press("2w")
        t.until(lambda: t.caret_line == "■ go.")
        t.press(ENTER)
        t.see("wait1ng")
        t.send("Later.", ALT_ENTER)
        t.see("after this turn: Later.")
        t.press(ESC)
        t.see("Stopped.")

    assert prompts(user) == ["go."]
