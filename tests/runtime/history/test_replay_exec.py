"""`replay --exec`. A command that reads $MOOD stands for one whose world has changed."""

import os
import shutil
import sys

import pytest

from refold.runtime import Decision
from support.approvals import YES, call, command, turn
from support.exports import TOKEN, sealed
from support.sandboxed import require
from support.scripted_provider import Patch, Reply, ToolCall
from support.user import DONE, KEY, User, shell, wait_until


def patching(*lines):
    return Reply(calls=[Patch("\n".join(["*** Begin Patch", *lines, "*** End Patch"]))])


def again(user, *arguments, code=0):
    return user.run("replay", "--exec", "--json", *arguments).expect(code).lines[0]


def files_in(folder):
    """The project's package caches are left out, since a rerun uses them too."""
    paths = (p for p in folder.rglob("*") if p.is_file() and "/cache/packages/" not in str(p))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def test_calls_run_on_the_files_of_their_time_and_leave_nothing_behind(user):
    user.write("a.txt", "one\n")
    user.write("old/b.txt", "b\n")
    user.write(".gitignore", "build/\n")
    script = [
        patching("*** Update File: a.txt", "@@", "-one", "+two"),
        shell("mkdir build; cp a.txt build", "cat build/a.txt; rm -r old; ln -s a.txt link"),
        DONE,
    ]
    user.work("first", script)
    user.run("undo").expect()
    user.write("mine/c.txt", "by the user\n")
    user.write("old/b.txt", "changed by the user\n")
    caching = 'c=${XDG_CACHE_HOME:-~/.cache}; mkdir -p "$c"; echo x >> "$c/mark"'
    second = [
        shell(f"cat a.txt mine/* old/*; {caching}"),
        patching("*** Delete File: old/b.txt"),
        DONE,
    ]
    user.work("second", second, resume="last")
    shutil.rmtree(user.project / "mine")
    (user.root / "temp").mkdir()
    user.env["TMPDIR"] = str(user.root / "temp")
    before = files_in(user.root)

    report = again(user, "--strict")

    assert (report["calls"], report["differences"]) == (5, [])
    assert files_in(user.root) == before


@pytest.mark.parametrize(
    ("text", "kind", "code", "shown"),
    [
        ("test $MOOD = then", "result", 1, "-Exit code: 0\n+Exit code: 1\n"),
        ("echo $MOOD > mood.txt", "files", 1, "-then\n+now\n"),
        ("touch $MOOD", "files", 1, "deleted file mode"),
        ("echo $MOOD", "output", 0, "-then\n+now\n"),
    ],
)
def test_a_difference_is_shown_once_and_does_not_spread(user, text, kind, code, shown):
    user.env["MOOD"] = "then"
    user.work("go", [shell(text, "ls; cat *"), DONE])
    user.env["MOOD"] = "now"

    (found,) = again(user, code=code)["differences"]

    assert (found["kind"], found["count"]) == (kind, 1)
    assert found["seq"] == user.events("tool_finished")[0]["seq"]
    assert shown in found["diff"]


def test_absolute_paths_work_and_never_reach_the_project(user):
    here = user.project
    user.write("run.sh", f"echo ran >> {here}/ran.txt\n")
    script = [
        patching(f"*** Add File: {here}/sub/new.txt", f"+{here}", f"+{here}-other"),
        patching("*** Update File: sub/new.txt", "@@", f" {here}", "+more"),
        shell(f"cd {here} && sh run.sh && pwd | tee where.txt; ln -s {here}/run.sh link"),
        Reply(calls=[ToolCall("exec_command", {"cmd": "cat *", "workdir": f"{here}/sub"})]),
        DONE,
    ]
    user.work("go", script)
    assert {event["outcome"] for event in user.events("tool_finished")} == {"ok"}
    before = files_in(here)
    user.run("export", "last", "-o", user.root / "s.refold").expect()
    colleague = User(user.root / "their home")
    colleague.project = colleague.project.rename(colleague.root / "my project")

    for report in (again(user, "--strict"), again(colleague, user.root / "s.refold", "--strict")):
        assert (report["calls"], report["differences"]) == (4, [])
    assert files_in(here) == before
    assert files_in(colleague.project) == {}


def test_an_ignored_folder_is_named_and_can_be_linked_but_not_written(user):
    user.write(".venv/tool", "linked\n")
    user.write(".gitignore", ".venv/\n")
    script = [shell("cat .venv/tool", "touch .venv/new || true"), DONE]
    user.work("go", script)
    (user.project / ".venv/new").unlink()

    without = again(user, code=1)
    linked = again(user, "--link", ".venv")

    assert ".venv. `--link PATH` adds one" in without["notes"][0]
    assert [found["kind"] for found in linked["differences"]] == ["output"]
    assert not (user.project / ".venv/new").exists()


def test_a_patch_cannot_write_through_a_linked_folder(user):
    user.write(".venv/tool", "linked\n")
    user.write(".gitignore", ".venv/\n")
    user.work("go", [patching("*** Add File: .venv/new", "+text"), DONE])
    (user.project / ".venv/new").unlink()

    again(user, "--link", ".venv", code=1)

    assert not (user.project / ".venv/new").exists()


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_git_calls_answer_from_the_recording_and_the_repository_is_never_written(user):
    user.write("a.txt", "one\n")
    user.git("init", "-q")
    user.git("add", ".")
    user.git("commit", "-qm", "First")
    commands = ("echo two > a.txt", "git checkout a.txt", "git ls-files", "cat a.txt")
    user.work("go", [shell(*commands), DONE])
    before = files_in(user.project)

    without, linked = again(user, "--strict"), again(user, "--strict", "--link", ".git")

    assert (without["calls"], linked["calls"]) == (2, 3)
    assert any("need .git" in note for note in without["notes"])
    assert files_in(user.project) == before


