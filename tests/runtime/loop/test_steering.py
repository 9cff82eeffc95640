"""What the user says or runs beside the model's work."""

import asyncio

import pytest

from refold.events import types as ev
from refold.events.errors import UsageError
from support.scripted_provider import HttpError, ScriptedProvider
from support.user import DONE, KEY, shell

pytestmark = pytest.mark.anyio


def on_first(kind, act):
    """A listener that acts from the event loop, as a user's key would."""
    pending = [act]

    def listen(event, line, state):
        if isinstance(event, kind) and pending:
            asyncio.get_running_loop().call_soon(pending.pop())

    return listen


async def test_text_typed_while_waiting_to_try_again_goes_into_that_request(user):
    speak = on_first(ev.ModelFailed, lambda: session.queue("One more thing."))
    with ScriptedProvider([HttpError(500), DONE]) as provider:
        async with user.session(provider, listeners=[speak]) as session:
            await session.run("Go.")

    assert b"One more thing." in provider.turns[1].body
    user.run("replay", "last").expect()


async def test_text_typed_once_the_next_call_is_under_way_does_not_skip_that_call(user):
    speak = on_first(ev.ToolFinished, lambda: session.queue("Stop there."))
    with ScriptedProvider([shell("touch a", "touch b", "touch c"), DONE]) as provider:
        async with user.session(provider, listeners=[speak]) as session:
            await session.run("Go.")

    assert set(user.files()) == {"a", "b"}
    user.run("replay", "last").expect()


async def test_follow_ups_outlast_the_process_and_each_begins_a_turn_of_its_own(user):
    with ScriptedProvider([DONE] * 3) as provider:
        async with user.session(provider) as session:
            session.queue("Second.", follow_up=True)
            session.queue("Third.", follow_up=True)
            await session.run("First.")
        async with user.session(provider, resume="last") as session:
            await session.run_queued()
            assert session.withdraw() == ["Third."]
            with pytest.raises(UsageError, match="nothing is queued"):
                await session.run_queued()

    assert [prompt.text for prompt in session.state.conversation.prompts] == ["First.", "Second."]


async def test_the_users_command_is_unconfined_masked_bounded_and_checkpointed_as_theirs(user):
    user.write("key", KEY)
    shown = []
    with ScriptedProvider([]) as provider:
        async with user.session(provider) as session:
            command = "head -c 9 key; sleep 0.05; tail -c +10 key; touch a ../b; seq 200000; exit 3"
            await session.run_own(command, shown.append)

    finished = user.events("user_command_finished")[0]
    assert finished["exit_code"] == 3 and len(finished["output"]) < 31_000
    assert KEY not in "".join(shown) and KEY.encode() not in user.logged()
    assert user.events("checkpoint")[-1]["cause"] == "outside" and (user.root / "b").exists()
    assert not session.state.files.applied
    assert "yours    exit 3" in user.run("audit").expect().out
    user.run("view", "-o", user.root / "page.html").expect()
