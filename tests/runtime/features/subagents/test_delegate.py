import json
import subprocess
import threading
from pathlib import Path

import pytest

from support.approvals import call, command
from support.project_files import hook, with_hooks
from support.sandboxed import require
from support.scripted_provider import HttpError, Patch, Reply, Usage
from support.team import (
    TeamScript,
    delegate,
    events_of,
    outcomes,
    says,
    waiting_for,
    work,
)
from support.user import DONE, KEY, add_file, shell


def edit(name, old, new):
    text = f"*** Begin Patch\n*** Update File: {name}\n-{old}\n+{new}\n*** End Patch"
    return Reply(calls=[Patch(text)])


def test_four_implementers_work_at_once_and_one_undo_takes_all_back(user):
    user.write("shared.txt", "".join(f"line {n}\n" for n in range(8)))
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@b commit -qm first"):
        subprocess.run(["git", *words.split()], cwd=user.project, check=True)
    user.write("uncommitted.txt", "mine\n")
    before, together = user.files(git=True), threading.Barrier(4, timeout=30)

    def steps(n):
        look = shell(f"cp uncommitted.txt copy{n}.txt")
        change = edit("shared.txt", f"line {2 * n}", f"by {n}")
        return [lambda: (together.wait(), look)[1], change, says(f"Did {n}.")]

    lead = [delegate(*(("implementer", f"Part {n}") for n in range(4))), DONE]
    script = TeamScript(lead, {f"Part {n}": steps(n) for n in range(4)})
    run = user.ask("the secret goal", script).expect()

    assert user.read("shared.txt") == "".join(f"by {n}\nline {2 * n + 1}\n" for n in range(4))
    assert [user.read(f"copy{n}.txt") for n in range(4)] == ["mine\n"] * 4
    told = script.told()
    assert sorted(range(4), key=lambda n: told.index(f"Did {n}.")) == [0, 1, 2, 3]
    assert "the secret goal" not in script.told("Part 0")
    assert "cp uncommitted.txt copy2.txt" in run.err
    assert "the secret goal" in user.run("blame", "shared.txt").expect().out
    user.run("undo").expect()
    assert user.files(git=True) == before


def test_subagents_are_linked_both_ways_never_last_and_leave_no_folder(user):
    script = TeamScript(
        [delegate(("explorer", "Look"), ("tester", "Check")), DONE],
        {"Look": [DONE], "Check": [shell("true"), DONE]},
    )
    lead = user.ask("go", script, "--mode", "json").expect().lines[-1]["session"]

    children = [events_of(user, each["session"]) for each in events_of(user, lead, "task_finished")]
    assert [child[0]["parent"] for child in children] == [lead, lead]
    assert not any("delegate" in json.dumps(child[0]["tools"]) for child in children)
    folders = {child[0]["workspace"] for child in children} - {str(user.project)}
    assert [Path(folder).exists() for folder in folders] == [False]
    for child in children:
        user.home.joinpath("sessions", f"{child[0]['session']}.jsonl").touch()
    assert json.loads(user.run("status", "last", "--json").expect().out)["session"] == lead


@pytest.mark.parametrize("role", ["explorer", "reviewer"])
def test_readers_cannot_write_even_with_full_permission(user, role):
    leaving = command("touch out.txt", outside_sandbox=True)
    steps = [shell("touch a.txt"), add_file("b.txt", "b"), leaving, DONE]
    script = TeamScript([delegate((role, "Look")), DONE], {"Look": steps})

    user.ask("go", script, "--permission", "full").expect()

    assert user.files() == {}
    assert len(script.requests["Look"]) == 4


def test_an_implementer_cannot_write_the_parents_folder(user):
    script = TeamScript(
        [delegate(("implementer", "Try")), DONE],
        {"Try": [shell(f"touch {user.project}/direct.txt"), DONE]},
    )
    work(user, script)
    assert user.files() == {}


def test_a_conflict_writes_nothing_of_that_task_and_gives_the_lead_its_diff(user):
    user.write("a.txt", "old\n")
    first_is_in = lambda: user.read("a.txt") == "first\n"  # noqa: E731
    script = TeamScript(
        [delegate(("implementer", "One"), ("implementer", "Two")), DONE],
        {
            "One": [
                waiting_for(lambda: script.requests["Two"], edit("a.txt", "old", "first")),
                DONE,
            ],
            "Two": [
                edit("a.txt", "old", "second"),
                add_file("other.txt", "x"),
                waiting_for(first_is_in, DONE),
            ],
        },
    )
    session = work(user, script)

    assert outcomes(user, session) == {"1": "applied", "2": "conflict"}
    assert list(user.files()) == ["a.txt"] and first_is_in()
    assert "-old\n+second\n" in script.told() and "+++ b/other.txt" in script.told()


