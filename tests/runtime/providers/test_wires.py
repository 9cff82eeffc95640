import json
import pty
import random
import select
from itertools import pairwise

import pytest

from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.events.types import ModelRequested
from support.rules import WIRES, check_request, texts
from support.scripted_provider import (
    HttpError,
    Patch,
    Raw,
    Reply,
    ScriptedProvider,
    Shell,
    ToolCall,
    Usage,
)
from support.user import DONE, KEY, shell

every_wire = pytest.mark.parametrize("wire", WIRES)
ADD_FILE = "*** Begin Patch\n*** Add File: new.txt\n+你好\n*** End Patch\n"
AT_ONCE = {"retry-after-ms": "1"}


def chat_stream(*deltas, finish="stop"):
    choices = [*({"delta": delta} for delta in deltas), {"finish_reason": finish}]
    return Raw("".join(f"data: {json.dumps({'choices': [c]})}\n\n" for c in choices).encode())


@every_wire
def test_a_task_is_done_and_each_request_extends_the_last_byte_for_byte(user, wire):
    script = [
        Reply(reasoning="Think first.", text="Adding.", calls=[Patch(ADD_FILE), Shell("cat new*")]),
        shell("echo again"),
        Reply(reasoning="All well.", text="Added."),
    ]
    answer, first = user.work("Add a file.", script, transport=wire)
    user.write("unrelated.txt", "The workspace changed.")
    _, second = user.work("Thanks.", resume="last")

    assert (answer.reason, answer.text, user.read("new.txt")) == ("done", "Added.", "你好\n")
    assert {request.protocol for request in first + second} == {wire}
    for old, new in pairwise(request.body for request in first + second):
        assert new.startswith(old[: old.rindex(b'],"max_')])
    last = second[-1].body
    assert texts(last, "reasoning") == ["Think first.", "(no reasoning)", "All well."]
    assert texts(last, "result")[1:] == ["Exit code: 0\n你好\n", "Exit code: 0\nagain\n"]


def test_neither_another_day_nor_another_git_status_breaks_the_prefix(user):
    user.write(".git/HEAD", "ref: refs/heads/main\n")
    old = user.ask("Go.", [shell("touch a"), DONE], env=user.env | {"TZ": "WEST+12"}).last_body
    user.write(".git/HEAD", "ref: refs/heads/other\n")
    user.write("a", "changed")
    new = user.ask("On.", [DONE], "-c", env=user.env | {"TZ": "EAST-14"}).last_body

    assert new.startswith(old[: old.rindex(b'],"max_')])


def test_deepseek_gets_its_tuned_request_and_none_of_the_fields_that_it_ignores(user):
    _, [request] = user.work("Hello.")
    body = request.json()

    assert (request.path, request.headers["authorization"]) == ("/responses", f"Bearer {KEY}")
    assert set(body) == {
        *("model", "stream", "tools", "instructions", "input", "max_output_tokens", "reasoning")
    }
    assert (body["model"], body["reasoning"]) == ("deepseek-flash", {"effort": "max"})
    assert request.tools["apply_patch"]["type"] == "custom"
    assert request.body.count(str(user.project).encode()) == 1


@pytest.mark.parametrize(
    ("wire", "effort", "fields"),
    [
        ("responses", "off", {"reasoning": {"effort": "none"}}),
        ("chat", "low", {"reasoning_effort": "low"}),
        ("chat", "off", {"thinking": {"type": "disabled"}}),
        ("messages", "high", {"output_config": {"effort": "high"}}),
    ],
)
def test_effort_is_spelled_as_each_wire_wants(user, wire, effort, fields):
    _, [request] = user.work("Hello.", transport=wire, effort=effort)
    assert fields.items() <= request.json().items()


def test_the_output_limit_leaves_room_for_the_input(user):
    _, requests = user.work("Go.", [Reply(calls=[Shell("true")], usage=Usage(800_000)), DONE])
    assert [r.json()["max_output_tokens"] < 200_000 for r in requests] == [False, True]


def test_every_past_request_is_rebuilt_exactly_and_copies_no_logged_text(user):
    thought, said = "A long thought. " * 20, "A long remark. " * 20
    calls = [Shell(f"seq 20000 # {'padding ' * 9}"), Shell("seq 3000; sleep 0.3; echo end")]
    sent = []
    for wire in (*WIRES, "responses"):
        script = [Reply(reasoning=thought, text=said, calls=calls), DONE]
        resume = "last" if sent else None
        sent += user.work(f"Use {wire}. " * 9, script, transport=wire, resume=resume)[1]
    events = list(LogReader(user.log))
    requests = [event for event in events if isinstance(event, ModelRequested)]

    assert [rebuild(events, request) for request in requests] == [request.body for request in sent]
    literal = "".join(part for r in requests for part in r.parts if isinstance(part, str))
    assert not any(text in literal for text in ("thought", "remark", "2999", "padding", "Use chat"))


