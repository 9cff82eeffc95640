"""Ignored files stay safe across branches, partial undos, running programs and a full disk."""

import errno
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from refold.events.files import FileChange
from refold.events.store.backups import BackupState
from refold.sandbox.checkpoints.backup_aliases import BackupAliases
from support.approvals import command, opened
from support.recorded import agent_runs, commit_all, python
from support.sandboxed import require_broker
from support.user import DONE, PROGRAM, shell, wait_until

pytestmark = pytest.mark.usefixtures("_project")


@pytest.fixture
def _project(user):
    require_broker()
    user.write(".gitignore", "data/\nbuild/\n")
    for name in ("mine.py", "data/a", "data/b", "build/out"):
        user.write(name, name)
    commit_all(user)


def rollback(user, *points, **options):
    async def move():
        async with opened(user, [], resume="last") as (session, _):
            return [await session.rollback(to, **options) for to in points][-1]

    return anyio.run(move)


def test_a_backup_that_another_branch_has_saved_again_is_found(user):
    before = user.files()
    agent_runs(user, "echo 1 >> data/a; rm data/b")
    first = str(user.events()[-1]["seq"])
    rollback(user, "undo")
    agent_runs(user, "rm data/a; mv data/b build/b", "echo 2 >> build/b", resume="last")
    rollback(user, "start")
    agent_runs(user, "echo 3 | tee data/a data/b", resume="last")

    assert not rollback(user, first, "undo").unrestored
    assert user.files() == before


def test_content_that_changed_under_the_same_size_and_time_has_no_alias():
    old, new, later = (BackupState(mode=0o644, key=key, size=1, mtime_ns=1) for key in "abc")
    assert BackupAliases([FileChange("x", old, None), FileChange("x", later, None)]).of("a") == [
        "a",
        "c",
    ]
    assert BackupAliases([FileChange("x", old, new), FileChange("x", later, None)]).of("a") == ["a"]


@pytest.mark.parametrize(
    ("place", "keep"), [("a", None), ("a", "data"), ("build/a", "data"), ("build/a", "build")]
)
def test_a_moved_file_that_cannot_go_back_stays_where_it_is(user, place, keep):
    agent_runs(user, f"mv data/a {place}; echo agent >> data/b")
    if not keep:
        user.write("data/b", "mine")

    planned = rollback(user, "undo", keep=[keep] if keep else [])
    assert user.read(place) == "data/a" and place in planned.kept
    assert bool(planned.unrestored) == (not keep)


def test_the_users_later_change_of_mode_stays(user):
    agent_runs(user, "echo agent >> data/a")
    (user.project / "data/a").chmod(0o600)
    rollback(user, "undo")
    assert user.files()["data/a"] == (0o100600, b"data/a")


def test_a_partial_undo_says_to_redo_before_forcing(user):
    agent_runs(user, "echo agent >> data/a")
    user.write("data/a", "mine")
    assert "`refold redo`, then again with --force" in user.run("undo").expect(1).out


