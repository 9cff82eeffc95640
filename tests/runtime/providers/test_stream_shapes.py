"""The shapes that real servers stream, and the replies that must not count as answers."""

import json

import pytest

from refold.events.values import Reasoning, Text, ToolCall, ToolSpec
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.reply_checks import check_summary, check_usable
from refold.runtime.providers.stream import ReplyStream

TOOLS = [ToolSpec(name=n, description="", parameters={}) for n in ("exec_command", "apply_patch")]
LS = '{"cmd":"ls"}'
STOP = {"choices": [{"finish_reason": "stop"}]}
COMPLETED = {"type": "response.completed", "response": {}}
END_TURN = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}


def sse(*frames):
    lines = (frame if isinstance(frame, str) else json.dumps(frame) for frame in frames)
    return "".join(f"data: {line}\n\n" for line in lines)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def message(text):
    return {"type": "message", "content": [{"type": "output_text", "text": text}]}


def block(index, kind, **fields):
    return {
        "type": "content_block_start",
        "index": index,
        "content_block": {"type": kind, **fields},
    }


def block_delta(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}


def read(wire, body, deltas=None):
    """Parse the body one byte at a time."""
    stream = ReplyStream(DIALECTS[wire].assembler(lambda *d: deltas is None or deltas.append(d)))
    for byte in body.encode():
        stream.feed(bytes([byte]))
    return stream.finish(), stream.assembler


def ls(call_id, arguments=LS, **fields):
    return ToolCall(call_id, "exec_command", arguments, **fields)


