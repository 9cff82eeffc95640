"""What a subagent does in its copy comes out as if it had been done in the project."""

import glob
import json
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from refold.runtime import AccessChoice
from support.approvals import Answering
from support.project_files import hook, with_hooks
from support.sandboxed import require
from support.team import TeamScript, delegate, outcomes, says, work
from support.user import DONE, add_file, shell


def alone(user, *steps, task="Try", **options):
    script = TeamScript([delegate(("implementer", task)), DONE], {"Try": [*steps, DONE]})
    return script, outcomes(user, work(user, script, **options))["1"]


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
@pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])
def test_a_subagents_pytest_and_npm_test_exercise_its_own_edits(user, backend):
    require(backend)
    user.configure(f'sandbox_backend = "{backend}"')
    user.write(".gitignore", ".venv/\nnode_modules/\n")
    user.write("src/calc.py", "WHOSE = 'old'\n")
    user.write("test_calc.py", "import calc\ndef test(): assert calc.WHOSE == 'new'\n")
    venv.create(user.project / ".venv", symlinks=True)
    [site] = user.project.glob(".venv/lib/*/site-packages")
    user.env["WHERE_PYTEST_IS"] = packages = str(Path(pytest.__file__).parent.parent)
    (site / "calc.pth").write_text(f"{user.project}/src\n{packages}\n")
    user.write("lib/index.js", "console.log('node says old')\n")
    user.write("package.json", json.dumps({"scripts": {"test": "node node_modules/lib"}}))
    (user.project / "node_modules").mkdir()
    (user.project / "node_modules/lib").symlink_to("../lib")
    checks = (
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/bin/python -m pytest -q -p no:cacheprovider",
        "npm test --silent --no-update-notifier",
    )

    script, outcome = alone(user, shell("sed -i s/old/new/ src/calc.py lib/index.js", *checks))

    assert "1 passed" in script.told("Try") and "node says new" in script.told("Try")
    assert outcome == "applied" and user.read("src/calc.py") == "WHOSE = 'new'\n"


def test_the_projects_paths_lead_to_the_copy_and_the_copys_lead_back(user):
    user.write(".gitignore", "data/\n")
    user.write("data/in.csv", "1\n")
    user.write("a.txt", "a\n")

    def copy():
        return script.told("Try").partition("Try 修改")[2].partition("/a.txt")[0]

    task = f"Try 修改{user.project}/a.txt. Read {user.project}/data/in.csv. Not {user.project}2"
    steps = [
        lambda: shell(f"cd {copy()}; echo b >> a.txt; pwd > where; ln -s $PWD/a.txt link"),
        lambda: says(f"Changed {copy()}/a.txt"),
    ]
    script = TeamScript([delegate(("implementer", task)), DONE], {"Try": steps})
    work(user, script)

    assert f"Read {user.project}/data/in.csv. Not {user.project}2" in script.told("Try")
    assert user.read("link") == "a\nb\n" and user.read("where") == f"{user.project}\n"
    assert f"Changed {user.project}/a.txt" in script.told()


def test_an_allow_rule_covers_the_copy_of_a_project_with_glob_characters_in_its_path(user):
    user.project = user.project.rename(user.root / "[project]")
    user.configure(f'[rules]\nallow = ["edit({glob.escape(str(user.project))}/a.txt)"]\n')
    approver, access = Answering([]), AccessChoice(permission="ask")

    _, outcome = alone(user, add_file("a.txt", "a"), approver=approver, access=access)

    assert (outcome, approver.questions) == ("applied", [])


def test_large_files_are_made_moved_and_undone_like_any_other(user):
    user.write("old/big.bin", bytes(21 * 2**20))
    before = user.files()

    _, outcome = alone(user, shell("mv old new; cat new/big.bin > made.bin"))

    assert outcome == "applied" and sorted(user.files()) == ["made.bin", "new", "new/big.bin"]
    assert user.files()["new/big.bin"] == user.files()["made.bin"] == before["old/big.bin"]
    user.run("undo").expect()
    assert user.files() == before


def test_what_goes_with_the_copy_is_named_before_the_report(user):
    user.write(".gitignore", "dist/\n.cache/\n")
    script, _ = alone(user, shell("mkdir dist .cache; touch dist/report.html .cache/a"))
    assert (
        "done\nNot merged, and deleted with the subagent's copy: dist (ignored).\n" in script.told()
    )


def test_a_writable_folder_gives_no_way_past_the_merge(user):
    subprocess.run(["git", "init", "-q"], cwd=user.project, check=True)
    (cache := user.root / "cache").mkdir()
    before = user.files(git=True)
    touch = shell(f"touch {user.project}/a {user.project}/.git/hooks/pre-commit {cache}/a")

    alone(user, touch, access=AccessChoice(writable=("..", ".git", "../cache")))

    assert user.files(git=True) == before and (cache / "a").exists()


def test_hooks_find_their_ignored_scripts_and_act_on_the_copy(user):
    user.write(".gitignore", ".claude/\n")
    user.write(".claude/guard.sh", "exit 0")
    with_hooks(
        user,
        PreToolUse=hook('sh "$CLAUDE_PROJECT_DIR/.claude/guard.sh"', "Bash"),
        PostToolUse=hook(f"cd {user.project} && echo formatted > a.txt", "Bash"),
    )
    alone(user, shell("touch a.txt"))
    assert user.read("a.txt") == "formatted\n"


def test_a_guard_that_knows_only_the_projects_paths_stops_the_merge(user):
    guard = user.keep("guard.sh", f"! grep -q {user.project}/locked || {{ echo no >&2; exit 2; }}")
    user.env["WHERE_THE_GUARD_IS"] = str(guard.parent)
    with_hooks(user, PreToolUse=hook(f"sh {guard}", "Write|Edit"))

    assert alone(user, add_file("free.txt", "x"))[1] == "applied"
    script, outcome = alone(user, add_file("locked.txt", "x"))

    assert outcome == "denied" and list(user.files()) == ["free.txt"]
    assert "`refold diff " in script.told()
    user.run("replay", "last").expect()
