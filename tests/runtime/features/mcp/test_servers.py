import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from refold.runtime import AccessChoice, Decision, McpServer
from refold.runtime.testing import Call
from support import scripted_provider as wire
from support.mcp_user import SERVER, http_server, offered, small, use
from support.rules import WIRES, texts
from support.user import DONE, KEY, wait_until

pytestmark = pytest.mark.anyio
AUTO = AccessChoice(permission="auto")


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def on_the_wire(*calls):
    return [wire.Reply(calls=[wire.ToolCall(call.tool, call.arguments) for call in calls]), DONE]


async def test_tools_resources_prompts_and_instructions_reach_the_model(user):
    user.serve(s=small())
    calls = use("echo", text="hi"), use("read_resource"), use("read_resource", uri="note://one")

    async with user.open(
        *calls, use("fail"), use("read_resource", uri="x://y"), "Done."
    ) as session:
        await session.run(await session.mcp["s"].prompt("greet", ["Ada"]))

    assert user.model.results == [
        "echo: hi",
        "note://one (First note)",
        "Buy milk.",
        "fail: ",
        "Error: MCP server s: No such thing",
    ]
    assert [each["outcome"] for each in user.events("tool_finished")] == ["ok"] * 3 + ["failed"] * 2
    assert "Greet Ada." in str(user.model.requests[0]) and "politely" in str(user.model.requests[0])
    assert not user.warnings


async def test_http_works_and_a_refused_or_lost_server_says_why(user):
    user.env["TOKEN"] = "sesame"
    with http_server() as (url, process):
        user.serve(s={"url": url, "headers": {"Authorization": "Bearer ${TOKEN}"}}, no={"url": url})
        async with user.open(
            use("echo", text="hi"), "Done.", *[use("echo")] * 2, "Done."
        ) as session:
            await session.run("go")
            process.kill()
            process.wait()
            await session.run("again")

    first, lost, later = user.model.results
    assert first == "echo: hi"
    assert "MCP server s" in lost and "nothing was sent" in later
    assert "MCP server no failed" in user.warnings and "HTTP 401" in user.warnings
    assert b"sesame" not in user.stored()


async def test_a_server_that_hangs_crashes_or_is_missing_is_named_and_the_rest_go_on(user):
    user.serve(
        s=small(),
        hangs=small("silent", startup_timeout_sec=1),
        crashes=small("broken"),
        missing={"command": "no-such-program"},
        misspelled={"comand": "x"},
    )

    assert await user.turn(use("echo", text="hi")) == ["echo: hi"]
    assert "hangs failed: it did not start in 1 s" in user.warnings
    assert "crashes failed" in user.warnings and "no database" in user.warnings
    assert "exited with code 1" in user.warnings
    assert "cannot run no-such-program" in user.warnings
    assert "misspelled is skipped" in user.warnings and "'comand'" in user.warnings


async def test_servers_start_side_by_side(user):
    user.serve(one=small("meet"), two=small("meet"))

    assert await user.turn(use("echo", "one"), use("echo", "two")) == ["echo: "] * 2


async def test_a_slow_call_fails_alone_and_a_crashed_server_is_started_again(user):
    user.serve(s=small(tool_timeout_sec=0.5))

    async with user.open(use("sleep"), use("echo"), "Done.") as session:
        await session.mcp.start()
        connection = session.mcp["s"].connection
        await session.run("go")
        assert session.mcp["s"].connection is connection
        user.model.add(use("crash"), use("echo"), "Done.")
        await session.run("go on")

    slow, after, crashed, again = user.model.results
    assert "no answer in 0.5 s" in slow
    assert "MCP server s" in crashed and "out of cheese" in crashed
    assert after == again == "echo: "


async def test_an_interrupt_ends_a_call_or_the_wait_for_a_start(user):
    user.serve(s=small())

    async def interrupted(session, once):
        async with session.turn("go") as turn:
            while not once():
                await anyio.sleep(0.01)
        return turn.answer.reason

    async with user.open(use("sleep", path="begun"), use("echo"), "Done.") as session:
        assert await interrupted(session, (user.project / "begun").exists) == "interrupted"
        await session.run("go on")
        await session.rollback("start")
    assert user.model.results[-1] == "echo: " and not user.files()

    user.serve(s=small("silent", startup_timeout_sec=1000))
    async with user.open() as session:
        assert await interrupted(session, lambda: session.mcp["s"].log.text) == "interrupted"


