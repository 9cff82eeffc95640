"""macOS reports a file's birth time in `stat`, where Linux needs `statx`."""

import os
import sys
from types import SimpleNamespace

import pytest

from refold.sandbox.checkpoints.move_detection import MoveDetector, file_clock_ns
from refold.sandbox.checkpoints.tree import ABSENT


@pytest.mark.parametrize(("age_s", "links", "moved"), [(60, 1, ["x"]), (-1, 1, []), (60, 2, [])])
def test_a_file_that_was_moved_in_is_recognised_on_macos(monkeypatch, age_s, links, moved):
    detector = MoveDetector()
    detector.note("x", ABSENT, SimpleNamespace(inode=7))
    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        since_ns = file_clock_ns()
        status = SimpleNamespace(st_nlink=links, st_birthtime=since_ns / 1e9 - age_s)
        macos.setattr(os, "lstat", lambda path: status)
        found = list(detector.older_than("/project", since_ns))
    assert found == moved
