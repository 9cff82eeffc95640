import asyncio
import base64
import json

import pytest
from acp import RequestError, schema

from support.mcp_user import http_server, small
from support.rules import texts
from support.scripted_provider import HttpError, Patch, Reply, ToolCall
from support.user import DONE, KEY, shell

pytestmark = pytest.mark.anyio

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(40)).decode()
EDIT = Reply(
    calls=[Patch("*** Begin Patch\n*** Update File: a.txt\n@@\n-old\n+new\n*** End Patch")]
)


def image(data):
    return schema.ImageContentBlock(data=data, mime_type="image/png")


def embedded(**resource):
    return schema.EmbeddedResourceContentBlock(resource=resource)


def diffs(call):
    found = (each for each in call["content"] if each["type"] == "diff")
    return [(each["path"], each.get("oldText"), each["newText"]) for each in found]


def shown(call):
    return "\n".join(each["content"]["text"] for each in call["content"] if "content" in each)


async def test_a_turn_streams_in_order_and_looks_the_same_when_loaded(user, editor):
    user.write("a.txt", "old\n")
    plan = ToolCall("update_plan", {"plan": [{"step": "Edit", "status": "in_progress"}]})
    script = [
        Reply(reasoning=["Let me ", "see."], text=["Look", "ing."], calls=[plan], pace_s=0.02),
        EDIT,
        shell("echo made > b.txt; printf '\\0' > c.bin; echo '``` ![](x)'; exit 3"),
        DONE,
    ]
    async with editor(script) as live:
        session = await live.new()
        assert await live.say("Go.") == "end_turn"
        assert "stopReason" in live.received[-1]["result"]

    assert live.received[1]["result"]["sessionId"] == session, "an update came before the id"
    assert (live.text("agent_thought_chunk"), live.text()) == ("Let me see.", "Looking.Done.")
    assert live.updates("plan")[0]["entries"][0]["content"] == "Edit"
    assert live.updates("usage_update")[-1]["cost"]["amount"] > 0
    _, patch, command = live.calls
    assert (patch["title"], patch["kind"], patch["status"]) == ("Edit a.txt", "edit", "completed")
    assert diffs(patch) == [(str(user.project / "a.txt"), "old\n", "new\n")]
    assert diffs(command) == [(str(user.project / "b.txt"), None, "made\n")]
    assert command["status"] == "failed"
    assert shown(command) == "````\n``` ![](x)\n````\n```\nexit 3\n```\n```\nA c.bin\n```"

    async with editor() as later:
        [listed] = (await later.agent.list_sessions(str(user.project))).sessions
        assert (listed.session_id, listed.title) == (session, "Go.")
        await later.load(session)

    assert (later.text("user_message_chunk"), later.text()) == ("Go.", live.text())
    assert later.calls == live.calls
    assert later.updates("plan") == live.updates("plan")


async def test_a_diff_never_shows_a_key(user, editor):
    user.write("a.txt", f"old\nkey = {KEY}\n")
    async with editor([EDIT, DONE]) as client:
        await client.new()
        await client.say("Go.")

    assert diffs(client.calls[0])
    assert KEY not in json.dumps(client.received)


async def test_only_what_the_user_allows_is_done(user, editor):
    user.write("a.txt", "old\n")
    script = [shell("touch refused"), shell("touch one"), shell("touch one"), EDIT, DONE]
    async with editor(script, "--permission", "ask", answers=["no", "session", "once"]) as client:
        await client.new()
        await client.say("Go.")

    assert sorted(user.files()) == ["a.txt", "one"]
    assert [call["status"] for call in client.calls] == ["failed", *["completed"] * 3]
    (first, options), _, (patch, _) = client.questions
    assert first.tool_call_id == client.calls[0]["toolCallId"]
    assert "touch refused" in first.content[-1].content.text
    assert [option.option_id for option in options] == ["once", "session", "always", "no"]
    assert patch.content[-1].new_text == "new\n"


async def test_a_question_that_is_not_answered_stops_the_turn_and_decides_nothing(user, editor):
    async def cancel_and_never_answer():
        await client.agent.cancel(client.id)
        await asyncio.Event().wait()

    async def fail():
        raise RequestError.internal_error()

    answers = [None, "not on offer", fail, cancel_and_never_answer]
    async with editor([shell("touch x")] * 4, "--permission", "ask", answers=answers) as client:
        await client.new()
        assert [await client.say("Go.") for _ in answers] == ["cancelled"] * 4

    assert user.files() == {}
    assert user.events("approval_decided") == []
    assert {call["status"] for call in client.calls} == {"failed"}