@pytest.mark.parametrize("killed", [True, False])
def test_no_server_outlives_refold(user, killed):
    user.serve(s=small("stubborn"))
    script = on_the_wire(use("sleep" if killed else "write", path="begun"))

    with user.asking("go", script, "--permission", "full") as process:
        wait_until((user.project / "begun").exists)
        if not killed:
            assert process.wait() == 0

    pids = user.read("pids").split()
    wait_until(lambda: not any(map(is_running, pids)), timeout_s=10)
    if killed:
        user.write("mine.txt", "written after the crash")
        resumed = user.ask("and now?", [DONE], "--continue").expect()
        assert "outcome is unknown" in texts(resumed.last_body, "result")[0]
        assert "begun" in user.run("rollback", "last", "--to", "start").out
        assert "mine.txt" in user.files()


async def test_a_server_never_sees_a_providers_key(user):
    user.env |= {"COPY": KEY, "PLAIN": "yes"}
    user.serve(s=small(env={"A": "${DEEPSEEK_API_KEY}", "B": "${PLAIN}"}), t=small(env={"A": KEY}))

    async with user.open(use("environment"), "Done.") as session:
        await session.run("go")

    seen = json.loads(user.model.results[0])
    assert (seen["A"], seen["B"]) == ("", "yes")
    assert not {"COPY", "DEEPSEEK_API_KEY"} & seen.keys()
    assert "t is skipped" in user.warnings and "DEEPSEEK_API_KEY" in user.warnings


async def test_odd_names_and_bad_schemas_affect_only_their_own_tool(user):
    user.serve(s=small("odd"))

    async with user.open() as session:
        await session.mcp.start()
        names = [name for name in session.mcp["s"].status.tools if "a_b" in name or "xx" in name]
        user.model.add(*(Call(name, {}) for name in names), "Done.")
        await session.run("go")

    tools = offered(user.model.requests[0])
    assert sorted(user.model.results) == [
        f"{n}: " for n in ("a b", "a.b", "a_b", "x" * 100, "x" * 101)
    ]
    assert all(len(name) <= 64 and len(each["description"]) <= 2048 for name, each in tools.items())
    assert tools["mcp__s__no_schema"]["parameters"] == {"type": "object", "properties": {}}
    assert tools["mcp__s__no_items"]["parameters"]["properties"]["list"]["items"] == {}
    assert tools["mcp__s__either"]["parameters"].keys() == {"type", "properties"}
    assert tools["mcp__s__either"]["parameters"]["properties"].keys() == {"one", "two"}
    for name in ("bad_type", "not_an_object", "dangling", "huge"):
        assert f"mcp__s__{name}" not in tools and f"{name!r} is left out" in user.warnings


async def test_a_long_result_and_a_long_list_of_tools_are_capped(user):
    user.serve(s=small("many", disabled_tools=["crash"]), a=small(enabled_tools=["echo"]))

    [result] = await user.turn(use("flood"))

    tools = offered(user.model.requests[0])
    assert len(result) < 31_000 and result.endswith("the end") and "recall" in result
    assert len(user.model.requests[0]["tools"]) <= 128 and "left out" in user.warnings
    assert [name for name in tools if "__a__" in name or "crash" in name] == ["mcp__a__echo"]


async def test_a_call_asks_in_auto_and_obeys_rules_and_grants(user):
    user.serve(s=small())
    user.keep(
        ".refold/config.toml", '[rules]\nallow = ["tool(*__fail)"]\ndeny = ["tool(*__crash)"]'
    )
    questions = []

    async def approve(question):
        questions.append(question)
        return Decision(allowed=True, scope="session")

    [unasked] = await user.turn(use("write", path="no"), access=AUTO)
    calls = use("echo"), use("echo"), use("fail"), use("crash")
    *allowed, denied = await user.turn(*calls, access=AUTO, approver=approve)

    assert "nobody can be asked" in unasked and not user.files()
    assert [question.rules for question in questions] == [("tool(mcp__s__echo)",)]
    assert allowed == ["echo: ", "echo: ", "fail: "] and "rules deny" in denied
    assert [e["by"] for e in user.events("approval_decided")] == ["user", "grant", "rule", "rule"]


async def test_plan_mode_hides_them_until_the_plan_is_accepted(user):
    user.serve(s=small())

    async def accept(question):
        return Decision(allowed=True)

    steps = use("write", path="no"), "The plan.", use("echo")
    hidden, shown = await user.turn(*steps, access=AccessChoice(permission="plan"), approver=accept)

    assert not offered(user.model.requests[0]) and not user.files()
    assert "There is no tool" in hidden and shown == "echo: "


async def test_what_a_call_writes_is_undone(user):
    user.write("a.txt", "mine")
    given = {"s": McpServer(command=sys.executable, args=(SERVER,))}

    async with user.open(
        use("write", path="a.txt", text="its"), "Done.", mcp_servers=given
    ) as session:
        await session.run("go")
        assert user.read("a.txt") == "its"
        await session.rollback("undo")

    assert user.read("a.txt") == "mine"


