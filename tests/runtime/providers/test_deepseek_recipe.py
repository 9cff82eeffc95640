"""Our requests, checked and rendered by DeepSeek's own library."""

from pathlib import Path

import anyio
import pytest

from refold.events import types as ev
from refold.events.store.home import Home
from refold.runtime import ModelChoice
from refold.runtime.config.settings import parse
from refold.runtime.history.archive import opened
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.replay.requests import with_model
from refold.runtime.loop.render import render
from refold.sandbox.patches.parse import parse_patch
from support.rules import WIRES
from support.scripted_provider import Reply, ScriptedProvider
from support.user import DONE, shell

recipe = pytest.importorskip("deepseek_recipe")

GOLDEN = sorted((Path(__file__).resolve().parents[3] / "fixtures" / "golden").glob("*.refold"))
DEFAULTS = parse("", Path("config.toml"), {})
REQUESTS = {
    "responses": recipe.ResponsesRequest,
    "chat": recipe.ChatCompletionRequest,
    "messages": recipe.MessagesRequest,
}
ENCODINGS = {
    "deepseek-flash": recipe.DeepseekV41Encoding(),
    "deepseek-v4-pro": recipe.DeepseekV4Encoding(),
}
STRICT = (
    recipe.ConversionOptions(reasoning_content_behavior=recipe.ReasoningContentBehavior.Reject)
    .with_model_alias("deepseek-flash", recipe.ModelVersion.DeepseekV41Flash)
    .with_model_alias("deepseek-v4-pro", recipe.ModelVersion.DeepseekV4Pro)
)
REPLY_BEGINS = "<｜Assistant｜>"


def prompt(wire, model, body):
    """Return the prompt that DeepSeek renders, up to where the reply would begin."""
    conversation = REQUESTS[wire](body).convert(STRICT).conversation
    return ENCODINGS[model].render_conversation(conversation).prompt.rpartition(REPLY_BEGINS)[0]


def extends(state, earlier):
    """Return whether nothing has happened that is allowed to break the cache."""
    old, new = earlier.conversation, state.conversation
    same = (state.tools, new.excluded, state.model.effort) == (
        earlier.tools,
        old.excluded,
        earlier.model.effort,
    )
    started = new.turn and new.turn.compaction
    is_shortened = started and started.trigger == "overflow"
    return same and not is_shortened and new.history.since(old.history) is not None


@pytest.mark.parametrize("golden", GOLDEN, ids=lambda path: path.stem)
def test_every_golden_request_is_valid_and_its_prompt_extends_the_one_before(golden, tmp_path):
    with opened(golden, Home(tmp_path)) as (path, blobs):
        steps = Recording(path, blobs).steps()
        states = [state for state, event, _ in steps if isinstance(event, ev.ModelRequested)]
    assert states
    for wire in WIRES:
        for model in ENCODINGS:
            choice, earlier = ModelChoice(model=f"deepseek/{model}", transport=wire), None
            for state in (with_model(each, choice, DEFAULTS) for each in states):
                rendered = prompt(wire, model, render(state))
                if earlier and extends(state, earlier[0]):
                    assert rendered.startswith(earlier[1])
                earlier = state, rendered


@pytest.mark.parametrize("model", ENCODINGS)
@pytest.mark.parametrize("wire", WIRES)
def test_a_summary_extends_the_prompt_and_has_room_to_reason(user, wire, model):
    async def work():
        async with user.session(server, model=f"deepseek/{model}", transport=wire) as session:
            await session.run("Go.")
            assert (await session.compact()).reason == "done"

    with ScriptedProvider([shell("echo hi"), DONE, Reply(text="A summary.")]) as server:
        anyio.run(work)
    _, last, summary = (prompt(wire, model, request.body) for request in server.turns)

    assert summary.startswith(last) and "Stop here and call no tool" in summary
    converted = REQUESTS[wire](server.turns[-1].body).convert(STRICT)
    assert converted.inference_options.max_tokens > 80_000


def test_the_validator_rejects_a_reply_without_its_reasoning(user):
    body = user.work("Go.", [shell("true"), DONE], transport="chat")[1][1].json()
    del body["messages"][-2]["reasoning_content"]
    with pytest.raises(recipe.ConversionError, match="passed back"):
        prompt("chat", "deepseek-flash", body)


def test_the_patch_in_deepseeks_own_description_of_apply_patch_is_understood(user):
    request = recipe.ResponsesRequest(user.work("Go.")[1][0].body).convert(STRICT)
    [theirs] = (tool for tool in request.conversation.tools if tool.name == "apply_patch")
    start = theirs.description.rindex("*** Begin Patch")
    example = theirs.description[start : theirs.description.rindex("*** End Patch")]

    assert len(parse_patch(example + "*** End Patch")) == 3
