"""What a kill or a full disk cuts off costs neither the user nor another session anything."""

import hashlib
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from refold.sandbox.exec import commands_ended_at
from refold.sandbox.exec.recovery import UNSEEN_NS
from refold.sandbox.exec.state_dir import SandboxStateDir
from support.recorded import commit_all
from support.sandboxed import require_broker
from support.scripted_provider import Patch, Reply
from support.user import DONE, add_file, shell, wait_until

SLOW = shell("touch agents; sleep 60")


def ask_on_a_small_disk(user, script):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    user.env["PYTHONDONTWRITEBYTECODE"] = "1"
    return user.ask("go", script, preexec_fn=limit).expect(1)


def family_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in lists for child in each.read_text().split()]
    return [pid, *(member for child in children for member in family_of(child))]


def test_a_killed_command_is_not_blamed_for_what_another_session_does_next(user):
    user.write("old", "")
    with user.asking("first", [SLOW]):
        wait_until((user.project / "agents").exists)
    killed = user.log
    user.ask("second", [shell("rm old; touch seconds"), DONE]).expect()

    assert user.log != killed
    user.run("undo", killed.stem).expect()
    assert set(user.files()) == {"seconds"}


def test_another_session_never_builds_on_half_a_patch(user):
    user.ask("first", [add_file("half", "written"), DONE]).expect()
    log = user.log
    log.write_bytes(log.read_bytes().partition(b'{"type":"patch_applied"')[0])
    (user.home / "writers" / log.stem).symlink_to(user.project)

    user.ask("second", [shell("cat half > seen; true"), DONE]).expect()

    assert set(user.files()) == {"seen"} and user.read("seen") == ""
    assert not os.listdir(user.home / "writers")


def test_a_file_saved_after_a_kill_is_merged_with_what_recovery_writes(user):
    def cut_before(kind):
        user.log.write_bytes(user.logged().partition(b'{"type":"%b"' % kind)[0])

    user.write("file", "top\n1\n2\nold\n")
    edit = Reply(
        calls=[Patch("*** Begin Patch\n*** Update File: file\n@@\n-old\n+new\n*** End Patch")]
    )
    user.work("go", [edit, DONE])
    cut_before(b"patch_applied")
    user.write("file", "mine\n1\n2\nnew\n")
    user.work("again", resume="last")
    assert user.read("file") == "mine\n1\n2\nold\n"

    user.work("once more", [edit, DONE], resume="last")
    user.run("undo").expect()
    cut_before(b"rolled_back")
    user.write("file", "still mine\n1\n2\nnew\n")
    user.run("undo").expect()
    assert user.read("file") == "still mine\n1\n2\nold\n"


def test_another_sessions_damaged_log_does_not_block_a_write(user):
    with user.asking("first", [SLOW]):
        wait_until((user.project / "agents").exists)
    user.log.write_bytes(user.log.read_bytes().replace(b"first", b"worst"))

    user.ask("second", [shell("touch seconds"), DONE]).expect()

    assert set(user.files()) == {"agents", "seconds"}


def test_a_file_saved_after_a_full_disk_stopped_a_command_survives_undo(user):
    script = [shell("touch agents; while seq 1000; do sleep 0.01; done")]
    stopped = ask_on_a_small_disk(user, script)
    assert "cannot write" in stopped.err
    time.sleep(0.05)  # Files have a coarse clock.
    user.write("mine", "")

    user.run("undo")

    assert set(user.files()) == {"mine"}


def test_a_command_that_was_logged_and_never_started_is_known_to_be_over(user):
    os.close(SandboxStateDir(user.home, "session").open())

    assert commands_ended_at(user.home, "session") <= time.time_ns()


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="needs Linux's /proc")
def test_a_file_saved_after_the_supervisor_was_killed_too_survives_undo(user):
    with user.asking("go", [SLOW]) as process:
        wait_until((user.project / "agents").exists)
        family = family_of(process.pid)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in reversed(family):
                os.kill(pid, number)
    time.sleep(UNSEEN_NS / 1e9 + 0.1)
    user.write("mine", "")

    user.run("undo")

    assert set(user.files()) == {"mine"}


def test_the_head_that_is_printed_after_a_failed_write_is_the_logs_own(user):
    stopped = ask_on_a_small_disk(user, [Reply(text="long " * 20_000)])

    written = user.logged()
    assert hashlib.sha256(written[: written.rfind(b"\n") + 1]).hexdigest() in stopped.err


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_commit_that_was_made_just_before_a_kill_is_the_agents(user):
    git = "git -c user.name=Test -c user.email=test@example.com"
    user.write("file", "old\n")
    first = f"git init -q; git add file; {git} commit -qm first"
    subprocess.run(first, shell=True, cwd=user.project, check=True)
    script = [shell(f"echo new > file; {git} commit -qam second; touch done; sleep 60")]
    with user.asking("go", script, "--sandbox", "danger-full-access", "--permission", "full"):
        wait_until((user.project / "done").exists)

    assert "git reset" in user.run("undo").expect().out


def test_a_killed_commands_git_locks_are_removed_at_once_and_the_users_stay(user):
    require_broker()
    user.write("file", "old\n")
    user.write("editor.sh", "touch editing; sleep 60")
    commit_all(user)
    user.write("file", "new\n")
    # The second commit holds index.lock, with content, while it waits for its message.
    commits = "git commit -qm First --allow-empty; GIT_EDITOR='sh editor.sh' git commit -a"
    with user.asking("go", [shell(commits)]):
        wait_until((user.project / "editing").exists)
        user.write(".git/refs/heads/main.lock", "the user's git has taken it since\n")
        assert (user.project / ".git/index.lock").stat().st_size

    wait_until(lambda: not (user.project / ".git/index.lock").exists())
    user.ask("on", [DONE], "--continue").expect()
    assert [lock.name for lock in user.project.glob(".git/**/*.lock")] == ["main.lock"]


def test_without_recording_only_an_empty_lock_of_a_killed_git_is_removed(user):
    user.configure("record_writes = false\n")
    user.write("file", "new\n")
    user.write("locking.sh", ": > .git/HEAD.lock; echo in use > .git/index.lock")
    user.git("init", "-q")
    with user.asking("go", [shell("git add file; sh locking.sh; touch done; sleep 60")]):
        wait_until((user.project / "done").exists)

    user.ask("on", [DONE], "--continue").expect()

    assert [lock.name for lock in user.project.glob(".git/*.lock")] == ["index.lock"]


def test_the_link_of_a_killed_session_goes_even_if_its_home_is_deleted(tmp_path):
    dead, live = (SandboxStateDir(tmp_path / (name * 60), "session") for name in "ab")
    os.close(dead.open())
    assert (link := dead.short_name_of_temp()).is_symlink()
    shutil.rmtree(dead.folder)

    os.close(live.open())
    assert live.short_name_of_temp().is_dir() and not link.is_symlink()
    live.tidy(keep_end_time=False)
