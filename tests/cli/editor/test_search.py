import pytest

from support.user import DONE

pytestmark = pytest.mark.anyio


async def test_an_editor_can_search_without_the_model(user, editor):
    user.env["REFOLD_EMBEDDING_MODEL"] = "off"
    user.write("zoo.py", "class Dog(Animal): ...")
    async with editor([]) as client:
        await client.new()
        assert await client.say("/search dogs") == await client.say("/graph Animal") == "end_turn"

    assert "zoo.py:1-1  Dog" in client.text() and "Subclasses\n  zoo.py:1  Dog" in client.text()


async def test_an_editor_can_search_sessions(user, editor):
    async with editor([DONE]) as client:
        await client.new()
        await client.say("修复登录超时")
        await client.say("/sessions 登录")
        asked = {"text": "超时", "cwd": str(user.project)}
        [found] = (await client.agent.ext_method("refold/search", asked))["sessions"]

    assert "turn 1, prompt: 修复登录超时" in client.text()
    assert (found["sessionId"], found["match"]["turn"]) == (user.log.stem, 1)
