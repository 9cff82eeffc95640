"""Input far past a limit is refused by name, under a cap on memory. docs/limits.md lists them."""

import gzip
import json
import os
import resource
import socket
import struct
import subprocess
import threading
from contextlib import suppress

import httpx
import pytest

from refold.events import types as ev
from refold.events.errors import RefoldError
from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.events.store.home import Home
from refold.events.values import Quote
from refold.runtime.history.fork import salvage
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.authentication import Identity
from refold.runtime.providers.catalog import ModelChoice, choose
from refold.runtime.providers.client import ProviderClient
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.stream import ReplyStream
from refold.sandbox.git.ignores import Ignores
from refold.sandbox.shell.analysis import read_script
from refold.sandbox.shell.patch_calls import patch_in
from support.foreign import SAMPLES
from support.foreign_logs import append_lines
from support.logs import new_journal
from support.user import DONE

MB, HUGE = 2**20, 5 * 2**30


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))


def put(path, content):
    """A number is the size of a sparse file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, int):
        path.touch()
        os.truncate(path, content)
    else:
        path.write_text(content)


_FILES = {
    "env": ("project/.env", HUGE, "over 1 MB"),
    "servers": ("project/.mcp.json", HUGE, "over 1 MB"),
    "credentials": ("home/.refold/credentials.json", HUGE, "over 1 MB"),
    "settings": ("home/.refold/config.toml", HUGE, "over 1 MB"),
    "dotted key": ("project/.refold/config.toml", "a." * 200_000 + "a=1", "nested too deeply"),
    "tables": (
        "home/.refold/config.toml",
        "a=" + "{a.a.a.a.a.a=" * 200 + "1" + "}" * 200,
        "nested",
    ),
    "number": ("home/.refold/config.toml", "a=" + "1" * 10_000, "a number in it is too long"),
    "hooks": (
        "project/.claude/settings.json",
        json.dumps({"hooks": {"Stop": [1] * 99_999}}),
        "100",
    ),
}


@pytest.mark.parametrize(("name", "content", "said"), _FILES.values(), ids=_FILES)
def test_a_file_past_its_limit_stops_the_run_before_any_request(user, name, content, said):
    put(user.root / name, content)

    run = user.ask("Go.", [DONE], "--trust", preexec_fn=cap_memory).expect(2)

    assert name in run.err and said in run.err and not run.requests


def frame(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def calls(start, count):
    fragments = [{"index": index} for index in range(start, start + count)]
    return frame(choices=[{"delta": {"tool_calls": fragments}, "finish_reason": "stop"}])


_LONG = "a" * MB
_THINKING = frame(type="content_block_start", content_block={"type": "thinking"})
_STREAMS = {
    "line": ("chat", lambda n: _LONG.encode(), "16 MB in one frame"),
    "blank lines": ("chat", lambda n: b"\n" * 5 * MB, "4,000,000 lines"),
    "text": ("chat", lambda n: frame(choices=[{"delta": {"content": _LONG}}]), "over 32 MB"),
    "empty calls": ("chat", lambda n: calls(n * 5000, 5000), "over 32 MB"),
    "many calls": ("chat", lambda n: calls(n * 30, 30), "over 1,000 calls"),
    "signature": (
        "messages",
        lambda n: frame(type="content_block_delta", delta={"signature": _LONG}) if n else _THINKING,
        "over 32 MB",
    ),
    "items": (
        "responses",
        lambda n: frame(type="response.output_item.done", item={"type": "reasoning", "id": _LONG}),
        "over 32 MB",
    ),
}


@pytest.mark.parametrize(("wire", "piece", "said"), _STREAMS.values(), ids=_STREAMS)
def test_a_stream_without_end_fails_for_good(wire, piece, said):
    stream = ReplyStream(DIALECTS[wire].assembler(lambda channel, text: None))

    with pytest.raises(Failure, match=said) as failed:
        for number in range(40):
            stream.feed(piece(number))
        stream.finish()

    assert not failed.value.retryable


@pytest.mark.anyio
async def test_a_reply_that_is_packed_twice_is_not_unpacked():
    packed, headers = gzip.compress(gzip.compress(b"a")), {"Content-Encoding": "gzip, gzip"}
    provider = httpx.MockTransport(lambda _: httpx.Response(200, headers=headers, content=packed))
    stream = ReplyStream(DIALECTS["chat"].assembler(lambda channel, text: None))

    with pytest.raises(Failure, match="unwanted encoding"):
        await ProviderClient(1, provider, {}).post(
            choose(ModelChoice()), Identity({}, {}), [b"{}"], stream
        )


def answer_without_end(listener):
    with suppress(OSError), listener.accept()[0] as client:
        client.recv(MB)
        client.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n")
        while True:
            client.sendall(b" " * MB)


def test_an_mcp_message_without_end_costs_only_its_server(user):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_without_end, args=(listener,), daemon=True).start()
        servers = {
            "process": {"command": "cat", "args": ["/dev/zero"]},
            "site": {"type": "http", "url": f"http://127.0.0.1:{listener.getsockname()[1]}"},
        }
        user.write(".mcp.json", json.dumps({"mcpServers": servers}))
        run = user.ask("Go.", [DONE], "--trust", preexec_fn=cap_memory).expect()

    assert run.err.count("a message of over 32 MB") == 2 and run.out == "Done.\n"


def test_an_editors_message_is_refused_before_it_ends(user):
    with user.start("acp", stdin=subprocess.PIPE, preexec_fn=cap_memory) as agent:
        agent.stdin.write(b" " * 41 * MB)
        agent.stdin.flush()
        assert b"over 40 MB" in agent.stdout.readline()
        out, _ = agent.communicate(b"rest\n[" + b"{}," * 13 * MB + b"{}]\n")

    assert "over 3,000,000 values" in json.loads(out)["error"]["message"]


def test_an_imported_line_of_millions_of_values_is_refused(user):
    user.write("a.jsonl", json.dumps(SAMPLES["pi"][0]) + '\n{"a":[' + "{}," * 15 * MB + "{}]}\n")

    run = user.run("import", "a.jsonl", preexec_fn=cap_memory).expect(1)

    assert "line 2 holds over 3,000,000 values" in run.err and not user.logs()


def test_an_export_that_claims_a_huge_list_of_contents_is_refused(user):
    user.write("a.refold", b"PK\3\4")
    put(user.project / "a.refold", size := 3 * 2**30)
    with (user.project / "a.refold").open("ab") as export:
        export.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, size - 4, 4, 0))

    assert "over 80 MB" in user.run("import", "a.refold", preexec_fn=cap_memory).expect(1).err


def test_memories_of_millions_of_lines_are_refused(user):
    put(user.home / "memory" / "memories.jsonl", "x\n" * 10 * MB)

    assert "100,000 lines" in user.run("memory", "list", preexec_fn=cap_memory).expect(1).err


def test_quotes_cannot_unfold_a_request_without_end():
    prompt = ev.UserMessage(seq=1, text=_LONG)
    quotes = (Quote(1, "text", raw=True),) * 100_000
    request = ev.ModelRequested(seq=2, sha256="", size=2**40, parts=quotes, tail="")

    with pytest.raises(RefoldError, match="over 256 MB"):
        rebuild([prompt, request], request)


def test_salvage_does_not_fill_gaps_without_end(user):
    home = Home(user.home)
    new_journal(log := home.log_path("damaged")).close()
    with log.open("a") as file:
        for seq in (3, 100_010, 200_000):
            print(json.dumps({"type": "warned", "seq": seq, "text": ""}), file=file)

    assert salvage(log, home, user.project)[2] == [2]


@pytest.mark.parametrize("piece", ["a=(", "a|"])
def test_a_script_that_is_too_costly_to_read_is_not_taken_for_clear(piece):
    script = read_script(piece * 300_000 + "a; git push")

    assert not script.clear and {"git", "push"} <= script.mentioned


def test_a_line_of_here_documents_is_searched_once():
    assert patch_in("apply_patch " + "<<a" * 100_000) is None


def test_ignore_rules_of_many_wildcards_hold_and_those_past_a_limit_are_left_out(tmp_path):
    costly = "*a" * 40 + "b\n"
    put(tmp_path / ".gitignore", f"{costly}**/*.*.*.log/**\nearly\n#{'.' * MB}\nlate\n")

    rules = Ignores(str(tmp_path))

    paths = ("a" * 200, "a" * 200 + "b", "x/a.b.c.log/d", "early", "late")
    assert [path for path in paths if rules.ignores(path, is_folder=False)] == list(paths[1:4])


def test_a_session_never_writes_a_log_that_it_would_refuse(tmp_path):
    journal = new_journal(log := tmp_path / "sessions" / "a.jsonl")
    with pytest.raises(RefoldError, match="piles up thousands"):
        for _ in range(5000):
            journal.append(ev.InputQueued(text="a"))
    journal.close()
    assert LogReader(log).state() == journal.state


_PILES = {
    "queued": lambda n: ev.InputQueued(text="a"),
    "notes": lambda n: ev.ContextAdded(topic=str(n), text="a", standing=True),
    "failures": lambda n: ev.ModelFailed(kind="empty", message="a", retryable=False),
}


@pytest.mark.parametrize("event", _PILES.values(), ids=_PILES)
def test_a_log_that_would_cost_the_square_of_its_length_is_refused(tmp_path, event):
    new_journal(log := tmp_path / "sessions" / "a.jsonl").close()
    append_lines(log, *map(event, range(2500)))
    assert LogReader(log).state()

    append_lines(log, *map(event, range(2500, 5000)))
    with pytest.raises(RefoldError, match="piles up thousands"):
        LogReader(log).state()
