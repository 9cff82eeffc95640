import signal

import anyio
import pytest

from refold.events import types as ev
from support.rules import WIRES, check_request, texts
from support.scripted_provider import HttpError, Reply, ScriptedProvider, Shell
from support.user import DONE, shell, wait_until

THREE_CALLS = shell(
    "echo 1 >> ran", "echo 2 >> ran; echo EARLY-$((6*7)); sleep 60", "echo 3 >> ran"
)


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize(
    ("ending", "code", "told"),
    [
        (signal.SIGKILL, -signal.SIGKILL, "outcome is unknown"),
        (signal.SIGINT, 130, "interrupted"),
        (signal.SIGTERM, 130, "interrupted"),
        (signal.SIGHUP, 130, "interrupted"),
    ],
)
def test_stopped_in_the_second_of_three_calls_each_gets_one_result(user, wire, ending, code, told):
    with user.asking("First.", [THREE_CALLS], "--transport", wire) as process:
        wait_until(lambda: b"EARLY-42" in user.logged())
        process.send_signal(ending)
        assert process.wait(20) == code

    _, [request] = user.work("Second.", resume="last")
    first, second, third = texts(request.body, "result")
    assert first == "Exit code: 0"
    assert told in second and "EARLY-42" in second
    assert "Not run" in third
    assert user.read("ran") == "1\n2\n"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_half_streamed_reply_is_in_the_log_but_not_in_the_next_request(user, ending):
    half = Reply(text="PARTIAL", calls=[Shell("touch ran")], cut_after=9, stall_s=60)
    with user.asking("First.", [half]) as process:
        wait_until(lambda: b"touch ran" in user.logged())
        process.send_signal(ending)
        process.wait(20)

    _, [request] = user.work("Second.", resume="last")
    assert check_request(request.body) == [("user", None, "First."), ("user", None, "Second.")]
    assert b"PARTIAL" in user.logged() and not (user.project / "ran").exists()


def test_an_interrupted_reply_is_billed_once_and_is_no_failure_to_retry(user):
    half = Reply(text=["PARTIAL " * 300] * 9, cut_after=6, stall_s=60)
    with user.asking("First.", [half]) as process:
        wait_until(lambda: b"PARTIAL" in user.logged())
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130 and b"attempt" not in process.stderr.read()

    total = user.run("usage", "--json").lines[0]["total"]
    assert total["requests"] == 1 and total["usage"]["output"] >= 800 and total["cost"] > 0
    user.run("replay", "--strict").expect()


def test_a_back_off_can_be_interrupted(user):
    with user.asking("Go.", [HttpError(429, "Slow down", {"Retry-After": "100"})]) as process:
        assert b"Slow down; attempt 2 of 12 in 100.0 s" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130


@pytest.mark.anyio
@pytest.mark.parametrize("interrupt", [False, True])
async def test_text_typed_during_a_call_keeps_its_order_and_survives_an_interrupt(user, interrupt):
    started = anyio.Event()

    def notice(event, line, state):
        if isinstance(event, ev.ToolStarted):
            started.set()

    with ScriptedProvider([shell("sleep 0.3", "true"), DONE, DONE]) as provider:
        async with (
            user.session(provider, listeners=[notice]) as session,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(session.run, "First.")
            await started.wait()
            session.queue("Typed one.")
            session.queue("Typed two.")
            if interrupt:
                session.interrupt()
        async with user.session(provider, resume="last") as session:
            await session.run("Next.")

    entries = check_request(provider.turns[1].body)
    assert [kind for kind, _, _ in entries[:6]] == [
        *("user", "reasoning", "call", "call", "result", "result")
    ]
    assert [text for _, _, text in entries[6:8]] == ["Typed one.", "Typed two."]
    assert len(session.state.conversation.prompts) == 2


@pytest.mark.anyio
async def test_a_session_goes_on_after_its_task_was_cancelled(user):
    with ScriptedProvider([THREE_CALLS, DONE]) as provider:
        async with user.session(provider) as session:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(session.run, "First.")
                while b"EARLY-42" not in user.logged():
                    await anyio.sleep(0.01)
                tasks.cancel_scope.cancel()
            answer = await session.run("Second.")

    assert answer.reason == "done" and user.read("ran") == "1\n2\n"
    assert "interrupted" in texts(provider.turns[1].body, "result")[1]
