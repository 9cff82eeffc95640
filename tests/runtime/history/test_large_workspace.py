"""Calls run while a large workspace is still being read, and the history comes out the same."""

import mmap
import os
import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

from refold.events.log.reader import LogReader
from refold.events.store.home import Home
from refold.events.store.manifest import read_inventory
from refold.events.views.timeline import known_files
from support import team
from support.exports import unpacked
from support.recorded import commit_all, pause, python, save_by_rename
from support.sandboxed import require, require_broker
from support.scripted_provider import Patch, Reply, ScriptedProvider
from support.user import DONE, add_file, shell, wait_until
from support.workspaces import walk

LINES = "".join(f"line {number}\n" for number in range(12))
RENAME = python("import os; os.rename('src', 'lib')")
# Python runs this at start-up. It keeps the process that reads the workspace waiting.
HOLD = """
import os, sys, time
if "refold.sandbox.worker" in sys.orig_argv[-1]:
    here = os.path.dirname(__file__)
    with open(here + "/pid", "w") as file:
        file.write(str(os.getpid()))
    parent = os.getppid()
    while not os.path.exists(here + "/released") and os.getppid() == parent:
        time.sleep(0.005)
"""


class Reader:
    """The child process that reads the rest of the workspace, which waits until it is released."""

    def __init__(self, user):
        self._folder = user.root / "site"
        self._folder.mkdir()
        (self._folder / "sitecustomize.py").write_text(HOLD)
        user.env["PYTHONPATH"] = str(self._folder)

    def release(self):
        (self._folder / "released").touch()

    @property
    def pid(self):
        file = self._folder / "pid"
        wait_until(lambda: file.exists() and file.read_text())
        return int(file.read_text())


@pytest.fixture
def reader(user):
    require_broker()
    user.write(".gitignore", "build/\n*.env\n")
    for name in ("top", "src/app.py", "src/deep/lib.py", "docs/a", "docs/b", "build/out"):
        user.write(name, LINES + name)
    user.write("docs/large", "words\n" * 50_000)
    commit_all(user)
    for number in range(2001):  # Links, because they are the quickest to make.
        (user.project / "bulk").mkdir(exist_ok=True)
        os.symlink("nowhere", user.project / f"bulk/{number}")
    return Reader(user)


@contextmanager
def running(user, *steps, until, options=()):
    """Start a turn, and enter the block once the log has the given text."""
    with user.asking("Go.", [*steps, DONE], *options) as process:
        wait_until(lambda: until.encode() in user.logged() or process.poll() is not None)
        assert process.poll() is None, process.communicate()
        yield process


def finish(process, reader):
    reader.release()
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors


def covered(user):
    return {path: state for path, state in walk(user.project).items() if "build" not in path}


def inventory_at(user, seq, log=None):
    state = LogReader(log or user.log).state()
    return read_inventory(*known_files(state, seq), Home(user.home).blobs)


def authors(user):
    checkpoints = user.events("checkpoint")
    return {(c["path"], each["cause"]) for each in checkpoints for c in each.get("changes", ())}


def is_partial(user):
    return LogReader(user.log).state().files.partial_manifest is not None