SIGNED = {"google": {"thought_signature": "abc"}}
LS_ITEM = {"type": "function_call", "call_id": "a", "name": "exec_command", "id": "fc"}
THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
ACCEPTED = {
    "content as parts, then as a string": (
        "chat",
        sse(delta(content=[{"type": "text", "text": "Do not "}]), delta(content="deploy."), STOP),
        [Text("Do not deploy.")],
    ),
    "Mistral's thinking parts": (
        "chat",
        sse(delta(content=[THINKING]), delta(content="Hi."), STOP),
        [Reasoning("Hm.", field="content"), Text("Hi.")],
    ),
    "no finish reason": ("chat", sse(delta(content="Hi."), "[DONE]"), [Text("Hi.")]),
    "unknown fields": ("chat", "ping\nx: 1\n\n" + sse(delta(content="Hi."), STOP), [Text("Hi.")]),
    "no final newline": ("chat", sse(delta(content="Hi."), STOP).rstrip(), [Text("Hi.")]),
    "no blank lines": (
        "chat",
        sse(delta(content="Hi."), STOP, "[DONE]").replace("\n\n", "\n"),
        [Text("Hi.")],
    ),
    "a refusal beside content": (
        "chat",
        sse(delta(content="Sorry. ", refusal="No."), STOP),
        [Text("Sorry. No.")],
    ),
    "an unstreamed completion": (
        "chat",
        json.dumps(
            {"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}]}, indent=1
        ),
        [Text("Hi.")],
    ),
    "a last chunk that repeats the message": (
        "chat",
        sse(delta(content="Hi."), {"choices": [{"message": {"content": "Hi."}}]}, STOP),
        [Text("Hi.")],
    ),
    "arguments as an object": (
        "chat",
        sse(call("exec_command", {"cmd": "ls"}, id="a"), STOP),
        [ls("a")],
    ),
    "a name in pieces": (
        "chat",
        sse(call("exec_", id="a"), call("command"), call(None, LS), STOP),
        [ls("a")],
    ),
    "a name in every fragment": (
        "chat",
        sse(call("exec_command", LS[:5], id="a"), call("exec_command", LS[5:]), STOP),
        [ls("a")],
    ),
    "calls with no index and no id": (
        "chat",
        sse(call("exec_command", LS), call("exec_command", LS), STOP),
        [ls("call_0"), ls("call_1")],
    ),
    "the older function_call": (
        "chat",
        sse(delta(function_call={"name": "exec_command", "arguments": LS}), STOP),
        [ls("call_0")],
    ),
    "Gemini's signature": (
        "chat",
        sse(call("exec_command", LS, id="a", extra_content=SIGNED), STOP),
        [ls("a", extra=SIGNED)],
    ),
    "items only in the final output": (
        "responses",
        sse(event("completed", response={"output": [message("Hi."), LS_ITEM | {"arguments": LS}]})),
        [Text("Hi."), ls("a")],
    ),
    "a call that is never marked done": (
        "responses",
        sse(
            event("output_item.added", item=LS_ITEM, output_index=1),
            event("function_call_arguments.delta", delta=LS, item_id="fc"),
            COMPLETED,
        ),
        [ls("a")],
    ),
    "text that all three sources repeat": (
        "responses",
        sse(
            event("output_text.delta", delta="Hi."),
            event("output_item.done", item=message("Hi."), output_index=3),
            event("completed", response={"output": [message("Hi.")]}),
        ),
        [Text("Hi.")],
    ),
    "an item that is done but empty": (
        "responses",
        sse(
            event("output_text.delta", delta="Hi."),
            event("output_item.done", item={"type": "message", "content": []}),
            event("some_new_progress_event"),
            COMPLETED,
        ),
        [Text("Hi.")],
    ),
    "an unstreamed response": (
        "responses",
        json.dumps({"object": "response", "status": "completed", "output": [message("Hi.")]}),
        [Text("Hi.")],
    ),
    "two blocks with one index": (
        "messages",
        sse(block(0, "text", text="Do not "), block(0, "text", text="deploy."), END_TURN),
        [Text("Do not "), Text("deploy.")],
    ),
    "text in a thinking block": (
        "messages",
        sse(
            block(0, "thinking", thinking="Hm."), block_delta(0, "text_delta", text="Hi."), END_TURN
        ),
        [Reasoning("Hm."), Text("Hi.")],
    ),
    "no stop reason": (
        "messages",
        sse(block(0, "text", text="Hi."), {"type": "message_stop"}),
        [Text("Hi.")],
    ),
    "an unstreamed message": (
        "messages",
        json.dumps(
            {
                "type": "message",
                "content": [{"type": "text", "text": "Hi."}],
                "stop_reason": "end_turn",
            }
        ),
        [Text("Hi.")],
    ),
}


@pytest.mark.parametrize(("wire", "body", "parts"), ACCEPTED.values(), ids=ACCEPTED)
def test_a_shape_that_servers_send_is_read_whole(wire, body, parts):
    assert list(read(wire, body)[0]) == parts


def stopped(reason, **details):
    return {"type": "message_delta", "delta": {"stop_reason": reason, "stop_details": details}}


def finished(reason):
    return {"choices": [{"finish_reason": reason}]}


HI = delta(content="Hi.")
USE = block(0, "tool_use", id="a", name="exec_command", input={"cmd": "ls"})


@pytest.mark.parametrize(
    ("wire", "body", "kind", "words"),
    [
        ("chat", sse(delta(content=[{"type": "image_url"}]), STOP), "bad_request", "image_url"),
        ("chat", sse(delta(content="Hi.", audio={"id": "a"}), STOP), "bad_request", "audio"),
        ("chat", sse(delta(tool_calls=[{"type": "custom"}]), STOP), "bad_request", "custom"),
        ("chat", sse(delta(content=7), STOP), "server", "cannot read"),
        ("chat", sse(HI, finished("abort")), "server", "abort"),
        ("chat", sse(finished("function_call_filter: MALFORMED")), "server", "MALFORMED"),
        ("chat", sse(HI) + '{"error": {"message": "Crashed"}}', "server", "Crashed"),
        ("chat", sse(HI) + 'error: {"message": "Crashed"}\n\n', "server", "Crashed"),
        ("chat", sse(HI, STOP, {"error": "Late"}).rstrip(), "server", "Late"),
        ("chat", sse(HI, {"object": "error", "message": "Full"}, "[DONE]"), "server", "Full"),
        ("chat", sse(HI, {"x_groq": {"error": "over_capacity"}}, "[DONE]"), "server", "capacity"),
        ("chat", sse(HI, STOP)[:-9], "network", "ended before"),
        ("chat", sse(call("exec_command", LS), finished("content_filter")), "refused", "filter"),
        (
            "responses",
            sse(event("output_item.done", item={"type": "x_call"})),
            "bad_request",
            "x_call",
        ),
        ("responses", sse(event("done", response={"status": "failed"})), "server", "gave up"),
        ("messages", sse(block(0, "hologram"), END_TURN), "bad_request", "hologram"),
        ("messages", sse(block_delta(0, "input_json_delta"), END_TURN), "server", "cannot read"),
        (
            "messages",
            sse(USE, stopped("refusal", category="bio", explanation="No.")),
            "refused",
            "bio: No.",
        ),
        ("messages", sse(USE, stopped("model_context_window_exceeded")), "overflow", "window"),
    ],
)
def test_any_other_shape_fails_and_says_why(wire, body, kind, words):
    with pytest.raises(Failure, match=words) as raised:
        read(wire, body)
    assert raised.value.kind == kind


@pytest.mark.parametrize(
    "frame",
    [
        {"usage": {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 15}},
        {"x_groq": {"usage": {"prompt_tokens": 10, "completion_tokens": 5}}},
    ],
)
def test_usage_is_found_and_includes_reasoning(frame):
    usage = read("chat", sse(HI, STOP, frame).rstrip())[1].usage
    assert (usage.input, usage.output) == (10, 5)


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>\na < b\n</think>\n\nHi.", "a < b", "Hi."),
        ("\n[THINK]Hm.[/THINK]Hi.", "Hm.", "Hi."),
        ("<think>\n\n</think>\n\nHi.", "", "Hi."),
        ("<think>Never closed", "Never closed", ""),
        ("<table> is a tag.", "", "<table> is a tag."),
        ("Qwen writes <think>x</think> first.", "", "Qwen writes <think>x</think> first."),
    ],
)
def test_reasoning_in_tags_is_reasoning_while_it_streams_and_afterwards(text, reasoning, answer):
    deltas = []
    parts, _ = read("chat", sse(*(delta(content=letter) for letter in text), STOP), deltas)

    for kind, channel, expected in ((Reasoning, "reasoning", reasoning), (Text, "text", answer)):
        assert "".join(part.text for part in parts if isinstance(part, kind)) == expected
        assert "".join(piece for name, piece in deltas if name == channel).strip() == expected