def test_commands_see_neither_keys_nor_other_sessions(user):
    user.work("go", [shell(f"cat {user.home}/sessions/*; echo key=$DEEPSEEK_API_KEY"), DONE])
    assert "session_started" not in user.events("tool_finished")[0]["output"]

    assert again(user, "--strict")["calls"] == 1


def test_pythons_bytecode_makes_no_difference(user):
    user.write(".git/HEAD", "ref: refs/heads/main\n")  # So that bytecode is not ignored.
    check = f"{os.path.realpath(sys.executable)} -c 'import a; print(a.n)'"
    user.work("go", [shell("echo n = 1 > a.py", check), DONE])
    user.work(
        "go on", [shell("echo n = 2 > a.py; touch -d 2020-01-01 a.py", check), DONE], resume="last"
    )
    assert b"__pycache__/a." in user.logged()

    assert again(user, "--strict")["calls"] == 4


def test_a_diff_of_a_file_shows_no_key(user):
    user.write("notes", f"DEEPSEEK_API_KEY={KEY}\n")
    user.work("go", [shell("echo MOOD=$MOOD >> notes"), DONE])
    user.env["MOOD"] = "now"

    (found,) = again(user, code=1)["differences"]

    assert "+MOOD=now" in found["diff"] and KEY not in found["diff"]


def test_what_the_user_approved_or_edited_runs_as_it_did(user):
    user.write(".gitignore", "build/\n")
    steps = command("touch theirs"), command("mkdir build; touch build/a"), command("rm -r build")
    edited = Decision(allowed=True, command="touch mine")
    turn(user, *steps, answers=[edited, YES, YES], permission="ask")

    assert again(user, "--strict")["calls"] == 3


def test_a_recording_cannot_leave_the_sandbox_by_lying_about_its_confinement(user):
    leaving = command(f"touch {user.root}/out", outside_sandbox=True, reason="because")
    turn(user, leaving, permission="full")
    (user.root / "out").unlink()
    events = user.events()
    for event in events:
        if event["type"] == "tool_started":
            event["confinement"] |= {"mode": "workspace-write", "network": False}
    user.log.write_bytes(sealed(events))

    (found,) = again(user, code=1)["differences"]

    assert "denied" in found["summary"] and not (user.root / "out").exists()


@pytest.mark.parametrize("by_settings", [False, True])
def test_hidden_paths_stay_hidden(user, by_settings):
    require("bubblewrap")  # Landlock cannot hide a path inside the workspace.
    user.write("vault", "tangerine\n")
    user.configure('hidden = ["vault"]' * by_settings)
    turn(user, command("cat vault"), hidden=() if by_settings else ("vault",))

    assert again(user, "--strict")["calls"] == 1


def test_paths_that_the_project_hides_stay_hidden(user):
    require("bubblewrap")  # Landlock cannot hide a path inside the workspace.
    user.write("vault", "tangerine\n")
    user.write(".refold/config.toml", 'hidden = ["vault"]')
    turn(user, command("cat vault"))

    assert again(user, "--strict")["calls"] == 1


def test_a_slow_command_that_was_only_waited_for_is_run_again_whole(user):
    user.env["MOOD"] = "then"
    user.write(".gitignore", "build/\n")
    slow = "echo a; mkdir build; sleep 0.5; echo b > build/b; echo c; test $MOOD = then"
    wait = call("write_stdin", session_id=1, yield_time_ms=30_000)
    turn(user, command(slow, yield_time_ms=0), wait, command("cat build/b"))

    assert again(user, "--strict")["calls"] == 2
    user.env["MOOD"] = "now"
    assert [found["kind"] for found in again(user, code=1)["differences"]] == ["result"]


def test_what_a_job_wrote_between_calls_is_there_for_the_next(user):
    async def once_it_has_written():
        (user.project / "go").touch()
        wait_until((user.project / "made").exists)
        return YES

    user.write(".gitignore", "build/\n")
    job = "until test -e go; do sleep 0.02; done; mkdir build; touch build/x made; sleep 60"
    steps = command(job, yield_time_ms=200), command("ls made"), command("ls build/x")
    turn(user, *steps, answers=[YES, once_it_has_written, YES], permission="ask")
    assert any(event.get("job") for event in user.events("checkpoint"))

    report = again(user, "--strict")

    assert report["calls"] == 1
    assert "went on as jobs" in report["notes"][0] and "background job" in report["notes"][1]


def test_a_call_that_an_export_masked_is_not_taken_for_a_difference(user):
    user.work("go", [shell(f": {TOKEN}", "echo a > a"), DONE])
    user.run("export", "last", "-o", export := user.root / "s.refold").expect()

    report = again(user, export, "--strict")

    assert report["calls"] == 1 and "was masked" in report["notes"][0]


def test_the_keys_in_a_recorded_env_file_are_kept_from_commands_again(user):
    user.write(".env", f"DEEPSEEK_API_KEY={KEY}\n")
    user.work("go", [shell("wc -c .env"), DONE])

    assert again(user, "--strict")["calls"] == 1


@pytest.mark.parametrize("in_git", [False, True])
def test_the_cache_that_pytest_leaves_is_no_difference(user, in_git):
    user.write("test_a.py", "def test_a(): pass\n")
    if in_git:
        user.git("init", "-q")
    user.env["MOOD"] = "then"
    tests = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q > /dev/null"
    user.work("Go.", [shell(f"{tests}; echo $MOOD > .pytest_cache/v/mood"), DONE])
    assert (user.project / ".pytest_cache/CACHEDIR.TAG").exists()
    user.env["MOOD"] = "now"

    report = again(user, "--strict")

    assert (report["calls"], report["differences"]) == (1, [])
