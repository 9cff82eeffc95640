import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
from itertools import count

import pytest

from refold.events.errors import RefoldError
from refold.events.log.verify import verify
from refold.events.store.home import Home
from refold.runtime.history.fork import fork
from refold.runtime.sharing.purge import purge
from support.exports import TOKEN, joined_deltas
from support.logs import open_journal
from support.scripted_provider import Reply
from support.user import DONE, KEY, shell

SECRET = "heliotrope-walrus-91"
DYING = """
import os, runpy, signal, sys

def count_down(event, arguments, left=[int(sys.argv.pop(1))]):
    if event in ("os.rename", "os.remove", "sqlite3.connect"):
        left[0] -= 1
        left[0] or os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count_down)
runpy.run_module("refold.cli", run_name="__main__")
"""


def purged(user, log, secrets=(SECRET,), **options):
    return purge(log, Home(user.home), user.project, secrets, user.env, **options)


def assert_gone(user, secret=SECRET):
    assert secret.encode() not in user.stored()
    for log in user.logs():
        assert secret.encode() not in joined_deltas(log.read_bytes())
        assert verify(log, Home(user.home).blobs).faults == ()


@pytest.fixture
def leaked(user):
    """A session with the secret in a prompt, deltas, output, files, a name and a torn line."""
    for index in range(10):  # Enough for the pack.
        user.write(f"file{index}.txt", f"file {index}\n")
    user.write("config.ini", f"password = {SECRET}\n")
    user.write(f"{SECRET}/notes.txt", "a folder named after it\n")
    commands = shell("seq 9000; cat config.ini; seq 9000", "echo more >> file1.txt")
    said = Reply(text=["It is helio", "trope-wal", "rus-91."], calls=commands.calls)
    user.work(f"The password is {SECRET}.", [said, DONE])
    with user.log.open("ab") as log:
        log.write(b'{"type":"user_message","text":"' + SECRET.encode())
    user.work("Again.", resume="last")
    return user.log


def test_a_purge_leaves_no_trace_and_sessions_that_work(user, leaked):
    copy = fork(leaked, Home(user.home), user.project, None, None).session
    second_copy = fork(user.log, Home(user.home), user.project, "3", None).session
    for name in ("set-aside/x/config", "cache/index", "sessions/killed.draft"):
        (user.home / name).parent.mkdir(parents=True, exist_ok=True)
        (user.home / name).write_text(f"work {SECRET}")
    order = user.logs()

    run = user.run("purge", leaked.stem, input=f"{SECRET}\r\n".encode()).expect()

    assert_gone(user)
    assert SECRET not in run.out + run.err
    assert copy in run.out and second_copy in run.out and "config.ini" in run.out
    assert user.logs() == order
    assert all(b'{"type":"purged"' in log.read_bytes() for log in order)
    assert (user.home / "set-aside/x/config").read_text().startswith("work [masked")
    user.run("replay", leaked.stem).expect()
    user.run("rollback", leaked.stem, "--to", "turn:1", "--only", "files").expect()
    assert user.read("file1.txt") == "file 1\n"
    assert user.read("config.ini") == f"password = {SECRET}\n"
    _, requests = user.work("Go on.", resume=leaked.stem)
    assert SECRET.encode() not in requests[0].body and b"The password is" in requests[0].body


def test_a_purge_that_is_killed_at_any_step_breaks_nothing_and_can_be_run_again(user, leaked):
    fork(leaked, Home(user.home), user.project, None, None)
    shutil.copytree(user.home, original := user.root / "original")
    for step in count(1):
        shutil.rmtree(user.home)
        shutil.copytree(original, user.home)
        command = [sys.executable, "-B", "-c", DYING, str(step), "purge", leaked.stem]
        options = {"cwd": user.project, "env": user.env, "capture_output": True}
        if (code := subprocess.run(command, input=SECRET.encode(), **options).returncode) == 0:
            break
        assert code == -signal.SIGKILL
        assert [verify(log, Home(user.home).blobs).faults for log in user.logs()] == [(), ()]

        purged(user, leaked)

        assert_gone(user)
    assert step > 4


@pytest.mark.parametrize(
    ("secret", "command"),
    [
        ("walrus'gambit-91", 'env true "$(cat secret)"'),
        ("walrus'gambit-91", "env true 'walrus'\\''gambit-91'"),
        ("walrus $gambit 91", "env true $(cat secret)"),
        ("walrus  gambit\t91", 'env true "$(cat secret)"'),
        ("walrus gambit " + "9" * 300, "env true $(cat secret)"),
    ],
    ids=["quoted", "typed", "split", "spaces", "shortened"],
)
def test_a_secret_is_found_in_the_arguments_of_programs(user, secret, command):
    user.write(".gitignore", "private/\n")
    user.write("private/secret", secret)
    user.work("Go.", [shell(f"cd private; {command}; env true heron"), DONE])
    if not user.events("tool_started")[0]["confinement"].get("recorded"):
        pytest.skip("writes cannot be recorded here")
    assert b"gambit" in user.stored()

    assert purged(user, user.log, [secret]).sessions[0].redactions

    assert_gone(user, "walrus")
    assert_gone(user, "gambit")
    assert b'"true heron"' in user.logged()
    assert not purged(user, user.log, [secret]).found