def test_reasoning_whose_opening_tag_was_in_the_prompt_is_reasoning():
    parts, _ = read("chat", sse(delta(content="Hm.\n</think>\n\nHi."), STOP))
    assert parts == (Reasoning("Hm.", field="<think>"), Text("Hi."))


LEAKS = [
    "<think>Only this.</think>",
    '<｜DSML｜function_calls>\n<｜DSML｜invoke name="exec_command">',
    '<｜DSML｜ calls>\n<｜DSML｜ invoke name="exec_command">\n<｜DSML｜ parameter name="cmd">ls',
    'Let me look.<｜DSML｜ parameter name="cmd" string="true">ls</｜DSML｜ parameter>',
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>exec_command<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.exec_command:0<|tool_call_end|>",
    "<tool_call>\n<function=exec_command>\n<parameter=cmd>\nls\n</parameter>\n</function>",
    "<tool_call><function=exec_command><parameter=cmd>ls -la",
    'Sure.\n<tool_call>\n{"name": "exec_command", "arguments": {}}\n</tool_call>\nI ran it.',
    "<tool_call>exec_command<arg_key>cmd</arg_key><arg_value>ls</arg_value></tool_call>",
    '<minimax:tool_call>\n<invoke name="bash"></invoke>\n</minimax:tool_call>',
    '<invoke name="apply_patch">\n<parameter name="input">+```\n+a\n+```</parameter>\n</invoke>',
    '[TOOL_CALLS]exec_command[ARGS]{"cmd": "ls"}',
    '[TOOL_CALLS] [{"name": "exec_command"}]',
    '<|python_tag|>{"name": "exec_command"}',
    '<|channel|>commentary to=functions.exec_command<|message|>{"cmd": "ls"}',
    "<|tool_call>call:exec_command{cmd:ls}<tool_call|>",
    '```json\n{"name": "exec_command", "arguments": {"cmd": "ls"}}\n```',
    "I will run it.\n<tool_call>",
]
DISCUSSIONS = [
    "<think> is the tag that opens reasoning.",
    "<think> and </think> enclose the reasoning.",
    "The parser stops at </think>\nand goes on from there.",
    "It ends with:\n```\n</think>\n```",
    "Qwen uses <tool_call> tags, and Claude uses <invoke>",
    "Qwen writes <function=exec_command> for a call. See [1]",
    "The bug: `<tool_call><function=exec_command>` was printed. See [1]",
    'It looks like this:\n```xml\n<invoke name="exec_command"></invoke>\n```',
    'It looks like this:\n\n    <tool_call>{"name": "exec_command"}</tool_call>',
    '> <invoke name="exec_command">\n\nThat is what the log has.',
    'The model wrote <tool_call>{"name": "exec_command"}</tool_call> instead of calling it.',
    '<invoke name="exec_command"> is how such a call begins.',
    'For example:\n<tool_call>\n{"name": "get_weather"}\n</tool_call>\nThe server parses that.',
    '{"name": "left-pad", "arguments": []}',
]


@pytest.mark.parametrize("check", [check_usable, check_summary])
@pytest.mark.parametrize("text", LEAKS)
def test_leaked_markup_is_neither_an_answer_nor_a_summary(text, check):
    parts, _ = read("chat", sse(delta(content=text), STOP))
    with pytest.raises(Failure) as raised:
        check(parts, "end", TOOLS)
    assert raised.value.retryable


@pytest.mark.parametrize("text", DISCUSSIONS)
def test_an_answer_that_discusses_markup_is_an_answer(text):
    parts, _ = read("chat", sse(delta(content=text), STOP))
    check_summary(parts, "end", TOOLS)
    assert parts == (Text(text),)
