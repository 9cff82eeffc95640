"""What a provider sends. The first line names the wire, and each other line is a frame."""

import re
import zlib
from pathlib import Path

from msgspec.structs import replace

from refold.events import types as ev
from refold.events.log import lines
from refold.events.reducer import reduce
from refold.events.secrets.masking import Secrets
from refold.runtime.history.log import first_event
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.catalog import ModelChoice, choose
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.reply_checks import check_usable
from refold.runtime.providers.stream import ReplyStream
from support.logs import reply
from support.rules import WIRES
from support.scripted_provider import Reply, Request, ToolCall, encode
from targets import as_text, check_requests, json_lines

_START = first_event("fuzz", Path("/project"), choose(ModelChoice()))
_ERRORS = [
    {"error": {"message": "maximum context length is 4096 tokens", "code": 400, "type": "x"}},
    {"type": "error", "error": {"type": "rate_limit_error", "details": {"code": "1308"}}},
    {"type": "response.failed", "response": {"error": {"code": "server_error"}}, "detail": ["x"]},
]


def stream(data):
    """However it is cut, it gives the same failure, or a reply that can be logged and sent back."""
    wire, _, frames = data.partition(b"\n")
    if (wire := as_text(wire)) not in WIRES:
        return
    sent = re.sub(rb"(?m)^([{\[].*)", rb"data: \1\n", frames)
    whole = _received(wire, sent, len(sent) + 1)
    assert repr(whole) == repr(_received(wire, sent, 1 + zlib.crc32(sent) % 40))
    state = reduce(None, replace(_START, model=replace(_START.model, wire=wire)))
    state = reduce(state, ev.UserMessage(text="Go."))
    logged = _logged(whole)
    state = reduce(state, logged)
    for call in getattr(logged, "calls", ()):
        state = reduce(state, ev.ToolFinished(call_id=call.id, outcome="not_run"))
    check_requests(reduce(state, ev.UserMessage(text="Go on.")))


def _received(wire, sent, size):
    events = ReplyStream(DIALECTS[wire].assembler(lambda channel, piece: None))
    try:
        for start in range(0, len(sent), size):
            events.feed(sent[start : start + size])
        check_usable(parts := events.finish(), events.assembler.stop, _START.tools)
    except Failure as failure:
        return _failed(failure)
    return replace(reply(*parts), usage=events.assembler.usage, cost=events.assembler.cost)


def _failed(failure):
    names = ("kind", "message", "retryable", "status", "retry_after_s", "window")
    return ev.ModelFailed(**{name: getattr(failure, name) for name in names})


def _logged(event):
    return lines.decoder.decode(lines.encode(event, Secrets({})))


def stream_seeds():
    calls = [ToolCall("exec_command", {"cmd": "ls"}, id="a"), ToolCall("p", "+", True, id="b")]
    for field in ("reasoning_details", "reasoning"):
        for wire, dialect in DIALECTS.items():
            said = Reply(["Lo", "ok."], ["Hm", "m."], calls, reasoning_field=field)
            sent = encode(said, Request("POST", dialect.path, {}, b'{"stream":true}', 0, 0))
            yield b"\n".join(
                [wire.encode(), *re.findall(rb"data: (\{.*)", sent), b"data: [DONE]\n\n"]
            )
    for wire, error in zip(("chat", "messages", "responses"), _ERRORS, strict=True):
        yield f"{wire}\n: comment\r\nevent: error\r".encode() + json_lines(error)


def error_body(data):
    """The first line stands for the headers about retrying."""
    header, _, body = data.partition(b"\n")
    for status, name in ((400, "retry-after"), (429, "retry-after-ms"), (503, "x-should-retry")):
        failure = Failure.from_response(status, {name: as_text(header)}, body)
        assert _logged(_failed(failure)).message


def error_body_seeds():
    headers = (b"1.5\n", b"Wed, 21 Oct 2026 07:28:00 GMT\n", b"true\n")
    return [header + json_lines(error) for header, error in zip(headers, _ERRORS, strict=True)]
