"""Undo takes back what commands wrote, ignored files included, and nothing that the user wrote."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import anyio
import pytest

from refold.runtime import Decision
from refold.sandbox.exec import commands_ended_at
from support.approvals import command, opened, turn
from support.recorded import PAUSE, agent_runs, commit_all, pause, python, save_by_rename
from support.sandboxed import PYTHON, require, require_broker
from support.user import DONE, shell, wait_until

LINES = "".join(f"line {number}\n" for number in range(12))
BOTH_BACKENDS = pytest.mark.parametrize("backend", ["bubblewrap", "landlock"])


@pytest.fixture(autouse=True)
def _project(user):
    require_broker()
    user.write(".gitignore", "data/\nbuild/\ndist/\nnode_modules/\n*.o\n*.big\n__pycache__/\n")
    for name in ("mine.py", "src/app.py", "data/a.csv", "data/old/b.csv", "build/out"):
        user.write(name, LINES + name)
    commit_all(user)


def use(user, backend):
    require(backend)
    user.configure(f'sandbox_backend = "{backend}"')


def undo_and_redo(user, before):
    """Check that undo gives `before`, redo gives what is there now, and undo works once more."""
    after = user.files()
    assert after != before
    out = user.run("undo").expect().out
    assert user.files() == before
    assert "ot restored" not in out and "observed" not in out
    user.run("redo").expect()
    assert user.files() == after
    user.run("undo").expect()
    assert user.files() == before


EVERY_KIND_OF_WRITE = """
import ctypes, mmap, os, socket, sys
os.chdir(sys.argv[1])
def make(name): open(name, "w").write("new " + name)
open("append", "a").write("more")
os.truncate("truncate", 3)
os.close(os.open("emptied", os.O_RDONLY | os.O_TRUNC))
with open("mapped", "r+b") as file:
    mapping = mmap.mmap(file.fileno(), 0)
mapping[:3] = b"XYZ"
mapping.close()
open("twin", "w").write("both names change")
os.unlink("deleted")
os.rename("moved", "arrived")
make("draft"); os.replace("draft", "replaced")
os.rename("folder", "renamed"); open("renamed/inner/deep", "a").write("after the move")
os.link("linked", "link"); os.symlink("linked", "symlink")
open("through", "w").write("through a symbolic link")
os.makedirs("made/below"); make("made/below/../up")
descriptor = os.open("made", os.O_RDONLY)
os.close(os.open("by_descriptor", os.O_CREAT | os.O_WRONLY, dir_fd=descriptor))
os.chmod("mode", 0o751); os.fchmod(os.open("fmode", os.O_RDONLY), 0o600)
os.utime("touched", (5, 5))
ctypes.CDLL(None).renameat2(-100, b"left", -100, b"right", 2)
unnamed = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o644)
os.write(unnamed, b"was unnamed")
os.link(f"/proc/self/fd/{unnamed}", "named", src_dir_fd=descriptor, follow_symlinks=True)
open(f"/proc/self/fd/{os.open('reopened', os.O_RDONLY)}", "w").write("by /proc")
still = open("draft", "w"); os.rename("draft", "renamed_while_open")
still.write("late"); still.close()
os.unlink("to_folder"); os.mkdir("to_folder"); make("to_folder/x")
os.rmdir("empty"); make("empty")
make("temporary"); os.unlink("temporary")
for call in (lambda: os.rmdir("renamed"), lambda: open("mode", "x"), lambda: os.mkdir("made")):
    try: call()
    except OSError: pass
