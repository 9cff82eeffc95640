import json
import time

import pytest

from refold.events import types as ev
from refold.events.values import Confinement
from support import showcase
from support.approvals import YES, command, opened, turn
from support.approvals import call as calling
from support.foreign_logs import append_lines
from support.logs import call, new_journal, reply
from support.recorded import pause
from support.scripted_provider import Reply
from support.user import DONE, User, shell


@pytest.fixture(scope="module")
def worked(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("showcase"))
    showcase.record(user)
    return user


def report(user, *args, code=0):
    return json.loads(user.run("audit", "--json", *args).expect(code).out)


def of_kind(kind, found):
    return [entry for entry in found["entries"] if entry["kind"] == kind]


def commands(found):
    return [entry["command"] for entry in of_kind("call", found)]


def changes(found):
    return [(file["path"], file["by"]) for entry in found["entries"] for file in entry["files"]]


def test_each_command_has_its_exit_code_and_confinement(worked):
    ran = [entry for entry in of_kind("call", report(worked)) if entry["command"]]
    logged = [event for event in worked.events("tool_started") if "command" in event]

    assert [entry["exit_code"] for entry in ran] == [1, 0, 0, 0, 0, 0]
    assert [(entry["seq"], entry["command"], entry["confinement"]) for entry in ran] == [
        (event["seq"], event["command"], event["confinement"]) for event in logged
    ]


def test_each_changed_file_says_whose_doing_it_was(worked):
    assert sorted(changes(report(worked))) == [
        ("CHANGES.md", "agent"),
        ("test_totals.py", "agent"),
        ("test_totals.py", "rollback"),
        ("totals.py", "agent"),
        ("totals.py", "agent"),
        ("totals.py", "rollback"),
        ("totals.py", "user"),
    ]


def test_the_text_marks_an_abandoned_branch_and_counts_its_cost(worked):
    text = worked.run("audit").expect().out

    assert "(abandoned) turn 2: Rename VAT" in text
    assert "D test_totals.py  by the agent" in text
    assert "workspace-write, no network" in text
    cost = sum(event["cost"] for event in worked.events("model_replied"))
    assert text.splitlines()[-1].split() == ["cost", f"${cost:.4f}"]


