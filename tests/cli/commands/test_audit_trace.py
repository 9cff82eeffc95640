"""The audit shows what happened inside a command."""

import socket

import pytest

from support.recorded import python
from support.sandboxed import require, require_broker
from support.scripted_provider import Reply, ToolCall
from support.user import DONE, shell

TOKEN = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8"


@pytest.fixture(autouse=True, params=["bubblewrap", "landlock"])
def _backend(user, request):
    require(request.param)
    require_broker()
    user.configure(f'sandbox_backend = "{request.param}"')


def calls(user, *arguments):
    entries = user.run("audit", "--json", *arguments).expect().lines[0]["entries"]
    return [entry for entry in entries if entry["kind"] == "call"]


def test_the_programs_of_a_script_are_summarised_and_masked(user):
    user.env["GITHUB_TOKEN"] = TOKEN
    user.write("build.sh", 'for n in $(seq 300); do env true $n; done; basename "$GITHUB_TOKEN"')
    user.ask("Go.", [shell("sh build.sh >/dev/null"), DONE]).expect()

    [call] = calls(user)
    by_name = {each["path"].rpartition("/")[2]: each for each in call["programs"]}
    assert by_name.keys() == {"sh", "seq", "env", "true", "basename"}
    assert by_name["true"]["count"] == 300
    assert by_name["true"]["examples"] == ["true 1", "true 2", "true 3"]
    assert TOKEN.encode() not in user.stored() and len(user.logged()) < 20_000
    assert "300 times: true 1" in user.run("audit").expect().out


def test_refused_writes_and_connections_are_named(user):
    outside, server = user.root / "outside", user.root / "server"
    connect = python(f"import socket; socket.socket(socket.AF_UNIX).connect({str(server)!r})")
    script = f"touch {outside} $TMPDIR/fine fine; mkdir -p {user.root}; {connect} 2>&-"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(server))
        listener.listen()
        user.ask("Go.", [shell(script), DONE]).expect()

    [call] = calls(user)
    assert call["denied_writes"] == [str(outside)] and not outside.exists()
    assert call["denied_connections"] == [str(server)]
    assert f"refused to write {outside}" in user.run("audit").expect().out


def test_a_lookup_that_only_the_hosts_loopback_could_answer_is_named(user):
    if "bubblewrap" not in (user.home / "config.toml").read_text():
        pytest.skip("only bubblewrap gives commands UDP, on a private loopback")
    user.ask("Go.", [shell(": >/dev/udp/127.0.0.1/53"), DONE]).expect()

    assert calls(user)[0]["denied_connections"] == ["127.0.0.1 port 53"]


def test_with_record_reads_the_audit_says_which_command_read_a_file(user):
    for name in ("src/a", "src/b", "other"):
        user.write(name, "x")
    script = [shell("cat src/* missing; ls"), shell("echo y > other"), DONE]
    user.ask("Go.", script, "--record-reads").expect()

    assert [call["reads"] for call in calls(user)] == [["src/a", "src/b"], []]
    assert [call["reads"] for call in calls(user, "--path", "src/a")] == [["src/a"]]
    assert "not recorded" not in user.run("audit", "--path", "src/a").expect().err


def test_the_audit_says_where_there_is_no_record(user):
    user.env["REFOLD_RECORD_WRITES"] = "false"
    user.ask("Go.", [shell("ls"), DONE]).expect()

    assert "no record could be made" in user.run("audit").expect().out
    assert "Reads were not recorded for 1 command" in user.run("audit", "--path", "a").err


def test_the_file_tools_count_as_reading(user):
    for name in ("src/a", "docs/b", "other"):
        user.write(name, "x")
    asked = [
        ToolCall("Read", {"file_path": f"{user.project}/src/a"}),
        ToolCall("read_file", {"path": "missing"}),
        ToolCall("search_files", {"query": "x", "path": "docs/"}),
    ]
    user.work("Go.", [Reply(calls=asked), DONE])

    assert [call["reads"] for call in calls(user)] == [["src/a"], None, ["docs"]]
    for path, tools in ("src/a", ["read_file"]), ("docs/b", ["search_files"]), ("other", []):
        assert [call["tool"] for call in calls(user, "--path", path)] == tools


def test_a_commit_in_a_packed_repository_is_not_shown_as_refused(user):
    user.write("a", "x")
    for arguments in ("init -q", "add a", "commit -qm first", "gc -q"):
        user.git(*arguments.split())
    user.work("Go.", [shell("cp a b; git add b"), DONE])

    assert [(call["exit_code"], call["denied_writes"]) for call in calls(user)] == [(0, [])]