@every_wire
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (ToolCall("exec_command", '{"cmd": "touch ran'), "not valid JSON"),
        (ToolCall("exec_command", {"cmd": {"touch": "ran"}}), "Expected `str`"),
        (ToolCall("exec_command", "[" * 5000), "Nothing was run"),
        (ToolCall("exec_command", '{"cmd": "touch ran \\ud800"}'), "not valid JSON"),
        (ToolCall("exec_command", ""), "missing required field `cmd`"),
        (ToolCall("exec_command", {"cmd": "touch ran", "workdir": "gone"}), "no folder"),
        (ToolCall("rm -rf", {}), "There is no tool"),
        (ToolCall("update_plan", {"plan": [{"step": "a", "status": "soon"}]}), "soon"),
        (Patch("*** Begin Patch\n*** Add File: ran\n+cut"), "End Patch"),
    ],
)
def test_a_malformed_call_goes_back_to_the_model_as_an_error(user, wire, call, complaint):
    answer, requests = user.work("Go.", [Reply(calls=[call]), DONE], transport=wire)

    assert complaint in texts(requests[1].body, "result")[0]
    assert answer.reason == "done" and not (user.project / "ran").exists()


@every_wire
def test_missing_and_repeated_call_ids_are_made_unique(user, wire):
    calls = [
        ToolCall("exec_command", {"cmd": f"echo {n}"}, id=i) for n, i in enumerate(["", "x", "x"])
    ]
    _, requests = user.work("Go.", [Reply(calls=calls), Reply(calls=calls), DONE], transport=wire)

    assert texts(requests[-1].body, "result") == [f"Exit code: 0\n{n}\n" for n in range(3)] * 2


def test_keep_alive_comments_and_blank_lines_are_no_part_of_a_reply(user):
    stream = chat_stream({"content": "a"}, {"content": "b"}).body
    padded = b"\n\n: keep-alive\n\n" + stream.replace(b"\n\n", b"\r\n\r\n\n:\n: keep-alive\n\n")
    assert user.work("Go.", [Raw(padded)], transport="chat")[0].text == "ab"


def test_a_silent_stream_is_shown_as_a_wait(user):
    ours, theirs = pty.openpty()
    silent, shown = Reply(reasoning=["hm"] * 9, cut_after=5, stall_s=60), b""
    with open(ours, "rb", 0) as screen, open(theirs), user.asking("Go.", [silent], stderr=theirs):
        while "thinking… ".encode() not in shown:
            assert select.select([screen], [], [], 30)[0], shown
            shown += screen.read(999)


def test_space_around_a_key_is_not_sent(user):
    user.env["DEEPSEEK_API_KEY"] = f" {KEY}\r\n"
    assert user.work("Go.")[1][0].headers["authorization"] == f"Bearer {KEY}"


def test_a_character_split_between_deltas_is_joined(user):
    stream = chat_stream({"content": "a\ud83d"}, {"content": "\ude00b\udc00"})
    assert user.work("Go.", [stream], transport="chat")[0].text == "a😀b\ufffd"


@every_wire
def test_a_dropped_stream_is_retried_and_kept_out_of_the_context(user, wire):
    cut = Reply(text=["half "] * 9, calls=[Shell("touch ran")], cut_after=7)
    answer, requests = user.work("Go.", [cut, DONE], transport=wire)

    assert answer.text == "Done." and requests[0].body == requests[1].body
    assert "half" in user.events("model_delta")[0]["text"][0]
    assert not (user.project / "ran").exists()


def test_a_silent_stream_times_out_and_is_retried(user):
    user.env["REFOLD_STALL_TIMEOUT"] = "0.3"
    answer, _ = user.work("Go.", [Reply(reasoning=["hm"] * 9, cut_after=5, stall_s=60), DONE])

    assert answer.text == "Done."
    assert "silent for 0.3 s" in user.events("model_failed")[0]["message"]


@pytest.mark.parametrize(
    "first",
    [
        Reply(),
        Reply(reasoning="Only thought."),
        Reply(text='<｜DSML｜function_calls>\n<｜DSML｜invoke name="exec_command">'),
        Raw(b""),
        Raw(b"data: {not json\n\n"),
        Raw(b'data: {"choices": [{"delta": 7}]}\n\n'),
        Raw(b'event: error\ndata: {"message": "overloaded"}\n\n'),
        chat_stream({"content": "so far"}, finish="insufficient_system_resource"),
    ],
)
def test_a_200_with_no_answer_in_it_is_not_a_finished_task(user, first):
    answer, requests = user.work("Go.", [first, DONE], transport="chat")
    assert answer.text == "Done." and check_request(requests[1].body) == [("user", None, "Go.")]


def test_a_billed_failure_counts_once(user):
    answer, _ = user.work("Go.", [Reply(usage=Usage(70, 5)), Reply(text="Hi", usage=Usage(30, 1))])
    assert (answer.spent.usage.input, answer.spent.usage.output) == (100, 6)


