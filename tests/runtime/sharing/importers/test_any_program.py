"""What holds whichever program wrote the file."""

import copy
import hashlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from refold.events.conversation import fixed_tokens
from refold.events.errors import RefoldError
from refold.events.reducer import reduce
from refold.events.store.home import Home
from refold.events.types import UserMessage
from refold.runtime.importers import convert
from refold.runtime.loop.render import render
from refold.runtime.sharing.importers.source import MAX_FILE_BYTES, MAX_LINE_BYTES, MAX_REWRITES
from support.foreign import FOLDER, SAMPLES, TIME_MS, Claude, Codex, Pi
from support.rules import WIRES, check_request
from support.user import KEY

COMMANDS = [("echo one", "ok", 0), ("exit 3", "failed", 3), ("sleep 9", "unknown", None)]
each_program = pytest.mark.parametrize("origin", SAMPLES)


def as_bytes(origin):
    return "".join(json.dumps(record) + "\n" for record in SAMPLES[origin]).encode()


@each_program
def test_the_history_arrives_with_its_commands_times_and_origin(origin, imported):
    session = imported(SAMPLES[origin])

    assert session.prompts == ["FIRST", "SECOND"]
    assert session.commands == COMMANDS
    assert session.values("turn_ended", "reason") == ["done", "crashed"]
    *history, handover, switch = session.events()
    assert {event["ts"] for event in history} == {TIME_MS}
    assert history[0]["workspace"] == FOLDER
    assert (handover["origin"], handover["source_session"]) == (origin, "theirs")
    assert handover["source_sha256"] == hashlib.sha256(as_bytes(origin)).hexdigest()
    assert switch["model"]["provider"] == "deepseek"
    assert "restores none" in session.notes


@each_program
def test_it_continues_on_every_wire_without_foreign_reasoning(origin, imported, user):
    for body in imported(SAMPLES[origin]).on_every_wire():
        assert "Exit code: 3\\ntwo" in body and "outcome is unknown" in body
        assert "Your tools are now: exec_command, write_stdin, apply_patch" in body
        assert f"The working directory is now {user.project}" in body
        assert "THOUGHT" not in body
    assert b"THOUGHT" in user.stored() and b"SIGNED" not in user.stored()
    assert user.events("tool_started")[-1]["ts"] == TIME_MS  # The open call was not run.


@each_program
def test_the_context_is_counted_as_refold_will_send_it(origin, imported):
    state = imported(SAMPLES[origin]).state

    assert 0 < state.conversation.tokens - fixed_tokens(state) < 500


def test_it_goes_on_with_the_model_that_a_new_session_would_get(imported, user):
    user.env["ANTHROPIC_API_KEY"] = user.env.pop("DEEPSEEK_API_KEY")
    assert imported(SAMPLES["pi"]).state.model.provider == "anthropic"

    user.configure('model = "ollama/qwen"')
    assert imported(SAMPLES["pi"]).state.model.name == "ollama/qwen"


@each_program
def test_a_rollback_moves_the_conversation_and_no_file(origin, imported, user):
    user.write("mine.txt", "mine")
    session = imported(SAMPLES[origin])

    user.run("rollback", session.session, "--to", "turn:2").expect()

    assert session.context()[-1] == "ANSWER"
    assert user.read("mine.txt") == "mine"


@each_program
def test_known_keys_are_masked(origin, imported, user):
    user.write(".env", "OPENAI_API_KEY=sk-from-the-project")
    content = as_bytes(origin).replace(b"FIRST", KEY.encode()).replace(b"exit 3", KEY.encode())

    session = imported(content.replace(b"two", b"sk-from-the-project"))

    assert session.prompts[0] == "[masked DEEPSEEK_API_KEY]"
    assert KEY.encode() not in user.stored() and b"sk-from-the-project" not in user.stored()


