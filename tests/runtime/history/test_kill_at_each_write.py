"""A revert, and an undo and a redo with git, are killed at one file operation after another.

Set REFOLD_KILL_STEP=1 to try every operation.
"""

import os
import shutil
import subprocess
import sys
from itertools import count

import pytest

from support.user import DONE, shell

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")

STEP = int(os.environ.get("REFOLD_KILL_STEP", "17"))
# Runs refold, and exits just before its Nth change to a name in the project.
KILLED = """
import os, runpy, sys
left, project = int(sys.argv.pop(1)), os.getcwd()
def hook(event, arguments):
    global left
    if event in ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "os.chmod"):
        left -= str(arguments[0]).startswith(project)
        if not left:
            os._exit(9)
sys.addaudithook(hook)
runpy.run_module("refold.cli", run_name="__main__")
"""
STATE = "git fsck --no-dangling; git show-ref --head; git status -sb; git stash list; find .git"


def state(user):
    said = subprocess.check_output(["sh", "-ec", STATE], cwd=user.project, env=user.env, text=True)
    lines = said.splitlines()
    left = [line for line in lines if line.endswith(".lock") or "refold" in line]
    return [line for line in lines if not line.startswith(".git")], left, user.files()


@pytest.mark.parametrize(
    ("forth", "back"), [("undo --git", "redo"), ("redo", "undo --git"), ("revert --turn 1", "undo")]
)
def test_running_it_again_finishes_it(user, forth, back):
    user.keep(".gitconfig", "[user]\nname = T\nemail = t@example.invalid\n")
    setup = "git init -qb main; seq 9 > a; seq 9 > b; git add .; git commit -qm1; echo 0 >> b"
    subprocess.check_call(["sh", "-ec", setup], cwd=user.project, env=user.env)
    user.work("First.", [shell("sed -i 1d a; mkdir new; touch new/1 new/2"), DONE])
    second = (
        "git stash -q -- b && git switch -qc x/y && echo 0 >> a && git commit -qam2 && git tag t"
    )
    user.work("Second.", [shell(second), DONE], resume="last")
    if forth == "redo":
        user.run(*back.split()).expect()
    before = state(user)
    user.run(*forth.split()).expect()
    after = state(user)

    for operations in count(1 + STEP // 3, STEP):
        user.run(*back.split()).expect()
        assert state(user) == before
        command = [sys.executable, "-c", KILLED, str(operations), *forth.split()]
        run = subprocess.run(command, cwd=user.project, env=user.env, capture_output=True)
        if run.returncode != 9:
            break
        user.git("fsck", "--no-dangling")
        user.run(*forth.split()).expect()
        assert state(user) == after, operations
    assert run.returncode == 0 and operations > STEP
    print(f"{operations // STEP} kills")
