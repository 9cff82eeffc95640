import codecs
import hashlib
import json
import os
import tracemalloc
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refold.events import types as ev
from refold.events.errors import IllegalEvent, RefoldError
from refold.events.files import decode_path, encode_path
from refold.events.log.lines import HashChain
from refold.events.log.reader import DamagedLog, LogReader
from support.logs import add_turn, call, new_journal, open_journal, reply
from support.user import DONE, shell


@pytest.fixture
def log(user):
    with closing(new_journal(user.home / "sessions" / "s.jsonl")) as journal:
        add_turn(journal, "第一 🙂")
    return journal.path


def resealed(events):
    chain = HashChain()
    plain = ({name: value for name, value in event.items() if name != "hash"} for event in events)
    return b"".join(chain.seal(json.dumps(event).encode()) for event in plain)


def test_a_line_is_json_with_type_seq_and_ts_and_the_head_is_the_files_sha256(log):
    events = [json.loads(line) for line in log.read_bytes().splitlines()]
    reader = LogReader(log)
    reader.fold()

    assert [list(event)[:3] for event in events] == [["type", "seq", "ts"]] * len(events)
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert reader.chain.head == hashlib.sha256(log.read_bytes()).hexdigest()


@pytest.mark.parametrize("padding", [b"", b"\0" * 40])
def test_a_log_cut_at_any_byte_keeps_every_whole_event_and_sets_the_rest_aside(log, padding):
    whole = log.read_bytes()
    first_line = whole.index(b"\n")
    for size in [*range(0, first_line, 97), *range(first_line - 3, len(whole))]:
        log.write_bytes(whole[:size] + padding)
        kept = whole[: whole.rfind(b"\n", 0, size + (not padding)) + 1]

        with closing(open_journal(log)) as journal:
            torn = journal.repair_tail()
            assert log.read_bytes() == kept
            assert (journal.blobs[torn.blob] if torn else b"") == whole[len(kept) : size] + padding
            if journal.started:
                journal.append(ev.InputQueued(text="next"))
                assert LogReader(log).fold() == journal.state


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda lines: lines.__setitem__(4, b"{half a li\n"), "not an event"),
        (lambda lines: lines.__setitem__(4, lines[4].replace(b"one", b"won")), "was changed"),
        (lambda lines: lines.pop(4), "missing"),
        (lambda lines: lines.insert(4, lines[3]), "repeated"),
        (lambda lines: lines.insert(4, lines.pop(5)), "out of order"),
        (lambda lines: lines.__setitem__(4, b"[" * 100_000 + b"\n"), "not an event"),
    ],
)
def test_damage_in_the_middle_is_located_and_never_shortens_the_history(log, damage, fault):
    lines = log.read_bytes().splitlines(keepends=True)
    damage(lines)
    log.write_bytes(b"".join(lines))

    with pytest.raises(DamagedLog, match=f"line 5: .*{fault}.*refold salvage"):
        open_journal(log)
    assert log.read_bytes() == b"".join(lines)


def test_a_file_that_is_no_log_is_never_cut_as_if_it_were_torn(log):
    log.write_text("my notes\n")

    with pytest.raises(DamagedLog, match="line 1"):
        open_journal(log)


def test_a_log_that_went_through_an_editor_reads_like_a_clean_one(log):
    state = LogReader(log).fold()
    log.write_bytes(codecs.BOM_UTF8 + log.read_bytes().replace(b"\n", b" \r\n\r\n").rstrip())

    with closing(open_journal(log)) as journal:
        assert journal.state == state
        assert journal.repair_tail() is None
        add_turn(journal)
    assert LogReader(log).fold() == journal.state


def test_a_second_writer_is_refused_until_the_first_lets_go(log):
    with closing(open_journal(log)), pytest.raises(RefoldError, match="open in another refold"):
        open_journal(log)
    open_journal(log).close()