@every_wire
def test_a_dropped_reply_is_billed_by_estimate_and_counts_against_the_limit(user, wire):
    thoughts = [random.Random(seed).randbytes(150_000).hex(" ", 3) for seed in range(9)]
    cut = Reply(reasoning=thoughts, cut_after=8)
    run = user.ask("Go.", [cut, DONE], "--transport", wire, "--max-cost", "0.1").expect(3)

    [failed] = user.events("model_failed")
    streamed = sum(len(piece) for e in user.events("model_delta") for piece in e["reasoning"])
    assert len(run.requests) == 1 and failed["estimated"] and failed["usage"]["input"]
    assert failed["usage"]["output"] == pytest.approx(streamed / 3, abs=5)
    assert user.run("usage", "--json").lines[0]["total"]["cost"] == failed["cost"] > 0.1


def test_an_answer_cut_off_at_the_output_limit_is_shown_but_is_no_success(user):
    answer, _ = user.work(
        "Go.", [chat_stream({"content": "Half"}, finish="length")], transport="chat"
    )
    assert (answer.reason, answer.text) == ("failed", "Half") and "output limit" in answer.message


def test_retries_are_visible_and_bounded(user):
    run = user.ask("Go.", [HttpError(503, "Busy now", AT_ONCE)] * 9).expect(1)

    assert len(run.requests) == 5
    assert "Busy now; attempt 5 of 5" in run.err and "answered 503: Busy now" in run.err


def test_retry_after_is_honoured(user):
    _, requests = user.work("Go.", [HttpError(429, headers={"Retry-After": "1"}), DONE])
    assert requests[1].arrived - requests[0].finished >= 1


@pytest.mark.parametrize(
    "error",
    [
        HttpError(400, "Bad field"),
        HttpError(401, "Bad key"),
        HttpError(402, "Insufficient Balance"),
        HttpError(429, "Tomorrow", {"Retry-After": "86400"}),
        HttpError(500, "Never", {"x-should-retry": "false"}),
    ],
)
def test_what_cannot_get_better_is_not_retried_and_the_session_resumes(user, error):
    run = user.ask("First.", [error, DONE]).expect(1)
    assert len(run.requests) == 1 and error.message in run.err and run.out == ""

    assert texts(user.work("Again.", resume="last")[1][0].body, "user") == ["First.", "Again."]


def test_a_rate_limit_is_waited_out_visibly_and_uses_up_no_other_attempts(user):
    limited = HttpError(429, "Rate limit reached. Please try again in 20ms.")
    run = user.ask("Go.", [limited] * 7 + [HttpError(503, "Busy", AT_ONCE)] * 4 + [DONE]).expect()

    assert "try again in 20ms.; attempt 8 of 12" in run.err and run.out == "Done.\n"


def test_a_refused_reply_runs_nothing_and_is_not_sent_again(user):
    touch = {"id": "a", "function": {"name": "exec_command", "arguments": '{"cmd": "touch ran"}'}}
    refused = chat_stream({"tool_calls": [touch]}, finish="content_filter")
    run = user.ask("Go.", [refused, DONE], "--transport", "chat").expect(1)

    assert len(run.requests) == 1 and not (user.project / "ran").exists()
    assert "refused to answer (content_filter)" in run.err and "refold undo" in run.err


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ({"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}]}, "Hi."),
        ({"error": {"message": "Insufficient Balance"}}, "Insufficient Balance"),
        ({"status": "ok"}, "did not answer with an event stream"),
    ],
)
def test_a_plain_json_answer_is_read_as_a_reply_or_an_error(user, body, outcome):
    answer, _ = user.work("Go.", [HttpError(200, body=body)], transport="chat")
    assert outcome in (answer.message or answer.text)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("message", "is_dropped"),
    [
        ("Invalid schema for function 'db__query': not a regex", True),
        ("tools.{index}.custom.input_schema: JSON schema is invalid", True),
        ("Invalid schema for function 'exec_command'", False),
        ("No tool output found for db__query", False),
    ],
)
async def test_an_outside_tool_whose_schema_is_rejected_is_left_out(user, message, is_dropped):
    def query(sql: str) -> str:
        """Run a query."""

    def answer(request):
        if "db__query" not in request.tools:
            return DONE
        return HttpError(400, message.format(index=list(request.tools).index("db__query")))

    with ScriptedProvider(answer) as server:
        async with user.session(server) as session:
            session.add_tool(query, name="db__query")
            reasons = [(await session.run("Go.")).reason for _ in range(2)]

    assert reasons == ["done" if is_dropped else "failed"] * 2
    assert len(server.turns) == 2 + is_dropped and "exec_command" in server.turns[-1].tools
    assert ("no longer offered" in user.events("model_failed")[0]["message"]) == is_dropped
