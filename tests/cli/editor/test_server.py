"""The process, spoken to in raw lines."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from support.scripted_provider import Reply, ScriptedProvider, ToolCall
from support.user import DONE, KEY, shell, wait_until


class Line:
    def __init__(self, process):
        self.process = process

    def send(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def answer(self):
        """Each line on the way must be protocol too."""
        while "method" in (message := json.loads(self.process.stdout.readline())):
            assert message["jsonrpc"] == "2.0"
        return message

    def ask(self, method, **params):
        self.send(request(method, **params))
        return self.answer()

    def new(self, folder):
        return self.ask("session/new", cwd=str(folder), mcpServers=[])["result"]["sessionId"]


def request(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()


def prompt(session, text="Go."):
    return request("session/prompt", sessionId=session, prompt=[{"type": "text", "text": text}])


@contextmanager
def serving(user, script=()):
    with (
        ScriptedProvider(script) as provider,
        user.start("acp", "--base-url", provider.url, stdin=subprocess.PIPE) as process,
    ):
        try:
            yield Line(process)
            process.stdin.close()
            assert process.wait(30) == 0
            assert b"Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_bad_requests_get_errors_and_the_server_goes_on(user):
    user.ask("Earlier.").expect()
    earlier, here = user.log.stem, str(user.project)
    loading = {"mcpServers": [], "cwd": here}
    bad = [
        (b"not json", -32700, "not JSON"),
        (b"\xff\xfe\xfd", -32700, "not JSON"),
        (b"[" * 200_000, -32700, "nested too deeply"),
        (b'"' + b"x" * 41 * 2**20 + b'"', -32600, "over 40 MB"),
        (b"[%b]" % request("initialize"), -32600, "one object"),
        (b'{"id": 1, "method": []}', -32600, "one object"),
        (b'{"id": 1, "error": "x"}', -32600, "one object"),
        (b'{"id": NaN, "method": "x"}', -32600, "an id is"),
        (request("no/such"), -32601, "not found"),
        (request("_no/such"), -32601, "not found"),
        (request("session/new", mcpServers=[]), -32602, "cwd: Field required"),
        (request("session/new", cwd="project", mcpServers=[]), -32602, "not an absolute"),
        (request("session/new", cwd=f"{here}/gone", mcpServers=[]), -32602, "no folder"),
        (request("session/load", sessionId="last", **loading), -32002, "no session"),
        (request("session/load", sessionId=f"../sessions/{earlier}", **loading), -32002, "no "),
        (request("session/load", sessionId=earlier, cwd="/", mcpServers=[]), -32602, "works in"),
        (prompt(earlier), -32002, "is not open"),
        (request("_refold/rollback", sessionId=earlier), -32602, "`to`"),
    ]
    with serving(user, [DONE]) as client:
        for line, code, cause in bad:
            client.send(line)
            error = client.answer()["error"]
            assert error["code"] == code and cause in error["message"], line[:80]
        client.send(b'\r\n{"jsonrpc": "2.0", "method": "session/cancel", "params": {}}\r')
        client.send(b"\xef\xbb\xbf" + prompt(client.new(here), "Half an emoji: \ud83d") + b"\r")
        assert client.answer()["result"] == {"stopReason": "end_turn"}


def test_a_missing_key_is_named_and_leaves_no_session(user):
    del user.env["DEEPSEEK_API_KEY"]
    lines = request("session/new", cwd=str(user.project), mcpServers=[]) + b"\n"

    [answer] = user.run("acp", input=lines).expect().lines

    assert "DEEPSEEK_API_KEY" in answer["error"]["message"]
    assert user.logs() == []


def test_it_says_what_it_is_for_when_no_editor_started_it(user):
    assert "talks to an editor" in user.run("acp").expect(2).err


def test_closing_frees_a_session_and_an_unused_one_is_not_kept(user):
    with serving(user, [shell("touch x"), DONE]) as client:
        used = client.new(user.project)
        client.send(prompt(used))
        client.answer()
        assert "open in another refold" in user.run("undo").expect(1).err
        assert client.ask("session/close", sessionId=used)["result"] == {}
        user.run("undo").expect()
        unused = client.new(user.project)
        cancel = {"method": "session/cancel", "params": {"sessionId": unused}}
        client.send(prompt(unused) + b"\n" + json.dumps(cancel).encode())
        assert client.answer()["result"] == {"stopReason": "cancelled"}

    assert [log.stem for log in user.logs()] == [used]


@pytest.mark.parametrize("goes_by", ["stdin", "stdout", "signal"])
def test_turns_and_jobs_end_when_the_client_goes(user, goes_by):
    user.env["REFOLD_PERMISSION"] = "full"
    os.mkfifo(alive := user.project / "alive")
    held = os.open(alive, os.O_RDONLY | os.O_NONBLOCK)
    job = ToolCall("exec_command", {"cmd": "(touch open; sleep 60) > alive", "yield_time_ms": 1})
    with serving(user, [Reply(calls=[job]), shell("sleep 61")]) as client:
        client.send(prompt(client.new(user.project)))
        wait_until(lambda: b'"command":"sleep 61"' in user.logged())
        wait_until((user.project / "open").exists)
        with pytest.raises(BlockingIOError):
            os.read(held, 1)
        if goes_by == "signal":
            client.process.send_signal(signal.SIGTERM)
        else:
            getattr(client.process, goes_by).close()
        client.process.wait(30)

    assert os.read(held, 1) == b"", "the job still has the pipe open"
    os.close(held)
    assert user.events("turn_ended")[-1]["reason"] == "interrupted"
    assert user.events("job_ended")[-1]["with_refold"]


def test_an_editor_without_a_key_is_offered_a_login_that_works(user):
    del user.env["DEEPSEEK_API_KEY"]

    def answer_to(method, **params):
        return user.run("acp", input=request(method, **params) + b"\n").expect().lines[0]

    def offered(**capabilities):
        hello = answer_to("initialize", protocolVersion=1, clientCapabilities=capabilities)
        return hello["result"]["authMethods"][0]

    terminal, plain = offered(auth={"terminal": True}), offered()
    assert terminal["type"] == "terminal" and "refold login" in plain["description"]
    assert answer_to("session/new", cwd=str(user.project), mcpServers=[])["error"]["code"] == -32000
    assert answer_to("authenticate", methodId=plain["id"])["error"]["code"] == -32000

    user.run("acp", *terminal["args"], input=KEY.encode()).expect()

    assert "result" in answer_to("authenticate", methodId=plain["id"])