def test_closing_frees_the_log_though_a_forked_child_still_has_it_open(log):
    with closing(open_journal(log)) as journal:
        inherited = os.dup(journal._descriptor)
    with closing(open_journal(log)) as again:
        assert again.seq == journal.seq
    os.close(inherited)


def test_unknown_fields_are_tolerated(log):
    state = LogReader(log).fold()
    events = [json.loads(line) | {"later": [1]} for line in log.read_bytes().splitlines()]
    log.write_bytes(resealed(events))

    with closing(open_journal(log)) as journal:
        assert journal.state == state


@pytest.mark.parametrize(
    ("line", "change"), [(0, {"format": 99}), (4, {"type": "dreamt"}), (4, {"outcome": "new"})]
)
def test_a_later_refolds_log_can_be_viewed_but_not_continued(user, log, line, change):
    events = [json.loads(line) for line in log.read_bytes().splitlines()]
    events[line] |= change
    log.write_bytes(resealed(events))

    assert len(user.run("log", log).expect().out.splitlines()) == len(events)
    assert "cannot continue" in user.run("status", log).expect().out
    assert "Upgrade refold" in user.ask("Go.", [], "--resume", log).expect(1).err


def test_an_unknown_event_stops_neither_the_page_nor_the_transcript(user, log):
    events = [json.loads(line) for line in log.read_bytes().splitlines()]
    log.write_bytes(resealed([*events, {"type": "dreamt", "seq": len(events) + 1, "ts": 1}]))

    assert "dreamt" in user.run("view", log, "-o", "-").expect().out
    assert "第一" in user.run("export", log, "--markdown").expect().out
    assert "Upgrade refold" in user.run("export", log, "-o", "s.refold").expect(1).err


def test_an_impossible_event_is_refused_before_it_is_written(log):
    with closing(open_journal(log)) as journal:
        journal.append(reply(call("a"), call("b")))
        journal.append(ev.ToolFinished(call_id="a", outcome="ok"))
        before = log.read_bytes()
        for event in (ev.ToolFinished(call_id="a", outcome="ok"), ev.UserMessage(text="between")):
            with pytest.raises(IllegalEvent):
                journal.append(event)
    assert log.read_bytes() == before


@given(st.text(st.characters() | st.sampled_from("\0\r\n\x85\u2028\ud83d\ude00\udcff")))
def test_any_text_survives_on_one_line(tmp_path_factory, text):
    with closing(new_journal(tmp_path_factory.mktemp("s") / "s.jsonl")) as journal:
        logged = journal.append(ev.UserMessage(text=text))

    assert logged.text == text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert LogReader(journal.path).fold() == journal.state
    assert len(journal.path.read_text(encoding="utf-8").splitlines()) == 2


@given(st.binary().filter(lambda name: b"\0" not in name))
def test_paths_that_are_not_utf8_are_encoded_reversibly(name):
    path = name.decode(errors="surrogateescape")
    assert decode_path(encode_path(path).encode().decode()) == path


def test_a_hundred_thousand_events_fold_in_bounded_memory(log):
    with closing(open_journal(log)) as journal:
        for _ in range(100):
            add_turn(journal)
            for _ in range(1000):
                journal.append(ev.ModelDelta(text=("twenty bytes of text",) * 3))
    tracemalloc.start()
    state = LogReader(log).fold()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert state == journal.state
    assert peak < log.stat().st_size / 3


def test_logs_are_private(log):
    assert (log.stat().st_mode & 0o777, log.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_all_that_a_session_stores_is_private_whatever_the_umask(user):
    user.write("a", "x" * 100_000)
    user.ask("Go.", [shell("rm a; seq 50000"), DONE], umask=0).expect()

    kept = [path for name in ("sessions", "blobs") for path in (user.home / name).rglob("*")]
    assert len(kept) > 2 and not user.files()
    for path in (user.home, user.home / "sessions", user.home / "blobs", *kept):
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600), path