def test_filters_choose_by_tool_path_and_time(worked):
    undone = worked.events("rolled_back")[0]
    moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(undone["ts"] // 1000))
    moment += f".{undone['ts'] % 1000:03}Z"

    assert changes(report(worked, "--tool", "apply_patch", "--path", "./totals.py")) == [
        ("totals.py", "agent")
    ]
    assert changes(report(worked, "--path", "*.md")) == [("CHANGES.md", "agent")]
    assert report(worked, "--path", "total")["entries"] == []
    before, after = (report(worked, flag, moment)["entries"] for flag in ("--until", "--since"))
    assert before and after[0]["seq"] == undone["seq"]
    assert before + after == report(worked, "--since", "2h")["entries"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [(["--since", "teatime"], "--since"), (["last", "--all"], "--all"), (["zz"], "no session")],
)
def test_bad_arguments_are_named(worked, args, cause):
    assert cause in worked.run("audit", *args).expect(2).err


def test_redo_brings_a_branch_back_and_restoring_only_files_abandons_none(user):
    def abandoned():
        return [entry["text"] for entry in of_kind("prompt", report(user)) if entry["abandoned"]]

    user.work("one", [shell("touch a"), DONE])
    user.work("two", [shell("touch b"), DONE], resume="last")
    user.run("rollback", "--to", "start").expect()
    assert abandoned() == ["one", "two"]
    user.run("redo").expect()
    user.run("rollback", "--to", "start", "--only", "files").expect()
    assert abandoned() == []


def test_a_project_counts_what_forks_inherited_once_even_without_their_parent(user):
    user.work("one", [shell("echo parent"), DONE])
    parent = user.log.stem
    for name in ("left", "right"):
        fork = user.run("fork", parent).expect().out.strip()
        user.work(name, [shell(f"echo {name}"), DONE], resume=fork)

    alone = report(user, fork)
    assert [entry["inherited"] for entry in of_kind("call", alone)] == [True, False]
    assert alone["steps"] == 2
    for _ in range(2):
        found = report(user, "--all")
        assert commands(found) == ["echo parent", "echo left", "echo right"]
        assert found["steps"] == 6
        (user.home / "sessions" / f"{parent}.jsonl").unlink(missing_ok=True)


def test_a_damaged_log_hides_neither_its_valid_start_nor_the_others(user):
    user.work("one", [shell("echo early"), shell("echo late"), DONE])
    damaged = user.log
    damaged.write_bytes(damaged.read_bytes().replace(b"echo late", b"echo lies"))
    user.work("two", [shell("echo other"), DONE])

    found = report(user, "--all", code=1)

    assert commands(found) == ["echo early", "echo other"]
    assert len(found["problems"]) == 1 and damaged.stem in found["problems"][0]


def test_overlapping_calls_keep_their_own_approvals_connections_and_results(user):
    path = user.home / "sessions" / "abc.jsonl"
    journal = new_journal(path, user.project)
    journal.append(ev.UserMessage(text="Go."))
    journal.append(reply(call("a", "pip list"), call("b", "make"), call("c", "git push")))
    journal.close()
    online = Confinement("bubblewrap", network=True)
    append_lines(
        path,
        ev.ApprovalDecided(call_id="a", decision="allowed", by="rule", rule="pip *", asked="net"),
        ev.ToolStarted(call_id="a", tool="exec_command", command="pip list", confinement=online),
        ev.ToolStarted(call_id="b", tool="exec_command", command="make"),
        ev.ConnectionMade(call_id="a", host="example.test", port=443, allowed=True),
        {"type": "from_the_future"},
        ev.ToolFinished(call_id="b", outcome="failed", exit_code=2),
        ev.ToolFinished(call_id="a", outcome="ok", exit_code=0),
        ev.ApprovalDecided(call_id="c", decision="denied", by="user", asked="net", reason="no"),
        ev.ToolFinished(call_id="c", outcome="refused"),
    )

    assert [
        (c["command"], c["exit_code"], [a["by"] for a in c["approvals"]], len(c["connections"]))
        for c in of_kind("call", report(user))
    ] == [("pip list", 0, ["rule"], 1), ("make", 2, [], 0), ("git push", None, ["user"], 0)]
    text = user.run("audit").expect().out
    assert "allowed by the rule `pip *`: net" in text
    assert "refused, never started" in text
    assert "open to 1 command, not recorded for 1; reached example.test:443" in text


def test_a_model_switch_is_listed_and_each_model_has_its_own_total(user):
    user.work("one")
    user.work("two", resume="last", model="deepseek/other")

    models = [entry["model"]["id"] for entry in of_kind("model", report(user))]

    assert models == ["deepseek-flash", "other"]
    assert user.run("audit").expect().out.count("1 request,") == 2


def test_a_command_is_shown_whole_and_cannot_draw_on_the_terminal_or_forge_an_entry(user):
    forged = "     9  12:00:00  command  exit 0"
    user.work("go", [shell(f": '\x1b[2J\r\n{forged}' {'x' * 500}; touch $'a\\nb'"), DONE])

    text = user.run("audit").expect().out

    assert "\x1b" not in text and f"\n{forged}" not in text
    assert "x" * 500 in text and "A a\\nb" in text


def test_an_export_is_audited_like_its_session(worked, tmp_path):
    worked.run("export", "last", "-o", tmp_path / "session.refold").expect()
    stranger = User(tmp_path / "stranger")

    assert commands(report(stranger, tmp_path / "session.refold")) == commands(report(worked))


def test_a_job_is_one_command_with_its_exit_code_and_all_that_it_was_fed(user):
    fed = calling("write_stdin", session_id=1, chars="touch a; exit 4\n", yield_time_ms=30_000)
    turn(user, command("sh", stdin=True, yield_time_ms=0), fed, command("true"))
    outcome = turn(user, resume="last")

    job, feeding, _ = of_kind("call", report(user))

    assert (job["job"], job["outcome"], job["exit_code"]) == (1, "failed", 4)
    assert feeding["command"] is None and [file["path"] for file in feeding["files"]] == ["a"]
    text = user.run("audit").expect().out
    assert "touch a; exit 4" in text and "2 run, 1 did not succeed" in text
    assert not any("is gone" in note for note in outcome.said)


def test_an_accepted_plan_and_the_change_of_mode_are_listed(user):
    turn(user, Reply("A plan."), answers=[YES], permission="plan")

    events = [entry["event"] for entry in of_kind("permission", report(user))]

    assert [event["type"] for event in events] == ["approval_decided", "access_set"]
    text = user.run("audit").expect().out
    assert "allowed by user: the plan" in text and "1 allowed, 0 denied" in text


@pytest.mark.anyio
async def test_a_job_and_its_ignored_files_are_listed_under_the_call_that_started_it(user):
    user.write(".gitignore", "data/\n")
    user.write("data/private-name.csv", "1\n")
    job = f"{pause(user)}; echo late > late.txt; find data -type f -delete"
    script = [command(job, yield_time_ms=100), command(f"touch {user.project}/next"), DONE]
    async with opened(user, script) as (session, _):
        await session.run("Go.")
        (user.root / "go").touch()
        for alive in list(session.context.jobs.alive.values()):
            await alive.process.wait_for_all()

    [started] = of_kind("call", report(user, "--path", "data/private-name.csv"))
    assert (started["command"], started["ignored"]) == (job, {"data": 1})
    assert changes(report(user)) == [("late.txt", "agent"), ("next", "agent")]
    text = user.run("audit").expect().out
    assert "private backup: data (1 path)" in text and "private-name" not in text
    blamed = json.loads(user.run("blame", "late.txt", "--json").expect().out)
    assert blamed[0]["seq"] == started["seq"]
