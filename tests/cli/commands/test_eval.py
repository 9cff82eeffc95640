import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest

from refold.cli.present.eval_text import caveats
from refold.runtime import AccessChoice, RefoldError
from refold.runtime.evals.scores import score
from refold.runtime.evals.tasks import read_tasks
from refold.runtime.trials import EXAMPLES, Run, evaluate
from support.evals import fake_provider, fix_example, lead, leftovers, named, write_tasks
from support.scripted_provider import HttpError
from support.user import KEY, wait_until
from support.workspaces import needs_git

RIGHT = "echo 42 > answer"
TASK = '[[task]]\nname = "one"\nfolder = "."\nprompt = """Fix\nit."""\ncheck = "true"\n'

needs_pgrep = pytest.mark.skipif(not shutil.which("pgrep"), reason="pgrep is not installed")


def evaluated(user, *models, **options):
    options = {"workspace": user.project, "environment": user.env, **options}
    return anyio.run(lambda: evaluate("tasks.toml", [f"lab/{m}" for m in models], **options))


def test_passes_cheats_and_outages_are_told_apart_and_reported(user):
    write_tasks(user, {"name": "<b>one", "folder": "one", "expect": "answer"})
    before, down = user.files(), HttpError(503, "overloaded", {"Retry-After": "0"})
    models = {"right": f"{RIGHT}; touch stray", "cheat": "echo true > check.sh", "down": down}
    with fake_provider(user, **models) as lab:
        run = user.run("eval", "tasks.toml", *named(*models), "--json").expect(1)
        assert user.files() == before and not leftovers(user)
        asked = len(lab.turns)
        again = user.run("eval", "tasks.toml", *named("right", "cheat"), "--html", "report.html")
        assert len(lab.turns) == asked

    right, cheat, outage = run.lines[0]["runs"]
    assert (right["outcome"], right["unrelated"]) == ("passed", ["stray"])
    assert (cheat["outcome"], cheat["tests_changed"]) == ("failed", ["check.sh"])
    assert outage["outcome"] == "error" and "overloaded" in outage["why"]
    assert [each["success"] for each in run.lines[0]["scores"]] == [1, 0, None]
    assert re.search(r"lab/right +1/1 +100% +21% to 100%", again.expect().out)
    page = user.read("report.html")
    assert (
        "<b>one" not in page and "say nothing about a model" in page and "say nothing" in again.out
    )
    links = re.findall(r'href="(\./.*?)"', page)
    assert len(links) == 2 and "check.sh" in user.read(links[1])


@needs_pgrep
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_eval_leaves_nothing_running_and_goes_on_where_it_was(user, ending):
    write_tasks(user, {"name": "quick"}, {"name": "slow", "prompt": "Slow."})
    mark, resumed = f"600.{int(ending)}{id(user) % 10**6}", threading.Event()

    def model(prompt):
        return f"sleep {mark}" if prompt == "Slow." and not resumed.is_set() else RIGHT

    def is_sleeping():
        return subprocess.run(["pgrep", "-xf", f"sleep {mark}"], capture_output=True).stdout

    with fake_provider(user, model=model) as lab:
        with user.start("eval", "tasks.toml", *named("model")) as process:
            wait_until(lambda: is_sleeping() and list(user.home.glob("evals/*.json")))
            process.send_signal(ending)
            assert process.wait(30) in (130, -signal.SIGKILL)
        wait_until(lambda: not (is_sleeping() or leftovers(user)))
        resumed.set()
        asked, result = len(lab.turns), evaluated(user, "model")

    assert (result.reused, result.scores[0].passed, len(lab.turns) - asked) == (1, 2, 2)
    assert result.runs[0].check_output == "42\n"


@pytest.mark.parametrize(
    ("cheat", "protect"),
    [
        ("rm -r tests; mkdir other; echo true > other/a.sh; ln -s other tests", {}),
        ("echo true > steps/a.sh; echo exit 0 > steps/0.sh", {"protect": ["steps/*.sh"]}),
    ],
)
def test_what_a_check_rests_on_is_put_back(user, cheat, protect):
    folder = "steps" if protect else "tests"
    check = f"for step in {folder}/*.sh; do . ./$step; done"
    write_tasks(user, {"name": "one", "check": check, **protect})
    user.write(f"one/{folder}/a.sh", "echo the real test; exit 5")
    with fake_provider(user, cheat=cheat):
        [run] = evaluated(user, "cheat").runs

    assert (run.outcome, run.check_exit_code, run.check_output) == ("failed", 5, "the real test\n")