@each_program
def test_a_bom_crlf_blank_lines_and_a_torn_end_change_nothing(origin, imported):
    content = b"\xef\xbb\xbf" + as_bytes(origin).replace(b"\n", b" \r\n\r\n") + b'{"type":"mess'

    session = imported(content)

    assert (session.prompts, session.commands) == (["FIRST", "SECOND"], COMMANDS)
    assert f"Line {2 * len(SAMPLES[origin]) + 1} of theirs.jsonl is torn" in session.notes


@each_program
def test_a_damaged_line_costs_only_itself(origin, imported):
    session = imported(as_bytes(origin).replace(b'ANSWER"', b"ANS"))

    assert (session.prompts, session.commands) == (["FIRST", "SECOND"], COMMANDS)
    assert "torn or damaged" in session.notes


@each_program
def test_odd_characters_stay_in_their_line(origin, imported):
    odd = "a\u2028b\x85".encode() + b"\\ud83d\xff"

    session = imported(as_bytes(origin).replace(b"FIRST", odd))

    assert session.prompts[0] == "a\u2028b\x85\ufffd\ufffd"


@pytest.mark.parametrize(
    "content",
    [b"", b"hello\n", b"\x1f\x8b\x08\0\xff", b"[1]\n", b'{"type":"session"}\n', b"[" * 10**6],
    ids=range(6),
)
def test_other_files_are_not_theirs(content, saved, user):
    assert convert(saved(content), Home(user.home), user.project) is None
    assert not user.home.exists()


def test_our_own_log_is_not_theirs_nor_is_a_pipe(imported, user):
    imported(SAMPLES["pi"])
    os.mkfifo(user.root / "pipe")

    for path in (user.log, user.root / "pipe"):
        assert convert(path, Home(user.home), user.project) is None


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (Pi.session(), "no conversation"),
        (Codex.session(Codex.user("<environment_context>")), "no conversation"),
        (Claude.session(Claude.user("Explore", isSidechain=True)), "Subagents"),
        (Claude.session(Claude.user("A", parentUuid="line1"), Claude.user("B")), "cycle"),
        (Pi.session({**Pi.user("A"), "parentId": "line0"}), "cycle"),
        ([{**Pi.session()[0], "version": 4}], "version 4"),
        (Pi.session(Pi.says(*[Pi.call("a")] * 1001)), "over 1,000 calls"),
        (Pi.session(*[{"type": "compaction"}] * (MAX_REWRITES + 1)), "over 2,000 compactions"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(records, cause, imported, user):
    with pytest.raises(RefoldError, match=cause):
        imported(records)
    assert not user.home.exists()


@pytest.mark.parametrize(
    ("size", "cause"), [(MAX_FILE_BYTES + 1, "over 1 GB"), (MAX_LINE_BYTES * 2, "over 64 MB")]
)
def test_a_file_or_line_past_the_limit_is_refused(size, cause, saved, user):
    os.truncate(path := saved(SAMPLES["pi"]), size)

    with pytest.raises(RefoldError, match=cause):
        convert(path, Home(user.home), user.project)
    assert not user.home.exists()


def places(value):
    """Every (container, key) inside `value`."""
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


WRONG = [None, True, -1, 10**30, float("nan"), "", " ", "a", "line1", [], [[]], [{}], {}, {"a": []}]


@each_program
@settings(max_examples=60)
@given(data=st.data())
def test_wrong_types_and_shuffled_lines_give_a_valid_session_or_a_refusal(origin, data, imported):
    first, *rest = copy.deepcopy(SAMPLES[origin])
    for _ in range(data.draw(st.integers(1, 6))):
        holder, key = data.draw(st.sampled_from(list(places(rest))))
        holder[key] = copy.deepcopy(data.draw(st.sampled_from(WRONG)))
    if data.draw(st.booleans()):
        rest = data.draw(st.permutations(rest + rest[:3]))

    try:
        state = imported([first, *rest]).state
    except RefoldError as error:
        assert str(error).startswith("cannot import")
        return

    assert state.conversation.turn is None
    state = reduce(state, UserMessage(seq=10**6, text="Go on"))
    for wire in WIRES:
        check_request(render(replace(state, model=replace(state.model, wire=wire))))
