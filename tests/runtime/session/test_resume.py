import json
import os
import resource
import shutil
from contextlib import closing

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refold.events.errors import RefoldError
from refold.events.log.reader import LogReader
from refold.runtime.loop.render import render
from support.logs import add_turn, new_journal
from support.rules import WIRES, check_request, texts
from support.scripted_provider import HttpError, Patch, Reply, ScriptedProvider, Shell, ToolCall
from support.user import DONE, User, shell, wait_until

any_text = st.text(st.characters() | st.sampled_from('"\\\n\0\u2028\ud83d'), max_size=60)
calls = st.one_of(
    st.builds(Shell, st.sampled_from(["echo ran >> ran", "printf 'a\\377\\342\\202'", "exit 2"])),
    st.builds(Patch, st.just("*** Begin Patch\n*** Add File: d/new\n+text\n*** End Patch")),
    st.builds(ToolCall, st.sampled_from(["exec_command", "update_plan", "", "no tool"]), any_text),
)
steps = st.one_of(
    st.builds(
        Reply,
        text=st.lists(any_text, max_size=3),
        reasoning=st.lists(any_text, max_size=2),
        calls=st.lists(calls, min_size=1, max_size=3),
    ),
    st.just(HttpError(500, headers={"retry-after-ms": "0"})),
)
turns = st.tuples(any_text.map("Do ".__add__), st.lists(steps, max_size=3), st.sampled_from(WIRES))


@settings(max_examples=30)
@given(st.lists(turns, min_size=1, max_size=3))
def test_the_live_state_is_always_the_fold_of_the_log(tmp_path_factory, turns):
    user = User(tmp_path_factory.mktemp("user"))
    rendered = []

    def compare(event, line, state):
        assert LogReader(user.log).fold() == state
        if line.startswith(b'{"type":"model_requested"'):
            rendered.append(render(state))

    sent = []
    for prompt, script, wire in turns:
        resume = "last" if sent else None
        options = {"transport": wire, "resume": resume, "listeners": [compare]}
        sent += user.work(prompt, [*script, DONE], **options)[1]

    assert [request.body for request in sent] == rendered


@settings(max_examples=25)
@given(turns, st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_a_log_cut_at_any_byte_resumes_to_a_valid_request(tmp_path_factory, turn, shares):
    user = User(tmp_path_factory.mktemp("user"))
    prompt, script, wire = turn
    user.work(prompt, [*script, DONE], transport=wire)
    log, whole = user.log, user.log.read_bytes()
    start = whole.index(b"\n") - 20
    user.write("ran", "")

    for size in (start + int(share * (len(whole) - start)) for share in shares):
        log.write_bytes(whole[:size])
        answer, [request] = user.work("Carry on.", resume=log.stem)

        assert answer.reason == "done" and texts(request.body, "user")[-1] == "Carry on."
        assert log.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])
        assert user.read("ran") == ""


def test_a_patch_that_a_kill_left_half_written_is_taken_back(user):
    user.write("a", "old\n")
    user.write("b", "old\n")
    hunks = "".join(f"*** Update File: {name}\n@@\n-old\n+new\n" for name in "ab")
    user.work("Go.", [Reply(calls=[Patch(f"*** Begin Patch\n{hunks}*** End Patch")]), DONE])
    whole = user.log.read_bytes()
    user.log.write_bytes(whole[: whole.index(b'{"type":"patch_applied"')])
    user.write("b", "old\n")

    _, [request] = user.work("Again.", resume="last")
    assert (user.read("a"), user.read("b")) == ("old\n", "old\n")
    assert "taken back" in texts(request.body, "result")[0]


def test_a_resumed_session_sends_what_one_that_never_stopped_would(user):
    async def without_stopping():
        async with user.session(provider) as session:
            await session.run("First.")
            await session.run("Second.")

    first = [Reply(reasoning="Hm.", calls=[ToolCall("exec_command", {"cmd": "ls"})]), DONE]
    with ScriptedProvider([*first, DONE]) as provider:
        anyio.run(without_stopping)
    user.work("First.", first)

    assert user.work("Second.", resume="last")[1][0].body == provider.turns[-1].body