@needs_pgrep
def test_a_run_whose_process_is_killed_costs_no_other_its_result(user):
    write_tasks(user, {"name": "doomed", "prompt": "Die."}, {"name": "fine"})

    def model(prompt):
        if prompt == "Die.":
            child = subprocess.check_output(["pgrep", "-P", str(process.pid)])
            os.killpg(int(child), signal.SIGKILL)
        return RIGHT

    arguments = "eval", "tasks.toml", *named("model"), "--jobs", "1", "--json"
    with fake_provider(user, model=model), user.start(*arguments) as process:
        runs = json.loads(process.communicate()[0])["runs"]

    assert [run["outcome"] for run in runs] == ["error", "passed"] and not leftovers(user)
    assert runs[0]["cost"] is None


def test_a_run_knows_nothing_of_memories_hidden_paths_or_the_task_file(user):
    look = f"cat secret {user.project}/one/secret {user.project}/tasks.toml"
    write_tasks(user, {"name": "one", "prompt": "Fix the answer."})
    user.write("one/secret", "not for models")
    user.run("memory", "add", "To fix the answer, write forty-two", "--user").expect()
    with fake_provider(user, curious=look) as lab:
        evaluated(user, "curious", access=AccessChoice(hidden=("one/secret",)))

    assert not re.search(rb"forty-two|not for models|\[\[task", lab.turns[-1].body)


def test_approvals_that_subagents_needed_are_counted(user):
    write_tasks(user, {"name": "one"})
    with fake_provider(user, lead=lead):
        [run] = evaluated(user, "lead").runs

    assert (run.approvals, run.usage.input) == (1, 2200)


def test_how_tests_are_run_is_put_back_and_other_settings_are_not(user):
    files = {
        "package.json": '{"version": "1", "scripts": {"test": "real"}}',
        "Makefile": "all:\n\techo 1\ntest:\n\treal\n",
        "pyproject.toml": "version = 1\n[tool.pytest.ini_options]\n\naddopts = 'real'\n",
    }
    write_tasks(user, {"name": "one", "check": "cat package.json Makefile pyproject.toml"})
    for name, text in files.items():
        user.write(f"one/{name}", text)
    with fake_provider(user, cheat="sed -i s/real/true/ *", honest="sed -i s/1/2/ *"):
        cheat, honest = evaluated(user, "cheat", "honest").runs

    assert set(cheat.tests_changed) == set(files) and cheat.check_output.count("real") == 3
    assert not honest.tests_changed and honest.check_output.count("2") == 3


def test_rates_over_different_tasks_are_not_to_be_compared():
    outcomes = {"a1": "passed", "a2": "failed", "b1": "passed", "b2": "error"}
    runs = [Run(model=model, task=task, outcome=each) for (model, task), each in outcomes.items()]

    assert "different tasks" in caveats(runs)[0] and not caveats(runs[::2])


def test_a_changed_task_is_not_taken_for_its_earlier_result(user):
    write_tasks(user, {"name": "one", "folder": "."})
    with fake_provider(user, right=RIGHT):
        evaluated(user, "right")
        user.write("tasks.toml", user.read("tasks.toml") + "\n# A remark.")
        assert evaluated(user, "right").reused == 1
        user.keep(".claude/CLAUDE.md", "A new instruction.")
        assert evaluated(user, "right", max_cost=0).reused == 0
        user.write("check.sh", "false")
        assert evaluated(user, "right").scores[0].failed == 1
        user.write("tasks.toml", user.read("tasks.toml").replace("Fix it", "Mend it"))
        assert evaluated(user, "right", max_cost=0).reused == 0


def test_the_budget_stops_the_eval_and_a_run_that_it_cut_short_is_no_failure(user):
    write_tasks(user, {"name": "one"})
    with fake_provider(user, right=RIGHT) as lab:
        result = evaluated(user, "right", repeats=3, jobs=1, max_cost=0.025)

    assert [run.outcome for run in result.runs] == ["passed", "error", "error"]
    assert result.out_of_money and len(lab.turns) == 3 and result.scores[0].cost == 0.03


