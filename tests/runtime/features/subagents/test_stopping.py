import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from support.scripted_provider import HttpError
from support.team import TeamScript, delegate, events_of, outcomes, says, work
from support.user import DONE, add_file, shell, wait_until

TASKS = [
    ("implementer", "Quick", "quick"),
    ("implementer", "Slow", "slow"),
    ("tester", "Last", "last", ["quick", "slow"]),
]


def stopped_in_the_middle(user, script, how):
    def is_in_the_middle():
        folders = [path.read_text() for path in user.home.glob("trees/*")]
        has_written = any(folder and Path(folder, "slow.txt").exists() for folder in folders)
        return has_written and any(b'"applied"' in log.read_bytes() for log in user.logs())

    with user.asking("go", script) as process:
        wait_until(is_in_the_middle)
        process.send_signal(how)
        process.wait(30)


@pytest.mark.parametrize(
    ("how", "again"),
    [
        (signal.SIGKILL, delegate(resume=True)),
        (signal.SIGKILL, delegate(*TASKS)),
        (signal.SIGINT, delegate(resume=True)),
    ],
)
def test_a_stopped_team_goes_on_with_nothing_lost_and_nothing_run_twice(user, how, again):
    script = TeamScript(
        [delegate(*TASKS), again, DONE],
        {
            "Quick": [shell("echo once >> quick.txt"), says("Quick is in.")],
            "Slow": [shell("echo once >> slow.txt; sleep 60"), add_file("rest.txt", "x"), DONE],
            "Last": [shell("cat quick.txt slow.txt > both.txt"), DONE],
        },
    )
    stopped_in_the_middle(user, script, how)
    assert list(user.files()) == ["quick.txt"]
    if how == signal.SIGKILL:  # As when the kill comes while a copy is being made.
        (user.home / "trees/0123456789ab").write_text(str(user.root / "half-made"))

    result = user.ask("go on", script, "--continue", "--mode", "json").expect().lines[-1]

    assert b"Quick is in." in script.requests[None][1].body
    assert user.read("both.txt") == "once\nonce\n" and user.read("rest.txt") == "x\n"
    assert len(script.requests["Quick"]) == 2 and "Quick is in." in script.told("Last")
    lead = result["session"]
    assert set(outcomes(user, lead).values()) == {"applied"}
    assert len(events_of(user, lead, "task_stepped")) == 7
    folders = {events_of(user, log.stem)[0]["workspace"] for log in user.logs()}
    assert [folder for folder in folders if Path(folder).exists()] == [str(user.project)]
    assert not list(user.home.glob("trees/*"))
    user.run("replay", lead).expect()
    user.run("rollback", lead, "--to", "start").expect()
    assert user.files() == {}


def test_a_task_that_was_done_is_run_again_when_nothing_was_stopped(user):
    look = delegate(("explorer", "Look"))
    script = TeamScript([look, look, delegate(resume=True), DONE], {"Look": [DONE, says("New.")]})
    user.ask("go", script).expect()
    assert "New." in script.told() and "No task is waiting" in script.told()


def cleaned(root):
    for path in [path for path in root.rglob("*") if path.is_file()]:
        path.unlink()


@pytest.mark.parametrize("lose", [shutil.rmtree, cleaned])
def test_what_a_stopped_copy_has_lost_or_may_no_longer_see_is_not_deleted(user, lose):
    user.write("mine.txt", "mine\n")
    user.write("private/plans.txt", "plans\n")
    slow = [add_file("first.txt", "1"), shell("touch slow.txt; sleep 60"), shell("true"), DONE]
    script = TeamScript(
        [delegate(*TASKS[:2]), delegate(resume=True), DONE],
        {"Quick": [add_file("quick.txt", "q"), DONE], "Slow": slow},
    )
    stopped_in_the_middle(user, script, signal.SIGKILL)
    for record in user.home.glob("trees/*"):
        with suppress(FileNotFoundError):
            lose(Path(record.read_text()).parents[1])
    user.configure('hidden = ["private"]')

    user.ask("go on", script, "--continue").expect()

    assert {"mine.txt", "private/plans.txt", "first.txt", "quick.txt"} <= user.files().keys()
    assert "working directory is now" not in script.told("Slow")


def test_a_stopped_task_keeps_its_work_when_it_is_resumed_in_other_words(user):
    again = delegate(("implementer", "Finish, in French", "a"), resume=True)
    script = TeamScript(
        [delegate(("implementer", "Begin", "a")), again, DONE],
        {"Begin": [add_file("a.txt", "a"), HttpError(400, "down"), DONE]},
    )
    work(user, script)
    assert user.read("a.txt") == "a\n" and "in French" in script.told("Begin")
