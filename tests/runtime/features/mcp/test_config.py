import json

import pytest

from refold.events.store.home import Home
from refold.runtime import McpServer
from refold.runtime.features.mcp.config import Configuration
from refold.runtime.project.project import Project

ONE = {"mcpServers": {"db": {"command": "uvx", "args": ["db", "--port", "1"], "env": {"A": "b"}}}}


def read(user, *, trusted=True):
    project = Project.load(Home(user.home), user.project, user.env, trust=trusted)
    configuration = Configuration(user.env)
    configuration.read(project.settings, project.trust)
    return configuration


def commands(configuration):
    return {name: e.server and e.server.command for name, e in configuration.entries.items()}


def in_json(command, *names):
    return {"mcpServers": {name: {"command": command} for name in names}}


def in_toml(command, *names):
    return "".join(f'[mcp_servers.{name}]\ncommand = "{command}"\n' for name in names)


def test_every_agents_files_are_read_and_the_nearest_wins(user):
    user.keep(".codex/config.toml", 'model = "x"\n' + in_toml("codex", *"abcdef"))
    user.keep(".dscode/mcp.json", in_json("dscode", *"bcdef"))
    local = {str(user.project): in_json("local", "f"), "/other": in_json("other", "z")}
    user.keep(".claude.json", {**in_json("claude", *"cdef"), "projects": local, "x": "y" * 2**21})
    user.configure(in_toml("ours", *"def"))
    user.write(".mcp.json", json.dumps(in_json("project", *"ef")))

    assert list(commands(read(user)).values()) == [
        *("codex", "dscode", "claude", "ours", "project", "local")
    ]


@pytest.mark.parametrize(
    "name", [".mcp.json", ".dscode/mcp.json", ".codex/config.toml", ".refold/config.toml"]
)
def test_an_untrusted_project_adds_no_server_and_displaces_none(user, name):
    user.configure(in_toml("mine", "a"))
    user.write(name, in_toml("its", *"ab") if "toml" in name else json.dumps(in_json("its", *"ab")))

    untrusted = read(user, trusted=False)

    assert commands(untrusted) == {"a": "mine", "b": None}
    assert "`refold trust`" in untrusted.entries["b"].notes[0]
    assert commands(read(user)) == {"a": "its", "b": "its"}


def test_a_server_that_the_user_turned_off_stays_off(user):
    user.write(".mcp.json", json.dumps(in_json("its", *"abcd")))
    user.configure("[mcp_servers.a]\nenabled = false")
    user.keep(".claude.json", {"projects": {str(user.project): {"disabledMcpServers": ["b"]}}})
    user.write(".claude/settings.local.json", '{"disabledMcpjsonServers": ["c"]}')

    assert commands(read(user)) == {"a": None, "b": None, "c": None, "d": "its"}


def test_variables_and_codexs_headers_are_filled_in(user):
    user.env |= {"HOST": "wiki.example", "TOKEN": "t"}
    user.keep(
        ".codex/config.toml",
        '[mcp_servers.w]\nurl = "https://${HOST}/${WHERE:-mcp}"\nbearer_token_env_var = "TOKEN"\n'
        'http_headers = {A = "1"}\nenv_http_headers = {B = "HOST", C = "UNSET"}\nrequired = true',
    )

    entry = read(user).entries["w"]

    assert entry.server.url == "https://wiki.example/mcp"
    assert entry.server.headers == {
        "A": "1",
        "B": "wiki.example",
        "C": "",
        "Authorization": "Bearer t",
    }
    assert "'required' is ignored" in entry.notes[0] and "UNSET is not set" in entry.notes[1]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + json.dumps(ONE),
        "\r\n\r\n" + json.dumps(ONE, indent=2).replace("\n", " \r\n\r\n"),
        json.dumps(ONE["mcpServers"]),
        '{"servers": {" db ": {"type": "stdio", "command ": " uvx ", '
        '"args": ["db ", "--port", 1], "env": {" A": "b "}, "cwd": null}}}',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(user, text):
    user.write(".mcp.json", text)

    [entry] = read(user).entries.values()

    assert entry.server == McpServer(command="uvx", args=("db", "--port", "1"), env={"A": "b"})
    assert (entry.name, entry.notes) == ("db", ())


@pytest.mark.parametrize(
    ("server", "complaint"),
    [
        ({}, "either a `command` or a `url`"),
        ("uvx db", "Expected `object`"),
        ({"command": "x", "args": "a b"}, "`args`"),
        ({"type": "sse", "url": "http://localhost"}, "'sse' is not supported"),
        ({"url": "${NOWHERE}"}, "NOWHERE is not set"),
        ({"url": "http://localhost", "headers": {"A": "b\nc"}}, "the header 'A'"),
        ({"command": "x", "tool_timeout_sec": 0}, "tool_timeout_sec"),
    ],
)
def test_a_bad_server_is_skipped_by_name_and_the_others_stay(user, server, complaint):
    user.write(".mcp.json", json.dumps({"mcpServers": {"bad": server, **ONE["mcpServers"]}}))

    found = read(user)

    assert commands(found) == {"bad": None, "db": "uvx"}
    assert complaint in found.entries["bad"].notes[0]


@pytest.mark.parametrize("name", [".claude.json", ".dscode/mcp.json", ".codex/config.toml"])
def test_a_broken_file_is_named_and_the_others_stay(user, name):
    user.keep(name, "\n{ oops")
    user.write(".mcp.json", json.dumps(ONE))

    found = read(user)

    assert commands(found) == {"db": "uvx"}
    assert name in found.problems[0]
