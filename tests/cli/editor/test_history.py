import base64

import acp
import pytest

from support.user import DONE, shell

pytestmark = pytest.mark.anyio


async def test_an_editor_lists_hunks_reverts_and_shows_old_files(editor, user):
    async with editor([shell("echo 1 > a; echo 1 > b"), DONE, shell("echo 2 >> a"), DONE]) as e:
        await e.new()
        await e.say("First.")
        await e.say("Second.")

        refused = await e.call("revert", turn=1)
        assert not refused["done"] and refused["dependents"][0]["turn"] == 2
        with pytest.raises(acp.RequestError):
            await e.call("revert", turn=2, dryrun=True)
        _, b = (await e.call("hunks"))["hunks"]
        assert (await e.call("revert", hunks=[b["id"]]))["done"]
        await e.say("/revert --turn 2")
        assert "Reverted turn 2" in e.text()
        assert user.read("a") == "1\n" and list(user.files()) == ["a"]
        shown = await e.call("show", path="b", at="turn:2")
        assert base64.b64decode(shown["base64"]) == b"1\n" == shown["text"].encode()
