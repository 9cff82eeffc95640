import json

import pytest

from support.team import TeamScript, delegate
from support.user import DONE, add_file

pytestmark = pytest.mark.anyio


async def test_an_editor_is_shown_the_graph_its_progress_and_its_diff(editor, user):
    script = TeamScript(
        [delegate(("implementer", "Make it", "make")), DONE],
        {"Make it": [add_file("a.txt", "a"), DONE]},
    )
    async with editor(script, answers=["once"]) as client:
        await client.new()
        assert await client.say("/plan add a") == "end_turn"

    assert "[make] implementer" in client.questions[0][0].model_dump_json()
    assert "apply_patch" in json.dumps(client.updates("tool_call_update"))
    assert [place["path"] for place in client.calls[0]["locations"]] == [f"{user.project}/a.txt"]