def test_a_torn_line_is_reported(user):
    user.work("First.")
    user.log.write_bytes(user.log.read_bytes() + b'{"type":"us')
    assert "11 bytes were saved" in user.ask("Second.", [DONE], "--continue").expect().err


def test_a_live_session_refuses_a_second_writer_and_viewing_it_writes_nothing(user):
    with user.asking("First.", [shell("echo EARLY-$((6*7)); sleep 60")]):
        wait_until(lambda: b"EARLY-42" in user.logged())
        with user.log.open("ab") as log:
            log.write(b'{"type":"torn')
        before = user.stored()

        assert "open in another refold" in user.ask("Me too.", [], "--continue").expect(1).err
        assert "sleep 60" in user.run("log").expect().out
        assert "a turn is open" in user.run("status").expect().out
        assert "First." in user.run("sessions").expect().out
        assert user.stored() == before
    user.ask("Now.", [DONE], "--continue").expect()


@pytest.mark.parametrize(
    "lost_type", ["session_started", "user_message", "model_replied", "tool_finished"]
)
def test_a_damaged_log_is_named_and_salvage_keeps_the_turns_after_the_damage(user, lost_type):
    user.work("First.", [shell("echo one", "echo two"), DONE])
    user.work("Second.", [shell("echo three"), DONE], resume="last")
    log, lines = user.log, user.log.read_bytes().splitlines(keepends=True)
    number = user.events(lost_type)[0]["seq"]
    lines[number - 1] = lines[number - 1][:30] + b"\n"
    log.write_bytes(b"".join(lines))

    refused = user.ask("Third.", [], "--continue").expect(1)
    assert f"line {number}" in refused.err and f"refold salvage {log.stem}" in refused.err
    salvaged = user.run("salvage", log.stem).expect()
    body = user.ask("Third.", [DONE], "--resume", salvaged.out.strip()).expect().last_body

    assert f"could not be saved: {number}" in salvaged.err
    assert texts(body, "user")[-2:] == ["Second.", "Third."]
    assert texts(body, "result")[-1] == "Exit code: 0\nthree\n"
    assert log.read_bytes() == b"".join(lines)


def test_a_full_disk_stops_before_the_next_side_effect_and_the_session_resumes(user):
    user.work("First.")
    limit = user.log.stat().st_size + 20_000
    user.env["PYTHONDONTWRITEBYTECODE"] = "1"
    script = [shell("touch one; seq 5000", "touch two"), DONE]

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    run = user.ask("Second.", script, "--continue", preexec_fn=limit_file_size).expect(1)
    assert "cannot write" in run.err and len(run.requests) == 1
    assert "Not run" in texts(user.work("Third.", resume="last")[1][0].body, "result")[1]
    assert os.listdir(user.project) == ["one"]


def test_nothing_is_sent_when_the_log_cannot_be_made(user):
    user.env["REFOLD_HOME"] = "/dev/null/refold"
    run = user.ask("Go.").expect(1)
    assert "cannot write" in run.err and not run.requests


def test_a_moved_project_resumes_by_id_and_works_in_the_new_place(user):
    user.work("First.")
    user.project = user.project.rename(user.root / "moved")
    _, requests = user.work("Second.", [shell("touch here"), DONE], resume=user.log.stem[:5])
    body = user.work("Third.", resume="last")[1][0].body

    assert (user.project / "here").exists()
    assert str(user.project).encode() in requests[0].body
    assert body.count(str(user.project).encode()) == 1


def test_continue_picks_this_projects_latest_and_resume_works_in_the_sessions_own(user):
    elsewhere = user.root / "elsewhere"
    elsewhere.mkdir()
    user.work("Older.")
    user.work("Latest here.")
    mine = user.log.stem
    user.ask("Another project.", [DONE], "-C", elsewhere).expect()

    assert texts(user.ask("On.", [DONE], "-c").last_body, "user") == ["Latest here.", "On."]
    user.ask("On.", [shell("touch made"), DONE], "--resume", mine, cwd=elsewhere).expect()
    assert (user.project / "made").exists()