def test_the_users_edit_during_the_call_is_kept_also_by_undo(user):
    user.write("a.txt", "one\ntwo\nthree\n")

    def meanwhile():
        user.write("a.txt", "one\ntwo\nMINE\n")
        return DONE

    lead = [delegate(("implementer", "Edit")), DONE]
    work(user, TeamScript(lead, {"Edit": [edit("a.txt", "one", "ONE"), meanwhile]}))

    assert user.read("a.txt") == "ONE\ntwo\nMINE\n"
    user.run("undo").expect()
    assert user.read("a.txt") == "one\ntwo\nMINE\n"


def test_caches_and_ignored_by_products_cause_no_conflict(user):
    user.write(".gitignore", ".coverage\n")
    together = threading.Barrier(2, timeout=30)

    def steps(n):
        litter = f"echo {n} > .coverage; mkdir __pycache__; echo {n} > __pycache__/m.pyc; touch {n}"
        return [lambda: (together.wait(), shell(litter))[1], DONE]

    lead = [delegate(("implementer", "Part A"), ("tester", "Part B")), DONE]
    session = work(user, TeamScript(lead, {"Part A": steps(1), "Part B": steps(2)}))

    assert outcomes(user, session) == {"1": "applied", "2": "applied"}
    assert sorted(user.files()) == [".coverage", ".gitignore", "1", "2"]


def test_what_a_background_job_wrote_is_part_of_the_result(user):
    slow = command("sleep 0.3; echo late > late.txt; sleep 30", yield_time_ms=1)
    wait = shell("until [ -e late.txt ]; do sleep 0.05; done")
    lead = [delegate(("implementer", "Slow")), DONE]
    work(user, TeamScript(lead, {"Slow": [slow, wait, DONE]}))
    assert user.read("late.txt") == "late\n"


def test_a_task_gets_the_files_and_the_reports_of_those_that_it_comes_after(user):
    script = TeamScript(
        [delegate(("implementer", "Use", "use", ["make"]), ("implementer", "Make", "make")), DONE],
        {
            "Make": [add_file("lib.txt", "lib"), says("It is in lib.txt")],
            "Use": [shell("cp lib.txt app.txt"), DONE],
        },
    )
    work(user, script)
    assert user.read("app.txt") == "lib\n"
    assert "It is in lib.txt" in script.told("Use")


def test_a_failure_skips_what_needs_it_and_loses_no_other_result(user):
    tasks = [
        ("implementer", "Breaks", "a"),
        ("implementer", "Gives up", "b"),
        ("implementer", "Needs", "c", ["b"]),
        ("implementer", "Works", "d"),
    ]
    script = TeamScript(
        [delegate(*tasks), DONE],
        {
            "Breaks": [add_file("a.txt", "a"), HttpError(400, "no such thing")],
            "Gives up": [add_file("b.txt", "half"), says("**FAILED**: too hard")],
            "Works": [add_file("d.txt", "d"), DONE],
        },
    )
    session = work(user, script)

    assert outcomes(user, session) == {
        "a": "stopped",
        "b": "failed",
        "c": "skipped",
        "d": "applied",
    }
    assert list(user.files()) == ["d.txt"]
    assert all(text in script.told() for text in ("no such thing", "+half", "new plan"))


@pytest.mark.parametrize(
    ("tasks", "named"),
    [
        ([("explorer", "x", "a", ["b"]), ("explorer", "y", "b", ["a"])], "cycle: a -> b -> a"),
        ([("explorer", "x", "a", ["a"])], "cycle: a -> a"),
        ([("explorer", "x"), ("architect", "y")], "unknown role 'architect'"),
        ([("explorer", "x", "a", ["ghost"])], "'ghost', which is no task"),
        ([("explorer", "x", "a"), ("explorer", "y", "a")], "Two tasks have the id 'a'"),
        ([("explorer", " ")], "Task '1' needs a text"),
        ([("explorer", "x", "../up")], "The id '../up'"),
        ([("explorer", "x")] * 31, "1 to 30 tasks"),
        ([], "1 to 30 tasks"),
    ],
)
def test_a_bad_graph_is_refused_by_name_before_anything_runs(user, tasks, named):
    script = TeamScript([delegate(*tasks), DONE], {})
    work(user, script)
    assert named in script.told()
    assert len(user.logs()) == 1


def test_no_more_than_four_run_at_once(user):
    lead = [delegate(*(("explorer", f"Look {n}") for n in range(6))), DONE]
    session = work(user, TeamScript(lead, {f"Look {n}": [DONE] for n in range(6)}, delay_s=0.05))

    running, most = 0, 0
    for event in events_of(user, session):
        running += {"task_started": 1, "task_finished": -1}.get(event["type"], 0)
        most = max(most, running)
    assert most == 4


def test_each_request_of_a_subagent_counts_once_in_the_totals_and_in_usage(user):
    paid = Reply(text="Found.", usage=Usage(input=1000, output=70))
    lead = [delegate(("explorer", "Part A"), ("explorer", "Part B")), DONE]
    run = user.ask(
        "go", TeamScript(lead, {"Part A": [paid], "Part B": [paid]}), "--mode", "json"
    ).expect()

    result = run.lines[-1]
    assert result["usage"] == {"input": 2200, "cache_read": 0, "output": 160}
    everything = json.loads(user.run("usage", "--json").expect().out)["total"]
    assert (everything["usage"]["input"], everything["cost"]) == (2200, result["cost"])


