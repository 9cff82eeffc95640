"""Real providers' traffic. The recordings are other people's, so they live outside the project."""

import json
import random

import pytest

from refold.events import types as ev
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.stream import ReplyStream
from support.rules import WIRES
from support.user import SHARED


def recorded(*kinds):
    folders = sorted(path for kind in kinds for path in (SHARED / "recordings").glob(f"{kind}/*"))
    return pytest.mark.parametrize("folder", folders, ids=lambda f: f"{f.parent.name}/{f.name}")


def parsed(call):
    try:
        return call.arguments if call.freeform else json.loads(call.arguments or "{}")
    except ValueError:
        return call.arguments


def outcome(wire, chunks):
    deltas = {"text": "", "reasoning": ""}

    def on_delta(channel, piece):
        deltas[channel] = deltas.get(channel, "") + piece

    stream, error = ReplyStream(DIALECTS[wire].assembler(on_delta)), None
    try:
        for chunk in chunks:
            stream.feed(chunk)
        stream.finish()
    except Failure as failure:
        error = failure.message
    usage = stream.assembler.usage
    reply = ev.ModelReplied(parts=stream.assembler.parts(), stop="end", usage=usage, cost=None)
    assert (deltas["text"], deltas["reasoning"]) == (reply.text, reply.reasoning)
    return {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [{"name": call.name, "arguments": parsed(call)} for call in reply.calls],
        "usage": {
            "input_total": usage.input,
            "cache_read": usage.cache_read,
            "output": usage.output,
        },
        "error": error,
    }


def splits(body):
    yield [body]
    for ending in (b"\n", b"\r\n", b"\r"):
        saved = body.replace(b"\r\n", b"\n").replace(b"\n", ending)
        yield [saved[index : index + 1] for index in range(len(saved))]
    generator = random.Random(0)
    for _ in range(5):
        cuts = sorted(generator.sample(range(len(body)), 40))
        yield [body[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


@recorded(*WIRES)
def test_a_stream_gives_what_is_expected_however_its_bytes_are_split(folder):
    expected = json.loads((folder / "expected.json").read_bytes())
    for chunks in splits((folder / "response.sse").read_bytes()):
        found = outcome(expected["wire"], chunks)
        assert found == {name: expected[name] for name in found}


@recorded("errors")
def test_an_error_is_classed_and_keeps_the_providers_words(folder):
    expected = json.loads((folder / "expected.json").read_bytes())
    failure = Failure.from_response(expected["status"], {}, (folder / "response.json").read_bytes())

    assert (failure.kind, failure.message) == (expected["kind"], expected["error"])
    assert failure.retryable == (expected["kind"] == "rate_limit")
