import os
import signal
import sys

import pytest

from support.sandboxed import require
from support.user import DONE, KEY, shell, wait_until


@pytest.fixture
def user(user):
    user.write("a", "good\n")
    (user.root / "temp").mkdir()
    user.env["TMPDIR"] = str(user.root / "temp")
    return user


def ask(user, prompt, *commands):
    user.work(prompt, [shell(*commands), DONE], resume="last" if user.logs() else None)


def bisect(user, command, *options, code=0):
    return user.run("bisect", "--json", *options, "--", command).expect(code).lines[0]


def stamps(folder):
    return {path: path.lstat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


def test_it_names_the_step_and_its_rollback_point_and_leaves_no_trace(user):
    ask(user, "harmless", "echo 1 >b", "echo 2 >b")
    ask(user, "harmful", "echo 3 >b", "echo bad >a", "echo 4 >b")
    before = stamps(user.project)

    run = user.run("bisect", "last", "--", "sh", "-c", "rm b; grep good a").expect()

    assert "turn 2: harmful" in run.out
    assert "exec_command: echo bad >a" in run.out
    assert "-good\n+bad\n" in run.out
    assert ".git and ignored folders are not in the log" in run.err
    assert stamps(user.project) == before
    assert not list((user.root / "temp").iterdir())
    user.run(*run.out.rpartition("refold ")[2].split()).expect()
    assert (user.read("a"), user.read("b")) == ("good\n", "3\n")


def test_what_the_project_hides_is_hidden_in_both_places(user):
    user.write(".refold/config.toml", 'hidden = ["secret"]')
    user.write("secret", "not for commands")
    user.write(".env", "OPENAI_API_KEY=sk-in-the-project-0123456789")
    require("bubblewrap")
    ask(user, "work", "echo 1 >b")

    seen = f"cat secret {user.project}/secret {user.project}/.env | grep -e 'not for' -e sk-"
    assert bisect(user, f"! {seen}", code=1)["outcome"] == "never_fails"


def test_the_step_may_be_an_edit_of_the_users(user):
    ask(user, "first", "echo 1 >b")
    user.write("a", "bad\n")
    ask(user, "second", "echo 2 >b")

    step = bisect(user, "grep good a")["step"]

    assert (step["by"], step["origin"], step["rollback_to"]) == ("user", None, None)
    assert [file["path"] for file in step["files"]] == ["a"]


def test_an_undone_branch_is_not_searched(user):
    ask(user, "undone", "echo bad >a", "echo 1 >b", "echo 2 >b", "echo 3 >b")
    user.run("undo").expect()
    ask(user, "kept", "echo worse >a")

    assert bisect(user, "grep good a")["step"]["origin"]["prompt"] == "kept"


def test_a_test_that_the_agent_wrote_on_the_way_can_be_bisected(user):
    ask(user, "work", "echo 'grep good a' >check; chmod +x check", "echo bad >a", "echo 1 >b")

    assert bisect(user, "./check")["step"]["origin"]["command"] == "echo bad >a"


def test_it_says_why_there_is_no_such_step(user):
    ask(user, "look", "ls")
    assert bisect(user, "false", code=1)["outcome"] == "nothing_changed"
    ask(user, "work", "echo 1 >b")

    assert bisect(user, "true", code=1)["outcome"] == "never_fails"
    assert bisect(user, "cat b", code=1)["outcome"] == "fixed"
    always = user.run("bisect", "--", "echo because; false").expect(1)
    assert "fails from the start" in always.out
    assert "because" in always.out
    assert "command not found" in user.run("bisect", "--", "no-such-program").expect(2).err
    assert "after `--`" in user.run("bisect", "last", "pytest").expect(2).err


def test_what_one_run_leaves_does_not_reach_the_next(user):
    user.write("m.py", "x = 1\n")
    user.write("in/kept", "x\n")
    ask(user, "work", "echo 1 >b", "echo 'x = 2' >m.py", "echo 2 >b", "echo 3 >b")
    clean = "grep good a && test -f in/kept && mkdir left $TMPDIR/left"
    python = os.path.realpath(sys.executable)
    litter = "echo evil >a; rm in/kept; chmod 0 in left"

    found = bisect(user, f"{clean} && {{ {litter}; {python} -c 'import m; 1/(m.x-2)'; }}")

    assert found["step"]["origin"]["command"] == "echo 'x = 2' >m.py"


def test_the_command_runs_in_the_users_subfolder_and_never_inside_the_project(user):
    ask(user, "work", "mkdir in; echo good >in/a", "echo bad >in/a", "echo 1 >b")
    user.env["TMPDIR"] = str(user.project / "in")
    command = f"grep good a && ! pwd | grep ^{user.project}"

    run = user.run("bisect", user.log.stem, "--", command, cwd=user.project / "in").expect()

    assert "exec_command: echo bad >in/a" in run.out


def test_a_run_that_hangs_has_failed(user):
    ask(user, "work", "echo bad >a")

    found = bisect(user, "grep good a || sleep 60", "--timeout", "1")

    assert [trial["timed_out"] for trial in found["trials"]] == [False, True]


def test_a_linked_folder_can_be_read_but_not_written_and_no_key_is_given_or_shown(user):
    user.write(".env", f"DEEPSEEK_API_KEY={KEY}\n")
    user.write(".venv/word", "good\n")
    ask(user, "work", "echo bad >a")
    before = stamps(user.project)
    command = f"touch .venv/x {user.project}/x; echo key=$DEEPSEEK_API_KEY.; cat .env"
    command += "; cmp a .venv/word"

    without = user.run("bisect", "--", command).expect(1)
    linked = user.run("bisect", "--link", ".venv", "--", command).expect()

    assert ".venv (ignored by git)" in without.err
    assert "key=." in linked.out
    assert KEY not in linked.out
    assert stamps(user.project) == before
    assert (
        "--link nope: there is no such path"
        in user.run("bisect", "--link", "nope", "--", "true").expect(2).err
    )


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_search_cleans_up(user, ending):
    ask(user, "work", "echo bad >a")
    with user.start("bisect", "--", "touch running; sleep 60") as process:
        wait_until(lambda: list(user.root.glob("temp/*/*/*/running")))
        process.send_signal(ending)
        assert b"Traceback" not in process.communicate(timeout=30)[1]

    assert process.returncode == 130
    assert not list((user.root / "temp").iterdir())


def test_a_monorepos_packages_can_be_linked_from_above_the_project(user):
    user.git("init", "-q")
    user.write("node_modules/dep/word", "good\n")
    user.write("web/a", "good\n")
    user.project /= "web"
    ask(user, "work", "echo bad >a")

    user.run("bisect", "--link", "../node_modules", "--", "cmp a ../node_modules/dep/word").expect()

    assert (
        "must be inside" in user.run("bisect", "--link", "../../home", "--", "true").expect(2).err
    )
