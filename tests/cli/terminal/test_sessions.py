"""Time travel, and moving among sessions and models."""

import re
import subprocess

from refold.cli.terminal.session_picker import nested
from refold.events.store.home import SessionSummary
from support.scripted_provider import Reply, ScriptedProvider
from support.terminal import DOWN, ENTER, ESC, ctrl, terminal
from support.user import DONE, PROGRAM, shell

TWO_TURNS = [shell("echo one > a"), DONE, shell("echo two > a; echo two > b"), DONE]


def test_escape_twice_previews_rewinds_and_returns_the_prompt_and_the_tree_leads_back(user):
    with terminal(user, [*TWO_TURNS, DONE]) as t:
        t.ask("First.")
        t.ask("Second.")
        t.press(ESC, ESC)
        t.choose("Second.")
        t.see("would do this: Restore a +1 -1 1 - two 1 + one Delete b -1 1 - two")
        assert user.read("a") == "two\n"
        t.choose("Files and conversation")
        t.until(lambda: t.caret_line == "› Second.")
        assert user.read("a") == "one\n" and "b" not in user.files()
        t.ask(" But better.")
        t.send("/tree")
        t.choose("○ turn 2")
        t.see("This changes 2 paths")
        t.choose("Files only")
        t.see("Changed 2 paths", 2)

    assert user.read("b") == "two\n" and b"echo two" not in t.requests[-1].body


def test_a_conflict_writes_nothing_until_the_user_decides_and_redo_brings_their_work_back(user):
    with terminal(user, TWO_TURNS) as t:
        t.ask("First.")
        t.ask("Second.")
        user.write("a", "mine\n")
        t.send("/undo")
        t.see("conflict: a")
        t.choose("Overwrite")
        t.choose("Files and conversation")
        t.see("Changed 2 paths")
        assert user.read("a") == "one\n"
        t.send("/redo")
        t.choose("Files and conversation")
        t.see("Changed 2 paths", 2)
        assert user.read("a") == "mine\n"
        t.send("/checkpoints")
        t.choose("echo one")
        t.choose("Keep them")
        t.choose("Files and conversation")
        t.see("kept: a")

    assert user.read("a") == "mine\n" and "b" not in user.files()


def test_a_named_session_is_found_in_the_picker_and_shows_its_recent_history(user):
    with terminal(user, TWO_TURNS) as t:
        t.ask("First.")
        t.send("/name 解析器 work")
        t.send("/new")
        t.see("/help for the rest", 2)
        t.ask("Unrelated.")
        assert b"First." not in t.requests[-1].body
        t.leave()
    assert "解析器 work" in user.run("sessions").out

    with terminal(user, [DONE], "--resume", wait=False) as t:
        t.see("Resume a session")
        t.type("解析")
        t.press(ENTER)
        t.see("› First. ● $ echo one > a A a Done.")
        t.ask("More.")
    assert b"First." in t.requests[0].body


def test_a_session_in_which_nothing_was_said_is_never_last_and_is_not_kept(user):
    user.work("Earlier.")
    earlier = user.log
    with terminal(user) as t:
        assert earlier.stem in user.run("status").out
        t.leave()

    assert user.logs() == [earlier]


def test_a_prompt_on_the_command_line_starts_at_once_and_a_fork_leaves_its_parent(user):
    with terminal(user, [DONE, DONE], "First of all.", wait=False) as t:
        t.see(" out · ")
        t.idle()
        parent, before = user.log, user.logged()
        t.send("/fork")
        t.see("This is a copy")
        t.ask("Second.")
        t.send(f"/resume {parent.stem}")
        t.see(f"session {parent.stem}")

    assert parent.read_bytes() == before and b"First of all." in t.requests[1].body


def test_a_killed_session_says_so_and_goes_on(user):
    with terminal(user, [shell("echo beg$((1))n; sleep 300")]) as t:
        t.send("Go.")
        t.see("beg1n")
    with terminal(user, [DONE], "--continue") as t:
        t.see("Its last turn was cut off")
        t.ask("Go on.")

    assert user.events("tool_finished")[0]["outcome"] == "unknown"


def test_a_model_switch_holds_at_once_and_is_saved(user):
    with terminal(user, [DONE]) as t:
        t.send("/model")
        t.choose("flash")
        t.send("/model deepseek-v4-pro")
        t.send("/effort low")
        t.see("pro · effort low ·")
        t.ask("Go.")

    assert t.requests[0].json()["model"].endswith("pro")
    assert "pro" in (user.home / "config.toml").read_text()


