import os

import anyio
import pytest

from refold.events import types as ev
from support.approvals import YES, opened, turn
from support.rules import texts
from support.scripted_provider import Reply, Shell, ToolCall
from support.user import DONE, shell, wait_until

pytestmark = pytest.mark.anyio


def order(user):
    """( for each start, ) for each result."""
    marks = {"tool_started": "(", "tool_finished": ")"}
    return "".join(marks.get(event["type"], "") for event in user.events())


def test_up_to_four_readers_run_together_and_answer_in_order(user):
    user.write("a", "text\n")
    read = ToolCall("read_file", {"path": "a"})
    calls = [Shell("sleep 0.3; echo 0"), read, *(Shell(f"echo {n}") for n in range(2, 6))]
    results = turn(user, Reply(calls=calls), harness="safe").results

    assert [text.split()[-1] for text in results] == ["0", "text", "2", "3", "4", "5"]
    assert order(user) == "(((())))(())"
    assert user.events("tool_started")[0]["confinement"]["mode"] == "read-only"
    user.run("replay", "last").expect(0)


async def test_a_later_reader_does_not_wait_for_an_earlier_one(user):
    for name in "ab":
        os.mkfifo(user.project / name)

    def feed_the_second_first():
        for name in "ba":
            (user.project / name).write_text(name)

    script = [shell("cat a", "cat b"), DONE]
    async with opened(user, script) as (session, sent), anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, feed_the_second_first)
        await session.run("Go.")

    assert texts(sent[-1].body, "result") == ["Exit code: 0\na", "Exit code: 0\nb"]


def test_a_reader_never_passes_a_write_a_denial_or_a_question(user):
    user.configure('[rules]\ndeny = ["run(head *)"]\nask = ["run(tail *)"]\n')
    step = shell("ls", "echo new > a", "cat a", "cat a", "head a", "ls", "tail a")
    results = turn(user, step, answers=[YES]).results

    assert order(user) == "()()(()))()()" and results[2] == "Exit code: 0\nnew\n"


async def test_an_interrupt_gives_each_running_call_its_one_result(user):
    def interrupt_after_the_first(event, line, state):
        if isinstance(event, ev.ToolFinished) and event.outcome == "ok":
            session.interrupt()

    script = [shell("echo one", "sleep 60", "sleep 60", "touch a"), DONE]
    async with opened(user, script, listeners=[interrupt_after_the_first]) as (session, sent):
        await session.run("Go.")
        assert not session.jobs
        await session.run("Again.")

    outcomes = [event["outcome"] for event in user.events("tool_finished")]
    assert outcomes == ["ok", "interrupted", "interrupted", "not_run"]
    assert len(texts(sent[-1].body, "result")) == 4


def test_a_kill_leaves_each_running_call_unknown_and_the_users_files_theirs(user):
    with user.asking("Go.", [shell("echo one", "sleep 60", "sleep 60", "touch a")]):
        wait_until(lambda: b'"tool_finished"' in user.logged())
        user.write("mine", "")
    turn(user, resume="last")
    user.run("rollback", "last", "--to", "start").expect(0)

    outcomes = [event["outcome"] for event in user.events("tool_finished")]
    assert outcomes == ["ok", "unknown", "unknown", "not_run"] and list(user.files()) == ["mine"]
    user.run("replay", "last").expect(0)