def test_subagents_stop_at_the_parents_limit_and_go_on_once_it_is_raised(user):
    tasks = [("implementer", f"Part {n}") for n in range(4)]
    parts = {f"Part {n}": [shell(f"echo once >> {n}.txt"), DONE] for n in range(4)}
    script = TeamScript([delegate(*tasks), delegate(resume=True), DONE], parts)

    run = user.ask("go", script, "--max-steps", "4").expect(3)
    assert len(run.requests) == 4

    user.ask("more", script, "--continue", "--max-steps", "20").expect()
    assert [user.read(f"{n}.txt") for n in range(4)] == ["once\n"] * 4
    user.run("replay", "last").expect()


def test_a_subagent_keeps_to_the_rules_and_the_hidden_paths_of_the_project(user):
    user.write("private/plans.txt", "classified\n")
    user.write(".refold/config.toml", 'hidden = ["private"]\n[rules]\ndeny = ["run(touch *)"]\n')
    user.configure('[rules]\ndeny = ["edit(locked.txt)"]\n')
    peek = shell(f"cat private/plans.txt {user.project}/private/plans.txt", "touch no.txt")
    sly = shell("python3 -c \"open('locked' + '.txt', 'w')\"")
    script = TeamScript([delegate(("implementer", "Try")), DONE], {"Try": [peek, sly, DONE]})

    session = work(user, script)

    assert "classified" not in script.told("Try") and "deny run(touch *)" in script.told("Try")
    assert outcomes(user, session) == {"1": "denied"}
    assert not {"no.txt", "locked.txt"} & user.files().keys()


def test_a_key_in_the_projects_dotenv_serves_subagents_and_is_masked(user):
    user.write(".env", f"DEEPSEEK_API_KEY={user.env.pop('DEEPSEEK_API_KEY')}\n")
    show = shell(f"cat .env {user.project}/.env")
    script = TeamScript([delegate(("tester", "Show")), DONE], {"Show": [show, DONE]})
    assert outcomes(user, work(user, script)) == {"1": "done"}
    assert not any(KEY.encode() in log.read_bytes() for log in user.logs())
    assert KEY not in script.told("Show")


def test_a_subagents_command_cannot_read_the_key_in_the_projects_dotenv(user):
    require("bubblewrap")
    user.env["SHOWN_TO_COMMANDS"] = str(user.root)
    user.write(".env", f"DEEPSEEK_API_KEY={user.env.pop('DEEPSEEK_API_KEY')}\n")
    user.write("plain.txt", "readable\n")
    # Reversed text gets past the masking, so only the sandbox can keep the key out.
    show = shell(f"cat .env {user.project}/.env {user.project}/plain.txt | rev")
    script = TeamScript([delegate(("tester", "Show")), DONE], {"Show": [show, DONE]})

    assert outcomes(user, work(user, script)) == {"1": "done"}
    assert "readable"[::-1] in script.told("Show") and KEY[::-1] not in script.told("Show")


def test_guard_hooks_hold_in_a_subagent_whose_end_is_a_subagent_stop(user):
    again = "grep -q 'active\": true' || { echo 'Run the tests' >&2; exit 2; }"
    with_hooks(
        user,
        PreToolUse=hook("echo forbidden >&2; exit 2", "Bash"),
        SubagentStop=hook(again),
        Stop=hook("echo stop >> stops"),
    )
    steps = [shell("touch a.txt"), DONE, says("Ran them.")]
    script = TeamScript([delegate(("implementer", "Try")), DONE], {"Try": steps})
    work(user, script)

    assert all(text in script.told("Try") for text in ("forbidden", "Run the tests"))
    assert "Ran them." in script.told()
    assert list(user.files()) == ["stops"] and user.read("stops") == "stop\n"


def test_a_lone_dependency_is_kept_and_an_unknown_field_is_never_dropped(user):
    needs = {"role": "explorer", "task": "Look", "needs": ["a"]}
    fine = delegate(("explorer", "Use", "use", "look"), ("explorer", "Look", "look", ""))
    lead = [call("delegate", tasks=[needs], review=None), fine, DONE]
    script = TeamScript(lead, {"Look": [says("It is blue")], "Use": [DONE]})
    work(user, script)
    assert "no argument 'needs'" in script.told() and "It is blue" in script.told("Use")


def test_long_reports_hide_no_tasks_outcome(user):
    long = says("a line\n" * 3000)
    crew = {"Part 1": [long], "Part 2": [says("FAILED")], "Part 3": [long]}
    script = TeamScript([delegate(*(("explorer", name) for name in crew)), DONE], crew)
    work(user, script)
    assert "1 done, 2 failed, 3 done" in script.told()