"""
NAMES = "append truncate emptied mapped twin deleted moved replaced folder/inner/deep folder/file"
NAMES += " linked target mode fmode touched left right reopened to_folder"


@BOTH_BACKENDS
@pytest.mark.parametrize("folder", ["src", "data"])
def test_every_kind_of_write_is_undone_and_redone(user, backend, folder):
    use(user, backend)
    for name in NAMES.split():
        user.write(f"{folder}/{name}", f"old {name}")
    top = user.project / folder
    (top / "empty").mkdir()
    (top / "through").symlink_to("target")
    os.link(top / "twin", top / "other_twin")
    before = user.files()

    agent_runs(user, f"{python(EVERY_KIND_OF_WRITE)} {folder}")

    assert {each["cause"] for each in user.events("checkpoint")} == {"manifest", "recorded"}
    undo_and_redo(user, before)


@pytest.mark.parametrize(
    "commands",
    [
        ["rm -rf data build"],
        [python("import shutil; shutil.rmtree('build')")],
        ["mv data kept"],
        ["mv src data/src"],
        ["mv data/a.csv data/b", "mv data/b build/c", "rm build/c"],
        ["mv data/a.csv build/a.csv", "mv build/a.csv a.csv"],
        ["mkdir dist && echo 1 > dist/x", "rm -rf dist", "mkdir dist && echo 2 > dist/y"],
        ["mv data $TMPDIR/data", "rm -r $TMPDIR/data"],
        ["cp -p data/a.csv build/out; chmod 700 data/old; ln -s a.csv data/link"],
        ["mkdir -p node_modules/x/.git && echo 1 > node_modules/x/.git/HEAD"],
        ["head -c 3000000 /dev/urandom > x.big", "echo more >> x.big"],
        ["head -c 22000000 /dev/zero >> mine.py", "echo more >> mine.py"],
    ],
)
def test_ignored_and_large_files_come_back(user, commands):
    before = user.files()
    agent_runs(user, *commands)
    undo_and_redo(user, before)


def test_threads_that_race_to_make_the_same_folders_are_all_recorded(user):
    race = """
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
def make(number):
    path = f"node_modules/{number // 4}" + "/inner" * (number % 4)
    with suppress(OSError):
        os.mkdir(path)
        open(f"{path}/draft", "w").close()
        os.rename(f"{path}/draft", f"{path}/file")
    with suppress(FileExistsError):
        open("node_modules/lock", "x").close()
        os.unlink("node_modules/lock")
