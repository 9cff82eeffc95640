import pytest

from support.user import DONE, shell

pytestmark = pytest.mark.anyio


async def test_an_editor_works_in_a_worktree_and_merges_it(user, editor):
    async with editor([shell("touch made"), DONE]) as client:
        await client.new(refold={"worktree": True})
        await client.say("Work.")
        session = user.log.stem
        await client.agent.close_session(session_id=session)
        [listed] = (await client.agent.list_sessions(cwd=str(user.project))).sessions
        await client.agent.resume_session(cwd=listed.cwd, session_id=session, mcp_servers=[])
        planned = await client.agent.ext_method(
            "refold/merge", {"sessionId": session, "dryRun": True}
        )
        assert not planned["done"] and planned["changes"] and not user.files()
        await client.say("/merge")

    assert "Merged 1 path" in client.text() and "made" in user.files()
