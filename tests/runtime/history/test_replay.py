"""Plain replay. The golden sessions cover each kind of history; these cover what can differ."""

import hashlib
import json

import msgspec
import pytest
from msgspec.structs import replace

from refold.events import types as ev
from refold.events.log.journal import Journal
from refold.events.log.lines import HashChain
from refold.events.log.reader import LogReader
from refold.events.log.request_splices import rebuild
from refold.events.secrets.masking import Secrets
from refold.events.store.home import Home
from refold.events.values import Text, ToolCall, Usage
from refold.runtime.history.replay.run import replay
from support.rules import WIRES, texts
from support.scripted_provider import HttpError, Reply
from support.user import DONE, KEY, shell


def write_log(path, events):
    journal = Journal(path, Home(path.parent).blobs, Secrets({}))
    for event in events:
        journal.append(event)
    journal.close()
    return path


def as_if_by_another_version(user, change):
    """The last session as it would be had `change` made each event."""
    events = list(LogReader(user.log))
    return write_log(user.root / "other.jsonl", (change(event, events) for event in events))


def reworded(event, events):
    if not isinstance(event, ev.ModelRequested):
        return event
    body = rebuild(events, event).replace(b"Exit code: ", b"Status: ")
    digest = hashlib.sha256(body).hexdigest()
    parts = (body.decode().removesuffix(event.tail),)
    return replace(event, sha256=digest, size=len(body), base=None, parts=parts)


def report_of(user, path=None):
    return replay(path or user.log, Home(user.home), user.project)


def test_replay_needs_no_key_runs_nothing_and_writes_nothing(user):
    user.work("go", [shell("echo ran >> ran.txt"), DONE])
    del user.env["DEEPSEEK_API_KEY"]
    stored = user.stored()

    first, second = user.run("replay").expect(), user.run("replay", "last").expect()

    assert first.out == second.out == "Same as recorded: 4 decisions, 2 requests.\n"
    assert (user.read("ran.txt"), user.stored()) == ("ran\n", stored)


def test_a_reworded_request_is_shown_and_fails_only_when_strict(user):
    user.work("go", [shell("echo one"), shell("echo two"), DONE])
    log = as_if_by_another_version(user, reworded)
    second = user.events("model_requested")[1]["seq"]

    out = user.run("replay", log).expect().out
    strict = user.run("replay", log, "--strict", "--json").expect(1).lines[0]

    assert f"Only the wording differs at event {second} (the first of 2)" in out
    assert "-      | Status: 0\n+      | Exit code: 0\n" in out
    assert "two" not in out
    assert [found["kind"] for found in strict["differences"]] == ["wording"]


def test_a_different_decision_fails_and_says_what_would_happen_today(user):
    user.work("go", [HttpError(429, headers={"retry-after": "0"}), DONE])

    def given_up(event, events):
        return replace(event, retryable=False) if isinstance(event, ev.ModelFailed) else event

    out = user.run("replay", as_if_by_another_version(user, given_up)).expect(1).out

    assert "today refold would log turn_ended (failed), but the recording has model_req" in out


@pytest.mark.parametrize(
    ("fields", "kind"), [({"message": "Other words"}, "wording"), ({"reason": "done"}, "decision")]
)
def test_an_ending_in_other_words_is_not_another_ending(user, fields, kind):
    user.work("go", [HttpError(401)])

    def change(event, events):
        return replace(event, **fields) if isinstance(event, ev.TurnEnded) else event

    (found,) = report_of(user, as_if_by_another_version(user, change)).differences

    assert found.kind == kind
    assert f'-{next(iter(fields))}: "{next(iter(fields.values()))}"' in found.diff


@pytest.mark.parametrize("lost", ["user_message", "model_requested", "tool_finished"])
def test_a_salvaged_session_is_compared_from_where_it_is_whole_again(user, lost):
    user.work("go", [shell("echo one"), DONE])
    lines = user.log.read_bytes().splitlines(keepends=True)
    seq = user.events(lost)[0]["seq"]
    lines[seq - 1] = b"damaged\n"
    user.log.write_bytes(b"".join(lines))
    assert "damaged at line" in user.run("replay", user.log).expect(1).err
    user.run("salvage", user.log.stem).expect()
    _, requests = user.work("more", resume=user.log.stem)

    report = report_of(user)

    assert (report.differences, report.requests > 0) == ([], True)
    assert f"Nothing to compare in events {seq} to" in report.notes[0]
    assert user.run("request").expect().out.encode() == requests[-1].body


def converted(user):
    user.work("a session to copy the start of")
    start, own = next(iter(LogReader(user.log))), user.log
    own.unlink()
    reply = ev.ModelReplied(parts=(Text("Read."),), stop="end", usage=Usage(), cost=None)
    events = [
        start,
        ev.UserMessage(text="read it"),
        replace(reply, parts=(ToolCall("toolu_1", "Read", '{"file_path": "a"}'),)),
        ev.ToolFinished(call_id="toolu_1", outcome="ok", output="text"),
        reply,
        ev.TurnEnded(reason="done"),
        ev.Imported(
            session=own.stem,
            workspace=start.workspace,
            origin="claude-code",
            source_session="theirs",
            source_sha256="0" * 64,
        ),
    ]
    write_log(own, events)