async def test_cancel_stops_a_command_and_the_session_goes_on(user, editor):
    endless = shell("echo sta''rted; sleep 60")
    async with editor([endless, shell("echo ag''ain; sleep 60"), DONE]) as client:
        await client.new()
        turn = asyncio.create_task(client.say("Go."))
        await client.sees("started")
        with pytest.raises(RequestError, match="a turn is running"):
            await client.say("And this.")
        await client.agent.cancel(client.id)
        withdrawn = asyncio.create_task(client.say("At once."))
        assert await turn == "cancelled"
        await client.sees("again")
        withdrawn.cancel()  # Sends $/cancel_request.
        await client.sees("Request cancelled")
        assert await client.say("Go on.") == "end_turn"

    endings = [event["reason"] for event in user.events("turn_ended")]
    assert endings == ["interrupted", "interrupted", "done"]


async def test_an_accepted_plan_is_carried_out_in_the_earlier_mode(user, editor):
    async with editor([Reply(text="Touch x."), shell("touch x"), DONE], answers=["once"]) as client:
        await client.new()
        await client.agent.set_session_mode(client.id, "plan")
        await client.say("Plan it.")

    assert list(user.files()) == ["x"]
    assert [u["currentModeId"] for u in client.updates("current_mode_update")] == ["plan", "auto"]
    assert (client.calls[0]["kind"], client.calls[0]["status"]) == ("switch_mode", "completed")


async def test_the_next_request_uses_the_model_and_effort_that_were_picked(editor):
    async with editor([DONE]) as client:
        await client.new()
        models = client.opened.config_options[1]
        other = next(each.value for each in models.options if each.value != models.current_value)
        assert other.startswith("deepseek/"), "only it has a key, and it keeps the address"
        await client.agent.set_config_option("model", client.id, other)
        now = await client.agent.set_config_option("effort", client.id, "low")
        for option, value in [("mode", "wild"), ("effort", True), ("x", "y"), ("model", "no/x")]:
            with pytest.raises(RequestError, match="there is no"):
                await client.agent.set_config_option(option, client.id, value)
        await client.say("Go.")

    assert [option.current_value for option in now.config_options] == ["auto", other, "low"]
    body = client.provider.turns[0].json()
    assert (f"deepseek/{body['model']}", body["reasoning"]["effort"]) == (other, "low")


async def test_images_and_files_reach_the_model_but_a_file_cannot_name_an_image(user, editor):
    user.write("private.png", b"\x89PNG\r\n\x1a\nprivate")
    uri = (user.project / "my notes.md").as_uri()
    notes = embedded(uri=f"{uri}#L1:2", text="```\n@private.png\n")
    link = schema.ResourceContentBlock(name="b", uri=(user.project / "b @private.png c").as_uri())
    async with editor([DONE]) as client:
        await client.new()
        refused = {
            "no audio": schema.AudioContentBlock(data="AAAA", mime_type="audio/wav"),
            "not valid base64": image("A"),
            "is not a PNG": image("AAAA"),
            "application/pdf cannot": embedded(uri=uri, blob="AAAA", mimeType="application/pdf"),
            "is empty": " ",
        }
        for message, block in refused.items():
            with pytest.raises(RequestError, match=message):
                await client.say(block)
        await client.say("Compare ", notes, " with ", link, image(PNG))
        await client.load(client.id)

    [request] = client.provider.turns
    assert request.body.count(b"data:image/png;base64,") == 1 and PNG.encode() in request.body
    said = user.events("user_message")[0]["text"]
    assert said.startswith('Compare "my notes.md#L1:2" with "b ') and "```\n@private.png" in said
    assert client.updates("user_message_chunk")[-1]["content"]["data"] == PNG


async def test_retries_failures_and_limits_are_told_with_their_cause(editor):
    busy = HttpError(503, "busy", {"retry-after": "0"})
    script = [HttpError(401, "bad key"), busy, shell("true"), DONE]
    notices = schema.ClientSessionCapabilities(notices={})
    async with editor(script, "--max-steps", "1", session=notices) as client:
        await client.new()
        with pytest.raises(RequestError, match=r"401: .*bad key.*DEEPSEEK_API_KEY") as failure:
            await client.say("Go.")
        assert "--continue" not in str(failure.value)
        assert await client.say("Again.") == "max_turn_requests"
        assert await client.say("Go on.") == "end_turn"

    retry, limit = (update["title"] for update in client.updates("notice"))
    assert "attempt 2" in retry and "--max-steps" in limit


async def test_rollback_and_fork_keep_the_users_own_work(user, editor):
    async with editor([shell("echo 1 > a"), DONE, shell("echo 2 > b"), DONE, DONE]) as client:
        parent = await client.new()
        await client.say("One.")
        await client.say("Two.")
        user.write("mine", "x")
        with pytest.raises(RequestError, match="unknown field `dry_run`"):
            await client.call("rollback", to="start", dry_run=True)
        preview = await client.call("rollback", to="turn:2", dryRun=True)
        assert ([c["path"] for c in preview["changes"]], preview["done"]) == (["b"], False)
        assert (await client.call("rollback", to="start", keep=["a"]))["done"]
        assert sorted(user.files()) == ["a", "mine"]

        await client.say("/redo")
        user.write("b", "edited since\n")
        await client.say("/undo")
        assert "conflict: b" in client.text() and user.read("b") == "edited since\n"
        await client.say("/undo force uncertain")
        assert sorted(user.files()) == ["a", "mine"]

        made = await client.call("fork")
        await client.load(made["sessionId"])
        await client.say("Three.")

    assert made["sessionId"] != parent
    assert client.text("user_message_chunk") == "One."
    said = texts(client.provider.turns[-1].body, "user")
    assert "One." in said and "Two." not in said


