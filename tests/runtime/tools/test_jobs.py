import shutil
import subprocess

import anyio
import pytest

from refold.events import types as ev
from support.approvals import YES, call, command, opened, turn
from support.rules import texts
from support.sandboxed import require
from support.scripted_provider import Reply
from support.user import DONE, KEY, shell, wait_until

pytestmark = pytest.mark.anyio


def job(cmd, **arguments):
    return command(cmd, yield_time_ms=300, **arguments)


def poll(**arguments):
    return call("write_stdin", session_id=1, **arguments)


def after(name):
    return f"until test -e {name}; do sleep 0.02; done"


def causes(user):
    events = user.events("checkpoint")
    return {c["path"]: event["cause"] for event in events for c in event.get("changes", ())}


def test_a_slow_command_goes_on_and_each_poll_gives_only_what_is_new(user):
    slow = command("echo one; read x; echo two $x; exit 3", stdin=True, yield_time_ms=1500)
    steps = [slow, call("write_stdin"), poll(chars="hi\n", yield_time_ms=30_000), poll()]
    started, listed, ended, gone = turn(user, *steps).results

    assert "session ID 1" in started and started.endswith("one\n") and "1: echo one" in listed
    assert ended == "Exit code: 3\ntwo hi\n" and "no job 1" in gone


def test_what_a_shell_leaves_behind_is_a_job_that_can_be_stopped(user):
    steps = [shell("sleep 60 & echo done"), poll(terminate=True), call("write_stdin")]
    left, stopped, listed = turn(user, *steps).results

    assert left.startswith("Exit code: 0") and "session ID 1" in left and left.endswith("done\n")
    assert stopped == "Job 1 has ended." and listed == "No job is running."


def test_input_is_closed_unless_asked_for_and_a_terminal_is_there_on_request(user):
    steps = [job("sleep 60"), poll(chars="x"), command("test -t 0 && test -t 1", tty=True)]
    feed = call("write_stdin", session_id=2, chars="abc\x04", yield_time_ms=9000)
    results = turn(user, *steps, job("wc -c", stdin=True), feed).results

    assert "input is closed" in results[1] and results[2] == "Exit code: 0"
    assert results[4] == "Exit code: 0\n3\n"


def test_a_timeout_also_ends_a_job_in_the_background(user):
    results = turn(user, job("sleep 60", timeout_ms=600), shell("sleep 0.6"), poll()).results
    assert "Stopped after 0.6 s" in results[2]


def test_what_a_job_is_fed_is_judged_like_a_command(user):
    user.configure('[rules]\ndeny = ["run(touch *)"]\n')
    outside = command("cat", stdin=True, yield_time_ms=0, outside_sandbox=True, reason="Why not.")
    again = call("write_stdin", session_id=2, chars="x")
    steps = [job("bash", stdin=True), poll(chars="touch a\n"), outside, again]
    done = turn(user, *steps, answers=[YES, YES])

    assert "deny run(touch *)" in done.results[1] and not user.files()
    assert [question.kind for question in done.questions] == ["leave sandbox", "input"]


async def test_changes_are_observed_in_a_poll_and_uncertain_between_calls(user):
    user.configure("record_writes = false")
    work = f"read; touch polled; {after('go')}; touch between; {after('on')}; touch last; sleep 60"
    script = [job(work, stdin=True), poll(chars="\n"), DONE, shell("true"), DONE]
    async with opened(user, script) as (session, _):
        await session.run("Start.")
        user.write("go", "")
        wait_until((user.project / "between").exists)
        await session.run("Look.")
        assert [each.started.command for each in session.jobs] == [work]
        user.write("on", "")
        wait_until((user.project / "last").exists)
    user.write("mine", "")
    async with opened(user, [shell("true"), DONE], resume="last") as (session, sent):
        await session.run("Again.")
    found = causes(user)

    assert (found["polled"], found["mine"]) == ("observed", "outside")
    assert found["between"] == found["last"] == "uncertain"
    assert "job 1 is gone" in texts(sent[-1].body, "user")[-2]
    undone = user.run("rollback", "last", "--to", "start")
    assert "between" in undone.out + undone.err and "polled" not in user.files()
    assert {"between", "last", "go", "mine"} <= user.files().keys()

    assert "--uncertain" in undone.out
    user.run("redo").expect()
    user.run("rollback", "--to", "start", "--uncertain", "--keep", "go").expect()
    assert user.files().keys() == {"go", "mine"}