def test_a_whole_turn_runs_before_the_rest_is_read_and_every_point_is_right(user, reader):
    start, before = covered(user), user.files()
    steps = [
        shell("echo 1 >>top; mkdir -p src/new; echo 2 >src/new/file"),
        shell("sed -i s/line/row/ src/deep/lib.py; mkdir -p build; echo 3 >build/out"),
        add_file("docs/c"),
        shell("cat docs/a", "cat docs/b"),
        shell("rm docs/large; echo bad >src/app.py"),
    ]
    with running(user, *steps, until='"Done."') as process:
        assert is_partial(user) and not user.events("turn_ended")
        assert {each["outcome"] for each in user.events("tool_finished")} == {"ok"}
        finish(process, reader)

    assert [each["type"] for each in user.events()[-2:]] == ["checkpoint", "turn_ended"]
    assert {cause for _, cause in authors(user)} == {"recorded", "exact"}
    assert inventory_at(user, 1).files == start
    assert inventory_at(user, None).files == covered(user)
    assert user.run("show", "last", "docs/b", "--at", "start").expect().out == LINES + "docs/b"
    found = user.run("bisect", "--", "grep -q line src/app.py && test -L bulk/7").expect()
    assert "echo bad >src/app.py" in found.out
    user.run("replay").expect()
    user.run("replay", "--exec").expect()
    user.run("verify").expect()
    user.run("view", "-o", user.root / "page.html").expect()
    user.run("export", "-o", user.root / "session.refold").expect()
    after, log = user.files(), user.log
    user.run("undo").expect()
    assert user.files() == before
    user.run("redo").expect()
    assert user.files() == after
    first_step = user.events("tool_finished")[0]["seq"]
    user.run("fork", "--at", str(first_step), "--into", user.root / "fork").expect()
    assert (user.root / "fork/src/deep/lib.py").read_text() == LINES + "src/deep/lib.py"
    assert len(os.listdir(user.root / "fork/bulk")) == 2001
    assert inventory_at(user, None).files == inventory_at(user, first_step, log).files
    user.run("import", user.root / "session.refold").expect()
    assert not is_partial(user)


def test_what_the_user_changes_meanwhile_stays_and_is_never_given_as_the_earlier_state(
    user, reader
):
    command = f"{pause(user)}; echo agent >>src/app.py; echo agent >>top"
    deletion = Reply(calls=[Patch("*** Begin Patch\n*** Delete File: docs/a\n*** End Patch")])
    with running(user, shell(command), deletion, until='"text":"paused') as process:
        for name in ("top", "src/app.py", "docs/a", "src/deep/lib.py"):
            save_by_rename(user, name, "user\n" + user.read(name))
        (user.project / "bulk/7").unlink()
        theirs = user.files()
        (user.root / "go").touch()
        wait_until(lambda: b'"Done."' in user.logged())
        finish(process, reader)

    assert "Someone else has changed docs/a" in user.events("tool_finished")[-1]["note"]
    assert authors(user) == {("top", "outside"), ("top", "recorded"), ("src/app.py", "recorded")}
    assert inventory_at(user, None).files == covered(user)
    assert user.run("show", "last", "top", "--at", "start").expect().out == LINES + "top"
    assert user.run("show", "last", "docs/b", "--at", "start").expect().out == LINES + "docs/b"
    for name in ("src/app.py", "src/deep/lib.py", "bulk/7"):
        refusal = user.run("show", "last", name, "--at", "start").expect(1).err
        assert "changed before it was read" in refusal
    user.run("undo").expect()
    assert user.files() == theirs


@pytest.mark.parametrize(
    "command",
    [
        RENAME,
        "echo docs/ >>.gitignore; echo 1 >docs/a",
        "echo 1 >>twin",
    ],
)
def test_a_write_that_reaches_further_than_its_path_waits_for_all(user, reader, command):
    os.link(user.project / "docs/b", user.project / "twin")
    start, before = covered(user), user.files()
    with running(user, shell(f"echo begun; {command}"), until='"text":"begun') as process:
        assert user.files() == before
        finish(process, reader)

    assert inventory_at(user, 1).files == start
    assert "outside" not in {cause for _, cause in authors(user)}
    user.run("undo").expect()
    assert user.files() == before


def test_a_process_whose_memory_cannot_be_read_loses_nothing_either(user, reader):
    require("landlock")
    user.configure('sandbox_backend = "landlock"')
    start, before = covered(user), user.files()
    code = "import ctypes; ctypes.CDLL(None).prctl(4, 0); print('begun', flush=True)\n"
    with running(user, shell(python(code + "open('docs/a', 'w')")), until='"begun\\n') as run:
        finish(run, reader)

    assert user.read("docs/a") == "" and inventory_at(user, 1).files == start
    user.run("undo").expect()
    assert user.files() == before