async def test_a_summary_is_not_shown_as_an_answer_and_loading_shows_what_it_replaced(editor):
    script = [Reply(text="First. " * 200), Reply(text="Second."), Reply(text="SUMMARY")]
    async with editor(script) as client:
        await client.new()
        await client.say("One.")
        await client.say("Two.")
        assert await client.say("/compact the tests") == "end_turn"
        await client.load(client.id)

    assert "Compacted" in client.text() and "SUMMARY" not in client.text()
    assert client.text("user_message_chunk") == "One.Two."


async def test_the_editors_mcp_servers_are_used_and_one_that_cannot_be_is_named(editor):
    servers = [
        schema.McpServerStdio(name="s", env=[], **small()),
        schema.SseMcpServer(name="old", url="http://127.0.0.1/unused", headers=[]),
    ]
    echo = Reply(calls=[ToolCall("mcp__s__echo", {"text": "hello"})])
    async with editor([echo, DONE], answers=["once"]) as client:
        await client.new(mcp_servers=servers)
        await client.say("Go.")

    assert client.calls[0]["status"] == "completed" and "hello" in shown(client.calls[0])
    assert "old" in client.text() and "sse" in client.text()


async def test_the_editors_http_server_gets_its_headers_and_the_log_does_not(user, editor):
    token = schema.HttpHeader(name="Authorization", value="Bearer sesame")
    echo = Reply(calls=[ToolCall("mcp__s__echo", {"text": "hello"})])
    with http_server() as (url, _):
        async with editor([echo, DONE], answers=["once"]) as client:
            await client.new(mcp_servers=[schema.HttpMcpServer(name="s", url=url, headers=[token])])
            await client.say("Go.")

    assert "echo: hello" in shown(client.calls[0])
    assert b"sesame" not in user.stored()


async def test_a_patch_that_waits_is_shown_as_diffs_unless_they_would_hide_a_part(user, editor):
    user.write("a.txt", f"old\nkey = {KEY}\n")
    user.write("b.txt", "gone\n")
    deleting = Patch("*** Begin Patch\n*** Add File: c\n+c\n*** Delete File: b.txt\n*** End Patch")
    script = [EDIT, Reply(calls=[deleting]), DONE]
    async with editor(script, "--permission", "ask", answers=["no", "no"]) as client:
        await client.new()
        await client.say("Go.")

    edit, deletion = (question.content[-1] for question, _ in client.questions)
    assert edit.path == str(user.project / "a.txt")
    assert (edit.old_text[:4], edit.new_text[:4]) == ("old\n", "new\n")
    assert "-gone" in deletion.content.text and "+c" in deletion.content.text
    assert KEY not in json.dumps(client.received)


async def test_an_image_alone_is_a_prompt_and_leaves_no_path_in_the_log(user, editor):
    async with editor([DONE]) as client:
        await client.new()
        with pytest.raises(RequestError, match="at most 20 images"):
            await client.say(*[image(PNG)] * 21)
        await client.say(image(PNG))

    [message] = user.events("user_message")
    assert "/" not in message["text"] and message["images"][0]["name"] == "image 1"
    assert PNG.encode() in client.provider.turns[0].body


@pytest.mark.parametrize(("answer", "runs"), [("trust", True), ("no", False), (None, False)])
async def test_a_projects_hook_runs_only_once_the_user_trusts_it(user, editor, answer, runs):
    hook = {"hooks": [{"type": "command", "command": "touch ran"}]}
    user.write(".claude/settings.json", json.dumps({"hooks": {"UserPromptSubmit": [hook]}}))
    async with editor([DONE], answers=[answer]) as client:
        await client.new()
        assert await client.say("Go.") == ("end_turn" if answer else "cancelled")

    [(question, _)] = client.questions
    assert "touch ran" in question.content[-1].content.text
    assert client.calls[0]["status"] == ("completed" if runs else "failed")
    assert ("ran" in user.files()) == runs


async def test_a_skill_is_offered_as_a_command(user, editor):
    user.write(".claude/skills/ship/SKILL.md", "---\ndescription: Release it\n---\nTag $ARGUMENTS.")
    async with editor([DONE]) as client:
        await client.new()
        await client.say("/ship v2")

    [offered] = client.updates("available_commands_update")
    assert {each["name"] for each in offered["availableCommands"]} >= {"ship", "undo"}
    assert b"Tag v2." in client.provider.turns[0].body