def test_reports_are_the_headless_commands_and_no_module_of_the_project_runs(user):
    script = [shell("echo 'raise SystemExit(9)' > msgspec.py"), DONE, DONE]
    with terminal(user, script, env={"PYTHONSAFEPATH": ""}, columns=120) as t:
        t.ask("Go.")
        for command, said in (
            ("/diff", "1 + raise SystemExit(9)"),
            ("/status", "1 turn, 2 steps"),
            ("/export out.md", "Wrote"),
            ("/context", "instructions and tools"),
        ):
            t.send(command)
            t.see(said)
            t.idle()

    assert "Go." in user.read("out.md")


def test_a_very_long_diff_prints_its_end_and_says_so(user):
    write = shell("for name in $(seq 10 39); do seq 399 > file$name.txt; done")
    with terminal(user, [write, DONE]) as t:
        t.ask("Go.")
        t.send("/diff")
        t.until(lambda: b"file39.txt" in t.raw.partition(b"Showing the end of this output.")[2])


def test_compacting_shows_its_result_and_not_its_summary(user):
    with terminal(user, [Reply("word " * 50), DONE, Reply("The summary.")]) as t:
        t.ask("First.")
        t.ask("Second.")
        t.ask("/compact the parser")

    assert "Compacted to about" in t.text and "The summary." not in t.text
    assert b"the parser" in t.requests[-1].body


def test_a_headless_run_loads_nothing_of_the_terminals(user):
    with ScriptedProvider([DONE]) as provider:
        env = user.env | {"PYTHONPROFILEIMPORTTIME": "1"}
        run = user.run("--base-url", provider.url, "-p", "Go.", env=env).expect()

    assert "msgspec" in run.err and "prompt_toolkit" not in run.err and " rich" not in run.err


def test_bash_completes_subcommands_flags_and_sessions(user):
    user.work("Go.")
    user.write("bin/refold", f'#!/bin/sh\nexec {" ".join(PROGRAM)} "$@"')
    (user.project / "bin/refold").chmod(0o755)
    script = """
        PATH=$PWD/bin:$PATH; eval "$(refold completion bash)"
        try() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _refold_completion refold; }
        try refold rollb; try refold --eff; try refold --resume ""; echo "${COMPREPLY[@]}"
    """
    done = subprocess.run(["bash", "-c", script], env=user.env, cwd=user.project, stdout=-1)

    assert done.stdout.decode().split() == ["rollback", "--effort", user.log.stem]


def test_the_picker_shows_a_fork_under_its_parent_with_a_preview(user):
    with terminal(user, [Reply("The first answer."), Reply("The fork's answer.")]) as t:
        t.ask("First.")
        t.send("/name x")
        t.send("/fork")
        t.see("This is a copy")
        t.ask("Second.")
        t.send("/resume")
        t.see("│ › First. │ The first answer.")
        assert re.search(r"› x +just now · \w+\n  └ fork: x +open now", t.text)
        t.press(DOWN)
        t.see("│ › Second. │ The fork's answer.")
        t.type("second")  # No title has this word.
        t.see("/ second › └ fork: x")
        t.see("Found: Second.")


def test_sessions_that_name_each_other_as_parent_are_all_listed():
    parents = {"a": "b", "b": "a", "c": "gone", "d": "a"}
    found = [SessionSummary(name, "", name, 0, 0) for name in parents]

    rows = [(summary.session, depth) for summary, depth in nested(found, parents)]
    assert rows == [("b", 0), ("a", 1), ("d", 2), ("c", 0)]


def test_the_title_and_the_footer_show_the_folder_and_follow_the_branch(user):
    user.write(".git/HEAD", "ref: refs/heads/main\n")
    with terminal(user) as t:
        t.until(lambda: t.display.title == "refold · project (main)")
        user.write(".git/HEAD", "ref: refs/heads/fix\n")
        t.until(lambda: t.press("x") or "project (fix) ·" in t.text)
        t.press(ctrl("c"))
        t.leave()

    assert t.raw.rfind(b"\x1b[23;0t") > t.raw.rfind(b"\x1b]2;refold")


def test_a_worktree_is_merged_from_another_session_and_a_fork_gets_its_own_folder(user):
    with terminal(user, [shell("echo one > a"), DONE], "--worktree") as t:
        t.ask("First.")
        worked = user.log.stem
        t.send("/worktree")
        t.see("in a worktree", 2)
        t.leave()
    assert not user.files() and len(list(user.home.glob("copies/*.json"))) == 1

    with terminal(user) as t:
        t.send(f"/merge {worked}")
        t.see("/undo takes it back")
        t.send("/fork --into ../copy")
        t.see("It works in its own folder")
        t.leave()
    assert user.read("a") == (user.root / "copy/a").read_text() == "one\n"
    assert len(user.logs()) == 3