def test_a_later_turn_finds_a_write_through_a_mapping_while_the_model_thinks(user):
    user.write("mapped", "old")
    script = [shell("true"), DONE, replace(shell("true"), pace_s=0.1), DONE]

    async def work(provider):
        async with user.session(provider) as session:
            await session.run("First.")
            with open(user.project / "mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
                data[:3] = b"new"
                await session.run("Second.")

    with ScriptedProvider(script) as provider:
        anyio.run(work, provider)
    assert authors(user) == {("mapped", "outside")}


@pytest.mark.parametrize("settings", ["record_writes = false", 'sandbox = "danger-full-access"'])
def test_a_command_that_is_not_recorded_begins_only_with_the_whole_manifest(user, reader, settings):
    user.configure(settings)
    start, before = covered(user), user.files()
    reader.release()

    user.ask("Go.", [shell("echo 1 >>src/deep/lib.py"), DONE], "--permission", "full").expect()

    began = user.events("tool_started")[0]["seq"]
    assert [each["cause"] for each in user.events("checkpoint") if each["seq"] > began] == [
        "observed"
    ]
    assert inventory_at(user, 1).files == start
    user.run("undo").expect()
    assert user.files() == before


def test_a_repository_in_an_unread_folder_is_not_deleted_unasked(user, reader):
    user.git("init", "-q", "src/deep")
    with running(user, shell("rm -rf src"), until="not read yet") as process:
        reader.release()
        process.communicate(timeout=60)

    assert user.events("tool_finished")[0]["outcome"] == "denied"
    assert (user.project / "src/deep/.git/HEAD").exists()


@pytest.mark.parametrize("moment", ["before a write", "during a command", "between steps"])
def test_after_a_kill_the_rest_is_read_later_and_undo_is_whole(user, reader, moment):
    user.configure('hidden = ["docs/secret"]')
    user.write("docs/secret", "for nobody else")
    start, before = covered(user), user.files()
    writes = "echo 1 >>src/app.py; rm src/deep/lib.py; echo 2 >src/new; echo 3 >build/out"
    command, until = {
        "before a write": (f"echo begun; {RENAME}", '"text":"begun'),
        "during a command": (f"{writes}; {pause(user)}", '"text":"paused'),
        "between steps": (writes, '"Done."'),
    }[moment]
    with running(user, shell(command), until=until) as process:
        child = Path(f"/proc/{reader.pid}/cwd")
        process.kill()
    wait_until(lambda: not child.exists())
    log = user.log
    user.write("docs/a", "the user's")
    before["docs/a"] = user.files()["docs/a"]
    del start["docs/a"], start["docs"], start["docs/secret"]

    assert user.run("show", "last", "docs/b", "--at", "start").expect().out == LINES + "docs/b"
    made = user.run("fork", "--at", "start", "--into", user.root / "fork").expect()
    assert "docs/a (changed before it was read)" in made.out + made.err
    assert walk(user.root / "fork").items() >= start.items()
    assert not (user.root / "fork/docs/a").exists()
    user.ask("Go on.", [shell("true"), DONE], "--resume", log.stem).expect()
    assert not is_partial(user)
    assert inventory_at(user, 1).files.items() >= start.items()
    assert "outside" not in {cause for _, cause in authors(user)}
    user.run("rollback", "--to", "start").expect()
    assert user.files() == before
    assert b"for nobody else" not in user.stored()


def test_an_export_after_a_kill_masks_the_private_files_of_unread_folders(user, reader):
    user.write("docs/local.env", "NOTE=walrus gambit\n")
    user.write("docs/edited.env", "NOTE=heron at dusk\n")
    user.write("docs/.gitignore", "private\n")
    user.write("docs/private", "the okapi is in the garden\n")
    user.write("show.sh", "cat docs/*.env docs/priv*; cp docs/priv* copy")
    with running(user, shell("sh show.sh"), until='"Done."') as process:
        process.kill()
    user.write("docs/edited.env", "NOTE=heron at dusk\nMORE=1\n")
    export, page = user.root / "session.refold", user.root / "page.html"

    user.run("export", "-o", export).expect()
    user.run("view", "-o", page).expect()

    assert is_partial(user)
    for word in (b"walrus", b"heron", b"okapi"):
        assert word in user.logged() and word not in unpacked(export) + page.read_bytes()


def test_a_purge_after_a_kill_finds_the_secrets_of_unread_folders(user, reader):
    user.write("docs/a1/b/c/d/e/local.env", "DB_PASSWORD=walrus-gambit-77\n")
    user.write("show.sh", "cat docs/a1/b/c/d/e/*")
    with running(user, shell("sh show.sh"), until='"Done."') as process:
        process.kill()
    assert is_partial(user) and b"walrus" in user.logged()

    user.run("purge", "last", "-y", input=b"").expect()

    assert b"walrus" not in user.stored()


def test_an_export_after_a_kill_is_replayed_from_its_own_files(user, reader):
    with running(user, shell("echo 1 >>src/app.py"), until='"Done."') as process:
        process.kill()
    user.run("export", "-o", user.root / "session.refold").expect()

    user.run("replay", user.root / "session.refold", "--exec").expect()


def test_the_rest_is_logged_during_a_long_command_so_a_later_kill_loses_nothing(user, reader):
    start = covered(user)
    with running(user, shell(pause(user)), until='"text":"paused') as process:
        reader.release()
        wait_until(lambda: b'"completes"' in user.logged())
        process.kill()
    shutil.rmtree(user.project / "docs")

    assert inventory_at(user, 1).files == start


def test_if_the_child_process_dies_refold_reads_the_rest_itself(user, reader):
    start = covered(user)
    with running(user, shell(f"echo begun; {RENAME}"), until='"text":"begun') as process:
        os.kill(reader.pid, signal.SIGKILL)
        finish(process, reader)

    assert inventory_at(user, 1).files == start
    assert inventory_at(user, None).files == covered(user)


def test_an_interrupt_ends_a_paused_command_and_the_child_process(user, reader):
    before = user.files()
    with running(user, shell(f"echo begun; {RENAME}"), until='"text":"begun') as process:
        child = reader.pid
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)

    assert b"Traceback" not in errors and user.events("turn_ended")[0]["reason"] == "interrupted"
    assert not Path(f"/proc/{child}").exists()
    assert user.files() == before