def test_the_session_remembers_its_address_and_transport(user):
    with ScriptedProvider([DONE, DONE]) as provider:
        user.run(
            "--base-url", f" {provider.url}/v1/ ", "--transport", "messages", "-p", "A"
        ).expect()
        user.run("--continue", "-p", "B").expect()
    assert [request.path for request in provider.turns] == ["/v1/messages"] * 2


def test_someone_elses_log_chooses_neither_the_address_nor_the_folder(user):
    user.work("First.")
    theirs = shutil.copy(user.log, user.root / "theirs.jsonl")
    assert "refold fork" in user.ask("Go.", [], "--resume", theirs).expect(2).err

    copy = user.run("-C", user.root, "fork", theirs).expect().out.strip()
    early = user.run("fork", copy, "--at", "start").expect().out.strip()
    for session in (copy, early):
        [status] = user.run("status", session, "--json").lines
        assert status["model"]["base_url"] == "https://api.deepseek.com"
        assert status["workspace"] == str(user.root)


def test_a_reply_that_arrives_at_once_in_20000_pieces_adds_under_500_kb(user):
    pieces = [f"{n:04} " for n in range(10_000)] * 2
    user.work("Talk.", [Reply(text=pieces)])

    assert [piece for delta in user.events("model_delta") for piece in delta["text"]] == pieces
    assert user.log.stat().st_size < 500_000


def test_at_a_real_pace_a_delta_costs_under_100_bytes(user):
    user.work("Talk.", [Reply(reasoning=["word "] * 6, text="Hi.", pace_s=0.06)])
    lines = [line for line in user.log.read_bytes().splitlines() if b'"reasoning":["' in line]

    assert len(lines) > 1
    for line in lines:
        assert len(line) - len("".join(json.loads(line)["reasoning"])) < 100


def test_listing_does_not_parse_the_logs_and_age_deletes_nothing(user):
    for number in range(30):
        with closing(new_journal(user.home / f"sessions/s{number}.jsonl", user.project)) as journal:
            add_turn(journal, f'Task "{number}"')
        with journal.path.open("ab") as log:
            log.write(b"no parser would get past this\n" * 2)
        os.utime(journal.path, (number, number))
    user.work("Today's.")

    titles = [row["title"] for row in user.run("sessions", "--json").expect().lines[0]]
    assert titles == ["Today's.", *(f'Task "{number}"' for number in reversed(range(30)))]


def test_the_checker_of_these_tests_rejects_a_call_without_a_result():
    call = {"type": "function_call", "call_id": "a", "name": "x", "arguments": "{}"}
    body = json.dumps({"input": [call, {"role": "user", "content": "Hi"}]}).encode()
    with pytest.raises(AssertionError, match="no result"):
        check_request(body, reasoning_required=False)


def test_salvage_trusts_no_foreign_log_whose_import_mark_is_the_line_that_was_lost(user):
    user.ask("Theirs.", [DONE], "--permission", "full").expect()
    theirs = shutil.move(user.log, user.root / "theirs.jsonl")
    user.run("import", theirs).expect()
    user.work("Mine.", resume="last")
    user.log.write_bytes(user.log.read_bytes().replace(b'{"type":"imported"', b"garbled"))

    user.run("salvage").expect()
    user.work("On.", resume="last")
    assert LogReader(user.log).state().authority.access.permission == "auto"


def test_no_network_also_takes_back_the_hosts_that_a_session_was_allowed(user):
    user.ask("First.", [DONE], "--allow-host", "docs.example.test").expect()
    user.ask("Second.", [DONE], "--continue").expect()
    assert LogReader(user.log).state().authority.access.allow_hosts == ("docs.example.test",)

    user.ask("Third.", [DONE], "--continue", "--no-network").expect()
    assert LogReader(user.log).state().authority.access.allow_hosts == ()


@pytest.mark.anyio
async def test_nothing_is_sent_once_the_folder_is_gone(user):
    with ScriptedProvider([DONE]) as provider:
        async with user.session(provider) as session:
            user.project.rmdir()
            with pytest.raises(RefoldError, match="no longer exists"):
                await session.run("Go.")
    assert not provider.turns