def test_only_refolds_own_part_of_a_converted_session_is_compared(user):
    converted(user)
    alone = user.run("replay", "--exec").expect().out
    assert "came from another agent" in alone
    assert alone.endswith("There is nothing to compare.\n")
    assert "another agent's log" in user.run("request").expect(1).err

    user.work("go on", [shell("true"), DONE], resume="last")

    assert "2 requests, 1 call run again" in user.run("replay", "--exec").expect().out


def test_a_fork_cut_inside_a_converted_session_replays(user):
    converted(user)
    user.run("fork", "last", "--at", "5").expect()

    assert report_of(user).differences == []


def test_an_export_replays_redacted_and_again_once_imported_and_continued(user):
    token = "ghp_" + "Z9y8X7w6V5u4" * 3
    script = [
        shell(f"echo {token}", f"yes {token} | head -2000"),
        Reply(reasoning=token, text="Ok"),
    ]
    user.work(f"use {token} and {KEY}", script)
    user.work("more", resume="last")
    user.run("export", "last", "-o", "s.refold").expect()

    assert "3 requests" in user.run("replay", "s.refold", "--strict").expect().out
    shown = user.run("request", "s.refold").expect()
    assert token not in shown.out and "redacted" in shown.err

    user.work("and more", resume=user.run("import", "s.refold").expect().out.strip())
    assert (report_of(user).differences, report_of(user).requests) == ([], 4)


def test_a_purged_log_replays(user):
    user.work("the password is hunter2hunter2", [shell("echo hunter2hunter2"), DONE])
    user.run("purge", "last", input=b"hunter2hunter2\n").expect()
    user.work("more", resume="last")

    report = report_of(user)

    assert b"hunter2" not in user.logged()
    assert (report.differences, report.requests) == ([], 3)


@pytest.mark.parametrize("wire", WIRES)
def test_each_request_renders_for_another_model(user, wire):
    user.work("go", [shell("echo one"), DONE])
    other = ("--model", "deepseek/deepseek-v4-pro", "--transport", wire)

    rows = user.run("replay", *other, "--json").expect().lines[0]["translations"]
    body = user.run("request", *other).expect().out.encode()

    assert [(row["wire"], row["extends"]) for row in rows] == [(wire, False), (wire, True)]
    assert rows[-1]["sha256"] == hashlib.sha256(body).hexdigest()
    assert json.loads(body)["model"] == "deepseek-v4-pro"
    assert texts(body, "result") == ["Exit code: 0\none\n"]


def test_watching_plays_the_session_and_escapes_stay_text(user):
    answer = Reply(reasoning="Hmm.", text=["All ", "\x1b[2Jdone."])
    user.work("go", [shell("echo one; exit 3"), answer])

    out = user.run("replay", "--watch", "--speed", "100").expect().out

    ending = (
        "> go\n$ echo one; exit 3\none\nexit 3\n[thinking]\nHmm.\n[answer]\nAll \\x1b[2Jdone.\n"
    )
    assert out.endswith(ending)


def test_calls_that_ran_side_by_side_are_watched_each_above_its_output(user):
    user.write("a", "one\n")
    user.write("b", "two\n")
    user.work("go", [shell("cat a", "cat b"), DONE])

    out = user.run("replay", "--watch", "--speed", "100").expect().out

    assert "$ cat a\none\n$ cat b\ntwo\n" in out


def test_stepping_shows_the_state_and_stops_when_told(user):
    user.work("go", [shell("true"), DONE])
    reply = user.events("model_replied")[0]["seq"]

    out = user.run("replay", "--step", input=b"\n%d\nq\n" % reply).expect().out

    assert "1 open call, next: run exec_command" in out.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--link", ".venv"], 2, "goes with --exec"),
        (["--exec", "--link", "absent"], 2, "--link absent: there is no such path"),
        (["--watch", "--exec"], 2, "only plays"),
        (["--speed", "nan"], 2, "more than 0"),
        (["--model", "nobody"], 2, "no provider 'nobody'"),
        (["absent.refold"], 2, "absent.refold"),
        (["./notes.txt"], 1, "notes.txt"),
        (["./empty.jsonl"], 1, "no whole event"),
    ],
)
def test_bad_input_is_named(user, arguments, code, words):
    user.work("go")
    user.write("notes.txt", "not a session\n")
    user.write("empty.jsonl", "")

    assert words in user.run("replay", *arguments).expect(code).err


def test_a_newer_format_is_refused(user):
    user.work("go")
    chain, events = HashChain(), list(LogReader(user.log))
    events[0] = replace(events[0], format=999)
    user.log.write_bytes(b"".join(chain.seal(msgspec.json.encode(event)) for event in events))

    assert "format 999" in user.run("replay").expect(1).err
