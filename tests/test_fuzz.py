"""The fuzz targets still work, and what they found stays mended."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from refold.events.store.backups import BackupStore
from refold.runtime.history.git_notes import Note
from refold.runtime.permissions.rules import parse_rule
from refold.sandbox.recording.writes import PendingWrites, Unreadable
from support.exports import sealed
from support.scripted_provider import Raw, Reply, ToolCall
from support.user import DONE, shell


def test_every_target_accepts_its_first_seeds():
    runner = Path(__file__).parents[1] / "fuzz" / "run.py"
    ran = subprocess.run([sys.executable, runner, "--seeds=2"], capture_output=True, text=True)

    assert ran.returncode == 0, ran.stderr
    assert {"stream", "log_reports", "importer"} < set(ran.stdout.split())


def test_text_after_a_call_goes_back_before_it(user):
    blocks = [
        {"type": "tool_use", "id": "a", "name": "recall", "input": {}},
        {"type": "text", "text": "Later."},
    ]
    frames = [
        {"type": "content_block_start", "index": index, "content_block": block}
        for index, block in enumerate(blocks)
    ]
    frames.append({"type": "message_delta", "delta": {"stop_reason": "tool_use"}})
    stream = "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames)

    _, requests = user.work("Go.", [Raw(stream.encode()), DONE], transport="messages")

    sent_back = requests[1].json()["messages"][-2]["content"]
    assert [block["type"] for block in sent_back[-2:]] == ["text", "tool_use"]


def test_a_rule_cannot_hold_a_nul():
    with pytest.raises(ValueError, match="Write run"):
        parse_rule("edit(~\0)")


def test_half_a_character_in_a_call_is_shown_as_it_was_written(user):
    user.work("Go.", [Reply(calls=[ToolCall("exec_command", r'{"cmd": "\ud800"}')]), DONE])

    assert r"\ud800" in user.run("export", "--markdown").expect().out


def rewrite(user, kind, **fields):
    user.log.write_bytes(sealed(e | fields if e["type"] == kind else e for e in user.events()))


def test_a_count_that_no_float_holds_leaves_a_log_viewable(user):
    user.work("Go.")
    rewrite(user, "model_replied", usage={"input": 1, "cache_read": 10**400})

    assert user.log.stem in user.run("status").expect().out


def test_a_request_whose_base_is_no_event_is_reported(user):
    user.work("Go.")
    rewrite(user, "model_requested", base=-(2**64), sha256="0" * 64)

    assert "cannot be rebuilt" in user.run("request").expect(1).err


def test_a_path_outside_the_folder_hangs_no_report(user):
    user.work("Go.", [shell("echo one > a"), DONE])
    user.log.write_bytes(sealed(json.loads(json.dumps(user.events()).replace('"a"', '""'))))

    assert "echo one" in user.run("export", "--markdown").expect().out
    assert user.log.stem in user.run("view", "-o", "-").expect().out


def test_a_pending_write_with_a_damaged_length_does_not_cost_later_ones(tmp_path):
    def add(owner):
        with closing(PendingWrites(file)) as pending:
            pending.add(Unreadable(owner))

    file = tmp_path / "pending"
    add(1)
    file.write_bytes(b"\0\1" + file.read_bytes()[2:])
    add(2)

    assert PendingWrites(file).unreadable == {2} and file.stat().st_size < 100


@pytest.mark.parametrize("key", ["../../config.toml", "a\0", f"{'0' * 20}/1\n", f"{'0' * 20}/.."])
def test_a_backup_index_whose_key_is_no_key_counts_as_damaged(tmp_path, key):
    store = BackupStore(tmp_path)
    index = store.write_index("/project", [])
    changes = [["a", [0o644, None, None, key, 1, 1], None]]
    (tmp_path / "indexes" / index).write_text(json.dumps({"workspace": "/", "changes": changes}))

    assert store.read_index(index) is None


@pytest.mark.parametrize("line", [b'a "b" c', b'"a"\x0c', b'"a b"'])
def test_an_odd_path_in_another_tools_note_is_written_back(line):
    note = Note.parse(line + b'\n  key 1\n---\n{"schema_version": "authorship/3.0.0"}')

    assert Note.parse(note.encode()) == note
