"""A manifest that is read in parts, while an agent and a user change files at random."""

import os
import random
import time
from contextlib import closing

import pytest

from refold.events.files import CHANGED_EARLY, NOT_READ
from refold.events.store.manifest import read_inventory
from refold.sandbox.checkpoints.move_detection import file_clock_ns
from refold.sandbox.checkpoints.partial_manifest import NotRead, UnreadPaths
from refold.sandbox.checkpoints.scan import ScanLimits
from refold.sandbox.checkpoints.tracker import Tracker
from refold.sandbox.files.cache_folders import folders_above
from support.user import wait_until
from support.workspaces import perform, walk

ROUNDS = int(os.environ.get("REFOLD_TEST_ROUNDS", "6"))


def random_path(chance):
    return "/".join(chance.choices(["a", "b", "c", "\udcff"], k=chance.randint(1, 4)))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_the_parts_describe_the_first_moment_and_the_changes_lead_to_the_last(project, seed):
    chance, records = random.Random(seed), []
    for _ in range(40):
        verb = chance.choice(["write", "write", "mkdir", "symlink"])
        perform(project.path, verb, f"{chance.choice('abc')}/{random_path(chance)}", "old")
    first = walk(project.path)
    tracker = Tracker(project.path, project.blobs, project.home, ScanLimits(quick_paths=0))
    time.sleep(0.02)  # Longer than a tick of the clock for files.
    since_ns = file_clock_ns()
    with closing(tracker):
        taken = tracker.start(lambda seen: None, in_parts=True)
        if NOT_READ not in {gap.reason for gap in taken.uncovered}:
            pytest.skip("this disk has no inotify")

        def add(part):
            nonlocal taken
            taken = part
            records.extend(part.covered)
            return True

        def scan():
            found = tracker.scan(guess=False)
            records.extend((*found.changes, *found.uncovered, *found.covered))

        by_user = seed % 2
        for _ in range(12):
            time.sleep(chance.random() / 40)  # The child process reads at some point in between.
            path, unread = random_path(chance), UnreadPaths(str(project.path), taken.uncovered)
            if by_user and chance.random() < 0.6:
                verb = chance.choice(["write", "remove", "mkdir", "chmod"])
                perform(project.path, verb, path, "user")
            else:
                try:
                    unread.check([path], only_creates=True)
                except NotRead as missing:
                    add(tracker.read(missing.paths, since_ns))
                perform(project.path, "write", path, f"agent {chance.random()}")
            if chance.random() < 0.5:
                scan()
        wait_until(lambda: (whole := tracker.finish(since_ns)) and add(whole))
        perform(project.path, "write", random_path(chance), "later")
        scan()

    start = read_inventory(taken.manifest, (), project.blobs)
    assert set(start.uncovered.values()) <= ({CHANGED_EARLY} if by_user else set())
    for path in first.keys() | start.files.keys():
        if start.files.get(path) != first.get(path):
            is_in_doubt = not start.uncovered.keys().isdisjoint((path, *folders_above(path)))
            assert path in start.uncovered or (path not in start.files and is_in_doubt), path
    end = read_inventory(taken.manifest, records, project.blobs)
    assert (end.files, end.uncovered) == (walk(project.path), {})
