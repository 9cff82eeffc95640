"""The golden sessions. `python fixtures/make_golden.py` records them again."""

import hashlib
import json
from pathlib import Path

import pytest

from refold.events import types as ev
from refold.events.store.home import Home
from refold.runtime import ModelChoice
from refold.runtime.config.settings import parse
from refold.runtime.history.archive import opened
from refold.runtime.history.replay.diffs import outline
from refold.runtime.history.replay.recording import Recording
from refold.runtime.history.replay.requests import translated, with_model
from refold.runtime.loop.render import render
from support.rules import WIRES, check_request

pytest_plugins = ["pytester"]

GOLDEN = Path(__file__).resolve().parents[2] / "fixtures" / "golden"
DEFAULTS = parse("", Path("config.toml"), {})
NAMES = sorted(path.stem for path in GOLDEN.glob("*.refold"))


def recorded(name, tmp_path):
    with opened(GOLDEN / f"{name}.refold", Home(tmp_path)) as (path, blobs):
        return Recording(path, blobs)


def requests_on(wire, recording):
    for state, event, _ in recording.steps():
        if isinstance(event, ev.ModelRequested):
            state = with_model(state, ModelChoice(model="deepseek", transport=wire), DEFAULTS)
            yield state, render(state)


def shortened(value, instructions):
    """A long text by its ends and its hash, so that any change to it still shows."""
    match value:
        case str() if value == instructions:
            return "(the system prompt)"
        case str() if len(value) > 200:
            return f"{value[:80]}…{hashlib.sha256(value.encode()).hexdigest()[:8]}…{value[-40:]}"
        case list():
            return [shortened(item, instructions) for item in value]
        case dict():
            return {name: shortened(item, instructions) for name, item in value.items()}
    return value


def in_brief(state, body):
    """The settings on one line, then each entry of the history on its own."""
    request = shortened(json.loads(body), state.instructions)
    del request["tools"]
    history = request.pop("input", None) or request.pop("messages")
    return "\n  ".join(json.dumps(row, ensure_ascii=False) for row in (request, *history))


@pytest.mark.parametrize("options", [["--refold-strict"], ["--refold-strict", "--refold-exec"]])
def test_every_golden_session_replays_through_the_plugin(pytester, monkeypatch, options):
    monkeypatch.setenv("REFOLD_HOME", str(pytester.path / "home"))
    plugin = ["-p", "refold.cli.pytest_plugin", "-p", "no:cacheprovider"]

    result = pytester.runpytest_subprocess(*plugin, *options, GOLDEN)

    assert len(NAMES) >= 12
    result.assert_outcomes(passed=len(NAMES))


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("name", NAMES)
def test_renders(name, wire, snapshot, tmp_path):
    recording = recorded(name, tmp_path)
    requests = list(requests_on(wire, recording))
    for state, body in requests:
        check_request(body, reasoning_required=state.model.effort != "off")

    # A request that the next one extends is part of that one, so it is left out.
    extended = [
        each.extends
        for each in translated(recording, ModelChoice(model="deepseek", transport=wire), DEFAULTS)
    ][1:]
    pairs = zip(requests, [*extended, False], strict=True)
    assert "\n".join(in_brief(*request) for request, skip in pairs if not skip) == snapshot


@pytest.mark.parametrize("wire", WIRES)
def test_renders_the_system_prompt_and_tools(wire, snapshot, tmp_path):
    _, body = next(requests_on(wire, recorded("patch", tmp_path)))

    assert outline(body) == snapshot