os.mkdir("node_modules")
list(ThreadPoolExecutor(4).map(make, range(1200)))
"""
    before = user.files()
    agent_runs(user, python(race))
    undo_and_redo(user, before)


def test_a_dropped_table_a_shrunk_file_a_large_csv_and_a_thousand_deleted_files(user):
    with closing(sqlite3.connect(user.project / "data/app.db")) as database:
        database.executescript("create table t (x); insert into t values (1);")
    user.write("model.big", os.urandom(2 << 20))
    user.write("table.csv", b"1,2,3\n" * 5_000_000)
    for number in range(1000):
        user.write(f"data/many/{number}", str(number))
    user.write("clean.sh", "rm -r data/many; echo x > model.big; echo 4,5,6 > table.csv")
    before = user.files()

    drop = "import sqlite3; sqlite3.connect('data/app.db').executescript('drop table t')"
    agent_runs(user, python(drop), "sh clean.sh")

    undo_and_redo(user, before)


def test_ignored_files_move_back_with_their_folder(user):
    user.write("app/.gitignore", "uploads/\n")
    user.write("app/uploads/photo", "the only copy")
    user.git("add", "app")
    before = user.files()
    agent_runs(user, "git mv app server")
    undo_and_redo(user, before)


@BOTH_BACKENDS
def test_what_the_user_saves_during_a_command_stays(user, backend):
    use(user, backend)

    def meanwhile():
        user.write("mine.py", "saved in place")
        user.write("notes.md", "new")
        save_by_rename(user, "data/a.csv", "saved by renaming")
        user.write("dist/mine", "in the agent's folder")

    before = user.files()
    script = f"echo x >> src/app.py; mkdir dist; touch dist/a; rm data/old/b.csv; {PAUSE}; touch b"
    agent_runs(user, script, meanwhile=meanwhile)
    theirs = {name: user.files()[name] for name in ("mine.py", "notes.md", "data/a.csv", "dist")}
    theirs["dist/mine"] = user.files()["dist/mine"]

    user.run("undo").expect()
    assert user.files() == before | theirs


@pytest.mark.parametrize("write", ["sed -i s/line.1$/agent/ mine.py", "echo agent >> mine.py"])
@pytest.mark.parametrize("is_user_first", [True, False])
def test_both_change_one_file_during_one_command(user, write, is_user_first):
    def meanwhile():
        user.write("mine.py", user.read("mine.py").replace("line 6", "user"))

    agent_runs(
        user, f"{PAUSE}; {write}" if is_user_first else f"{write}; {PAUSE}", meanwhile=meanwhile
    )

    user.run("undo").expect()
    assert user.read("mine.py") == LINES.replace("line 6", "user") + "mine.py"


def test_a_save_that_the_command_then_overwrites_is_not_lost(user):
    script = f"{PAUSE}; echo agent > mine.py; rm notes.md"
    agent_runs(user, script, meanwhile=lambda: [user.write(n, n) for n in ("mine.py", "notes.md")])

    user.run("undo").expect()
    assert (user.read("mine.py"), user.read("notes.md")) == ("mine.py", "notes.md")


@pytest.mark.parametrize("name", ["mine.py", "data/a.csv"])
@pytest.mark.parametrize("save", [save_by_rename, lambda user, *file: user.write(*file)])
def test_a_save_while_the_command_has_the_file_open_is_never_undone_silently(user, name, save):
    script = f"exec 3>>{name}; {PAUSE}; echo agent >&3"
    agent_runs(user, script, meanwhile=lambda: save(user, name, "user\n"))

    undone = user.run("undo").expect(1)
    assert name in undone.out + undone.err and "user" in user.read(name)


def test_a_save_while_a_file_is_being_backed_up_is_never_undone_silently(user):
    user.write("data/large", bytes(64 << 20))
    with user.asking("Go.", [shell("echo agent >> data/large"), DONE]) as process:
        while process.poll() is None and not any(user.home.glob("backups/files/*/*")):
            pass  # The copy takes only milliseconds.
        with open(user.project / "data/large", "ab") as file:
            file.write(b"user\n")
        assert process.wait() == 0

    assert "data" in user.run("undo").expect(1).out
    assert b"user\n" in (user.project / "data/large").read_bytes()[-20:]


def test_the_users_commit_during_a_command_is_theirs(user):
    def meanwhile():
        user.write("mine.py", "mine")
        user.git("commit", "-qm", "Mine", "mine.py")

    agent_runs(user, f"echo x > src/app.py; {PAUSE}", meanwhile=meanwhile)

    assert "git" not in user.run("undo").expect().out
    assert user.git("status", "--short") == ""


@pytest.mark.anyio
async def test_a_job_owns_what_it_writes_however_long_it_runs(user):
    user.write(".git/hooks/pre-commit", f"#!/bin/sh\n{pause(user)}")
    (user.project / ".git/hooks/pre-commit").chmod(0o755)
    before, start = user.files(), user.git("rev-parse", "HEAD")
    slow = f"echo 1 >> src/app.py; {pause(user)}; sed -i s/line/LINE/ src/app.py; rm -r data"
    commit = "git commit -qm Agent --allow-empty && echo done"  # A bare commit is waited for.
    script = [command(each, yield_time_ms=100) for each in (slow, commit)]
    async with opened(user, [*script, DONE]) as (session, _):
        await session.run("Go.")
        user.write("mine.py", "mine")
        (user.root / "go").touch()
        for job in list(session.context.jobs.alive.values()):
            await job.process.wait_for_all()

    assert "mine.py" not in (diff := user.run("diff").expect().out) and "+LINE 3" in diff
    assert "13 of 13 lines" in user.run("blame", "src/app.py").expect().err
    out = user.run("undo").expect().out
    assert user.git("rev-parse", "HEAD")[:10] in out and f"git reset {start}" in out
    assert user.files() == before | {"mine.py": (before["mine.py"][0], b"mine")}


@pytest.mark.anyio
async def test_a_database_that_a_server_has_open_returns_to_how_the_turn_found_it(user):
    server = "exec 3>>data/a.csv; echo served >&3; echo up; sleep 60"
    script = [command(server, yield_time_ms=300), DONE, shell("echo migrated >> data/a.csv"), DONE]
    async with opened(user, script) as (session, _):
        await session.run("Serve.")
        wait_until(lambda: "served" in user.read("data/a.csv"))
        await session.run("Migrate.")
        assert not (await session.rollback("undo")).unrestored
        assert user.read("data/a.csv").endswith("a.csvserved\n")


def test_a_new_environment_and_caches_go_whole(user):
    before = user.files()
    cache = "mkdir .tool; echo '*' > .tool/.gitignore; touch .tool/CACHEDIR.TAG"
    venv = f"{PYTHON} -m venv --without-pip env && echo '*' > env/.gitignore"
    agent_runs(user, f"{venv}; {cache}", "touch .tool/later; mkdir lib; touch lib/a.py")
    user.write("lib/__pycache__/a.pyc", "from the user's own run")
    user.write("env/lib/__pycache__/a.pyc", "the same")

    user.run("undo").expect()
    assert user.files() == before

    user.run("redo").expect()
    assert {"env/pyvenv.cfg", "lib/a.py"} <= user.files().keys()
    assert not {".tool", "lib/__pycache__"} & user.files().keys()
    user.run("undo").expect()
    assert user.files() == before


@pytest.mark.parametrize("name", ["node_modules/x/index.js", "node_modules/mine/index.js"])
def test_an_install_that_the_user_has_built_on_is_left_whole_and_named(user, name):
    agent_runs(user, "mkdir -p node_modules/x; touch node_modules/x/{index.js,a}; touch lock.json")
    user.write(name, "the user's")
    expected = {path: state for path, state in user.files().items() if path != "lock.json"}

    out = user.run("undo").expect(1).out
    assert user.files() == expected
    assert "node_modules" in out and "data" not in out and "build" not in out


def test_no_stale_output_looks_fresh_after_an_undo(user):
    if not shutil.which("make"):
        pytest.skip("needs make")
    user.write("Makefile", "all: a.o build/a\na.o build/a: mine.py src/app.py\n\tcat $^ > $@\n")
    subprocess.run(["make", "-s"], cwd=user.project, check=True)
    time.sleep(0.02)
    script = f"sed -i s/line/LINE/ src/app.py; make -s; {PAUSE}"
    agent_runs(user, script, meanwhile=lambda: user.write("mine.py", "edited"))

    user.run("undo").expect()
    subprocess.run(["make", "-s"], cwd=user.project, check=True)
    assert user.read("a.o") == user.read("build/a") == "edited" + user.read("src/app.py")


def test_a_database_that_is_only_read_leaves_no_backup(user):
    user.write("data/app.db", os.urandom(5 << 20))
    user.write("data/small.db", "small")
    read = python("for name in ('app', 'small'): open(f'data/{name}.db', 'r+b').read()")
    agent_runs(user, read, read)

    assert len(user.events("checkpoint")) == 1
    assert len(user.stored()) < 1 << 20


def test_a_deletion_that_undo_covers_just_runs_without_anyone_to_ask(user):
    user.ask("Go.", [shell("rm -rf build data"), DONE]).expect()
    assert not (user.project / "build").exists() and not user.events("approval_decided")


@pytest.mark.parametrize("answer", [None, False, True])
def test_the_user_is_asked_before_something_is_lost_that_cannot_be_saved(user, answer):
    user.configure("backup_budget_gb = 0.001")
    user.write("data/huge", os.urandom(2 << 20))
    user.write("clean.sh", "rm data/a.csv; echo x > data/huge")
    seen = []

    async def decide():
        seen.append((user.project / "data/huge").stat().st_size)
        return Decision(allowed=answer)

    outcome = turn(user, shell("sh clean.sh"), answers=None if answer is None else [decide])

    assert seen == ([] if answer is None else [2 << 20])
    assert all("data/huge" in question.why for question in outcome.questions)
    is_intact = (user.project / "data/huge").stat().st_size == 2 << 20
    assert is_intact == ("could not be undone" in outcome.results[0]) == (not answer)
    undone = user.run("undo").expect(1 if answer else 0)
    assert ("data/huge has no backup" in undone.out) == bool(answer)


def test_the_oldest_backups_expire_first_and_undo_says_so(user):
    user.configure("backup_budget_gb = 0.003")
    for name in ("data/first", "build/second"):
        user.write(name, os.urandom(2 << 20))
    agent_runs(user, "rm data/first")
    agent_runs(user, "rm build/second", resume="last")

    assert "2 MB of 3 MB" in user.run("gc").expect().out
    user.run("undo").expect()
    assert "expired" in user.run("undo").expect(1).out
    assert (user.project / "build/second").exists()


def test_backups_are_private_and_purge_and_gc_reach_them(user):
    secret = "correct-horse-battery-staple"
    user.write("data/customers-list", secret)
    user.write("data/large", os.urandom(5 << 20) + secret.encode())
    agent_runs(user, "echo x > data/large; find data -name 'c*' -delete")

    user.run("export", "last", "-o", user.root / "out.zip").expect()
    user.run("view", "last", "-o", user.root / "page.html").expect()
    assert b"customers-list" not in user.logged() + (user.root / "page.html").read_bytes()
    user.run("purge", "last", "--yes", "--secret", secret).expect()
    assert secret.encode() not in user.stored()
    assert "no backup" in user.run("undo").expect(1).out
    user.run("delete", "last", "--yes").expect()
    user.run("gc", "--spare", "0").expect()
    assert not [*user.home.glob("backups/files/*"), *user.home.glob("backups/indexes/*")]


def test_hidden_paths_are_never_stored(user):
    require("bubblewrap")
    user.env["HOME"] = str(user.project)
    user.write(".ssh/id_ed25519", "a private key")
    agent_runs(user, "touch x")

    assert b"a private key" not in user.stored()


@BOTH_BACKENDS
def test_the_record_survives_a_kill(user, backend):
    use(user, backend)
    before = user.files()
    script = "rm -r data; echo x > mine.py; exec 3>>src/app.py; echo y >&3; touch ready; sleep 60"
    with user.asking("Go.", [shell(script), DONE]):
        wait_until((user.project / "ready").exists)
        user.write("during", "the user's")
    user.write("after", "the user's")
    theirs = {name: user.files()[name] for name in ("during", "after")}

    user.run("undo").expect()
    assert user.files() == before | theirs


@BOTH_BACKENDS
@pytest.mark.parametrize("name", ["src/app.py", "data/a.csv"])
@pytest.mark.parametrize("seen", [True, False], ids=["before the kill", "during the kill"])
def test_a_save_to_a_file_that_is_open_at_a_kill_is_a_conflict(user, backend, name, seen):
    use(user, backend)
    script = f"exec 3>>{name}; echo y >&3; touch ready; sleep 60"
    with user.asking("Go.", [shell(script), DONE]) as process:
        wait_until((user.project / "ready").exists)
        if not seen:
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
        user.write(name, "the user's")
        time.sleep(0.1)

    undone = user.run("undo").expect(1)
    assert name in undone.out + undone.err
    assert user.read(name) == "the user's"


@BOTH_BACKENDS
def test_a_file_that_is_open_twice_at_a_kill_is_undone(user, backend):
    use(user, backend)
    before = user.files()
    script = (
        "exec 3>>mine.py 4>>mine.py 5>new; mv new data/a.csv; echo y >&4; touch ready; sleep 60"
    )
    with user.asking("Go.", [shell(script), DONE]):
        wait_until((user.project / "ready").exists)

    user.run("undo").expect()
    assert user.files() == before


def test_a_save_after_a_kill_is_kept_though_a_job_had_the_file_open(user):
    job = command("exec 3>>mine.py; echo y >&3; touch ready; sleep 60", yield_time_ms=1)
    with user.asking("Go.", [job, command("touch waiting; sleep 60"), DONE]):
        wait_until(lambda: all((user.project / name).exists() for name in ("ready", "waiting")))
    wait_until(lambda: commands_ended_at(user.home, user.log.stem))
    time.sleep(0.02)
    user.write("mine.py", "the user's")
    user.ask("Go on.", [shell("touch later"), DONE], "--continue").expect()

    user.run("undo").expect()
    user.run("undo").expect(1)
    assert user.read("mine.py") == "the user's"


def test_an_undo_that_is_killed_among_ignored_files_is_finished(user):
    for number in range(1500):
        user.write(f"data/many/{number}", str(number))
    before = user.files()
    agent_runs(user, "mv data/many build/many; rm data/a.csv; touch made")
    with user.start("undo") as undo:
        while undo.poll() is None and not any(user.project.glob(".refold-*")):
            pass
        undo.kill()

    if not user.events("rolled_back"):
        user.run("undo").expect()
    assert user.files() == before


def test_what_a_hook_writes_is_recorded(user):
    hook = {"type": "command", "command": "echo formatted > build/out"}
    user.keep(".claude/settings.json", {"hooks": {"PostToolUse": [{"hooks": [hook]}]}})
    before = user.files()
    agent_runs(user, "true")

    assert user.read("build/out") == "formatted\n"
    undo_and_redo(user, before)


def test_a_read_only_folder_is_restored(user):
    for folder in ("src", "data"):
        (user.project / folder).chmod(0o555)
    before = user.files()
    writes = "echo y > src/x; echo y > data/x; rm data/a.csv; mkdir -m 555 data/locked"
    agent_runs(user, f"chmod u+w src data; {writes}; chmod u-w src data")
    undo_and_redo(user, before)


def test_the_record_has_every_path_that_strace_sees_real_tools_change(user):
    if not all(map(shutil.which, ("strace", "tar", "gcc"))):
        pytest.skip("needs strace, tar and gcc")
    user.write("a.c", "int main(void) { return 0; }")
    tools = "mkdir dist; tar cf dist/t.tar src; tar xf dist/t.tar -C build; cp -a data/old dist"
    tools += "; gcc -c a.c; gcc a.o -o dist/a; sed -i s/l/L/ mine.py; gzip data/a.csv; rm -r src"
    twin, trace = user.root / "twin", user.root / "trace"
    shutil.copytree(user.project, twin)
    tracing = ["strace", "-fqqyz", "-e", "trace=%file", "-o", trace, "sh", "-c", tools]
    subprocess.run(tracing, cwd=twin, check=True)
    seen = set()
    for line in trace.read_text().splitlines():
        if re.search(r"O_WRONLY|O_RDWR| (creat|mkdir|unlink|rename|rmdir|link|symlink)\w*\(", line):
            for folder, name in re.findall(r'(?:<([^>]+)>, )?"([^"]+)"', line):
                seen.add(os.path.relpath(twin / folder / name, twin))
    before = user.files()

    agent_runs(user, tools)

    [checkpoint] = [each for each in user.events("checkpoint") if each["cause"] == "recorded"]
    index = json.loads((user.home / "backups/indexes" / checkpoint["backup"]["id"]).read_text())
    recorded = {each["path"] for each in checkpoint["changes"]} | {r[0] for r in index["changes"]}
    assert recorded == seen & {*before, *user.files()} and len(recorded) > 10


def test_a_conflict_with_an_unrecorded_job_says_how_to_resolve_it(user):
    user.configure("record_writes = false")
    slow = f"echo 1 > mine.py; {pause(user)}; echo 2 > mine.py"

    async def work():
        async with opened(user, [command(slow, yield_time_ms=500), DONE]) as (session, _):
            await session.run("Go.")
            (user.root / "go").touch()
            await session.context.jobs.named(1).process.wait_for_all()

    anyio.run(work)
    assert "--uncertain" in user.run("undo").expect(1).err
    user.run("undo", "--uncertain").expect()
    assert user.read("mine.py") == LINES + "mine.py"


def test_the_fallback_lists_its_guesses_and_says_how_to_get_them_back(user):
    user.configure("record_writes = false")
    user.write("run.sh", "echo x > mine.py; echo x > data/a.csv")
    user.ask("Go.", [shell("sh run.sh"), DONE]).expect()

    out = user.run("undo").expect(1).out
    assert "mine.py  (observed)" in out and "not restored: data" in out.lower()
    fork = out.split("`refold fork ")[1].split("`")[0].replace("DIR", "../again")
    user.run("fork", *fork.split()).expect()
    assert (user.root / "again/mine.py").read_text() == "x\n"
    assert json.dumps(user.events("tool_started")).count('"recorded": false') == 1
