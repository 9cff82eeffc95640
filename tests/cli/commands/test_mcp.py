import json

import pytest

from support.mcp_user import McpUser, small


@pytest.fixture
def user(tmp_path):
    return McpUser(tmp_path)


def test_with_no_server_it_says_how_to_add_one(user):
    assert ".mcp.json" in user.run("mcp").expect().out


def test_it_shows_each_servers_state_and_what_it_offers(user):
    user.serve(good=small(), bad=small("broken"), off={"disabled": True})

    run = user.run("mcp").expect(1)

    for expected in (
        "good: ready",
        "mcp__good__echo",
        "greet who=…",
        "no database",
        "off: disabled",
    ):
        assert expected in run.out


def test_a_projects_server_starts_only_once_it_is_trusted(user):
    user.write(".mcp.json", json.dumps({"mcpServers": {"s": small("stubborn")}}))

    [before] = user.run("mcp", "--json").expect(1).lines
    assert "`refold trust`" in user.ask("hi").expect().err
    assert before["servers"][0]["state"] == "skipped" and "pids" not in user.files()

    user.write(".mcp.json", json.dumps({"mcpServers": {"s": small()}}))
    assert "warming up" in user.run("mcp", "logs", "s", "--trust").expect().out


def test_a_prompt_is_printed_or_its_usage(user):
    user.serve(s=small())

    assert user.run("mcp", "prompt", "s", "greet", "who=Ada").expect().out == "Greet Ada.\n"
    assert "takes who=…" in user.run("mcp", "prompt", "s", "greet").expect(2).err
    assert "There are: s" in user.run("mcp", "logs", "t").expect(2).err


def test_a_headless_run_names_a_failed_server_and_goes_on(user):
    user.serve(s=small("broken"))

    run = user.ask("hi").expect()

    assert run.out == "Done.\n" and "MCP server s failed" in run.err and "no database" in run.err
