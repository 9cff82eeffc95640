import pytest
from acp import RequestError

from support.user import DONE

pytestmark = pytest.mark.anyio


async def test_a_fact_is_saved_found_and_recalled_from_an_editor(editor, user):
    async with editor([DONE]) as client:
        await client.new()
        await client.say("/save Staging listens on 5433")
        await client.say("/memory search staging")
        with pytest.raises(RequestError, match="no flag --global"):
            await client.say("/save --global tabs")
        await client.say("Connect to staging")

    assert client.text().count("Staging listens on 5433") == 2 and "Recalled [" in client.text()
    assert [event["text"] for event in user.events("user_message")] == ["Connect to staging"]
