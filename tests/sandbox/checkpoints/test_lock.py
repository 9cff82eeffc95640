import subprocess
import sys

from refold.events.store.lock import workspace_lock

HOLD = """
import pathlib, sys
from refold.events.store.lock import workspace_lock
with workspace_lock(*map(pathlib.Path, sys.argv[1:])):
    print(flush=True)
    input()
"""


def test_the_lock_holds_across_processes_and_dies_with_its_owner(project, tmp_path):
    (tmp_path / "alias").symlink_to(project.path)
    lock = workspace_lock(project.home, tmp_path / "alias")
    command = [sys.executable, "-c", HOLD, project.home, project.path]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert not lock.try_acquire()
        owner.kill()

    assert lock.try_acquire()
    lock.release()


def test_only_one_call_in_a_process_holds_a_workspace(project, tmp_path):
    lock = workspace_lock(project.home, project.path)
    elsewhere = workspace_lock(project.home, tmp_path / "beside")

    with lock:
        assert not lock.try_acquire()
        assert elsewhere.try_acquire()

    assert lock.try_acquire()
    lock.release()
    elsewhere.release()


def test_a_folder_and_one_inside_it_are_never_held_together(project):
    outer = workspace_lock(project.home, project.path)
    inner = workspace_lock(project.home, project.path / "deep" / "inside")

    for first, second in (outer, inner), (inner, outer):
        with first:
            assert not second.try_acquire()