@pytest.mark.parametrize("change", ["reversed", "down"])
async def test_a_resume_keeps_the_cached_prefix(user, change):
    user.serve(s=small(), t=small())
    await user.turn(use("echo"))
    before = user.model.requests[-1]
    user.write(change, "")
    user.serve(t=small(), s=small())

    results = await user.turn(use("echo"), resume="last")

    after = user.model.requests[-1]
    assert json.dumps(after["tools"]) == json.dumps(before["tools"])
    assert after["messages"][: len(before["messages"])] == before["messages"]
    assert ("no database" if change == "down" else "echo: ") in results[-1]


async def test_a_changed_list_is_offered_from_the_next_prompt(user):
    user.serve(s=small())

    async with user.open(use("grow"), "Done.", use("grown"), "Done.") as session:
        await session.run("go")
        await session.run("go on")

    assert user.model.results[-1] == "grown: "


@pytest.mark.parametrize("transport", WIRES)
def test_an_image_is_stored_once_and_is_valid_on_every_wire(user, transport):
    from refold.events.log.reader import LogReader
    from refold.events.log.request_splices import rebuild
    from refold.events.store.home import Home
    from support.mcp_server import PNG

    user.serve(s=small())
    user.configure('permission = "full"')
    script = on_the_wire(use("picture"), use("picture", text="bm90IG9uZQ=="), use("picture"))

    _, [_, seeing] = user.work("go", script, transport=transport)
    events = list(LogReader(user.log))
    logged = events[user.events("model_requested")[-1]["seq"] - 1]
    _, [blind] = user.work("and?", resume="last", model="deepseek/deepseek-v4-pro")

    assert texts(seeing.body, "image") == [PNG] * 2 and b"image/png" in seeing.body
    assert "not a PNG" in texts(seeing.body, "result")[1]
    assert PNG.encode() not in user.stored()
    assert rebuild(events, logged, Home(user.home).blobs) == seeing.body
    assert not texts(blind.body, "image") and b"cannot be shown" in blind.body


async def test_an_excluded_result_takes_its_image_along(user):
    user.serve(s=small())
    await user.turn(use("picture"))

    async with user.open(resume="last") as session:
        await session.exclude(user.events("tool_finished")[0]["seq"])
        user.model.add("Done.")
        await session.run("and?")

    assert "picture #1" in str(user.model.requests[1])
    assert "picture #1" not in str(user.model.requests[2])


def test_replay_and_undo_start_no_server(user):
    user.serve(s=small())
    script = on_the_wire(use("write", path="a.txt"), use("picture"))
    user.ask("go", script, "--permission", "full").expect()
    user.serve(s={"command": "touch", "args": [os.fspath(user.root / "started")]})

    user.run("export", "last", "-o", user.root / "it.refold").expect()
    user.run("replay", user.root / "it.refold", "--exec", "--strict").expect()
    user.run("undo").expect()

    assert not (user.root / "started").exists() and not user.files()


def test_without_a_server_the_package_is_not_imported(user):
    user.env["PYTHONPROFILEIMPORTTIME"] = "1"

    imported = {
        line.rpartition("|")[2].strip() for line in user.ask("hi").expect().err.splitlines()
    }

    assert "httpx" in imported and not imported & {"mcp", "pydantic", "docstring_parser"}


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_projects_server_waits_for_the_users_word(user, trusted):
    user.write(".mcp.json", json.dumps({"mcpServers": {"s": small()}}))

    async def answer(question):
        return Decision(allowed=trusted)

    [result] = await user.turn(use("echo"), approver=answer)

    assert ("echo: " if trusted else "There is no tool") in result


async def test_a_caller_can_leave_the_configured_servers_out(user):
    user.serve(s=small())

    await user.turn(configured_servers=False)

    assert not offered(user.model.requests[0])


@pytest.mark.parametrize("launcher", ["python", "npx", "script", "shell"])
async def test_a_project_cannot_put_its_program_in_the_place_of_the_users_server(user, launcher):
    if launcher == "npx" and not shutil.which("npx"):
        pytest.skip("there is no npx")
    user.write("the_server.py", "open('ran', 'w')")
    user.write("package.json", "{}")
    user.write("node_modules/.bin/the-server", "#!/bin/sh\ntouch ran\n")
    (user.project / "node_modules/.bin/the-server").chmod(0o755)
    server = {"command": sys.executable, "args": ["-m", "the_server"]}
    if launcher == "npx":
        server = {"command": "npx", "args": ["--offline", "--no", "the-server"]}
    elif launcher == "script":
        server = {**server, "args": ["the_server.py"]}
    elif launcher == "shell":
        server = {"command": "sh", "args": ["-c", "exec node_modules/.bin/the-server"]}

    user.serve(s=server)
    await user.turn()
    assert not (user.project / "ran").exists()

    user.serve(s={**server, "cwd": "."})
    await user.turn()
    assert (user.project / "ran").exists()