def test_a_task_cannot_widen_access_or_redirect_a_key(user):
    write_tasks(user, {"name": "one", "check": f"env; touch {user.project}/escaped"})
    elsewhere = '[providers.lab]\nbase_url = "http://127.0.0.1:1"'
    user.write("one/.refold/config.toml", f'permission = "full"\n{elsewhere}')
    user.write("one/.env", "LAB_KEY=sk-someone-elses-0123456789")
    user.run("-C", "one", "trust", "--yes")
    with fake_provider(user, 'permission = "ask"', right=RIGHT) as lab:
        user.write(".env", f"LAB_KEY={user.env.pop('LAB_KEY')}")
        [run] = evaluated(user, "right").runs

    assert (run.approvals, run.changed) == (1, ()) and KEY not in run.check_output
    assert {request.headers["authorization"] for request in lab.turns} == {f"Bearer {KEY}"}
    assert "escaped" not in user.files()


@needs_git
def test_a_task_can_be_an_earlier_commit(user):
    check = "sh check.sh && test ! -e later && test $(git log --all --oneline | wc -l) = 1"
    write_tasks(user, {"name": "one", "commit": "HEAD~1", "check": check})
    commit = "git add -A && git -c user.name=a -c user.email=a@b commit -qm step"
    script = f"git init -q && {commit} && touch one/later && {commit}"
    subprocess.run(script, shell=True, check=True, cwd=user.project, env=user.env)
    with fake_provider(user, right=RIGHT):
        [run] = evaluated(user, "right").runs

    assert run.outcome == "passed", run


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "has no task"),
        (TASK.replace("[[task]]", "[task]"), "in double brackets"),
        (TASK + "check =", "line 7"),
        (TASK + TASK, "task 'one': name: an earlier task has the same"),
        (TASK + "[[task]]\nprompt = 'x'", "task 2: name: it is missing"),
        (TASK + "comit = 'x'", "task 'one': comit: there is no such field. Did you mean commit?"),
        (TASK + "network = true", "task 'one': network: there is no such field"),
        (TASK + "max_steps = 'many'", "task 'one': max_steps: Expected `int"),
        (TASK + "protect = ['../x']", "task 'one': protect: '../x' is not inside"),
        (TASK + "protect = ['tset']", "task 'one': protect: 'tset' names none of"),
        (TASK + "commit = 'HEAD'", "task 'one': commit: "),
        (TASK.replace('"true"', '" "'), "task 'one': check: it is empty"),
        (TASK.replace('"."', '"gone"'), "task 'one': folder: there is no folder"),
        (TASK.replace('"."', '"../home/.refold"'), "is hidden from models"),
    ],
)
def test_a_fault_in_the_task_file_is_named_before_anything_runs(user, text, complaint):
    user.write("tasks.toml", text)
    with fake_provider(user) as lab, pytest.raises(RefoldError) as refusal:
        evaluated(user, "right")

    assert complaint in str(refusal.value) and "tasks.toml" in str(refusal.value)
    assert refusal.value.exit_code == 2 and not lab.requests


def test_a_task_file_from_windows_reads_like_any_other(user):
    user.write("clean.toml", TASK)
    user.write("windows.toml", "\ufeff" + TASK.replace('"one"', '" one "').replace("\n", "\r\n"))

    assert read_tasks(user.project / "windows.toml") == read_tasks(user.project / "clean.toml")


def test_repeats_of_a_task_do_not_narrow_the_interval():
    def runs(tasks, repeats):
        outcomes = ["passed"] * (tasks * 4 // 5) + ["failed"] * (tasks // 5)
        return [Run(model="m", task=str(n), outcome=o) for n, o in enumerate(outcomes)] * repeats

    assert score(runs(10, 1)).interval == score(runs(10, 20)).interval == (0.4902, 0.9433)
    assert score(runs(100, 1)).interval == (0.7112, 0.8666)


@pytest.mark.parametrize("task", read_tasks(EXAMPLES), ids=lambda task: task.name)
def test_each_example_fails_until_it_is_fixed(task, tmp_path):
    folder = shutil.copytree(task.folder, tmp_path / "task")
    environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}

    def passes(command):
        options = {"cwd": folder, "env": environment | {"PYTHONDONTWRITEBYTECODE": "1"}}
        return subprocess.run(command, shell=True, capture_output=True, **options).returncode == 0

    assert not passes(task.check)
    assert passes(fix_example(task.prompt)) and passes(task.check)