def test_a_purge_reaches_every_part_of_the_manifest(user, reader):
    secret = "hunter2-hunter2-hunter2"
    for name in ("top", "src/app.py", "docs/a"):
        user.write(name, secret)
    with running(user, shell("echo 1 >src/app.py", "echo 2 >src/app.py"), until='"Done."') as run:
        finish(run, reader)

    user.run("purge", "last", "--yes", input=secret.encode()).expect()

    assert secret.encode() not in user.stored()
    user.run("verify").expect()
    assert user.run("show", "last", "src/app.py").expect().out == "2\n"


def test_a_subagents_copy_has_every_file_and_the_apis_turn_ends_with_them_logged(user, reader):
    before = user.files()
    script = team.TeamScript(
        [shell("echo 1 >>top"), team.delegate(("implementer", "edit")), DONE],
        {"edit": [shell("test -L bulk/7 && cat top >>src/deep/lib.py"), DONE]},
    )

    async def work(provider):
        async with user.session(provider) as session:
            await session.run("Go.")
            assert session.state.files.partial_manifest is None
            assert user.read("src/deep/lib.py").endswith("top1\n")

    with ScriptedProvider(script) as provider:
        anyio.run(work, provider)
    user.run("undo").expect()
    assert user.files() == before


def test_a_folder_that_goes_before_it_is_read_can_be_made_again(user, reader):
    command = f"echo 1 >>src/app.py; {pause(user)}"
    steps = shell(command), shell("mkdir -p src/deep; echo 2 >src/deep/new; echo 3 >docs")
    with running(user, *steps, until='"text":"paused') as process:
        shutil.rmtree(user.project / "src")
        shutil.rmtree(user.project / "docs")
        (user.root / "go").touch()
        wait_until(lambda: b'"Done."' in user.logged())
        finish(process, reader)

    assert inventory_at(user, None).files == covered(user)
    assert {("src/deep/new", "recorded"), ("docs", "recorded")} <= authors(user)
    user.run("undo", "--force").expect()
    assert not (user.project / "src/deep").exists() and not (user.project / "docs").exists()
