"""The files that undo depends on, as a kill or a damaged disk may leave them."""

import os
from pathlib import Path

import msgspec

from refold.events.store.backups import BackupState, BackupStore
from refold.events.types import Checkpoint
from refold.events.values import GitHead
from refold.sandbox.recording.writes import (
    Closed,
    Flushed,
    Followed,
    GitLock,
    HeadMove,
    PendingWrites,
    Unreadable,
    Version,
    Write,
)
from targets import json_lines

_ID = "0123456789abcdef0123"
_OLD, _NEW = Version(0o100644, f"{_ID}/1", 3, 10, 7), Version(0o100755, f"{_ID}/2", 4, 20, 7)


def pending_writes(data):
    """Any file opens, and an entry that is added to it is still there after the next kill."""
    file = Path("pending").resolve()
    file.write_bytes(data)
    first = PendingWrites(file)
    first.add(Write(1, b"added", _OLD, _NEW, "done"))
    first.close()
    second = PendingWrites(file)
    for name in ("by_path", "followed", "head_moves", "git_locks", "unreadable", "flushed"):
        assert getattr(first, name) == getattr(second, name), name
    for path in list(second.by_path):
        second.confirm(path, _NEW)


def pending_writes_seeds():
    opened = Write(5, b"a", _OLD, None, "open")
    frames = [
        [opened, Closed(b"a", _NEW, False), Write(5, b"a", _NEW, None, "predicted", "all")],
        [Write(5, b"d/\xff", None, Version(0o120777, "a"), "predicted", "time"), Unreadable(5)],
        [opened, Followed([b"a"], [5], 1, b"a", 0, False)],
        [HeadMove(5, GitHead(), GitHead("1" * 40, "main")), GitLock(b"/a/.git/index.lock", None)],
        [Flushed(9, [Checkpoint(cause="recorded", call_id="c")], [opened])],
    ]
    framed = [len(body).to_bytes(4) + body for body in map(msgspec.msgpack.encode, frames)]
    return [b"".join(framed), b"".join(framed[:3])[:-2], *framed]


def backup_index(data):
    """An index is refused, or names only files in the store and can be written again."""
    store = BackupStore(Path("backups").resolve())
    (store.folder / "indexes").mkdir(parents=True)
    (store.folder / "indexes" / _ID).write_bytes(data)
    store.sweep({_ID}, spare_newer_than_s=0)
    if (index := store.read_index(_ID)) is None:
        return
    for state in (state for change in index.changes for state in (change.before, change.after)):
        if isinstance(state, BackupState):
            assert Path(os.path.realpath(store.path(state.key))).parents[2] == store.folder
    assert store.read_index(store.write_index(index.workspace, index.changes)) == index


def backup_index_seeds():
    saved, link = [0o644, None, None, f"{_ID}/1", 3, 10], [None, None, "a", "", 0, 0]
    changes = [["build/a", saved, None], ["build/b", link, [0o755, "0" * 64, None, "", 0, 0]]]
    return [json_lines({"workspace": "/project", "changes": each}) for each in (changes, [])]
