import shutil

import pytest

from support.terminal import ENTER, terminal
from support.user import DONE, shell

LINES = "".join(f"line {number}\n" for number in range(1, 41))


def steps(*commands):
    return [step for command in commands for step in (shell(command), DONE)]


def test_hunks_are_reviewed_one_by_one_and_one_undo_takes_the_review_back(user):
    user.write("a.txt", LINES)
    with terminal(user, steps("sed -i 's/^line [12]0$/& new/' a.txt; echo x > made")) as t:
        t.ask("First.")
        after = user.files()
        t.send("/revert")
        t.choose("Review all changes")
        for number, key in [(1, "n"), (2, "b"), (1, "y"), (2, "n"), (3, "n")]:
            t.see(f"hunk {number} of 3")
            t.press(key, ENTER)
            t.lose_sight_of(f"hunk {number} of 3")
        t.choose("Revert 2 hunks")
        t.see("/undo takes this back")
        assert user.read("a.txt") == LINES.replace("10", "10 new") and "made" not in user.files()
        t.send("/show a.txt --at start")
        t.see("line 40")
        t.send("/undo")
        t.choose("Files and conversation")
        t.see("The conversation is at turn 1")
    assert user.files() == after


def test_a_turn_that_later_work_depends_on_names_it(user):
    with terminal(user, steps("echo 1 > a; echo 1 > b", "echo 2 >> a")) as t:
        t.ask("First.")
        t.ask("Second.")
        t.send("/revert 1")
        t.see('turn 2, "Second."')
        t.choose("Keep them")
        t.choose("Revert turn 1")
        t.see("Reverted turn 1")
    assert list(user.files()) == ["a"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_preview_of_an_undo_offers_git_and_redo_restores_it(user):
    user.keep(".gitconfig", "[user]\nname = T\nemail = t@example.invalid\n")
    user.git("init", "-qb", "main")
    user.git("commit", "-qm", "Start", "--allow-empty")
    with terminal(user, steps("touch a && git add a && git commit -qm Agent")) as t:
        t.ask("First.")
        for times, (command, subject) in enumerate([("/undo", "Start"), ("/redo", "Agent")], 1):
            t.send(command)
            t.see("git: move branch main", times)
            t.choose("Files, conversation and git")
            t.see("and git's state", times)
            assert user.git("log", "-1", "--format=%s") == subject
            assert user.git("status", "--short") == ""