async def test_a_dry_run_knows_what_a_live_job_has_just_written(user):
    user.configure("record_writes = false")
    user.write(".git/x", "")
    script = [job(f"{after('.git/go')}; touch generated; sleep 60"), DONE]
    async with opened(user, script) as (session, _):
        await session.run("Go.")
        user.write(".git/go", "")  # Where no checkpoint sees it.
        wait_until((user.project / "generated").exists)
        preview = await session.rollback("undo", dry_run=True)

        assert "generated" in [left.path for left in preview.unrestored]
        assert preview == await session.rollback("undo")


def test_after_a_kill_the_model_is_told_that_its_job_is_gone(user):
    user.configure("record_writes = false")
    script = [job("while true; do date +%N > beat; sleep 0.02; done"), Reply(text="Hm", pace_s=60)]
    with user.asking("Go.", script):
        wait_until(lambda: user.logged().count(b'"model_requested"') == 2)
        beat = user.read("beat")
        wait_until(lambda: user.read("beat") != beat)
    done = turn(user, poll(), resume="last")

    assert "job 1 is gone" in done.said[-2] and "no job 1" in done.results[-1]
    assert causes(user)["beat"] == "uncertain"


async def test_the_user_can_stop_a_job_and_an_interrupt_stops_the_one_being_polled(user):
    def interrupt_a_poll(event, line, state):
        if isinstance(event, ev.ToolStarted) and event.tool == "write_stdin":
            session.interrupt()

    script = [job("sleep 61"), job("sleep 62"), poll()]
    async with opened(user, script, listeners=[interrupt_a_poll]) as (session, _):
        assert (await session.run("Go.")).reason == "interrupted"
        assert [each.id for each in session.jobs] == [2]
        await session.stop_job(2)
        assert not session.jobs


async def test_unread_output_is_bounded_and_a_key_split_between_polls_is_masked(user):
    user.write("half", KEY[:9])
    user.write("rest", KEY[9:])
    flood = "cat half; read; cat rest; echo; read; yes | head -c 40000000; echo END; touch over"
    feeding = [poll(chars="\n", yield_time_ms=wait_ms) for wait_ms in (300, 0)]
    async with opened(user, [job(flood, stdin=True), *feeding, DONE, poll(), DONE]) as (
        session,
        sent,
    ):
        await session.run("Go.")
        while not (user.project / "over").exists():
            await anyio.sleep(0.02)
        await session.run("Read.")
    results = texts(sent[-1].body, "result")

    assert KEY[:9] not in results[0] and "[masked DEEPSEEK_API_KEY]" in results[1]
    assert results[-1].endswith("END\n") and len(user.stored()) < 12_000_000


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_a_refused_connection_is_an_event_of_its_call(user):
    turn(user, shell("curl -s http://refused.invalid/"), allow_hosts=("allowed.invalid",))

    [event] = user.events("connection")
    assert (event["host"], event["allowed"]) == ("refused.invalid", False)
    assert event["call_id"] == user.events("tool_started")[0]["call_id"]


async def test_the_user_is_told_what_was_set_aside_while_a_job_ran(user):
    require("landlock")
    user.env["REFOLD_SANDBOX_BACKEND"] = "landlock"
    subprocess.run("git init -q", shell=True, cwd=user.project, env=user.env, check=True)
    async with opened(user, [job("sleep 60"), DONE]) as (session, _):
        await session.run("Go.")
        user.write(".git/config", user.read(".git/config") + "[user]\n\tname = Me\n")
        user.write(".git/hooks/pre-push", "mine")

    assert "name = Me" in user.read(".git/config")
    assert "removed hooks/pre-push" in user.events("job_ended")[0]["note"]
    assert [path.read_text() for path in user.home.glob("set-aside/**/pre-push")] == ["mine"]