def test_a_dry_run_says_the_same_and_changes_nothing(user, leaked):
    before = user.stored()

    planned = purged(user, leaked, dry_run=True)

    assert user.stored() == before
    done = purged(user, leaked)
    assert (planned.blobs, planned.sessions[0].withheld) == (done.blobs, done.sessions[0].withheld)
    assert not purged(user, leaked).found


@pytest.mark.parametrize("worker_above", [0, 200])
def test_a_session_that_shares_a_blob_keeps_working_and_others_are_named(
    user, leaked, monkeypatch, worker_above
):
    monkeypatch.setattr("refold.runtime.sharing.purge_scan.WORKER_ABOVE_LOGS", worker_above)
    user.work("Another.", [shell("echo more >> file2.txt"), DONE])
    sharer = user.log
    user.work(f"Only said: {SECRET}")
    unrelated, before = user.log, user.log.read_bytes()

    done = purged(user, leaked)

    assert done.other_sessions == (unrelated.stem,) and unrelated.read_bytes() == before
    user.run("undo", sharer.stem).expect()
    assert user.read("file2.txt") == "file 2\n"
    purged(user, leaked, everywhere=True)
    assert_gone(user)


def test_a_session_that_has_the_secret_only_in_pieces_is_named(user, leaked):
    user.work("Another.", [shell("printf quince-; sleep 0.5; printf otter-55"), DONE])
    other = user.log

    assert purged(user, leaked, ["quince-otter-55"]).other_sessions == (other.stem,)


def test_a_file_is_covered_again_once_the_secret_has_left_it(user):
    user.write("app.py", f"{SECRET}\n")
    user.work("Clean.", [shell("echo clean > app.py"), DONE])
    user.work("Edit.", [shell("echo edited > app.py"), DONE], resume="last")
    purged(user, user.log)

    user.run("undo").expect()
    assert user.read("app.py") == "clean\n"
    assert "not restored: app.py" in user.run("undo").out
    assert user.read("app.py") == "clean\n"


def test_with_no_secret_given_what_is_recognised_goes(user):
    user.write(".env", f"DB_PASSWORD={SECRET}\n")
    user.write("key.txt", KEY)
    user.work(f"Use {TOKEN} and redis://me:abc@db, abc.", [shell("cat .env"), DONE])

    user.run("purge", "last").expect()

    for secret in (SECRET, TOKEN, KEY, ":abc@"):
        assert_gone(user, secret)
    assert user.events("user_message")[0]["text"].endswith("db, abc.")


def test_nothing_changes_while_a_session_that_must_change_is_open(user, leaked):
    fork(leaked, Home(user.home), user.project, None, None)
    running, before = open_journal(leaked), user.stored()

    with pytest.raises(RefoldError, match="is open in another refold"):
        purged(user, leaked)

    running.close()
    assert user.stored() == before


def test_a_damaged_log_elsewhere_is_named_and_keeps_its_blobs(user, leaked):
    damaged = leaked.with_stem("damaged")
    damaged.write_bytes(leaked.read_bytes().replace(b"Again.", b"Edited"))

    assert purged(user, leaked, everywhere=True).other_sessions == ("damaged",)


def test_an_empty_or_short_secret_is_a_mistake_not_a_request_to_guess(user):
    user.work(f"Use {TOKEN} and {SECRET}.")
    user.run("purge", "last", input=b"\n").expect(2)
    user.run("purge", "last", "--secret", "abc").expect(2)
    user.run("purge", "last", "--secret-env", "UNSET").expect(2)

    user.env["LEAKED"] = SECRET
    run = user.run("purge", "last", "--secret-env", "LEAKED", "--json").expect()

    assert json.loads(run.out)["sessions"][0]["redactions"] == 1
    assert TOKEN.encode() in user.logged()
    assert_gone(user)


def test_at_a_terminal_the_secret_is_not_echoed_and_the_purge_is_confirmed(user):
    user.work(f"Use {SECRET}.")
    ours, theirs = pty.openpty()
    shown = b""
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}

    with user.start("purge", "last", start_new_session=True, **streams) as process:
        for question, answer in ((b"Secret", SECRET), (b"Go ahead?", "y")):
            while question not in shown:
                assert select.select([ours], [], [], 30)[0], shown
                shown += os.read(ours, 4096)
            os.write(ours, f"{answer}\n".encode())
    os.close(ours)
    os.close(theirs)

    assert process.returncode == 0 and SECRET.encode() not in shown
    assert_gone(user)