@pytest.mark.parametrize("name", ["data/app.db", "app.db"])
def test_a_database_is_not_replaced_under_the_program_that_has_it_open(user, name):
    def agent_executes(sql, **options):
        script = f"import sqlite3; sqlite3.connect({name!r}).executescript({sql!r})"
        agent_runs(user, python(script), **options)

    serve = f"import sqlite3, sys; db = sqlite3.connect({name!r})"
    serve += "; db.executescript(sys.argv[1]); print(flush=True); input(); db.close()"
    setup = "create table t (x); insert into t values (1); pragma journal_mode=wal"
    setup += "; create table other (x)"  # The rows are in the database, and this is in its log.
    options = {"cwd": user.project, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", serve, setup], **options) as server:
        server.stdout.readline()
        agent_executes("select * from t")
        assert not rollback(user, "undo").conflicts
        agent_executes("delete from t", resume="last")
        [conflict] = rollback(user, "undo", force=True).conflicts
        assert conflict.path == f"{name}-wal" and f"process {server.pid}" in conflict.reason
        server.communicate(b"\n")

    rollback(user, "undo", force=True)
    with closing(sqlite3.connect(user.project / name)) as database:
        assert database.execute("select * from t").fetchall() == [(1,)]


@pytest.mark.parametrize("verb", ["status", "branch mine", "add new"])
def test_a_clone_goes_whole_or_stays_whole(user, verb):
    before = user.files(git=True)
    agent_runs(user, "git clone -q . clone; mkdir clone/build; touch clone/build/x")
    os.utime(user.project / "clone/.git/index", (1, 1))
    if verb == "add new":
        user.write("clone/new", "mine")
    user.git("-C", "clone", *verb.split())
    after = user.files(git=True)

    left = [each.path for each in rollback(user, "undo").unrestored]
    assert (left, user.files(git=True)) == (
        ([], before) if verb == "status" else (["clone"], after)
    )


def test_files_that_were_moved_into_a_cache_come_back(user):
    user.write("build/CACHEDIR.TAG", "")
    agent_runs(user, "mv data build/data")
    assert not rollback(user, "undo").unrestored and user.read("data/a") == "data/a"


@pytest.mark.anyio
async def test_a_busy_job_does_not_conflict_with_itself(user):
    before = user.files()
    busy = "while :; do echo x >> data/a; echo x >> log; echo y > build/t; mv build/t build/out"
    script = [command(f"{busy}; done", yield_time_ms=200), DONE, shell("touch new"), DONE]
    async with opened(user, script) as (session, _):
        await session.run("Serve.")
        await session.run("Edit.")
        planned = await session.rollback("undo")
        assert not (planned.conflicts or planned.unrestored)
        size = len(user.read("log"))
        wait_until(lambda: len(user.read("log")) > size)

    assert "outside" not in {each["cause"] for each in user.events("checkpoint")}
    user.run("undo").expect()
    assert user.files() == before


def test_a_nearly_full_disk_costs_only_the_agents_files(user, monkeypatch):
    agent_runs(user, "echo agent | tee data/a data/b > build/new")
    user.write("data/a", "mine")
    usage = shutil.disk_usage(user.home)._replace(free=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    rollback(user, "undo", force=True)
    assert [each.read_text() for each in user.home.glob("backups/files/*/[0-9]*")] == ["mine"]


def test_a_file_of_the_users_that_does_not_fit_in_the_backups_is_not_deleted(user, monkeypatch):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == user.root.stat().st_dev:
        pytest.skip("needs a second file system")

    def fail(source, target, *_):
        target.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
        user.home, user.env["REFOLD_HOME"] = Path(home), home
        agent_runs(user, "echo agent | tee data/new > build/new")
        user.write("data/new", "mine")
        monkeypatch.setattr(shutil, "copyfileobj", fail)

        [left] = rollback(user, "undo", force=True).unrestored
        assert [each.read_text() for each in (user.project / left.path).iterdir()] == ["mine"]
        assert b"half" not in user.stored()


def test_a_build_that_the_user_has_cleaned_away_is_no_conflict(user):
    before = user.files()
    agent_runs(user, "echo 1 > build/new", "echo 22 > build/new")
    (user.project / "build/new").unlink()
    assert not rollback(user, "undo").unrestored and user.files() == before


@pytest.mark.parametrize(("mode", "code"), [("555 new", 0), ("000 build/new", 1)])
def test_folders_that_an_ordinary_user_cannot_write_to(user, monkeypatch, mode, code):
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv, or an ordinary user")
        limited = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner", *PROGRAM]
        monkeypatch.setattr("support.user.PROGRAM", limited)
        user.starts_warm = False
    before = user.files()
    agent_runs(user, f"mkdir -p new/data build/new; touch new/data/x build/new/x; chmod {mode}")

    user.run("undo").expect(code)
    if not code:
        assert user.files() == before
        user.run("redo").expect()
    subprocess.run(["chmod", "-R", "u+rwx", user.project], check=True)
    assert (user.project / "build/new/x").exists()
