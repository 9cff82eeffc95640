"""Real providers' traffic. The recordings are other people's, so they live outside the project."""

import json
import random

import pytest

from refold.cli.present.advice import provider_error
from refold.events import types as ev
from refold.runtime.providers import DIALECTS
from refold.runtime.providers.catalog import ModelChoice, choose, providers
from refold.runtime.providers.failures import Failure
from refold.runtime.providers.stream import ReplyStream
from support.rules import WIRES
from support.scripted_provider import Raw, Reply, ToolCall
from support.strict_hosts import give_keys
from support.user import DONE, SHARED

NEXT_STEPS = {
    "auth": "refold login",
    "rate_limit": "Wait a minute",
    "overflow": "refold compact",
    "bad_request": "Check the model",
}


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

    assert failure.kind == expected["kind"]
    assert failure.message.partition(": google/")[0] == expected["error"]  # Or the upstream's too.
    assert failure.retryable == (expected["kind"] == "rate_limit")

    row = providers()[folder.name.partition("--")[0]]
    event = ev.ModelFailed(kind=failure.kind, message=failure.message, retryable=failure.retryable)
    shown = str(provider_error(event, choose(ModelChoice(model=f"{row.name}/some-model")), row))
    assert failure.message.rstrip(".") in shown and NEXT_STEPS[failure.kind] in shown


def outline(value, path=""):
    """The path of every field, with the type or role of each entry on the way."""
    if isinstance(value, list):
        return {each for item in value for each in outline(item, path)}
    if not isinstance(value, dict) or path.endswith(("parameters", "_schema", "tool_use).input")):
        return {path}
    if path.count(".") and (kind := value.get("role") or value.get("type")):
        path += f"({kind})" if not path.endswith("thinking") else ""
    return {path}.union(*(outline(item, f"{path}.{name}") for name, item in value.items()))


# What we send and no recording happens to have. Each is in the provider's documentation or SDK.
UNRECORDED = {
    "deepseek": {".instructions", ".max_output_tokens", ".reasoning", ".reasoning_effort"},
    "openai": {".prompt_cache_key", ".input(function_call).status", ".input(reasoning).summary("},
    "anthropic": {".cache_control", ".output_config", ".thinking.display", ".tools.eager_input"},
}


@pytest.mark.parametrize(
    ("provider", "wire"),
    [
        ("deepseek", "responses"),
        ("deepseek", "chat"),
        ("openai", "responses"),
        ("anthropic", "messages"),
    ],
)
def test_our_requests_have_the_shape_of_the_recorded_ones(user, provider, wire):
    paths = list((SHARED / "recordings" / wire).glob(f"{provider}--*/request.json"))
    if not paths:
        pytest.skip("the recordings are not here")
    theirs = set().union(*(outline(json.loads(path.read_bytes())) for path in paths))
    give_keys(user)
    script = [Reply(reasoning="Hm.", calls=[ToolCall("update_plan", {"plan": []})]), DONE]

    ours = outline(user.work("Go.", script, model=provider, transport=wire)[1][-1].json())

    # Where a list of text blocks was recorded, a string will do.
    theirs |= {path.partition("(text)")[0] for path in theirs}
    allowed = (*UNRECORDED[provider], ".tools(custom)")
    assert {path for path in ours - theirs if not path.startswith(allowed)} == set()


def replayed(user, name, model):
    """The stream's frames, and the request that follows it."""
    path = SHARED / "recordings" / name / "response.sse"
    if not path.exists():
        pytest.skip("the recordings are not here")
    give_keys(user)
    lines = path.read_text().splitlines()
    frames = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    return frames, user.work("Go.", [Raw(path.read_bytes()), DONE], model=model)[1][1].json()


def test_openais_items_go_back_with_their_ids_and_phase(user):
    frames, body = replayed(user, "responses/openai--commentary-phase-tool", "openai")
    done = [frame["item"] for frame in frames if frame["type"] == "response.output_item.done"]

    assert [item["type"] for item in done] == ["reasoning", "message", "function_call"]
    for sent, received in zip(body["input"][2:-1], done, strict=True):
        for name in ("id", "phase", "encrypted_content", "summary", "arguments", "status"):
            assert sent.get(name) == received.get(name)


@pytest.mark.parametrize(
    ("name", "model", "seal"),
    [
        ("claude-signed-reasoning", "anthropic/claude-haiku-4.5", "signature"),
        ("gpt-encrypted-reasoning", "openai/gpt-5.2", "data"),
    ],
)
def test_openrouters_reasoning_goes_back_merged_and_its_cost_is_taken(user, name, model, seal):
    frames, body = replayed(user, f"chat/openrouter--{name}", f"openrouter/{model}")
    deltas = [choice["delta"] for frame in frames for choice in frame["choices"]]
    came = [entry for delta in deltas for entry in delta.get("reasoning_details") or ()]
    went = body["messages"][2]["reasoning_details"]

    assert len(went) == len({(entry["type"], entry["index"]) for entry in came})
    for field in ("text", "summary", seal):
        assert "".join(e.get(field, "") for e in went) == "".join(e.get(field, "") for e in came)
    assert went[-1][seal]
    assert user.events("model_replied")[0]["cost"] == frames[-1]["usage"]["cost"]
