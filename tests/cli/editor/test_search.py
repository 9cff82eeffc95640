import pytest

pytestmark = pytest.mark.anyio


async def test_an_editor_can_search_without_the_model(user, editor):
    user.env["REFOLD_EMBEDDING_MODEL"] = "off"
    user.write("zoo.py", "class Dog(Animal): ...")
    async with editor([]) as client:
        await client.new()
        assert await client.say("/search dogs") == await client.say("/graph Animal") == "end_turn"

    assert "zoo.py:1-1  Dog" in client.text() and "Subclasses\n  zoo.py:1  Dog" in client.text()
